"""Where the originals are wrong on a GPU and right on the CPU, or the other way round."""

import pytest
import torch.distributed as dist

from assay_worker import selection


def diverges(utility, name, device):
    (record,) = selection.records([utility])
    (case,) = (case for case in record.cases if case.name == name)
    return device in case.divergence.devices


@pytest.mark.parametrize(
    ("device", "backend", "raises"),
    [("cuda", "nccl", True), ("cuda", "gloo", False), ("cpu", "nccl", False)],
)
def test_only_nccl_refuses_a_transposed_tensor(monkeypatch, device, backend, raises):
    """On NCCL, the harness also asks about the CPU, which the golden is from."""
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_backend", lambda: backend)
    assert diverges("reduce_mean", "transposed", device) == raises


@pytest.mark.parametrize(
    ("utility", "name", "devices"),
    [
        ("WeightLoader", "random Llama with one seed under FSDP2", ["cpu"]),
        ("WeightLoader", "random Llama with a seed a rank under HSDP", ["cpu", "cuda"]),
        ("WeightLoader", "random Llama with a seed a rank under Replicate", ["cpu", "cuda"]),
        ("top_p_logits", "many calls", ["cuda"]),
    ],
)
def test_a_divergence_is_declared_on_just_its_devices(utility, name, devices):
    assert [device for device in ("cpu", "cuda") if diverges(utility, name, device)] == devices
