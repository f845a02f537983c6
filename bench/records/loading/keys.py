"""Keys that are missing, unexpected or tied."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import nn

from assay_catalog.context import Context
from assay_catalog.record import Case

from .checkpoints import edited
from .job import Job, case, toy_job
from .models import INITIAL, Toy

_QUIET = "the original does not warn of missing and unexpected keys"
_UNTIED = "the original unties all but the embeddings, and leaves the copy uninitialised"


def without(*keys: str) -> Callable[[Context], Job]:
    """A missing parameter gets the model's own initialisation, and a buffer keeps its value."""

    def inputs(context: Context) -> Job:
        job = toy_job(context, edited(dict.fromkeys(keys)))
        buffers = dict(Toy().named_buffers())
        for key in keys:
            job.right[key] = buffers.get(key, torch.full_like(job.right[key], INITIAL))
        return job

    return inputs


def _tied() -> nn.Module:
    model = Toy()
    model.v_proj = nn.Linear(5, 7)
    model.v_proj.weight = model.q_proj.weight
    return model


def _without_config() -> nn.Module:
    return nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5))


def cases() -> Iterator[Case]:
    extra = partial(toy_job, write=edited({"extra.weight": torch.ones(3)}))
    yield case("an unexpected key", extra)
    yield case("a warning of an unexpected key", extra, _QUIET, {"warns_of": ["extra.weight"]})
    yield case(
        "a stale copy of a derived buffer",
        partial(toy_job, write=edited({"table": torch.zeros(7)})),
        "the original loads a stored copy of a buffer that the model derives",
    )
    yield case("a missing module", without("q_proj.weight", "q_proj.bias"))
    yield case("a missing buffer", without("scale"))
    yield case(
        "a warning of a missing key",
        without("embed.weight"),
        _QUIET,
        {"warns_of": ["embed.weight"]},
    )
    yield case(
        "a missing bias",
        without("q_proj.bias"),
        "the original initialises the loaded weight again too",
        {"warns_of": ["q_proj.bias"]},
    )
    yield case(
        "a missing parameter of the root", without("gain"), "the original leaves it uninitialised"
    )
    for name, dropped in {"first": "v_proj.weight", "second": "q_proj.weight"}.items():
        job = partial(toy_job, write=edited({dropped: None}), make=_tied)
        yield case(f"tied parameters saved under their {name} name", job, _UNTIED)
    yield case(
        "a module without a config",
        partial(toy_job, make=_without_config),
        "the original needs a config",
    )
