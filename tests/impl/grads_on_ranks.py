"""One of four ranks of test_grads_on_ranks.py. It writes what each scenario gave, as JSON."""

import copy
import json
import math
import sys
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from transformers import LlamaConfig, LlamaForCausalLM

import torch_assay
from torch_assay import kai_zhang_clip_grad

RANK, FOLDER = int(sys.argv[1]), Path(sys.argv[2])
dist.init_process_group(
    "gloo", f"file://{FOLDER}/store", timedelta(seconds=60), world_size=4, rank=RANK
)
MESH = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
STAGE, REPLICA = MESH.get_coordinate()


def collectives():
    return sum(g._get_sequence_number_for_group() for g in dist.distributed_c10d._world.pg_names)


def local_grads(model):
    grads = [p.grad for p in model.parameters() if p.grad is not None]
    return [grad.to_local() if isinstance(grad, DTensor) else grad for grad in grads]


def clip(model, right=None, **keywords):
    before, count = [grad.clone() for grad in local_grads(model)], collectives()
    try:
        norm = kai_zhang_clip_grad(model, 0.01, **keywords)
    except ValueError as error:
        return {"error": str(error), "unchanged": all(map(torch.equal, local_grads(model), before))}
    for grad, old in zip(local_grads(model), before, strict=True):
        if math.isfinite(norm) and norm > 0.01:
            torch.testing.assert_close(grad, (old.double() * 0.01 / norm).to(old.dtype))
    return {"norm": norm, "right": right, "collectives": collectives() - count}


def whole():
    """A model, a batch, and the norm of its mean loss's gradient on one process."""
    torch.manual_seed(0)
    model, batch = nn.Sequential(*(nn.Linear(7, 7) for _ in range(4))), torch.randn(8, 7)
    twin = copy.deepcopy(model)
    twin(batch).square().mean().backward()
    return model, batch, math.hypot(*(p.grad.double().norm() for p in twin.parameters()))


def pipeline(sharded=False, renumbered=False, **keywords):
    model, batch, right = whole()
    part = model[2 * STAGE : 2 * STAGE + 2]
    part = nn.Sequential(*part) if renumbered else part
    if sharded:
        fully_shard(part, mesh=MESH["dp"])
        batch = batch.chunk(2)[REPLICA]
    stage = pipelining.PipelineStage(part, STAGE, 2, torch.device("cpu"), group=MESH.get_group(0))
    schedule = pipelining.ScheduleGPipe(stage, 2, loss_fn=lambda out, _: out.square().mean())
    schedule.step(batch) if STAGE == 0 else schedule.step(target=batch)
    return clip(part, right, **keywords)


def fsdp1(strategy, use_orig_params, ignore=False):
    model, batch, right = whole()
    more = {"device_mesh": MESH} if strategy == ShardingStrategy.HYBRID_SHARD else {}
    wrap = partial(
        FullyShardedDataParallel,
        device_id=torch.device("cpu"),
        sharding_strategy=strategy,
        use_orig_params=use_orig_params,
        ignored_modules=[model[3]] if ignore else None,
        **more,
    )
    model[1] = wrap(model[1])
    wrapped = wrap(model)
    wrapped(batch if ignore else batch.chunk(4)[RANK]).square().mean().backward()
    return clip(wrapped, right)


def holding(**grads):
    model = nn.ParameterDict()
    for name, grad in grads.items():
        grad = torch.tensor(grad, dtype=torch.float32) if isinstance(grad, list) else grad
        model[name] = nn.Parameter(torch.zeros(1) if grad is None else torch.empty_like(grad))
        model[name].grad = grad
    return model


def drawn(seed, dtype=torch.float32, shape=(300, 200)):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def experts(values, declare=False, **keywords):
    line = MESH._flatten("all")
    dense = distribute_tensor(torch.tensor([3.0, 4.0]), line, [Shard(0)], src_data_rank=None)
    model = holding(dense=dense, expert=[values[RANK]])
    return clip(model, 13, **({"per_rank": [model["expert"]]} if declare else {}), **keywords)


def sharded_experts():
    grad = distribute_tensor(drawn(STAGE), MESH["dp"], [Shard(0)], src_data_rank=None)
    model = holding(expert=grad)
    return clip(model, math.hypot(*(drawn(s).double().norm() for s in (0, 1))), per_rank=model)


def last_bits(dtype, scale=1.0):
    grad = drawn(0, dtype) * scale
    grad[0, 0] *= 1000
    for _ in range(RANK):
        grad = grad.nextafter(grad.new_tensor(math.inf))
    return clip(holding(a=grad.T.contiguous().T if RANK % 2 else grad))


def partial_stages():
    terms = DTensor.from_local(torch.tensor([1.5 + STAGE / 2]), MESH["dp"], [Partial()])
    return clip(holding(**{f"stage{STAGE}": terms} | ({"more": terms * 0} if STAGE else {})), 5)


def wrapped_on_one_rank():
    model = holding(a=[3, 4])
    return clip(torch.compile(nn.Sequential(model)) if RANK else nn.Sequential(model), 5)


