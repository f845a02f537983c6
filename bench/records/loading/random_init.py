"""Loading with no checkpoint."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from assay_catalog import layouts
from assay_catalog.context import Context
from assay_catalog.record import ANY_WORLD, Case, Divergence
from assay_reference.exact import loading as exact

from . import models
from .job import Job, case, logged_warnings
from .sharded import REPLICAS, under

_UNINITIALISED = "the original leaves uninitialised memory"


def _job(make: Callable[[Context], nn.Module], context: Context) -> Job:
    model = make(context)
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    return Job(model, None, context.device.type, buffers)


def _llama(context: Context, tied: bool = False) -> nn.Module:
    return models.empty_from_config(models.small_config("llama", tied))


def _pretrained_llama(context: Context) -> nn.Module:
    causal = models.transformers().AutoModelForCausalLM
    return causal.from_pretrained(models.saved(context, "llama"))


def _is_initialised(parameter: Tensor) -> bool:
    """Each model here starts with matrices of small, varied values, and vectors within 1."""
    values = exact.local(parameter)
    if values.is_meta or values.dtype != torch.float32:
        return False
    if values.dim() == 1:
        return bool((values.abs() <= 1).all())
    return values.numel() < 2 or bool(0.005 < values.std() < 0.1)


def _initialise(loader: Any, job: Job, seed: int = 0) -> dict[str, object]:
    gpus = [] if job.device == "cpu" else [torch.accelerator.current_device_index()]
    with torch.random.fork_rng(gpus, device_type=job.device), logged_warnings():
        torch.manual_seed(seed)
        loader.load(job.model, None, job.device)
    return {
        "not initialised": [n for n, p in job.model.named_parameters() if not _is_initialised(p)],
        "changed buffers": job.wrong(),
        **exact.structure(job.model),
    }


def _initialised(job: Job) -> dict[str, object]:
    return {"not initialised": [], "changed buffers": [], **exact.structure(job.model)}


def _compare_ranks(seed_by_rank: bool, loader: Any, job: Job) -> dict[str, object]:
    # On a GPU, a process's first draw into a DTensor copies rank 0's generator to every rank, and
    # no later one does. With that behind it, the outcome is the same whatever ran before.
    with logged_warnings():
        job.model.get_input_embeddings().weight.detach().normal_()
    result = _initialise(loader, job, dist.get_rank() if seed_by_rank else 0)
    mine = []
    for matrix in (p for p in job.model.parameters() if p.dim() == 2):
        places = exact.shard_like(torch.arange(matrix.numel()).view(matrix.shape), matrix)
        mine.append((places.tolist(), exact.local(matrix).tolist()))
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, mine)
    pairs = [pair for ranks in zip(*everyone, strict=True) for pair in combinations(ranks, 2)]
    return result | {
        "equal replicas": all(a[1] == b[1] for a, b in pairs if a[0] == b[0]),
        # By their first rows, because uneven shards of one stream differ only in length.
        "independent shards": all(a[1][0] != b[1][0] for a, b in pairs if a[0] != b[0]),
    }


def _agreed(job: Job) -> dict[str, object]:
    return _initialised(job) | {"equal replicas": True, "independent shards": True}


def cases() -> Iterator[Case]:
    def alone(name: str, make: Callable[[Context], nn.Module], fault: str | None = None) -> Case:
        job = partial(_job, make)
        return case(f"random {name}", job, fault, drive=_initialise, exact=_initialised)

    def with_buffer(context: Context) -> nn.Module:
        model = _llama(context)
        model.register_buffer("custom", torch.arange(5.0))
        return model

    yield alone("Llama", _llama)
    yield alone("Llama with tied embeddings", partial(_llama, tied=True))
    yield alone("Llama with a custom buffer", with_buffer, _UNINITIALISED)
    yield alone("Llama that was made on the CPU", _pretrained_llama, _UNINITIALISED)
    yield alone("Linear", lambda _: nn.Linear(256, 8, device="meta"), _UNINITIALISED)

    llama = partial(_job, _llama)
    one_seed = Divergence("on a CPU mesh the original gives shards the same draws", devices=["cpu"])
    own_seeds = Divergence("the original gives replicas other weights if the ranks' seeds differ")
    for layout, seed_by_rank, worlds in (
        (layouts.FSDP2, False, ANY_WORLD[1:]),
        (layouts.HSDP, True, (4,)),
        (REPLICAS, True, ANY_WORLD[1:]),
    ):
        yield under(
            layout,
            f"random Llama with {'a seed a rank' if seed_by_rank else 'one seed'}",
            llama,
            divergence=own_seeds if seed_by_rank else one_seed,
            drive=partial(_compare_ranks, seed_by_rank),
            exact=_agreed,
            worlds=worlds,
        )
