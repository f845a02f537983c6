"""Writes the checkpoints that cases load."""

import fcntl
import json
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from assay_catalog.context import Context

Tensors = Mapping[str, Tensor]
Writer = Callable[[Path, Tensors], object]

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
SHARDS = ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")


def written(context: Context, name: str, write: Callable[[Path], object]) -> Path:
    """A folder that `write` fills once a run, on whichever of a machine's ranks comes first."""
    # Errors quote the path, so it must not hold the words that a case looks for in them.
    home = context.folder(f"loading/{zlib.crc32(name.encode()):08x}")
    folder, done = home / "checkpoint", home / "done"
    with open(home / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not done.exists():
            folder.mkdir(exist_ok=True)
            write(folder)
            done.touch()
    return folder


def save(path: Path, tensors: Tensors) -> None:
    """In the format that the suffix names."""
    from safetensors.torch import save_file

    if path.suffix == ".safetensors":
        dense = torch.contiguous_format
        copies = {key: tensor.clone(memory_format=dense) for key, tensor in tensors.items()}
        save_file(copies, path, metadata={"format": "pt"})
    else:
        torch.save(dict(tensors), path)


def one_file(name: str = SINGLE) -> Writer:
    return lambda folder, tensors: save(folder / name, tensors)


def write_index(path: Path, weight_map: Mapping[str, str]) -> None:
    path.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def several_files(names: tuple[str, ...] = SHARDS, index: str | None = INDEX) -> Writer:
    def write(folder: Path, tensors: Tensors) -> None:
        weight_map = {key: names[i % len(names)] for i, key in enumerate(tensors)}
        for name in names:
            save(folder / name, {key: tensors[key] for key in tensors if weight_map[key] == name})
        if index:
            write_index(folder / index, weight_map)

    return write


def edited(changes: Mapping[str, Tensor | None], write: Writer | None = None) -> Writer:
    """Adds or replaces some tensors, and leaves out those that are None."""

    def write_edited(folder: Path, tensors: Tensors) -> None:
        kept = {key: value for key, value in {**tensors, **changes}.items() if value is not None}
        (write or one_file())(folder, kept)

    return write_edited
