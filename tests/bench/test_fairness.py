"""One bound for candidates and peers: near misses, notes, and inputs saved from retired cases."""

import pytest
import torch

from assay_worker.candidates.saved import Saved, Stored

CANDIDATE = "candidate:wrong_logits.py:sums_in_the_input_dtype"


@pytest.fixture(scope="module")
def near(assay, candidates):
    options = candidates(
        "entropy_from_logits", "kernels/wrong_logits.py", [CANDIDATE.split(":")[2]]
    )
    options += ["--shape=64x97", "--case=64x97", "--device=cpu", "--rounds=5", "--no-shrink"]
    return assay("run", "entropy_from_logits", *options)


def test_a_near_miss_fails_but_is_timed_and_marked(near):
    (check,), (timed,) = near.checks(contender=CANDIDATE), near.measurements(contender=CANDIDATE)
    assert (near.code, check["status"], check["near_miss"]) == (1, "fail", True)
    assert timed["near_miss"]


def test_a_near_miss_has_no_rank(near):
    ranking = near.out[near.out.index("of tuned") : near.out.index("FAIL")]
    (line,) = (line for line in ranking.splitlines() if CANDIDATE in line)
    assert line.split(CANDIDATE)[0].strip() == "near miss"


def test_what_a_candidate_does_with_an_invalid_label_is_only_noted(assay, candidates):
    options = candidates("logprobs_from_logits", "kernels/right_logits.py", ["clamps_labels"])
    run = assay("verify", "logprobs_from_logits", "--device=cpu", "--case=*label*", *options)
    noted = [check for check in run.checks() if "note" in check]
    assert run.code == 0
    assert {(check["contender"], check["status"]) for check in noted} == {
        ("candidate:right_logits.py:clamps_labels", "skipped")
    }
    assert all(check["note"] in run.out for check in noted[:5])


def test_an_input_that_was_saved_from_a_retired_case_replays(assay, tmp_path):
    draws = torch.Generator().manual_seed(0)
    shapes = {"hidden": (1, 3, 4), "weight": (5, 4), "upstream": (2, 1, 3)}
    tensors = {name: torch.randn(shape, generator=draws) for name, shape in shapes.items()}
    tensors["labels"] = torch.tensor([[0, 4, 2]])
    stored = {name: Stored((tensor,)) for name, tensor in tensors.items()}
    file = str(tmp_path / "saved.safetensors")
    Saved("token_stats_from_hidden", "many rows, backward/float32", stored).write(file, "")
    run = assay("verify", "--device=cpu", "--replay", file)
    assert run.statuses(contender="tuned") == {"pass"}
