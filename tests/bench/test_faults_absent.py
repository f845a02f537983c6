"""Right candidates pass every case of their utility, however they are written."""

import pytest

from assay_records import RECORDS

RIGHT = [
    ("entropy_from_logits", "right_logits.py", "plain_float32"),
    ("entropy_from_logits", "right_logits.py", "float64_on_a_pool"),
    ("entropy_from_logits", "right_logits.py", "online"),
    ("logprobs_from_logits", "right_logits.py", "logprobs_in_float32"),
    ("logprobs_from_logits", "right_logits.py", "logprobs_by_logsumexp"),
    ("top_p_logits", "right_sampling.py", "by_an_ascending_sort"),
    ("top_p_logits", "right_sampling.py", "by_a_search_for_the_cut"),
    ("whiten", "right_stats.py", "whiten_in_two_passes"),
    ("get_global_statistics", "right_stats.py", "statistics_in_chunks"),
    ("reduce_mean", "right_stats.py", "mean_of_a_gather"),
    ("kai_zhang_clip_grad", "right_grads.py", "by_gathering"),
    ("patch_lora_merge", "right_lora.py", "merge_in_float64"),
]
FAIR_SKIPS = ("the candidate lacks", "only assay promises", "the case does not")


@pytest.fixture(scope="module")
def field(assay, candidates):
    options = [candidates(utility, f"kernels/{file}", [name])[0] for utility, file, name in RIGHT]
    utilities = {utility for utility, _, _ in RIGHT}
    # The largest sizes would take most of the time, and are left to scripts/blind_trial.py.
    names = {case.name for r in RECORDS if r.utility in utilities for case in r.cases}
    options += [f"--case={name}" for name in names if not name.startswith("described sizes")]
    options += ["--device=cpu", "--ranks=2", "--no-shrink", "--seed=1"]
    return assay("verify", *utilities, *options)


@pytest.mark.parametrize(("utility", "file", "name"), RIGHT)
def test_it_passes(field, utility, file, name):
    checks = field.checks(utility=utility, contender=f"candidate:{file}:{name}")
    assert len(checks) == len(field.checks(utility=utility, contender="tuned"))
    assert [(check["case"], check["reason"]) for check in checks if check["status"] == "fail"] == []
    skipped = [check["reason"] for check in checks if check["status"] == "skipped"]
    skipped = [reason for reason in skipped if not reason.endswith("is only noted")]
    assert all(reason.startswith(FAIR_SKIPS) for reason in skipped)


def test_the_run_exits_0(field):
    assert field.code == 0


def test_what_only_assay_promises_is_checked_for_assay_alone(field):
    checks = field.checks(utility="whiten", case="one collective")
    assert {check["contender"]: check["status"] for check in checks} == {
        "tuned": "diverges",
        "aten": "diverges",
        "candidate:right_stats.py:whiten_in_two_passes": "skipped",
    }
