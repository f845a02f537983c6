"""Slower code against a slower machine, and either against noise."""

import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

TIMES = {"whiten": 1.0, "entropy": 2.0, "top_p": 3.0}
quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)


def rounds(generator, ms, spread, count=20):
    return [ms / 1000 * math.exp(generator.gauss(0, spread)) for _ in range(count)]


@pytest.fixture(scope="module")
def scaled(make):
    """A report in which each contender's time, and the floor, is its usual one times a factor."""

    def scaled(floor=1.0, **factors):
        usual = {"tuned": 1.0, "aten": 3.0, "original": 4.0}
        return make.report(
            [make.check(contender=name) for name in factors],
            [
                make.measurement(contender=name, ms=usual[name] * by, floor_seconds=5e-4 * floor)
                for name, by in factors.items()
            ],
        )

    return scaled


@pytest.mark.parametrize(
    ("ms", "verdict", "code"),
    [
        (1.0, "unchanged", 0),
        (1.08, "unchanged", 0),
        (1.099, "inconclusive", 3),
        (1.12, "regressed", 1),
        (10, "regressed", 1),
        (0.95, "unchanged", 0),
        (0.8, "improved", 0),
    ],
)
def test_one_row_beside_an_unchanged_original(gate, make, ms, verdict, code):
    judged = gate(make.timed(TIMES | {"whiten": ms}), make.timed(TIMES))
    others = {"entropy/tuned": "unchanged", "top_p/tuned": "unchanged"}
    assert (judged.code, judged.rows) == (code, others | {"whiten/tuned": verdict})
    assert judged.verdict["rows"][0]["time_ratio"] == pytest.approx(ms)


def test_every_tuned_row_slowing_at_once_is_a_regression(gate, make):
    judged = gate(make.timed({name: ms * 1.2 for name, ms in TIMES.items()}), make.timed(TIMES))
    assert (judged.code, judged.verdict["counts"]) == (1, {"regressed": 3})


@quick
@given(machine=st.floats(0.3, 3), code=st.sampled_from([1.0, 1.25]))
def test_the_machines_speed_does_not_change_the_verdict(gate, make, machine, code):
    judged = gate(make.timed(TIMES | {"whiten": code}, machine), make.timed(TIMES))
    assert judged.findings == ([] if code == 1 else [("time", "whiten/tuned")])
    assert judged.code == (0 if code == 1 else 1)
    assert judged.verdict["rows"][0]["machine_ratio"] == pytest.approx(machine)


@pytest.mark.parametrize("original", [0.5, 2.0])
def test_an_original_that_moves_alone_says_nothing_about_tuned(gate, scaled, original):
    judged = gate(scaled(tuned=1, original=original), scaled(tuned=1, original=1))
    assert (judged.code, judged.rows) == (0, {"whiten/tuned": "unchanged"})


def test_a_floor_that_moves_alone_excuses_nothing(gate, scaled):
    assert gate(scaled(tuned=1.3, original=1, floor=1.3), scaled(tuned=1, original=1)).code == 1


def test_without_the_originals_aten_and_the_floor_are_the_yardstick(gate, scaled):
    before = scaled(tuned=1, aten=1)
    slower_machine = gate(scaled(tuned=1.5, aten=1.5, floor=1.5), before)
    assert slower_machine.code == 0
    assert "aten and the floor stand in" in slower_machine.out
    assert gate(scaled(tuned=1.5, aten=1), before).findings == [("time", "whiten/tuned")]
    assert gate(scaled(tuned=1, aten=1.5), before).findings == [("time", "whiten/aten")]
    assert gate(scaled(tuned=1.5, aten=1.5), before).code == 1


@pytest.mark.parametrize(
    ("factors", "rows"),
    [
        ({"tuned": 1, "aten": 1, "floor": 0.8}, {"unchanged"}),
        ({"tuned": 1, "aten": 1.5, "floor": 1.5}, {"inconclusive", "improved"}),
        ({"tuned": 2, "aten": 1, "original": 2}, {"inconclusive", "unchanged"}),
        ({"tuned": 1, "original": 0.7, "floor": 0.7}, {"regressed"}),
    ],
)
def test_a_verdict_takes_more_than_one_witness(gate, scaled, factors, rows):
    assert set(gate(scaled(**factors), scaled(**dict.fromkeys(factors, 1))).rows.values()) == rows


