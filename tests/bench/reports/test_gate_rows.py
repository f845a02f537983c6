"""Checks, memory, error, missing rows, and reports that cannot be compared."""

import shlex

import pytest

MIB = 1 << 20
TIMES = {"whiten": 1.0, "entropy": 2.0}


def test_a_failed_check_leads_the_text_with_its_command(gate, make):
    new = make.timed(TIMES | {"whiten": 9})
    new["checks"][1] |= {"status": "fail", "reason": "NaN at [3]", "repeat": "assay verify entropy"}
    judged = gate(new, make.timed(TIMES))
    assert judged.code == 1
    assert judged.out.splitlines()[:3] == [
        "FAIL check: entropy/tuned",
        "  NaN at [3]",
        "  repeat: assay verify entropy",
    ]
    assert judged.findings == [("check", "entropy/tuned"), ("time", "whiten/tuned")]


def test_the_command_for_a_regression_quotes_what_the_report_says(gate, make):
    name = "a b'; $(touch x)\x1b[2J"
    how = {"size": "full", "originals_folder": "my originals"}
    judged = gate(make.timed({name: 2}, **how), make.timed({name: 1}, **how))
    words = shlex.split(judged.verdict["findings"][0]["repeat"])
    assert words[:5] == ["assay", "run", name, "--case", "batch/float32"]
    assert words[5:] == ["--device", "cpu", "--size", "full", "--originals", "my originals"]
    assert "\x1b" not in judged.out


@pytest.mark.parametrize(
    ("contender", "code"), [("aten", 1), ("candidate:mine", 1), ("original", 0), ("peer:x", 0)]
)
def test_only_assays_own_contenders_are_judged(gate, make, contender, code):
    failed = make.check(contender=contender, status="fail", reason="wrong")
    assert gate(make.report([make.check(), failed])).code == code


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        (0, MIB, "unchanged"),
        (0, MIB + 1, "regressed"),
        (100 * MIB, 105 * MIB, "unchanged"),
        (100 * MIB, 106 * MIB, "regressed"),
        (100 * MIB, 50 * MIB, "improved"),
    ],
)
def test_memory_must_grow_by_5_percent_and_by_1_mib(gate, make, before, after, verdict):
    def using(peak):
        return make.report([make.check()], [make.measurement(peak_bytes=peak)])

    judged = gate(using(after), using(before))
    assert judged.rows == {"whiten/tuned": verdict}
    assert judged.findings == ([("memory", "whiten/tuned")] if verdict == "regressed" else [])


@pytest.mark.parametrize(
    ("before", "after", "code"), [(0.1, 0.45, 0), (0.4, 0.7, 0), (0.3, 0.6, 1), (0, 0.6, 1)]
)
def test_an_error_must_double_and_pass_half_its_bound(gate, make, before, after, code):
    def erring(share):
        return make.report([make.check(max_error=share / 1024, bound_used=share)])

    judged = gate(erring(after), erring(before))
    assert (judged.code, judged.findings) == (code, [("error", "whiten/tuned")] * code)


def test_an_error_that_grew_against_no_known_bound_cannot_be_judged(gate, make):
    assert gate(make.report([make.check(max_error=1)]), make.report([make.check()])).code == 3


def test_a_looser_bound_hides_no_error(gate, make):
    new, old = (make.report([make.check(max_error=e, bound_used=0.1)]) for e in (1, 1e-3))
    assert gate(new, old).findings == [("error", "whiten/tuned")]


@pytest.mark.parametrize(
    ("change", "code"), [({"shared_gpu": True}, 3), ({"ranks": 2}, 3), ({"contender": "peer:x"}, 1)]
)
def test_a_check_must_be_of_the_same_thing_as_the_baselines(gate, make, change, code):
    other = make.check("entropy")
    new, old = make.report([make.check() | change, other]), make.report([make.check(), other])
    assert gate(new, old).code == code