def one_element_moves(dtype, step):
    grad = torch.zeros(300, 256, dtype=dtype)
    grad.view(-1)[5 + RANK * step] = 1
    return clip(holding(expert=grad))


def copies_by_other_paths():
    grad = drawn(0, shape=(301, 203))
    forms = [grad, grad.T.contiguous().T, grad.double(), grad]
    torch_assay.enable_tuned_kernels(RANK != 3)
    try:
        return clip(holding(a=forms[RANK]), grad.double().norm().item())
    finally:
        torch_assay.enable_tuned_kernels(True)


def tied_by_hand():
    end = ["embedding", "head"][STAGE]
    model = holding(**{end: [3, 4], "layer": [0, 12][STAGE : STAGE + 1]})
    return clip(model, 13, tied={"words": model[end]}, pipeline_stage=STAGE)


def tied_in_transformers(reduced):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "vocab_size": 2}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, tie_word_embeddings=True, **sizes))
    weight = model.lm_head.weight
    weight.grad = torch.full((2, 8), 3.0 if reduced else 3.0 + STAGE)
    setattr(*[(model, "lm_head"), (model.model, "embed_tokens")][STAGE], None)
    return clip(model, 12 if reduced else 20, pipeline_stage=STAGE)


SCENARIOS = {
    "tied by hand": tied_by_hand,
    "tied in transformers": partial(tied_in_transformers, True),
    "tied in transformers, but trained apart": partial(tied_in_transformers, False),
    "copies by other paths": copies_by_other_paths,
    "undeclared experts with one element": partial(one_element_moves, torch.float32, 1),
    "undeclared experts with one row": partial(one_element_moves, torch.bfloat16, 256),
    "pipeline": pipeline,
    "pipeline x FSDP2": partial(pipeline, sharded=True),
    "declared stages": partial(pipeline, renumbered=True, pipeline_stage=STAGE),
    "declared stages x FSDP2": partial(pipeline, True, True, pipeline_stage=STAGE),
    "undeclared stages": partial(pipeline, True, True),
    **{
        f"FSDP1 {strategy} {original}": partial(fsdp1, ShardingStrategy[strategy], original)
        for strategy in ("FULL_SHARD", "SHARD_GRAD_OP", "HYBRID_SHARD", "NO_SHARD")
        for original in (False, True)
    },
    "FSDP1 with an ignored module": partial(fsdp1, ShardingStrategy.FULL_SHARD, True, True),
    "declared experts": partial(experts, [0, 12, 0, 0], True),
    "declared experts with copies": partial(experts, [0, 12] * 2, True, per_rank_group=MESH["dp"]),
    "declared sharded experts": sharded_experts,
    "named experts": lambda: clip(holding(dense=[3, 4], **{f"e{RANK}": [6]}), 13),
    "partial stages": partial_stages,
    "wrapped on one rank": wrapped_on_one_rank,
    "None on some ranks": lambda: clip(
        holding(a=[3] if RANK else None, b=[4] if RANK < 2 else None), 5
    ),
    "None on all ranks": lambda: clip(holding(a=None), 0),
    "undeclared experts": partial(experts, [0, 12, 0, 0]),
    "undeclared experts of one norm": lambda: clip(
        holding(dense=drawn(9, torch.bfloat16), expert=drawn(RANK, torch.bfloat16))
    ),
    "undeclared small experts": lambda: clip(
        holding(dense=drawn(9), expert=drawn(RANK, shape=[9]))
    ),
    "undeclared experts beside bfloat16": lambda: clip(
        holding(dense=drawn(9, torch.bfloat16), expert=drawn(0) * (1 + RANK / 100))
    ),
    "undeclared experts beside bfloat16 and a None": lambda: clip(
        holding(
            a=[1] if RANK else None,
            dense=drawn(9, torch.bfloat16),
            expert=drawn(0) * (1 + RANK / 100),
        )
    ),
    "copies of two widths": lambda: clip(
        holding(a=torch.tensor([3.0]).to(torch.bfloat16 if RANK else torch.float32), b=[4]), 5
    ),
    "undeclared experts and a None": lambda: clip(holding(a=[1] if RANK else None, expert=[RANK])),
    **{f"last bits of {d}": partial(last_bits, d) for d in (torch.float32, torch.bfloat16)},
    "last bits of subnormals": partial(last_bits, torch.float16, 1e-7),
    "last bits of noise": lambda: clip(holding(a=drawn(0), key_bias=drawn(RANK) * 1e-7)),
    "a NaN": lambda: clip(holding(a=[RANK], b=[math.nan if RANK == 2 else 1])),
    "an infinity": lambda: clip(holding(a=[RANK], **{f"b{RANK}": [math.inf if RANK == 2 else 1]})),
}

results = {}
for name, scenario in SCENARIOS.items():
    try:
        results[name] = scenario()
    except Exception:
        results[name] = {"crash": traceback.format_exc()}
(FOLDER / f"{RANK}.json").write_text(json.dumps(results))
dist.barrier()
dist.destroy_process_group()
