"""Times and counts: from a report's own pairs, and between two stored reports."""

import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

TIMES = {"whiten": 1.0, "entropy": 2.0, "top_p": 3.0}
quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)


def rounds(generator, ms, spread, count=20):
    return [ms / 1000 * math.exp(generator.gauss(0, spread)) for _ in range(count)]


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
def test_the_machines_speed_neither_blames_a_row_nor_passes_a_slower_one(gate, make, machine, code):
    judged = gate(make.timed(TIMES | {"whiten": code}, machine), make.timed(TIMES))
    assert judged.code == (0 if code == 1 else 1 if code * machine > 1.1 else 3)
    assert judged.verdict["rows"][0]["machine_ratio"] == pytest.approx(machine)


@pytest.mark.parametrize(("original", "verdict"), [(0.5, "inconclusive"), (2, "unchanged")])
def test_an_original_that_moves_alone_neither_blames_nor_credits(gate, make, original, verdict):
    new = make.timed({"whiten": 1 / original}, machine=original)
    assert gate(new, make.timed({"whiten": 1})).rows == {"whiten/tuned": verdict}


def test_without_the_originals_times_are_compared_as_they_are(gate, make):
    new, old = (make.report([make.check()], [make.measurement(ms=ms)]) for ms in (1.5, 1))
    judged = gate(new, old)
    assert judged.findings == [("time", "whiten/tuned")]
    assert "a slower machine looks like slower code" in judged.out


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("ms", [1.0, 5.0])
def test_too_few_rounds_cannot_be_judged(gate, make, count, ms):
    short = make.timed({"whiten": ms})
    del short["measurements"][0]["seconds"][count:]
    for judged in (gate(short, make.timed({"whiten": 1})), gate(make.timed({"whiten": 1}), short)):
        assert (judged.code, judged.rows) == (3, {"whiten/tuned": "inconclusive"})
        assert "too few rounds" in judged.out


@pytest.mark.parametrize("times", [(0.5, 2, 0.6, 1.7, 1, 0.7, 1.5), (1, 1, 1, 50, 1, 1, 1)])
def test_scattered_rounds_or_one_stalled_round_cannot_be_judged(gate, make, times):
    noisy = make.timed(TIMES)
    noisy["measurements"][0]["seconds"] = [ms / 1000 for ms in times]
    judged = gate(noisy, make.timed(TIMES))
    assert (judged.code, judged.findings) == (3, [("time", "whiten/tuned")])
    assert "too noisy" in judged.out


def test_many_rounds_from_processes_that_disagree_prove_no_regression(gate, make):
    generator = random.Random(1)

    def timed(*levels):
        seconds = [x for ms in levels for x in rounds(generator, ms, 0.02, 100)]
        process = [process for process in range(len(levels)) for _ in range(100)]
        return make.report([make.check()], [make.measurement(seconds=seconds, process=process)])

    baseline, unsure = timed(1, 1, 1, 1), timed(1, 1.3, 1.05, 1.2)
    assert gate(timed(1.13, 1.13, 1.13, 1.13), baseline).code == 1
    assert gate(unsure, baseline).code == 3
    del unsure["measurements"][0]["process"]
    assert gate(unsure, baseline).code == 1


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
    assert sum(row["time_ratio"] > 1.1 for row in judged.verdict["rows"]) > 3
    assert [row for row, verdict in judged.rows.items() if verdict == "regressed"] == [
        "kernel7/tuned"
    ]


def test_times_of_unlike_methods_are_not_compared_but_memory_is(gate, make):
    new, old = make.timed({"whiten": 9}, method=2), make.timed({"whiten": 1})
    judged = gate(new, old)
    assert (judged.code, judged.findings) == (3, [("report", "")])
    assert "method of measuring" in judged.out
    assert "time_ratio" not in judged.verdict["rows"][0]
    new["measurements"][0]["peak_bytes"] = 1 << 30
    assert gate(new, old).findings[0] == ("memory", "whiten/tuned")