@pytest.mark.parametrize("loss", ["row", "check", "measurement", "skipped", "error"])
def test_what_the_baseline_had_must_still_be_there(gate, make, loss):
    new = make.timed(TIMES)
    if loss == "skipped":
        new["checks"][0] |= {"status": "skipped", "reason": "no GPU"}
    if loss == "error":
        new["checks"][0]["max_error"] = None
    if loss in ("row", "check"):
        del new["checks"][0]
    if loss in ("row", "measurement", "skipped"):
        del new["measurements"][0]
    judged = gate(new, make.timed(TIMES))
    assert (judged.code, judged.findings) == (1, [("missing", "whiten/tuned")])
    assert judged.rows == {"whiten/tuned": "missing", "entropy/tuned": "unchanged"}


def test_a_new_row_passes_and_a_skip_in_both_is_no_row(gate, make):
    new, old = make.timed(TIMES), make.timed({"whiten": 1})
    for report in (new, old):
        report["checks"].append(make.check("top_p", status="skipped", reason="no GPU"))
    judged = gate(new, old)
    assert (judged.code, judged.rows) == (0, {"whiten/tuned": "unchanged", "entropy/tuned": "new"})


def test_an_empty_report_never_passes(gate, make):
    empty, usual = make.report(), make.timed(TIMES)
    skips = make.report([make.check(status="skipped")])
    theirs = make.report([make.check(contender="original")])
    for nothing in (empty, skips, theirs):
        assert gate(nothing).code == 3
        assert gate(nothing, nothing).code == 3
        assert gate(usual, nothing).code == 3
        assert gate(nothing, usual).code == 1


def test_a_baseline_with_no_times_cannot_judge_times(gate, make):
    usual = make.timed(TIMES)
    assert gate(usual, make.report(usual["checks"])).code == 3


def test_no_baseline_is_said(gate, make):
    judged = gate(make.timed(TIMES))
    assert (judged.code, judged.verdict["has_baseline"]) == (0, False)
    assert "there is no baseline" in judged.out


def test_another_device_outranks_missing_rows_but_not_a_failed_check(gate, make):
    on_gpu = make.timed({"top_p": 1})
    for row in on_gpu["checks"] + on_gpu["measurements"]:
        row["device"] = "cuda"
    judged = gate(on_gpu, make.timed(TIMES))
    assert (judged.code, judged.findings) == (3, [("report", "")])
    assert "another device" in judged.out
    on_gpu["checks"][0]["status"] = "fail"
    assert gate(on_gpu, make.timed(TIMES)).code == 1


@pytest.mark.parametrize("key", ["size", "cpu", "gpu", "model", "threads"])
def test_another_environment_cannot_be_judged(gate, make, key):
    judged = gate(make.timed({"whiten": 9}, **{key: "a"}), make.timed(TIMES, **{key: "b"}))
    assert (judged.code, judged.findings) == (3, [("report", "")])
    assert key in judged.out


@pytest.mark.parametrize("change", [{"case": "other"}, {"dtype": "float16"}, {"bytes_moved": 2}])
def test_another_workload_cannot_be_judged(gate, make, change):
    new, old = make.timed(TIMES), make.timed(TIMES)
    old["measurements"][0]["bytes_moved"] = 1
    new["measurements"][0] |= change
    judged = gate(new, old)
    assert judged.code == 3
    assert "another workload" in judged.out


@pytest.mark.parametrize(("retired", "code"), [([], 1), (["whiten/many sizes/float32"], 0)])
def test_a_retired_case_is_not_missing(gate, make, retired, code):
    old = make.report([make.check(), make.check(id="old", case="many sizes", dtype="float32")])
    assert gate(make.report([make.check()], retired=retired), old).code == code


def test_a_check_that_is_now_only_noted_is_not_missing(gate, make):
    noted = make.check("entropy", status="skipped", reason="only noted", note="it returned 0")
    old = make.report([make.check(), make.check("entropy")])
    assert gate(make.report([make.check(), noted]), old).code == 0


def test_the_time_of_a_near_miss_is_no_baseline(gate, make):
    old = make.timed(TIMES)
    old["measurements"][0]["near_miss"] = True
    assert gate(make.timed(TIMES | {"whiten": 2.0}), old).code == 0
