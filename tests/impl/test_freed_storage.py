"""A tensor whose storage is freed, as FSDP leaves a parameter, is an error and not a crash."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torch_assay as ta

ALONE = SimpleNamespace(device=torch.device("cpu"), use_distributed=False)


def holding(tensor):
    module = nn.Module()
    module.register_buffer("state", tensor)
    return module


def save(model):
    arguments = SimpleNamespace(should_save=True)
    trainer = SimpleNamespace(deepspeed=None, args=arguments, model=model)
    ta.safe_save_model_for_hf_trainer(trainer, "unused")


def from_hidden(x, weight, bias, labels):
    return ta.token_stats_from_hidden(x, weight, labels, bias=bias)[0]


def clip(grad):
    model = nn.ParameterList([torch.ones(4, 8)])
    model[0].grad = grad
    ta.kai_zhang_clip_grad(model, 1)


def merge(weight, a):
    torch.ops.assay.lora_merge_(weight.detach(), torch.ones(16, 4), a, 1)


# Each function, and the kinds of its arguments.
CALLS = {
    "entropy_from_logits": (ta.entropy_from_logits, "x"),
    "in place": (lambda x: ta.entropy_from_logits(x, inplace_backward=True), "x"),
    "logprobs_from_logits": (ta.logprobs_from_logits, "x labels"),
    "token_stats": (lambda x, labels: ta.token_stats(x, labels)[0], "x labels"),
    "token_stats_from_hidden": (from_hidden, "x weight bias labels"),
    "category entropy": (lambda x: ta.get_category_distribution_entropy(1, x), "x"),
    "top_p_logits": (ta.top_p_logits, "x"),
}
WITHOUT_GRADIENT = {
    "category entropy of integers": (
        lambda x: ta.get_category_distribution_entropy(1, x),
        "labels",
    ),
    "topp 0": (lambda x: ta.top_p_logits(x, 0), "x"),
    "kai_zhang_clip_grad": (clip, "x"),
    "lora_merge_": (merge, "weight x"),
    "whiten": (ta.whiten, "x mask"),
    "get_global_statistics": (lambda *args: ta.get_global_statistics(ALONE, *args), "x mask"),
    "RunningMoments": (lambda x: ta.RunningMoments(ALONE).update(x), "x"),
    "clone_params": (lambda x: ta.clone_params(holding(torch.ones(1)), holding(x)), "x"),
    "to_cuda": (lambda x: ta.to_cuda({"x": x}), "x"),
    "safe_save_model_for_hf_trainer": (lambda x: save(holding(x)), "x"),
}


def each_argument(calls):
    return [
        pytest.param(function, kinds.split(), index, id=f"{name}, {kind}")
        for name, (function, kinds) in calls.items()
        for index, kind in enumerate(kinds.split())
    ]


def arguments(kinds):
    made = {
        "x": torch.full((4, 8), 0.125, requires_grad=True) * 1,
        "weight": torch.ones(16, 8, requires_grad=True),
        "bias": torch.ones(16, requires_grad=True),
        "labels": torch.arange(4),
        "mask": torch.ones(4, 8, dtype=torch.bool),
    }
    return [made[kind] for kind in kinds]


def refused():
    return pytest.raises(RuntimeError, match=r"needs \d+ bytes of storage .* it was freed")


@pytest.mark.usefixtures("version")
@pytest.mark.parametrize("share", [0, 0.75])
@pytest.mark.parametrize(("function", "kinds", "index"), each_argument(CALLS | WITHOUT_GRADIENT))
def test_a_freed_argument_is_refused(function, kinds, index, share):
    given = arguments(kinds)
    given[index].untyped_storage().resize_(int(given[index].nbytes * share))
    with refused(), torch.autocast("cpu", enabled=bool(share)):
        function(*given)


@pytest.mark.parametrize(("function", "kinds", "index"), each_argument(CALLS))
def test_so_is_one_that_is_freed_before_the_backward_pass(function, kinds, index):
    given = arguments(kinds)
    loss = function(*given).sum()
    given[index].untyped_storage().resize_(0)
    with refused():
        loss.backward()


def test_so_are_a_freed_shard_and_a_freed_tensor_to_reduce(tmp_path):
    from torch.distributed.tensor import DTensor, Shard

    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        local = torch.ones(4, 8)
        logits = DTensor.from_local(local, dist.init_device_mesh("cpu", (1,)), [Shard(1)])
        local.untyped_storage().resize_(0)
        with refused():
            ta.entropy_from_logits(logits)
        with refused():
            ta.reduce_mean(local)
    finally:
        dist.destroy_process_group()


def test_a_view_of_what_is_left_still_works():
    logits = torch.zeros(4, 8)
    first = logits[:1]
    logits.untyped_storage().resize_(first.nbytes)
    torch.testing.assert_close(ta.entropy_from_logits(first), torch.tensor([8.0]).log())