def test_a_faster_original_with_no_floor_blames_nobody(gate, scaled):
    before = scaled(tuned=1, original=1, floor=0)
    assert gate(scaled(tuned=1, original=0.7, floor=0), before).code == 3


def test_a_lost_yardstick_is_a_doubt(gate, scaled):
    new = scaled(tuned=1.3, aten=1.3, original=1.3)
    del new["measurements"][2]["seconds"][4:]
    assert gate(new, scaled(tuned=1, aten=1, original=1)).code == 3


@pytest.mark.parametrize(
    ("tuned", "others", "pace", "code"),
    [(1.19, 1, 1.09, 1), (1.02, 1, 0.92, 0), (1.09, 1.09, 1, 0)],
)
def test_the_original_and_the_floor_together_overrule_the_pace(
    gate, scaled, tuned, others, pace, code
):
    new, old = scaled(tuned=tuned, original=others, floor=others), scaled(tuned=1, original=1)
    for report, value in ((new, pace), (old, 1)):
        for row in report["measurements"]:
            row["pace"] = [value] * len(row["seconds"])
    judged = gate(new, old)
    assert judged.code == code
    assert judged.verdict["rows"][0]["time_ratio"] == pytest.approx(tuned / others)


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("ms", [1.0, 5.0])
def test_too_few_rounds_cannot_be_judged(gate, make, count, ms):
    short = make.timed({"whiten": ms})
    del short["measurements"][0]["seconds"][count:]
    for judged in (gate(short, make.timed({"whiten": 1})), gate(make.timed({"whiten": 1}), short)):
        assert (judged.code, judged.rows) == (3, {"whiten/tuned": "inconclusive"})
        assert "too few rounds" in judged.out


def test_scattered_rounds_cannot_be_judged(gate, make):
    noisy = make.timed(TIMES)
    noisy["measurements"][0]["seconds"] = [x / 1000 for x in (0.5, 2, 0.6, 1.7, 1, 0.7, 1.5)]
    judged = gate(noisy, make.timed(TIMES))
    assert (judged.code, judged.findings) == (3, [("time", "whiten/tuned")])
    assert "too noisy" in judged.out


@pytest.mark.parametrize("paced", [False, True])
def test_many_rounds_from_processes_that_disagree_prove_no_regression(gate, make, paced):
    generator = random.Random(1)

    def timed(*levels):
        report = make.timed({"whiten": 1})
        row = report["measurements"][0]
        row["seconds"] = [x for ms in levels for x in rounds(generator, ms, 0.02, 100)]
        row["process"] = [process for process in range(len(levels)) for _ in range(100)]
        row["paces"] = {"scalar": [1000] * len(row["seconds"])} if paced else {}
        return report

    baseline, unsure = timed(1, 1, 1, 1), timed(1, 1.3, 1.05, 1.2)
    assert gate(timed(1.13, 1.13, 1.13, 1.13), baseline).code == 1
    assert gate(unsure, baseline).code == 3
    del unsure["measurements"][0]["process"]
    assert gate(unsure, baseline).code == 1


def test_one_stalled_round_is_neither_a_regression_nor_a_doubt(gate, make):
    stalled = make.timed(TIMES)
    stalled["measurements"][0]["seconds"][3] *= 50
    assert gate(stalled, make.timed(TIMES)).code == 0


def test_a_regression_outranks_a_doubt(gate, make):
    new = make.timed(TIMES | {"top_p": 6})
    del new["measurements"][0]["seconds"][2:]
    judged = gate(new, make.timed(TIMES))
    assert judged.code == 1
    assert judged.findings == [("time", "top_p/tuned"), ("time", "whiten/tuned")]


def test_noise_over_many_rows_is_no_regression_and_hides_none(gate, make):
    generator = random.Random(1)

    def noisy(**slower):
        report = make.timed({f"kernel{i}": 1 for i in range(300)})
        for row in report["measurements"][:300]:
            row["seconds"] = rounds(generator, slower.get(row["utility"], 1), 0.15)
        return report

    judged = gate(noisy(kernel7=2), noisy())
    assert sum(row["time_ratio"] > 1.1 for row in judged.verdict["rows"]) > 5
    assert [row for row, verdict in judged.rows.items() if verdict == "regressed"] == [
        "kernel7/tuned"
    ]


