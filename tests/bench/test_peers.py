import runpy
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from assay_catalog.record import Instead
from assay_records import peers
from assay_records.cuts import AllTies
from assay_records.peer_adapters import top_p_renorm
from assay_worker import selection
from assay_worker.compiled import Unchunked, compile_each_shape

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(scope="module")
def run(assay):
    """Its rows are long enough for FlashInfer to take `top_p` as a share of their sum."""
    options = ["--device=cpu", "--shape=4x3000", "--dtype=float32", "--case=*4x3000*", "--rounds=2"]
    utilities = ["logprobs_from_logits", "top_p_logits", "patch_lora_merge"]
    return assay("run", *utilities, "--peers", *options, catalog="peer_catalog")


def outcomes(run, peer):
    return {row["case"]: row["reason"] or row["status"] for row in run.checks(contender=peer)}


def test_peers_are_verified_then_timed_and_absent_ones_are_skipped(run):
    assert run.code == 0
    plain = {"case": "4x3000, backward"}
    has_trl = all(map(find_spec, ["trl", "datasets", "pandas"]))
    assert run.statuses(contender="peer:cross_entropy", **plain) == {"pass"}
    assert run.statuses(contender="peer:trl", **plain) == {"pass" if has_trl else "skipped"}
    assert run.statuses(contender="peer:TopPLogitsWarper", case="4x3000, flat") == {"pass"}
    assert run.statuses(contender="peer:addmm_") == {"pass"}
    assert set(outcomes(run, "peer:quack").values()) == {"the peer needs a GPU"}
    passed = {row["id"] for row in run.checks(status="pass")}
    assert {row["id"] for row in run.measurements()} == passed


def test_a_peer_that_overwrites_the_logits_is_timed_in_place_with_no_copy_charged(run):
    found = outcomes(run, "peer:liger")
    assert "writes its gradient over the logits" in found.pop("4x3000, backward")
    assert found == {"4x3000": "pass", "4x3000, in place, backward": "pass"}
    # `tuned` is checked again after its last timed call, on the logits that they share.
    timed = {row["contender"]: row for row in run.measurements(case="4x3000, in place, backward")}
    assert set(timed) == {"tuned", "aten", "peer:liger"}
    assert timed["tuned"]["peak_bytes"] < 4 * 3000 * 4


def test_flashinfer_is_timed_on_the_forward_pass_alone(run):
    assert outcomes(run, "peer:flashinfer") == {
        "4x3000, flat": "pass",
        "4x3000, flat, backward": "the peer has no backward pass",
    }


@pytest.fixture
def flashinfer(monkeypatch):
    monkeypatch.setattr(peers, "PEERS", dict(peers.PEERS))  # The fixture changes it.
    return SimpleNamespace(**runpy.run_path(str(FIXTURES / "peer_catalog.py")))


def probabilities(vocabulary, dtype, total):
    draws = torch.rand(3, vocabulary, generator=torch.Generator().manual_seed(0)) ** 2
    return (draws * (total / draws.sum(-1, keepdim=True))).to(dtype)


def passes(result, rows):
    """With a workload's leeway, and the relative part of the original's tolerance."""
    record = selection.records(["top_p_logits"])[0]
    judged = record.workloads("small", "cpu")[0].leeway(result, rows)
    found, exact = judged if isinstance(judged, Instead) else (judged, record.exact(rows))
    tolerance = record.tolerances[rows.dtype].relative
    return torch.allclose(found.double(), exact.value, rtol=tolerance, atol=0)


@pytest.mark.parametrize("total", [0.5, 0.99, 3])
@pytest.mark.parametrize("vocabulary", [2047, 2048, 50_257])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_flashinfer_is_given_the_same_cut(flashinfer, dtype, vocabulary, total):
    rows = probabilities(vocabulary, dtype, total)
    assert passes(top_p_renorm(flashinfer, rows), rows)


def test_the_leeway_at_the_cut_excuses_ties_and_nothing_else(flashinfer):
    rows = (probabilities(4096, torch.float32, 0.99) * 2**16).round() / 2**16
    right = flashinfer.top_p_renorm_probs(rows, 0.9 / rows.sum(-1))
    assert passes(AllTies(right), rows)
    assert not passes(right, rows)  # As a candidate would return it.

    # In the row whose ties best make up for the lost mass.
    lacks_the_largest, row = right.clone(), (rows * (right > 0)).sum(-1).argmax()
    lacks_the_largest[row, rows[row].argmax()] = 0
    for wrong in (
        flashinfer.top_p_renorm_probs(rows, 0.88 / rows.sum(-1)),
        flashinfer.top_p_renorm_probs(rows, 0.92 / rows.sum(-1)),
        lacks_the_largest / lacks_the_largest.sum(-1, keepdim=True),
        right * 1.001,
        right * torch.nan,
    ):
        assert not passes(AllTies(wrong), rows)


@pytest.mark.parametrize(
    ("capability", "extra"), [((8, 0), []), ((9, 0), ["liger_scaled_fallback"])]
)
def test_peers_with_entropy_join_both_workloads_from_hidden_states(monkeypatch, capability, extra):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(peers, "find_spec", lambda name: None if name == "cutlass" else name)
    (record,) = selection.records(["token_stats_from_hidden"])
    both, alone = (
        {name: skip for name, _, skip in peers.contenders(record.utility, case, "cuda")}
        for case in record.workloads("full", "cuda")[:2]
    )
    assert list(both) == ["trl", "liger_scaled", *extra]
    assert list(alone) == [*both, "liger", "cut_cross_entropy"]
    skipped = {name for name, skip in alone.items() if skip}
    assert skipped == ({"liger_scaled"} if extra else set())


def test_every_shape_of_a_sweep_is_compiled_without_a_loop(monkeypatch):
    def entropy(logits, chunk_size=1):
        return torch.cat([chunk.exp().sum(-1) for chunk in logits.split(chunk_size)])

    exponentials = []

    def backend(graph, inputs):
        exponentials.append(sum(node.target == "exp" for node in graph.graph.nodes))
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    originals = Unchunked(SimpleNamespace(entropy_from_logits=entropy))
    with torch._dynamo.config.patch(recompile_limit=8, accumulated_recompile_limit=256):
        for rows in range(2, 14):
            compiled = compile_each_shape(originals.entropy_from_logits)
            assert compiled(torch.zeros(rows, 3)).tolist() == [3] * rows
    assert exponentials == [1] * 12
