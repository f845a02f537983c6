"""The harness and the library on a device other than the CPU: the one in tests/rehearsal."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PATH = os.pathsep.join([str(ROOT / "build/rehearsal"), str(Path(__file__).parent / "fixtures")])

PLANTED = {
    "host_read": "crashed in host_read/only: Segmentation fault",
    "cpu_input": "Expected all tensors to be on the same device",
    "wrong_stream": "written late on the current stream",
    "late_result": "left work running on another thread or stream",
    "staging_reused": "off by",
    "unwritten": "is nan",
}
SOUND = ["right", "side_stream", "staging", "tf32"]
PEER_FAULTS = ["peer_faults", "peer_faults_when_timed"]


@pytest.fixture(scope="module")
def toys(assay):
    def run(*arguments, mebibytes=64):
        return assay(
            *arguments,
            PYTHONPATH=PATH,
            catalog="device_catalog",
            ASSAY_REHEARSAL_MIB=mebibytes,
            ASSAY_PROGRAM=ROOT / "scripts/rehearse",
        )

    return run


@pytest.fixture(scope="module")
def planted(toys):
    names = [*PLANTED, *SOUND, *PEER_FAULTS, "timed", "local_rank"]
    return toys("run", *names, "--rounds=2", "--ranks=2", "--share-gpu", "--no-shrink")


@pytest.mark.parametrize("utility", PLANTED)
def test_a_planted_fault_is_caught(planted, utility):
    (check,) = planted.checks(utility=utility)
    assert check["status"] == "fail"
    assert PLANTED[utility] in check["reason"]


@pytest.mark.parametrize("utility", SOUND)
def test_its_sound_twin_passes(planted, utility):
    assert planted.statuses(utility=utility) == {"pass"}


def test_launches_and_waits_are_counted_on_a_device(toys):
    plain, *_, waits = (
        row["counts"] for row in toys("run", "timed", "waits", "--rounds=1").measurements()
    )
    assert plain["synchronisations"] == 0 < waits["synchronisations"]
    assert 0 < plain["launches"] < waits["launches"]


LAUNCHES = """
import json, torch, torch_assay

def launches(vocabulary, frozen=False):
    hidden = torch.ones(2, 8, dtype=torch.bfloat16).to("rehearsal").requires_grad_()
    weight = torch.ones(vocabulary, 8, dtype=torch.bfloat16).to("rehearsal")
    labels, found = torch.ones(2, dtype=torch.long).to("rehearsal"), []
    weight.requires_grad_(not frozen)
    forward = lambda: found.extend(torch_assay.token_stats_from_hidden(hidden, weight, labels))
    backward = lambda: found[0].sum().backward()
    return [torch.rehearsal.count(work)[0] for work in (forward, backward)]

print(json.dumps([launches(n * 32768, frozen) for frozen in (False, True) for n in (2, 4, 8)]))
"""


def printed_by(program):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([PATH, str(ROOT / "build/site")])}
    return json.loads(subprocess.check_output([sys.executable, "-c", program], env=environment))


def test_a_part_from_hidden_states_costs_its_products_and_one_launch():
    two, four, eight, *frozen = printed_by(LAUNCHES)
    # Joining the parts costs the same again for each doubling, which this difference leaves out.
    forward, backward = ((c - 2 * b + a) / 2 for a, b, c in zip(two, four, eight, strict=True))
    assert (forward, backward) == (1 + 1, 3 + 1)
    assert len({backward for _, backward in frozen}) == 1


WIDENING = """
import itertools, json, torch, torch_assay

def error(accumulates, dtype, result, rows, softcap):
    torch.backends.cuda.matmul.allow_fp16_accumulation = accumulates
    inputs = torch.randn(rows, 8).to(dtype), torch.randn(50, 8).to(dtype), torch.arange(rows)
    found = []
    for device in ("rehearsal", "cpu"):
        hidden, *rest = (each.to(device) for each in inputs)
        logprobs, _ = torch_assay.token_stats_from_hidden(
            hidden.requires_grad_(), *rest, dtype=result, softcap=softcap
        )
        found += [torch.autograd.grad(logprobs.sum(), hidden)[0].cpu().double()]
    return ((found[0] - found[1]).norm() / found[1].norm()).item() / torch.finfo(dtype).eps