@pytest.mark.parametrize("power", [0, 1, 2])
@pytest.mark.parametrize(("code", "verdict"), [(1.0, "unchanged"), (1.15, "regressed")])
def test_the_pace_takes_out_a_machine_that_changes_from_round_to_round(
    gate, make, code, verdict, power
):
    generator = random.Random(2)

    def paced(machine, ms):
        pace = rounds(generator, machine, 0.3)
        seconds = [
            (p * 1000) ** power * r for p, r in zip(pace, rounds(generator, ms, 0.01), strict=True)
        ]
        row = make.measurement(seconds=seconds, pace=pace, floor_seconds=None)
        return make.report([make.check()], [row])

    assert gate(paced(1.3, code), paced(1, 1)).rows == {"whiten/tuned": verdict}


def shared_machine(make, seed, rows, core=1.0, unseen=1.0):
    """Rounds of a machine that wavers around `core` and `unseen`, of which no pace shows the last.

    Each contender has its time, the power to which it feels `unseen`, and what it does to the pace.
    """
    generator = random.Random(seed)
    cores, memory, hidden = (rounds(generator, 1000 * by, 0.1, 30) for by in (core, 1, unseen))
    measurements = []
    for name, (ms, power, own) in rows.items():
        states = zip(rounds(generator, ms, 0.005, 30), cores, memory, hidden, strict=True)
        seconds = [s * c**1.5 * m**0.2 * h**power for s, c, m, h in states]
        paces = {"scalar": [c * own for c in cores], "memory": memory}
        measurements.append(
            make.measurement(contender=name, seconds=seconds, paces=paces, floor_seconds=None)
        )
    return make.report([make.check(contender=name) for name in rows], measurements)


@pytest.mark.parametrize(("code", "verdict"), [(1.0, "unchanged"), (1.15, "regressed")])
@pytest.mark.parametrize("core", [0.7, 1.4])
def test_each_pace_counts_as_much_as_the_row_follows_it(gate, make, core, code, verdict):
    new = shared_machine(make, 1, {"tuned": (code, 0, 1)}, core)
    judged = gate(new, shared_machine(make, 2, {"tuned": (1, 0, 1)}))
    assert judged.rows == {"whiten/tuned": verdict}
    assert judged.verdict["rows"][0]["time_ratio"] == pytest.approx(code, rel=0.01)


@pytest.mark.parametrize(("code", "verdict"), [(1.0, "unchanged"), (1.15, "regressed")])
def test_the_originals_rounds_explain_what_no_pace_shows(gate, make, code, verdict):
    original = {"original": (4, 0.5, 1)}
    new = shared_machine(make, 1, {"tuned": (code, 1, 1)} | original, unseen=1.14)
    judged = gate(new, shared_machine(make, 2, {"tuned": (1, 1, 1)} | original))
    assert judged.rows == {"whiten/tuned": verdict}
    assert judged.verdict["rows"][0]["time_ratio"] == pytest.approx(code, rel=0.02)


@pytest.mark.parametrize("witness", ["original", "aten"])
@pytest.mark.parametrize(
    ("code", "pace", "verdict"), [(1.15, 1.22, "regressed"), (1, 0.8, "unchanged")]
)
def test_a_pace_that_moved_beside_one_row_alone_is_not_the_machine(
    gate, make, witness, code, pace, verdict
):
    new = shared_machine(make, 1, {"tuned": (code, 0, pace), witness: (4, 0, 1)})
    judged = gate(new, shared_machine(make, 2, {"tuned": (1, 0, 1), witness: (4, 0, 1)}))
    assert judged.rows["whiten/tuned"] == verdict
    assert judged.verdict["rows"][0]["time_ratio"] == pytest.approx(code, rel=0.01)


@pytest.mark.parametrize(("ms", "code"), [(1, 0), (1.2, 1)])
def test_reports_with_no_pace_in_common_are_compared_without(gate, make, ms, code):
    new, old = make.timed({"whiten": ms}), make.timed({"whiten": 1})
    for row in new["measurements"]:
        row["paces"] = {"scalar": [50_000] * 7, "memory": [1, 2]}
    for row in old["measurements"]:
        row["pace"] = [2e-4] * 7
    assert gate(new, old).code == code


