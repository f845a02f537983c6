"""A run that meets its deadline keeps what it found, lists what it did not, and never passes."""

import json

import pytest

pytestmark = pytest.mark.alone

LATE = ("skipped", "the deadline had passed")
# Enough for a worker to start on a busy machine. Only `endless` waits for it.
SECONDS = 20


@pytest.fixture(scope="module")
def slow(assay):
    return lambda *words: assay(*words, "--device=cpu", catalog="slow_catalog")


@pytest.fixture(scope="module")
def cut(slow):
    names = ("first", "endless", "last", "on_ranks")
    return slow("run", *names, "--ranks=2", "--rounds=2", "--processes=2", f"--deadline={SECONDS}")


def outcomes(run):
    return {check["utility"]: (check["status"], check["reason"]) for check in run.checks()}


def test_the_rest_is_skipped_and_the_run_exits_3(cut):
    assert outcomes(cut) == {"first": ("pass", ""), "endless": LATE, "last": LATE, "on_ranks": LATE}
    assert [row["utility"] for row in cut.measurements()] == ["first"]
    assert cut.checks(utility="on_ranks")[0]["ranks"] == 2
    assert (cut.code, cut.report["environment"]["deadline_passed"]) == (3, True)
    assert "Not finished: the deadline passed." in cut.out


def test_the_gate_passes_it_neither_as_the_report_nor_as_the_baseline(assay, cut, tmp_path):
    whole = cut.report | {"environment": cut.report["environment"] | {"deadline_passed": False}}
    waiver = {"match": "*", "reason": "anything", "expires": "2999-01-01"}
    policy = {"schema": "assay.policy/1", "waivers": [waiver]}
    for name, document in (("cut", cut.report), ("whole", whole), ("policy", policy)):
        (tmp_path / name).write_text(json.dumps(document))

    def gate(report, baseline):
        return assay("gate", tmp_path / report, baseline, f"--policy={tmp_path / 'policy'}")

    assert gate("whole", "--no-baseline").code == 0
    for run in (gate("cut", "--no-baseline"), gate("whole", f"--baseline={tmp_path / 'cut'}")):
        assert run.code == 3
        assert "stopped by --deadline" in run.out


def test_a_failure_before_the_deadline_still_exits_1(slow):
    run = slow("verify", "wrong", "endless", f"--deadline={SECONDS}")
    assert (run.code, outcomes(run)["wrong"][0], outcomes(run)["endless"]) == (1, "fail", LATE)


def test_a_deadline_during_start_up_still_lists_every_row(slow):
    candidate = "--candidate=endless=slow_catalog:forever"
    run = slow("verify", "endless", "on_ranks", candidate, "--deadline=0.01")
    assert run.code == 3
    assert [(check["status"], check["reason"]) for check in run.checks()] == [LATE] * 3


def test_a_run_that_finishes_in_time_is_whole(slow):
    run = slow("verify", "first", "--deadline=1000")
    assert run.code == 0
    assert "deadline_passed" not in run.report["environment"]


@pytest.mark.parametrize("value", ["0", "-5", "nan", "inf", "soon", ""])
def test_a_deadline_must_be_a_positive_number(slow, value):
    run = slow("verify", "first", "--deadline", value)
    assert run.code == 2
    assert "--deadline" in run.err
