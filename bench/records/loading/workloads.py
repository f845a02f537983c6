"""Timed loads: a bfloat16 Llama into float32, and many small tensors."""

import ctypes
import gc
import math
import mmap
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from assay_catalog import layouts
from assay_catalog.context import Context
from assay_catalog.record import ANY_WORLD, Call, Workload, returns
from assay_reference.exact import loading as exact

from . import models
from .checkpoints import SINGLE, save, written
from .job import BF16, F32, Job

_PAGE = 4096


@dataclass(frozen=True)
class _Llama:
    vocabulary: int
    width: int
    mlp: int
    layers: int

    def config(self) -> Any:
        return models.transformers().LlamaConfig(
            vocab_size=self.vocabulary,
            hidden_size=self.width,
            intermediate_size=self.mlp,
            num_hidden_layers=self.layers,
            num_attention_heads=8,
            num_key_value_heads=1,
        )

    @property
    def elements(self) -> int:
        attention = 2 * (self.width + self.width // 8)
        layer = attention + 3 * self.mlp + 2
        return self.width * (2 * self.vocabulary + self.layers * layer + 1)


_LLAMAS = {"small": _Llama(2048, 256, 704, 1), "full": _Llama(32_000, 2048, 5632, 9)}
_TENSORS = {"small": 40, "full": 2000}


@dataclass
class _RepeatedJob(Job):
    make: Callable[[], nn.Module]


def _job(name: str, make: Callable[[], Any], context: Context) -> Call:
    """Each tensor is another window on one random vector, which is cheap to make and to keep."""
    model = make()
    shapes = {key: parameter.shape for key, parameter in model.named_parameters()}
    draws = replace(context, key=name, variant=0, draws=0, device=torch.device("cpu"))
    pool = draws.normal([max(map(math.prod, shapes.values())) + len(shapes)], BF16, shared=True)
    right = {key: pool[i:][: s.numel()].view(s) for i, (key, s) in enumerate(shapes.items())}

    def write(folder: Path) -> None:
        save(folder / SINGLE, right)
        if hasattr(model.config, "save_pretrained"):
            (folder / "config.json").write_text(model.config.to_json_string())
        with open(folder / SINGLE, "rb") as file:
            os.fsync(file.fileno())  # Dirty pages cannot be evicted.

    folder = written(context, name, write)
    return Call(_RepeatedJob(model, folder, context.device.type, right, make))


def _llama_job(llama: _Llama, sharded: bool, context: Context) -> Call:
    def make() -> nn.Module:
        model = models.empty_from_config(llama.config())
        return layouts.FSDP2.apply(model, context) if sharded else model

    return _job(str(llama), make, context)


def _many_tensors(count: int) -> nn.Module:
    model = nn.ModuleList(nn.Module() for _ in range(count))
    for layer in model:
        layer.weight = nn.Parameter(torch.empty(8, 8, device="meta"))
    model.config = SimpleNamespace(tie_word_embeddings=False)  # type: ignore[assignment]
    return model


def _load(loader: Any, job: Job) -> None:
    """A peer may return a model of its own."""
    made = loader.load(job.model, job.path, job.device)
    job.model = job.model if made is None else made


def _load_and_compare(loader: Any, job: Job) -> dict[str, object]:
    _load(loader, job)
    return {"wrong": job.wrong()}


class _Traffic:
    """The timed drive, and running totals of what it has read and was asked to load."""

    def __init__(self) -> None:
        self._checkpoint_bytes = 0

    def load(self, loader: Any, job: Job) -> list[Tensor]:
        """Touches every page, since a lazy memory map has read nothing."""
        _load(loader, job)
        shards = [exact.local(parameter) for parameter in job.model.parameters()]
        for shard in shards:
            shard.view(-1)[:: _PAGE // shard.element_size()].sum()
        self._checkpoint_bytes += os.path.getsize(f"{job.path}/{SINGLE}")
        return shards

    def counters(self) -> dict[str, float]:
        """`rchar` misses memory maps, and `read_bytes` misses the page cache."""
        lines = (line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
        totals = {name: float(value) for name, value in lines if name in ("rchar", "read_bytes")}
        return totals | {"checkpoint_bytes": self._checkpoint_bytes}


def _reset(job: _RepeatedJob, cold: bool = False, new_bytes: int = 0) -> None:
    """`new_bytes` is given for a load that is large enough for the host's memory to matter."""
    job.model = job.make()
    if new_bytes:
        gc.collect()  # FSDP2 keeps the last model in a reference cycle.
    # A real load gets memory that the process has never touched, not the last model's.
    ctypes.CDLL(None).malloc_trim(0)
    if cold:
        _barrier()  # Pages that another rank still maps would stay.
        with open(f"{job.path}/{SINGLE}", "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if new_bytes and job.device == "cpu":
        _use_and_free(2 * new_bytes)
    if cold:
        _barrier()


def _use_and_free(size: int) -> None:
    """A virtual machine's host takes free memory back within seconds, and is slow to return it.

    Without this, a contender's time would depend on how much the one before it had just freed.
    """
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) as memory:
        with suppress(OSError):  # A kernel may have no huge pages.
            memory.madvise(mmap.MADV_HUGEPAGE)
        torch.frombuffer(memory, dtype=torch.uint8)[::_PAGE].fill_(1)


def _barrier() -> None:
    if dist.is_initialized():
        dist.barrier()


def _from_pretrained(model: nn.Module, path: str, device: str) -> nn.Module:
    """It cannot fill a sharded model, so its users load a whole one and shard that."""
    causal = models.transformers().AutoModelForCausalLM
    loaded, first = causal.from_pretrained(path, dtype=F32).to(device), next(model.parameters())
    return layouts.FSDP2.spread(loaded, first.device_mesh) if isinstance(first, DTensor) else loaded


def _distributed_checkpoint(model: nn.Module, path: str, device: str) -> None:
    import torch.distributed.checkpoint as dcp

    reader = dcp.HuggingFaceStorageReader(path, thread_count=torch.get_num_threads())
    with warnings.catch_warnings(action="ignore"):  # It warns of having no process group.
        dcp.load(model.to_empty(device=device).state_dict(), storage_reader=reader)


_PEERS: dict[str, Any] = {
    "from_pretrained": SimpleNamespace(load=_from_pretrained),
    "distributed_checkpoint": SimpleNamespace(load=_distributed_checkpoint),
}


def _workload(name: str, inputs: Callable[[Context], Call], **more: Any) -> Workload:
    traffic = _Traffic()
    return Workload(
        name,
        inputs,
        F32,
        drive=_load_and_compare,
        exact=returns({"wrong": []}),
        mutates=True,
        timed=traffic.load,
        counters=traffic.counters,
        **more,
    )


def _llama_workloads(size: str) -> Iterator[Workload]:
    llama = _LLAMAS[size]
    name = f"a {llama.elements * BF16.itemsize / 1e6:.0f} MB Llama"
    for sharded in (False, True):
        elements = llama.elements
        if sharded and dist.is_initialized():
            elements //= dist.get_world_size()
        new_bytes = elements * F32.itemsize
        for cache in ("warm", "cold"):
            yield _workload(
                f"{name}{' under FSDP2' * sharded}, {cache}",
                partial(_llama_job, llama, sharded),
                worlds=ANY_WORLD if sharded else None,
                mesh=layouts.FSDP2.mesh if sharded else None,
                reads=elements * BF16.itemsize,
                writes=new_bytes,
                new_bytes=new_bytes,
                uploads=elements * BF16.itemsize,
                reset=partial(_reset, cold=cache == "cold", new_bytes=new_bytes * (size == "full")),
                peers=_PEERS,
            )


def workloads(size: str, device: str) -> list[Workload]:
    def many(count: int) -> Workload:
        name = f"{count} small tensors"
        return _workload(name, partial(_job, name, partial(_many_tensors, count)), reset=_reset)

    return [*_llama_workloads(size), many(_TENSORS[size]), many(10 * _TENSORS[size])]
