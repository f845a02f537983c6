"""Loading onto a mesh. Each local shard must have the bits that distribute_tensor gives it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Replicate, Shard, distribute_tensor

from assay_catalog import layouts
from assay_catalog.context import Context
from assay_catalog.layouts import Layout
from assay_catalog.record import ANY_WORLD, Case

from .checkpoints import one_file, several_files
from .job import BF16, Job, case, toy_job
from .keys import without

LAYOUTS = (layouts.FSDP2, layouts.HSDP, layouts.TENSOR_PARALLEL, layouts.FSDP2_TENSOR_PARALLEL)


def fault_under(layout: Layout) -> str | None:
    strided = layout is layouts.FSDP2_TENSOR_PARALLEL
    return "the original does not know _StridedShard" if strided else None


def placed(name: str, *placements: Placement) -> Layout:
    """Gives every matrix these placements, on a line of ranks or on a square of four."""

    def spread(model: nn.Module, mesh: DeviceMesh) -> nn.Module:
        for module in model.modules():
            for key, whole in list(module.named_parameters(recurse=False)):
                if whole.dim() == 2:
                    shard = distribute_tensor(whole, mesh, placements, src_data_rank=None)
                    module.register_parameter(key, nn.Parameter(shard, whole.requires_grad))
        return model

    if len(placements) == 1:
        return Layout(name, ANY_WORLD, layouts.FSDP2.axes, spread)
    return Layout(name, (4,), layouts.FSDP2_TENSOR_PARALLEL.axes, spread)


REPLICAS = placed("Replicate", Replicate())


def sharded_buffer(model: nn.Module, name: str, context: Context) -> None:
    mesh = layouts.device_mesh(context.device.type, dp=context.world)
    whole = model.get_buffer(name)
    model._buffers[name] = distribute_tensor(whole, mesh, [Shard(0)], src_data_rank=None)


def under(
    layout: Layout, name: str, job: Callable[[Context], Job], fault: str | None = None, **more: Any
) -> Case:
    def spread(context: Context) -> Job:
        made = job(context)
        layout.apply(made.model, context)
        return made

    more = {"worlds": layout.worlds, "mesh": layout.mesh, **more}
    return case(f"{name} under {layout.name}", spread, fault or fault_under(layout), **more)


def _with_sharded_buffer(name: str, context: Context) -> Job:
    job = toy_job(context)
    sharded_buffer(job.model, name, context)
    return job


def cases() -> Iterator[Case]:
    by_hand = (
        REPLICAS,
        placed("Shard(1)", Shard(1)),
        placed("Shard(0) twice", Shard(0), Shard(0)),
        placed("Shard(1) and Shard(0)", Shard(1), Shard(0)),
    )
    indexed = partial(toy_job, write=several_files(), stored=BF16)
    for layout in (*LAYOUTS, *by_hand):
        yield under(layout, "uneven and empty shards", indexed)
    pickled = partial(toy_job, write=one_file("pytorch_model.bin"), stored=torch.float16)
    for layout in (layouts.FSDP2, layouts.FSDP2_TENSOR_PARALLEL):
        yield under(layout, "a .bin file", pickled)
    yield under(
        layouts.FSDP2,
        "a missing bias",
        without("q_proj.bias"),
        "the original initialises the loaded weight again too",
    )
    on_ranks = partial(case, worlds=ANY_WORLD, mesh=layouts.FSDP2.mesh)
    yield on_ranks("a DTensor buffer", partial(_with_sharded_buffer, "scale"))
    yield on_ranks(
        "a DTensor buffer that is not persistent",
        partial(_with_sharded_buffer, "table"),
        "the original makes it persistent",
    )
