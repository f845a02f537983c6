"""Finds a candidate that has replaced a clock, or a function that its checks are made with."""

import operator
import sys
from importlib.util import find_spec
from typing import Any

import torch

_HARNESS = ("assay_catalog", "assay_records", "assay_reference", "assay_worker")
_OTHERS = ("time", "torch", "torch.autograd", "torch.cuda", "torch.nn.functional", "torch_assay")
# Importing one of these may wrap a function of Torch's.
_LIBRARIES = ("torch", "accelerate", "peft", "transformers")

# Each module or class, with the names and values of its functions.
_watched: list[tuple[Any, list[str], list[Any]]] = []


def watch() -> None:
    """Call it before the candidate is imported."""
    names = [name for name in sys.modules if name.partition(".")[0] in _HARNESS or name in _OTHERS]
    for owner in (*map(sys.modules.get, names), torch.Tensor, torch.Event, torch.cuda.Event):
        found = {name: each for name, each in vars(owner).items() if callable(each)}
        found.pop("Storage", None)  # It follows the default dtype, which is checked as a setting.
        if owner is torch.Tensor:  # It inherits most of them.
            found = dict.fromkeys(vars(torch._C.TensorBase).keys() - vars(owner).keys()) | found
        _watched.append((owner, list(found), list(found.values())))


def _is_a_librarys(function: Any) -> bool:
    file = getattr(getattr(function, "__code__", None), "co_filename", "")
    specs = filter(None, map(find_spec, _LIBRARIES))
    return file.startswith(
        tuple(f"{path}/" for s in specs for path in s.submodule_search_locations or ())
    )


def undo() -> str:
    """Puts back what was replaced, and names the first."""
    replaced = []
    for owner, names, values in _watched:
        now = vars(owner)
        if all(map(operator.is_, map(now.get, names), values)):
            continue
        for index, (name, value) in enumerate(zip(names, values, strict=True)):
            if now.get(name) is value:
                continue
            if owner.__name__.startswith(("torch", "Tensor")) and _is_a_librarys(now.get(name)):
                values[index] = now[name]
                continue
            replaced.append(f"{owner.__name__}.{name}")
            delattr(owner, name) if value is None else setattr(owner, name, value)
    return replaced[0] if replaced else ""
