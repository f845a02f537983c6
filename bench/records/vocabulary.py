"""Turns cases of whole logits into cases of logits that are sharded over the vocabulary."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map

from assay_catalog import series
from assay_catalog.context import Context
from assay_catalog.description import Description
from assay_catalog.layouts import FSDP2_TENSOR_PARALLEL, TENSOR_PARALLEL, Layout, device_mesh
from assay_catalog.record import TWO_OR_MORE, Call, Case, Function, returns

_PROMISE = "logits may be a DTensor"


def _spread(layout: Layout, logits: Tensor) -> Any:
    """Differentiably, so that the gradient comes back whole."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    axes = layout.axes(dist.get_world_size())
    mesh = device_mesh(logits.device.type, **axes)
    whole = DTensor.from_local(logits, mesh, [Replicate()] * mesh.ndim)
    return whole.redistribute(mesh, [Shard(-1 if axis == "tp" else 0) for axis in axes])


def _on_shards(layout: Layout, utility: Function, logits: Tensor, *args: Any, **more: Any) -> Any:
    results = utility(_spread(layout, logits), *args, **more)
    return tree_map(lambda result: result.full_tensor(), results)


def _sharded(case: Case, layout: Layout) -> Case:
    def inputs(context: Context) -> Call:
        return case.inputs(replace(context, rank=0))

    return replace(
        case,
        name=f"{case.name}, {layout.name}",
        inputs=inputs,
        drive=lambda f, *args, **more: case.drive(partial(_on_shards, layout, f), *args, **more),
        additions=[*case.additions, "logits as a DTensor"],
        promise=_PROMISE,
        worlds=layout.worlds,
        mesh=layout.mesh,
        replicated=lambda result: result,
    )


def _count_collectives(case: Case, utility: Function, *args: Any) -> list[int]:
    """Of the forward and of the backward pass."""
    counts = []

    def counted(logits: Tensor, *rest: Any) -> Any:
        shards = _spread(TENSOR_PARALLEL, logits.detach()).requires_grad_()
        count = shards.device_mesh.get_group()._get_sequence_number_for_group
        before = count()
        results = utility(shards, *rest)
        between = count()
        first = results[0] if isinstance(results, tuple) else results
        torch.autograd.grad(first.sum(), shards)
        counts.extend([between - before, count() - between])
        return utility(logits, *rest)

    case.drive(counted, *args)
    return counts


def described(description: Description) -> list[Case]:
    layout = TENSOR_PARALLEL
    fields: dict[str, Any] = {"promise": _PROMISE, "worlds": (2, 3, 4), "mesh": layout.mesh}
    return series.cases(description, f", {layout.name}", partial(_sharded, layout=layout), **fields)


def cases(whole: Sequence[Case]) -> Iterator[Case]:
    """The first is also run with its rows sharded, and with its collectives counted."""
    yield from (_sharded(case, TENSOR_PARALLEL) for case in whole)
    yield _sharded(whole[0], FSDP2_TENSOR_PARALLEL)
    yield replace(
        _sharded(whole[0], TENSOR_PARALLEL),
        name="one collective",
        drive=partial(_count_collectives, whole[0]),
        exact=returns([1, 0]),
        worlds=TWO_OR_MORE,
    )
