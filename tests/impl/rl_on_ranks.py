"""One of four ranks of test_rl_on_ranks.py. It writes each scenario's failure, or null, as JSON."""

import copy
import json
import math
import sys
import threading
import time
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from causal_models import from_logits, lora, tiny, with_gradients
from lora_models import DORA, LAYERS, adapted
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.testing import assert_close

import torch_assay as ta

RANK, FOLDER = int(sys.argv[1]), Path(sys.argv[2])
dist.init_process_group(
    "gloo", f"file://{FOLDER}/store", timedelta(seconds=60), world_size=4, rank=RANK
)
SQUARE = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
LINE = init_device_mesh("cpu", (4,))


def collectives():
    return sum(g._get_sequence_number_for_group() for g in dist.distributed_c10d._world.pg_names)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def head(layout, vocabulary=301):
    torch.manual_seed(0)
    linear, hidden = nn.Linear(8, vocabulary).double(), torch.randn(4, 3, 8).double()
    labels, mask, heat = (
        torch.randint(vocabulary, (4, 3)),
        torch.rand(4, 3) < 0.7,
        torch.rand(4, 1) + 0.5,
    )

    def run(linear, hidden, rows, weight):
        hidden = hidden.detach().requires_grad_()
        options = {"mask": mask[rows], "temperature": heat[rows], "softcap": 2.0}
        stats = ta.token_stats_from_hidden(
            hidden, linear.weight, labels[rows], bias=linear.bias, **options
        )
        (stats[0] - stats[1] / 2).sum().mul(weight).backward()
        return [
            whole(each)
            for each in (*stats, hidden.grad / weight, linear.weight.grad, linear.bias.grad)
        ]

    expected = run(copy.deepcopy(linear), hidden, slice(None), 1)
    rows, replicas = slice(None), 1
    if layout in ("FSDP2", "HSDP"):
        fully_shard(linear, mesh=LINE if layout == "FSDP2" else SQUARE)
        rows, replicas = slice(RANK, RANK + 1), 4
        mine = hidden[rows]
    elif layout == "FSDP2 x tensor parallel":
        fully_shard(parallelize_module(linear, SQUARE["tp"], ColwiseParallel()), mesh=SQUARE["dp"])
        rows, replicas = slice(RANK // 2 * 2, RANK // 2 * 2 + 2), 2
        mine = DTensor.from_local(hidden[rows], SQUARE["tp"])
    elif layout == "sharded rows":
        for name, parameter in list(linear.named_parameters()):
            setattr(
                linear,
                name,
                nn.Parameter(distribute_tensor(parameter.data, SQUARE, [Replicate(), Shard(0)])),
            )
        mine = distribute_tensor(hidden, SQUARE, [Shard(0), Replicate()])
    else:
        parallelize_module(linear, LINE, ColwiseParallel())
        mine, before = DTensor.from_local(hidden, LINE), collectives()
        ta.token_stats_from_hidden(mine, linear.weight, labels)
        assert collectives() - before == 1
    found = run(linear, mine, rows, replicas)
    assert_close(found, [each[rows] for each in expected[:3]] + expected[3:])


def model(wrapper, adapter, tied=False):
    plain = tiny("gemma2", adapter, final_logit_softcapping=1.5, tie_word_embeddings=tied)
    ids = torch.randint(67, (4, 6))
    spread = copy.deepcopy(plain)
    expected = with_gradients(from_logits, plain, ids)
    if wrapper == "DDP":
        spread = nn.parallel.DistributedDataParallel(spread)
    else:
        inner = spread if adapter is None else spread.get_base_model()
        more = {"root": [], "head": [inner.lm_head], "group": [[inner.model.norm, inner.lm_head]]}
        for unit in (*inner.model.layers, *more[wrapper], spread):
            fully_shard(unit, mesh=LINE, reshard_after_forward=True)
    for _ in range(2):
        found = with_gradients(ta.token_stats_from_model, spread, ids[[RANK]])
        assert_close(
            found, [each[[RANK]] for each in expected[:2]] + expected[2:], rtol=1e-4, atol=1e-5
        )


def merge(model, **keywords):
    with ta.patch_lora_merge(model):
        model.merge_adapter(**keywords)


def unmerge(model):
    with ta.patch_lora_unmerge(model):
        model.unmerge_adapter()


def state(model):
    return [whole(parameter.detach()).clone() for parameter in model.parameters()]


def lora_cycle(layers, configs, mesh, by_layer=False):
    torch.manual_seed(0)
    plain = adapted(*(make() for make in layers), configs=configs).bfloat16()
    sharded, before = fully_shard(copy.deepcopy(plain), mesh=mesh), state(plain)
    merge(plain)
    count = collectives()
    if by_layer:
        with ta.patch_lora_merge(sharded):
            for layer in sharded.base_model.model:
                layer.merge()
    else:
        merge(sharded)
        assert collectives() - count == 1
    assert_close(state(sharded), state(plain), rtol=0, atol=0)
    sharded.unmerge_adapter() if by_layer else unmerge(sharded)
    assert_close(state(sharded), before, rtol=0, atol=0)


def lora_lets_other_threads_run():
    """Rank 1 joins only once another thread of rank 0 has run, while that rank waits for it."""
    sharded, sign = fully_shard(adapted(), mesh=LINE), FOLDER / "a thread ran"
    dist.barrier()
    if RANK == 0:
        threading.Timer(1, sign.touch).start()
    deadline = time.monotonic() + 30
    while RANK == 1 and not sign.exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    had_run = RANK != 1 or sign.exists()
    merge(sharded)
    assert had_run


def lora_after_other_collectives():
    """Gloo frees their tensors later, under the lock that a launch needs, and waits for the GIL."""
    sharded = fully_shard(adapted(), mesh=LINE)
    before = state(sharded)
    for _ in range(20):
        for change in (merge, unmerge):
            dist.all_reduce(torch.zeros(1), async_op=True)
            change(sharded)
    assert_close(state(sharded), before, rtol=0, atol=0)


def lora_refusals():
    sharded = fully_shard(adapted(), mesh=LINE)
    if RANK == 1:
        sharded.base_model.model[1].lora_B["a0"].weight.to_local().data.fill_(math.nan)
    with pytest.raises(ValueError, match="safe_merge"):
        merge(sharded, safe_merge=True)
    assert not any(layer.merged for layer in sharded.base_model.model)


def lora_while_gathered(by_layer, is_gathered_for_unmerge):
    plain = adapted()
    sharded = fully_shard(copy.deepcopy(plain), mesh=LINE)
    before = state(sharded)
    sharded.unshard()
    gathers, unshard = [], sharded.unshard
    sharded.unshard = lambda: gathers.append(unshard())
    for tuner in (plain.base_model, sharded.base_model):  # A PeftModel may reshard by itself.
        with ta.patch_lora_merge(tuner):
            [layer.merge() for layer in tuner.model] if by_layer else tuner.merge_adapter()
    assert len(gathers) == 1
    for ours, theirs in zip(sharded.parameters(), plain.parameters(), strict=True):
        assert type(ours) is nn.Parameter and torch.equal(ours, theirs)
    sharded.reshard()
    assert_close(state(sharded), state(plain), rtol=0, atol=0)
    if is_gathered_for_unmerge:
        sharded.unshard()
    [layer.unmerge() for layer in tuner.model] if by_layer else unmerge(tuner)
    sharded.reshard()
    assert_close(state(sharded), before, rtol=0, atol=0)


def lora_unloaded_after_a_pass(part):
    plain = adapted()
    sharded = fully_shard(copy.deepcopy(plain), mesh=LINE)
    sharded.unshard()
    for model in (plain, sharded):
        with ta.patch_lora_merge(part(model)):
            part(model).merge_and_unload()
    sharded.reshard()
    assert_close(state(sharded), state(plain), rtol=0, atol=0)


KINDS = [make for make, _ in list(LAYERS.values())[:4]] + [
    lambda: nn.Linear(259, 515),
    lambda: nn.Linear(5, 1),
]
LINEARS = KINDS[4:]
SCENARIOS = {
    **{
        f"a head under {layout}": partial(head, layout)
        for layout in (
            "FSDP2",
            "HSDP",
            "tensor parallel",
            "FSDP2 x tensor parallel",
            "sharded rows",
        )
    },
    "a head with an empty shard": partial(head, "tensor parallel", 3),
    **{
        f"a model under {wrapper}, {name}": partial(model, wrapper, adapter)
        for wrapper in ("DDP", "root", "head", "group")
        for name, adapter in (
            ("whole", None),
            ("LoRA", lora()),
            ("LoRA on its head", lora("lm_head")),
        )
    },
    "a tied model": partial(model, "root", None, True),
    "LoRA": partial(lora_cycle, KINDS, [{}, {}], LINE),
    "LoRA under HSDP": partial(lora_cycle, KINDS, [{}], SQUARE),
    "LoRA a layer at a time": partial(lora_cycle, KINDS, [{}], LINE, True),
    "LoRA with a bias": partial(lora_cycle, LINEARS, [{"lora_bias": True}], LINE),
    "DoRA": partial(lora_cycle, [*LINEARS, KINDS[3]], [DORA], LINE),
    **{
        f"LoRA while gathered, by layer {by_layer}, still gathered {still}": partial(
            lora_while_gathered, by_layer, still
        )
        for by_layer in (False, True)
        for still in (False, True)
    },
    "LoRA unloaded after a pass": partial(lora_unloaded_after_a_pass, lambda model: model),
    "LoRA unloaded within a gathered root": partial(
        lora_unloaded_after_a_pass, lambda model: model.base_model
    ),
    "LoRA lets other threads run": lora_lets_other_threads_run,
    "LoRA after other collectives": lora_after_other_collectives,
    "LoRA's refusals": lora_refusals,
}

failures = {}
for name, scenario in SCENARIOS.items():
    try:
        failures[name] = scenario()
    except BaseException:
        failures[name] = traceback.format_exc()
(FOLDER / f"{RANK}.json").write_text(json.dumps(failures))
dist.barrier()
dist.destroy_process_group()
