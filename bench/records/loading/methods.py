"""WeightLoader's underscore methods, which its users call and override."""

import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import distribute_tensor

from assay_catalog import layouts
from assay_catalog.context import Context
from assay_catalog.record import ANY_WORLD, Case, returns
from assay_reference.exact import loading as exact

from .checkpoints import SHARDS, SINGLE, one_file, several_files
from .job import Job, case, logged_warnings, toy_job
from .models import INITIAL, Toy
from .sharded import sharded_buffer


def _files(loader: Any, job: Job) -> list[str]:
    return [os.path.relpath(file, job.path) for file in loader._get_state_dict_files(job.path)]


def _iterate(file: str, loader: Any, job: Job) -> dict[str, torch.Tensor]:
    pairs = loader._iterate_state_dict(f"{job.path}/{file}")
    return dict(sorted([next(pairs), *pairs]))


def _stored(job: Job) -> dict[str, torch.Tensor]:
    return {key: job.right[key].detach() for key in sorted(job.model.state_dict())}


def _load_pretrained(loader: Any, job: Job) -> list[object]:
    return [loader._load_pretrained(job.model, job.path, job.device), job.wrong()]


def _init_random(loader: Any, job: Job) -> list[object]:
    job.right = {name: torch.full(p.shape, INITIAL) for name, p in job.model.named_parameters()}
    return [loader._init_random(job.model, job.device), job.wrong()]


def _with_weights(context: Context) -> Job:
    """The model already holds `right`, so that a change to anything else shows."""
    job = toy_job(context)
    job.model = Toy().to(context.device)
    job.model.load_state_dict(_stored(job))
    return job


def _under_fsdp(context: Context) -> Job:
    job = _with_weights(context)
    layouts.FSDP2.apply(job.model, context)
    return job


def _dispatch_parameters(loader: Any, job: Job) -> list[object]:
    returned = None
    for name, _ in job.model.named_parameters():
        job.right[name] = (job.right[name].detach() + 1).bfloat16()
        returned = loader._dispatch_parameter(job.model, name, job.right[name])
    return [returned, job.wrong()]


def _dispatch_buffer(loader: Any, job: Job) -> list[object]:
    scale = job.right["scale"] = torch.arange(5.0, dtype=torch.float64)
    return [loader._dispatch_buffer(job.model, "scale", scale, distribute_tensor), job.wrong()]


def _sharded_scale(context: Context) -> Job:
    job = _with_weights(context)
    sharded_buffer(job.model, "scale", context)
    return job


def _init_parameter(name: str, loader: Any, job: Job) -> list[object]:
    job.right[name] = torch.full_like(job.right[name], INITIAL)
    with logged_warnings():
        return [loader._init_parameter(job.model, name), job.wrong()]


def _post_process(loader: Any, job: Job) -> list[object]:
    job.right |= {"scale": torch.arange(5.0), "embed.weight": torch.full((17, 16), INITIAL)}
    buffers, before = {"scale": job.right["scale"]}, exact.structure(job.model)
    with logged_warnings():
        returned = loader._post_process(job.model, buffers, {"embed.weight"}, distribute_tensor)
    return [returned, job.wrong(), exact.structure(job.model) == before]


def cases() -> Iterator[Case]:
    done = partial(case, exact=returns([None, []]))
    on_ranks = partial(done, worlds=ANY_WORLD, mesh=layouts.FSDP2.mesh)
    yield case("_get_state_dict_files", toy_job, drive=_files, exact=returns([SINGLE]))
    yield case(
        "_get_state_dict_files with an index",
        partial(toy_job, write=several_files()),
        drive=_files,
        exact=returns(list(SHARDS)),
    )
    yield case(
        "_get_state_dict_files with no weights",
        partial(toy_job, write=lambda *_: None),
        drive=_files,
        raises=FileNotFoundError,
    )
    for file in (SINGLE, "model.pt"):
        job = partial(toy_job, write=one_file(file), stored=torch.bfloat16)
        drive = partial(_iterate, file)
        yield case(f"_iterate_state_dict of {file}", job, drive=drive, exact=_stored)
    yield done("_load_pretrained", toy_job, drive=_load_pretrained)
    yield done("_init_random", toy_job, drive=_init_random)
    yield done("_dispatch_parameter", _with_weights, drive=_dispatch_parameters)
    yield on_ranks("_dispatch_parameter under FSDP2", _under_fsdp, drive=_dispatch_parameters)
    yield case(
        "_dispatch_parameter of an unknown name",
        _with_weights,
        drive=lambda loader, job: loader._dispatch_parameter(job.model, "nope", torch.ones(1)),
        raises=KeyError,
    )
    yield done("_dispatch_buffer", _with_weights, drive=_dispatch_buffer)
    yield on_ranks("_dispatch_buffer of a DTensor", _sharded_scale, drive=_dispatch_buffer)
    yield done("_init_parameter", _with_weights, drive=partial(_init_parameter, "embed.weight"))
    yield done(
        "_init_parameter of a bias",
        _with_weights,
        "the original initialises the loaded weight again too",
        drive=partial(_init_parameter, "q_proj.bias"),
    )
    yield case("_post_process", _with_weights, drive=_post_process, exact=returns([None, [], True]))