@pytest.mark.parametrize(
    ("name", "after", "verdict"),
    [
        ("collectives", 10_001, "regressed"),
        ("launches", 9_999, "improved"),
        ("bytes_read", 10_009, "unchanged"),
        ("bytes_read", 20_000, "regressed"),
        ("a count that the baseline lacks", 1, "unchanged"),
    ],
)
def test_a_count_needs_no_statistics(gate, make, name, after, verdict):
    new, old = make.timed({"whiten": 1}), make.timed({"whiten": 1})
    old["measurements"][0]["counts"] = dict.fromkeys(
        ("collectives", "launches", "bytes_read"), 10_000
    )
    new["measurements"][0]["counts"] = {name: after}
    assert gate(new, old).rows == {"whiten/tuned": verdict}
    waiver = {"match": "whiten", "topics": ["count"], "reason": "meant", "expires": "2999-01-01"}
    assert gate(new, old, make.policy(waivers=[waiver])).code == 0


@pytest.fixture(scope="module")
def paired(make):
    """Its own rounds are far from those of the other side, which no verdict may rest on."""

    def paired(**ratios):
        report = make.timed(dict.fromkeys(ratios, 7), method=2)
        other = make.timed(dict.fromkeys(ratios, 1), build="old", commit="abc")
        for row, each in zip(report["measurements"], ratios.values(), strict=False):
            speeds = enumerate(each, 1)  # The machine's, which both sides feel.
            row["pairs"] = [
                {"seconds": r * s, "baseline_seconds": s, "calls": 9} for s, r in speeds
            ]
        return report | {"baseline": other | {"dropped": []}}

    return paired


@pytest.mark.parametrize(
    ("ratios", "verdict"),
    [
        ([1, 1.01, 0.99, 1], "unchanged"),
        ([1.15, 1.16, 1.14, 1.15], "regressed"),
        ([0.8, 0.81, 0.79, 0.8], "improved"),
        ([0.9, 1.3, 1, 1.4], "inconclusive"),
        ([2, 2], "inconclusive"),
    ],
)
def test_a_paired_report_is_judged_on_its_pairs(gate, paired, ratios, verdict):
    assert gate(paired(whiten=ratios), "own").rows == {"whiten/tuned": verdict}


def test_noisy_pairs_of_many_rows_raise_no_alarm_and_hide_no_slowdown(gate, paired):
    generator = random.Random(1)
    rows = {f"kernel{i}": rounds(generator, 1000, 0.05, 16) for i in range(300)}
    judged = gate(paired(**rows, slow=rounds(generator, 1200, 0.05, 16)), "own")
    assert judged.findings == [("time", "slow/tuned")]
    assert 1.03 < judged.verdict["rows"][-1]["time_resolution"] < 1.15


@pytest.mark.parametrize(
    ("build", "code"),
    [({"build": "old"}, 0), ({"commit": "abc"}, 0), ({"commit": "def", "method": 2}, 1)],
)
def test_pairs_stand_for_the_times_of_a_stored_baseline_of_their_build(
    gate, make, paired, build, code
):
    report, stored = paired(whiten=[1, 1, 1, 1]), make.timed({"whiten": 1}, **build)
    assert gate(report, stored).code == code
    stored["checks"].append(make.check("gone"))
    assert ("missing", "gone/tuned") in gate(report, stored).findings


@pytest.mark.parametrize(("kind", "code"), [("raised", 0), ("hang", 3), ("crash", 3)])
@pytest.mark.parametrize("was_timed", [False, True])
def test_a_baseline_that_did_not_get_through_passes_nothing(gate, paired, kind, code, was_timed):
    report = paired(whiten=[1] * 3, entropy=[1] * 3)
    report["baseline"]["checks"][0].update(status="fail", kind=kind)
    if not was_timed:
        del report["baseline"]["measurements"][0]
    assert gate(report, "own").code == code


def test_a_baselines_ranks_that_could_not_start_are_a_doubt(gate, make, paired):
    report = paired(whiten=[1] * 3)
    report["baseline"]["checks"].append(make.check("assay", status="fail", kind="harness"))
    assert gate(report, "own").code == 3


def test_only_a_paired_report_needs_no_word_about_its_baseline(gate, make, paired):
    assert "--baseline" in gate(make.timed(TIMES), "own").err
    assert [gate(paired(whiten=[2] * 4), baseline).code for baseline in ("own", None)] == [1, 0]
