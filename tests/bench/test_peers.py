from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace

import torch

from assay_catalog.compiled import Unchunked, compile_each_shape


def test_peers_are_verified_then_timed_and_absent_ones_are_skipped(assay):
    options = ["--device=cpu", "--shape=4x1000", "--dtype=float32", "--case=4x1000*", "--rounds=1"]
    run = assay("run", "logprobs_from_logits", "top_p_logits", "--peers", *options)
    assert run.code == 0
    assert run.statuses(contender="peer:cross_entropy") == {"pass"}
    assert run.statuses(contender="peer:trl") == {"pass" if find_spec("trl") else "skipped"}
    assert "pass" in run.statuses(contender="peer:TopPLogitsWarper")
    assert {row["reason"] for row in run.checks(contender="peer:liger")} == {"the peer needs a GPU"}
    passed = {row["id"] for row in run.checks(status="pass")}
    assert {row["id"] for row in run.measurements()} == passed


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