torch.manual_seed(0)
choices = (False, True), (torch.half, torch.float), (None, torch.double), (1, 3), (None, 5.0)
print(json.dumps([error(*each) for each in itertools.product(*choices)]))
"""


def test_from_hidden_states_only_products_that_cuda_has_are_asked_for():
    assert all(error < 4 for error in printed_by(WIDENING))


@pytest.mark.parametrize("utility", PEER_FAULTS)
def test_a_peers_illegal_access_fails_only_that_peer(planted, utility):
    statuses = {check["contender"]: check["status"] for check in planted.checks(utility=utility)}
    assert statuses == {"tuned": "pass", "peer:faulty": "fail", "peer:sound": "pass"}
    assert "illegal" in planted.checks(utility=utility, contender="peer:faulty")[0]["reason"]
    timed = {row["contender"] for row in planted.measurements(utility=utility)}
    assert timed == {"tuned", "peer:sound"}


def test_ranks_that_share_a_device_are_each_told_its_index(planted):
    (check,) = planted.checks(utility="local_rank")
    assert (check["status"], check["ranks"], check["shared_gpu"]) == ("pass", 2, True)


def test_a_row_has_the_calls_time_the_kernels_and_the_devices_memory(planted):
    (row,) = planted.measurements(utility="timed", case="in memory")
    assert len(row["seconds"]) == len(row["kernel_seconds"]) == 2
    assert min(row["seconds"]) >= 0.01, "the host sleeps that long before it launches"
    assert min(row["kernel_seconds"]) < min(row["seconds"])
    assert row["device_peak_bytes"] >= row["output_bytes"] == 16
    assert "(kernels " in planted.out


def test_the_link_gives_the_floor_of_an_upload(planted):
    floors = {row["case"]: row["floor_seconds"] for row in planted.measurements(utility="timed")}
    # No link carries a tebibyte in a second, and no memory needs one for a mebibyte.
    assert floors["in memory"] < 1 < floors["uploaded"]


def test_the_command_of_a_failure_repeats_it(assay, planted):
    (check,) = planted.checks(utility="wrong_stream")
    environment = assay.environment()
    run = subprocess.run(shlex.split(check["repeat"]), env=environment, capture_output=True)
    assert (run.returncode, b"written late" in run.stdout) == (1, True)


def test_exact_results_too_large_to_keep_still_judge_every_call(toys):
    run = toys("run", "large*", "--rounds=1", mebibytes=90)
    assert run.statuses(utility="large") == {"pass"}
    assert run.measurements(utility="large")
    assert "with new values" in run.checks(utility="large_wrong_second_call")[0]["reason"]
    assert "while it was timed" in run.checks(utility="large_wrong_when_timed")[0]["reason"]


def test_a_rehearsal_never_says_cuda_nor_meets_a_policys_coverage(assay, toys, tmp_path):
    run = toys("verify", "right")
    rows = json.dumps([run.report["checks"], run.report["environment"]["device"]])
    assert "rehearsal" in rows
    assert "cuda" not in rows
    (tmp_path / "report").write_text(json.dumps(run.report))
    for wanted in ({}, {"device": "cuda"}, {"device": "cpu"}):
        policy = {"schema": "assay.policy/1", "coverage": [{"match": "right"} | wanted]}
        (tmp_path / "policy").write_text(json.dumps(policy))
        gate = assay("gate", tmp_path / "report", "--no-baseline", "--policy", tmp_path / "policy")
        assert (gate.code, "it passed only on rehearsal" in gate.out) == (1, True)


def test_it_does_not_pass_for_a_gpu(toys):
    run = toys("verify", "right", "--device=cuda")
    assert (run.code, "--device cuda needs a GPU" in run.err) == (2, True)
