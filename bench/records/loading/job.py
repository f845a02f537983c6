"""One load, and how its outcome is observed."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from assay_catalog.context import Context
from assay_catalog.record import Call, Case, Divergence
from assay_reference.exact import loading as exact

from .checkpoints import Writer, one_file, written
from .models import Toy, emptied

F32, BF16 = torch.float32, torch.bfloat16


@dataclass
class Job:
    """An object, so that its path, which differs between runs, stays out of a golden's digest."""

    model: Any
    folder: Path | None
    device: str
    right: dict[str, Tensor]
    """Whole tensors, by the names that they must have in the loaded model."""

    @property
    def path(self) -> str | None:
        return None if self.folder is None else str(self.folder)

    def wrong(self, dtype: torch.dtype = F32) -> list[str]:
        """Names and not values, since what a faulty loader leaves differs from run to run."""
        return exact.wrong_states(self.model, self.right, self.device, dtype)


def toy_job(
    context: Context,
    write: Writer | None = None,
    *,
    make: Callable[[], nn.Module] = Toy,
    stored: torch.dtype = F32,
) -> Job:
    """An empty model, and a checkpoint of random values for it that all ranks share."""
    model = make()
    for state in {id(state): state for state in model.state_dict(keep_vars=True).values()}.values():
        values = context.normal(state.shape, torch.float64, std=9, shared=True).cpu()
        state.data = values.to(stored if state.is_floating_point() else state.dtype)
    tensors, name = model.state_dict(), f"{context.key} {context.variant}"
    folder = written(context, name, lambda folder: (write or one_file())(folder, tensors))
    return Job(emptied(make()), folder, context.device.type, exact.states(model))


@contextmanager
def logged_warnings() -> Iterator[list[str]]:
    """Collects what is logged as a warning or worse, and keeps it off the terminal."""
    messages: list[str] = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())  # type: ignore[method-assign]
    with mock.patch.object(logging.getLogger(), "handlers", [handler]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "DTensor random operators")
        yield messages


def load(loader: Any, job: Job, warns_of: Sequence[str] = (), **keywords: Any) -> dict[str, object]:
    with logged_warnings() as messages:
        returned = loader.load(job.model, job.path, job.device, **keywords)
    return {
        "returned": returned,
        "wrong": job.wrong(keywords.get("dtype", F32)),
        "warned of": [key for key in warns_of if any(key in message for message in messages)],
        **exact.structure(job.model),
    }


def loaded(job: Job, warns_of: Sequence[str] = (), **keywords: Any) -> dict[str, object]:
    right = {"returned": None, "wrong": [], "warned of": list(warns_of)}
    return {**right, **exact.structure(job.model)}


def _as_if_warned(result: dict[str, object], job: Job, warns_of: Sequence[str]) -> object:
    """The warnings are assay's own."""
    return result | {"warned of": list(warns_of)}


def case(
    name: str,
    job: Callable[[Context], Job],
    fault: str | None = None,
    keywords: dict[str, Any] | None = None,
    **more: Any,
) -> Case:
    """A load that must succeed, unless `more` says otherwise. `fault` is the original's."""
    more = {"drive": load, "exact": loaded, "divergence": fault and Divergence(fault), **more}
    if keywords and "warns_of" in keywords:
        more["leeway"] = _as_if_warned
    return Case(name, lambda context: Call(job(context), **(keywords or {})), mutates=True, **more)
