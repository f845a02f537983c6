"""The ways to spread a model over ranks. They fit any module with Llama's names."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from .context import Context
from .record import ANY_WORLD

Axes = Callable[[int], dict[str, int]]
"""The names and sizes of a mesh's dimensions, at a world size."""

_COLUMNS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
_ROWS = ("o_proj", "down_proj")


@cache
def device_mesh(device_type: str, **axes: int) -> DeviceMesh:
    """Cached, because each new mesh makes process groups that are never freed."""
    return init_device_mesh(device_type, tuple(axes.values()), mesh_dim_names=tuple(axes))


def _replicate(model: nn.Module, mesh: DeviceMesh) -> nn.Module:
    return nn.parallel.DistributedDataParallel(model, process_group=mesh.get_group())


def _shard(model: nn.Module, mesh: DeviceMesh) -> nn.Module:
    from torch.distributed.fsdp import fully_shard

    for name, module in list(model.named_modules()):
        if fnmatchcase(name.rpartition(".")[0], "*layers"):
            fully_shard(module, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return model


def _split(model: nn.Module, mesh: DeviceMesh) -> nn.Module:
    from torch.distributed.tensor import parallel

    plan: dict[str, parallel.ParallelStyle] = {}
    for name, _ in model.named_modules():
        if (leaf := name.rpartition(".")[2]) in _COLUMNS:
            plan[name] = parallel.ColwiseParallel()
        elif leaf in _ROWS:
            plan[name] = parallel.RowwiseParallel()
    return parallel.parallelize_module(model, mesh, plan, src_data_rank=None)


def _split_and_shard(model: nn.Module, mesh: DeviceMesh) -> nn.Module:
    return _shard(_split(model, mesh["tp"]), mesh["dp"])


@dataclass(frozen=True)
class Layout:
    name: str
    worlds: Container[int]
    """The world sizes that it fits, as a case's `worlds=`."""
    axes: Axes
    spread: Callable[[nn.Module, DeviceMesh], nn.Module]

    def mesh(self, world: int) -> str:
        """As a case's `mesh=`."""
        return " x ".join(f"{name}={size}" for name, size in self.axes(world).items())

    def apply(self, model: nn.Module, context: Context) -> nn.Module:
        """Spreads a model that is the same on every rank. Only DDP returns another module."""
        return self.spread(model, device_mesh(context.device.type, **self.axes(context.world)))

    def data_rank(self, context: Context) -> int:
        """Ranks that split the same tensors must be given the same batch."""
        return context.rank // self.axes(context.world).get("tp", 1)


DDP = Layout("DDP", ANY_WORLD, lambda world: {"dp": world}, _replicate)
FSDP2 = Layout("FSDP2", ANY_WORLD, lambda world: {"dp": world}, _shard)
HSDP = Layout("HSDP", (4,), lambda world: {"replicate": 2, "shard": 2}, _shard)
TENSOR_PARALLEL = Layout("tensor parallel", (1, 2, 3, 4), lambda world: {"tp": world}, _split)
FSDP2_TENSOR_PARALLEL = Layout(
    "FSDP2 with tensor parallel", (4,), lambda world: {"dp": 2, "tp": 2}, _split_and_shard
)
LAYOUTS = (DDP, FSDP2, HSDP, TENSOR_PARALLEL, FSDP2_TENSOR_PARALLEL)


def small_llama(context: Context) -> Any:
    """The same on every rank. Its heads divide among 1 to 4 ranks, and its vocabulary does not."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=37,
        hidden_size=24,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=12,
        use_cache=False,
    )
    model = LlamaForCausalLM(config).to(context.device)
    with torch.no_grad():
        for parameter in model.parameters():
            mean = 1.0 if parameter.dim() == 1 else 0.0
            parameter.copy_(context.normal(parameter.shape, std=0.2, mean=mean, shared=True))
    return model
