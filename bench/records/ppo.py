"""The record for a whole training step: that of examples/ppo.py."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from assay_catalog.context import Context
from assay_catalog.layouts import FSDP2
from assay_catalog.record import (
    TWO_OR_MORE,
    Bound,
    Call,
    Case,
    Function,
    Record,
    Tolerance,
    Workload,
)
from assay_reference.exact import ppo as exact
from assay_reference.originals import FILE_OF
from assay_reference.stand_ins import without_pinning

from .loading import models
from .loading.checkpoints import written
from .loading.pretrained import download

# The adapters start at zero, so only the second step merges anything.
_CHECKED_STEPS = 2


def _example() -> Any:
    """Imported on first use, because that takes seconds."""
    return importlib.import_module("torch_assay.examples.ppo")


@cache
def _meter() -> Any:
    return _example().Meter()


@dataclass
class _Job:
    folder: str
    device: torch.device
    rank: int
    tokens: Tensor
    """Of every checked step and every rank."""
    trainers: dict[Function, Any] = field(default_factory=dict)
    """Those of the contenders that are being timed."""


def _job(checkpoint: Callable[[Context], Path], context: Context) -> Call:
    folder, example = str(checkpoint(context)), _example()
    vocabulary = models.transformers().AutoConfig.from_pretrained(folder).vocab_size
    shape = (_CHECKED_STEPS, context.world, example.BATCH, example.PROMPT + example.RESPONSE)
    # Cubes favour the low ids, which earn rewards.
    tokens = (context.uniform(shape, torch.float64, shared=True) ** 3 * vocabulary).long()
    return Call(_Job(folder, context.device, context.rank, tokens))


def _tiny(context: Context) -> Path:
    def write(folder: Path) -> None:
        config = models.small_config("gpt2", tied=True)
        config.update({"vocab_size": 501, "n_positions": 32, "use_cache": True})
        models.save_random(config, replace(context, key="ppo", variant=0), folder)

    return written(context, "ppo", write)


def _bind(utilities: Any) -> Function:
    return lambda job: _example().Trainer(utilities, job.folder, job.device.type, _meter())


def _bind_originals(originals: Any) -> Function:
    def start(job: _Job) -> Any:
        utilities = SimpleNamespace(**{name: getattr(originals, name) for name in FILE_OF})
        utilities.WeightLoader = without_pinning(utilities.WeightLoader)
        return _bind(utilities)(job)

    return start


def _first_steps(start: Function, job: _Job) -> list[dict[str, float]]:
    trainer = start(job)
    steps = [trainer.step(tokens.cpu()) for tokens in job.tokens[:, job.rank]]
    return [{key: float(step[key]) for key in ("loss", "norm")} for step in steps]


def _exact(job: _Job) -> Any:
    causal = models.transformers().AutoModelForCausalLM
    model = causal.from_pretrained(job.folder, dtype=torch.float32)
    model = _example().seed_adapters(_example().add_adapters(model)).eval().to(job.device)
    return exact.steps(model, job.tokens, _example().RESPONSE, job.rank)


def _next_step(start: Function, job: _Job) -> None:
    """The harness's warm-up call loads the model, and each later call trains it further."""
    if start not in job.trainers:
        job.trainers[start] = start(job)
    job.trainers[start].step(job.tokens[0, job.rank].cpu())


def _on_model(name: str) -> list[Case]:
    def lack() -> str | None:
        kind = models.transformers().AutoConfig.from_pretrained(download(name)).model_type
        return None if kind == "gpt2" else f"the example trains a GPT-2, and this is a {kind}"

    return [_workload(name, lambda context: download(name), needs=lack)]


def _workload(name: str, checkpoint: Callable[[Context], Path], **more: Any) -> Workload:
    return Workload(
        name,
        partial(_job, checkpoint),
        torch.float32,
        drive=_first_steps,
        timed=_next_step,
        counters=lambda: {"utility_seconds": sum(_meter().seconds.values())},
        worlds=TWO_OR_MORE,
        mesh=FSDP2.mesh,
        replicated=lambda steps: [step["norm"] for step in steps],
        **more,
    )


RECORDS = [
    Record(
        utility="ppo_step",
        family="examples",
        summary="A step of examples/ppo.py, with every utility that it uses",
        cases=[],
        exact=_exact,
        # The model's own float32 arithmetic sets it, not the utilities'.
        bound=Bound(terms=1024),
        tolerances={torch.float32: Tolerance(1e-4, 1e-3)},
        workloads=lambda size, device: [_workload("a tiny GPT-2", _tiny)],
        on_model=_on_model,
        bind=_bind,
        bind_original=_bind_originals,
    )
]