@pytest.mark.parametrize(("disturbed", "code"), [(8, 0), (14, 3)])
def test_rounds_beside_a_busy_neighbour_do_not_count(gate, make, disturbed, code):
    def watched(disturbed):
        report = make.timed({"whiten": 1})
        row = report["measurements"][0]
        row["contention"] = [0.5] * disturbed + [0] * (14 - disturbed)
        row["seconds"] = [
            s * (1 + 2 * c) for s, c in zip(row["seconds"] * 2, row["contention"], strict=True)
        ]
        return report

    judged = gate(watched(disturbed), watched(0))
    assert judged.code == code
    assert ("other work held the cores" in judged.out) == (code == 3)


@pytest.mark.parametrize(
    ("pace", "ms", "original", "verdict"),
    [
        (2, 1.7, 1.4, "inconclusive"),
        (2, 1.4, 1.4, "unchanged"),
        (2, 3.0, 1.4, "regressed"),
        (0.5, 0.9, 0.7, "inconclusive"),
        (0.5, 1.2, 0.7, "regressed"),
        (1.4, 1.45, 1.18, "regressed"),
    ],
)
def test_a_row_is_not_blamed_for_what_a_much_changed_machine_could_do(
    gate, make, pace, ms, original, verdict
):
    def report(seed, pace, **times):
        """Within one report, every time follows the square root of the pace."""
        state = rounds(random.Random(seed), 1000, 0.1, 30)
        paces = {"scalar": [pace * s for s in state]}
        rows = [
            make.measurement(contender=name, seconds=[t * s**0.5 for s in state], paces=paces)
            for name, t in times.items()
        ]
        return make.report([make.check(contender=name) for name in times], rows)

    new = report(1, pace, tuned=ms, original=original)
    assert gate(new, report(2, 1, tuned=1, original=1)).rows == {"whiten/tuned": verdict}


def on_ranks(make, seed, waits=1.0, **factors):
    """Rounds on two ranks, whose `waits` slow every contender and show in no pace."""
    generator = random.Random(seed)
    rows = [
        make.measurement(
            contender=name,
            seconds=rounds(generator, by * waits, 0.02, 60),
            paces={"scalar": [1000] * 60},
            ranks=2,
        )
        for name, by in factors.items()
    ]
    return make.report([make.check(contender=name, ranks=2) for name in factors], rows)


@pytest.mark.parametrize(
    ("waits", "factors", "verdict"),
    [
        (1.09, {"tuned": 1.03, "original": 1, "aten": 1}, "unchanged"),
        (1.07, {"tuned": 1, "original": 1}, "unchanged"),
        (1.09, {"tuned": 1.15, "original": 1}, "regressed"),
        (1, {"tuned": 1.15, "original": 1}, "regressed"),
        (1, {"tuned": 1.04, "original": 0.92}, "inconclusive"),
        (1, {"tuned": 1.16, "original": 1.09}, "inconclusive"),
    ],
)
def test_a_row_on_ranks_is_held_against_its_original(gate, make, waits, factors, verdict):
    old = on_ranks(make, 2, **dict.fromkeys(factors, 1))
    row = gate(on_ranks(make, 1, waits, **factors), old).verdict["rows"][0]
    assert (row["id"], row["verdict"]) == ("whiten/tuned", verdict)
    assert row["time_ratio"] == pytest.approx(factors["tuned"] / factors["original"], rel=0.02)


@pytest.mark.parametrize(
    ("core", "code", "verdict"), [(1.2, 1.3, "regressed"), (0.8, 1, "unchanged")]
)
def test_on_ranks_a_pace_that_only_the_original_follows_decides_nothing(
    gate, make, core, code, verdict
):
    def report(seed, core, code):
        made = shared_machine(make, seed, {"tuned": (1, 0, 1), "original": (4, 0, 1)}, core)
        made["measurements"][0]["seconds"] = rounds(random.Random(seed + 9), code, 0.005, 30)
        for row in made["checks"] + made["measurements"]:
            row["ranks"] = 2
        return made

    row = gate(report(1, core, code), report(2, 1, 1)).verdict["rows"][0]
    assert row["verdict"] == verdict
    assert row["time_ratio"] == pytest.approx(code, rel=0.02)


@pytest.mark.parametrize("original", [0.5, 2])
def test_on_ranks_too_an_original_that_leaps_alone_says_nothing(gate, make, original):
    new = on_ranks(make, 1, tuned=1, original=original)
    assert gate(new, on_ranks(make, 2, tuned=1, original=1)).rows == {"whiten/tuned": "unchanged"}
