"""The harness catches wrong contenders, and survives those that do not return."""

import subprocess

import pytest

UTILITY = "entropy_from_logits"
BATCH = ["--device=cpu", "--case=batch/float32"]

CAUGHT = {
    "zeros": "is 0, expected",
    "nan": "nan, expected",
    "wrong_dtype": "got Tensor float64 [2, 3], expected Tensor float32 [2, 3]",
    "wrong_shape": "got Tensor float32 [2, 3, 1]",
    "raises": "raises KeyError ('no such tile')",
    "one_element_off": "result[1, 2] is",
    "unwritten": "nan, expected",
    "changes_input": "changed its input args[0]",
    "cached": "new values at the same address",
    "reuses_output": "overwrote the result of its first",
    "segfaults": f"rank 0 crashed in {UTILITY}/batch/float32: Segmentation fault",
    "exits": "exit code 0",
    "hangs": "rank 0 hung for 3 s",
}


@pytest.fixture(scope="module")
def field(assay, candidates):
    options = candidates(UTILITY, "entropies.py", [*CAUGHT, "right"])
    return assay("verify", UTILITY, *BATCH, "--timeout=3", *options)


@pytest.mark.parametrize(("name", "reason"), CAUGHT.items())
def test_a_faulty_kernel_fails_with_its_cause(field, name, reason):
    (check,) = field.checks(contender=f"candidate:entropies.py:{name}")
    assert check["status"] == "fail"
    assert reason in check["reason"]


def test_the_other_results_are_kept_and_the_run_exits_1(field):
    assert field.code == 1
    for contender in ("tuned", "aten", "candidate:entropies.py:right"):
        assert field.statuses(contender=contender) == {"pass"}


def test_the_printed_command_repeats_a_failure(assay, candidates):
    options = candidates(UTILITY, "entropies.py", ["zeros"])
    case = "--case=0, 0, -inf/float32"
    first = assay("verify", UTILITY, case, "--device=cpu", *options, ASSAY_PROGRAM=assay.program)
    (check,) = first.checks(status="fail")
    assert f"repeat: {check['repeat']}" in first.out
    again = subprocess.run(check["repeat"], shell=True, capture_output=True, text=True)
    assert again.returncode == 1
    assert check["reason"] in again.stdout


def test_a_wrong_contender_has_no_time(assay, candidates):
    options = candidates(UTILITY, "entropies.py", ["zeros", "right_at_first"])
    run = assay("run", UTILITY, "--device=cpu", "--case=16x151936", "--rounds=3", *options)
    assert {row["contender"] for row in run.measurements()} == {"tuned", "aten"}
    (check,) = run.checks(contender="candidate:entropies.py:right_at_first")
    assert check["reason"].startswith("while it was timed")


def test_a_candidate_with_nothing_to_run_is_an_error(assay, candidates):
    options = candidates(UTILITY, "entropies.py", ["zeros"])
    run = assay("verify", UTILITY, "--case=as bfloat16", *options)
    assert run.code == 2
    assert "can run none of the selected cases" in run.err
