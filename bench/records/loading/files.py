"""Which files of a folder are loaded, in which formats and dtypes."""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from assay_catalog.context import Context
from assay_catalog.record import Case, returns
from assay_reference.exact import loading as exact

from .checkpoints import (
    INDEX,
    SHARDS,
    SINGLE,
    Tensors,
    Writer,
    one_file,
    save,
    several_files,
    write_index,
)
from .job import BF16, Job, case, toy_job
from .models import Toy

_BIN = "pytorch_model.bin"
_BIN_SHARDS = ("pytorch_model-00001-of-00002.bin", "pytorch_model-00002-of-00002.bin")
_EVERY_FILE = "the original reads every file with the first suffix that it finds"


def _others(tensors: Tensors) -> Tensors:
    return {key: tensor + 1 for key, tensor in tensors.items()}


def _hub_cache(folder: Path, tensors: Tensors) -> None:
    several_files()(folder, tensors)
    (blobs := folder.parent / "blobs").mkdir()
    for number, file in enumerate(sorted(folder.iterdir())):
        file.rename(blobs / str(number))
        file.symlink_to(f"../blobs/{number}")


def _beside(weights: str, other: str) -> Writer:
    def write(folder: Path, tensors: Tensors) -> None:
        save(folder / weights, tensors)
        save(folder / other, _others(tensors))

    return write


def _training_args(folder: Path, tensors: Tensors) -> None:
    save(folder / _BIN, tensors)
    torch.save(argparse.Namespace(learning_rate=0.1), folder / "training_args.bin")


def _value_head(folder: Path, tensors: Tensors) -> None:
    save(folder / _BIN, tensors)
    save(folder / "value_head.safetensors", {"v_head.weight": torch.ones(1, 16)})


def _old_index(folder: Path, tensors: Tensors) -> None:
    save(folder / SINGLE, tensors)
    write_index(folder / INDEX, dict.fromkeys(tensors, SHARDS[0]))


def _transposed(folder: Path, tensors: Tensors) -> None:
    save(folder / _BIN, {key: tensor.t().contiguous().t() for key, tensor in tensors.items()})


def _odd_shapes() -> nn.Module:
    model = Toy()
    for name, shape in {"scalar": (), "nothing": (0, 3), "kernel": (2, 3, 1, 5)}.items():
        model.register_parameter(name, nn.Parameter(torch.zeros(shape)))
    model.register_buffer("mask", torch.zeros(3, dtype=torch.bool))
    return model


def _without_buffers() -> nn.Module:
    model = Toy()
    del model.scale, model.table
    return model


def _not_empty(context: Context) -> Job:
    job = toy_job(context)
    job.model = Toy().to(BF16)
    return job


def _values(loader: Any, job: Job) -> dict[str, Tensor]:
    loader.load(model=job.model, weights_path=job.path, device=job.device)
    return {name: state.detach().cpu() for name, state in exact.states(job.model).items()}


def _load_twice(loader: Any, job: Job) -> list[list[str]]:
    """The second load finds other values at the same path."""
    assert job.folder
    wrong = []
    for _ in range(2):
        job.right.update(_others({key: job.right[key] for key in job.model.state_dict()}))
        save(job.folder / SINGLE, {key: job.right[key] for key in job.model.state_dict()})
        loader.load(job.model, job.path, job.device)
        wrong.append(job.wrong())
    return wrong


def cases() -> Iterator[Case]:
    def folder(name: str, write: Writer, fault: str | None = None) -> Case:
        return case(name, partial(toy_job, write=write), fault)

    def right_values(job: Job) -> dict[str, Tensor]:
        return {name: state.detach() for name, state in job.right.items()}

    yield case("one safetensors file", toy_job, drive=_values, exact=right_values)
    yield folder("indexed safetensors", several_files())
    yield folder("safetensors with no index", several_files(index=None))
    yield folder("symbolic links, as in the Hub's cache", _hub_cache)
    yield folder("one .bin file", one_file(_BIN))
    yield folder("indexed .bin files", several_files(_BIN_SHARDS, f"{_BIN}.index.json"))
    yield folder("one .pt file", one_file("model.pt"))
    yield folder("transposed tensors in a .bin file", _transposed)
    yield folder("safetensors beside a .bin file", _beside(SINGLE, _BIN))
    yield folder("training_args.bin beside the weights", _training_args, _EVERY_FILE)
    yield folder("ema.bin beside the weights", _beside(_BIN, "ema.bin"), _EVERY_FILE)
    yield folder("value_head.safetensors beside the weights", _value_head, _EVERY_FILE)
    yield folder("an old index beside the weights", _old_index, "the original prefers the index")
    yield case("a file that is rewritten", toy_job, drive=_load_twice, exact=returns([[], []]))

    for dtype in (torch.float64, BF16, torch.float16, torch.float8_e4m3fn):
        yield case(f"stored as {dtype}", partial(toy_job, stored=dtype))
    yield case("0-d, empty and boolean tensors", partial(toy_job, make=_odd_shapes))
    yield case("a bfloat16 model that is not empty", _not_empty)
    for keyword, value in {"dtype": BF16, "strict": True, "progress": False}.items():
        job = partial(toy_job, make=_without_buffers)
        yield case(f"{keyword}={value}", job, keywords={keyword: value}, additions=[keyword])
