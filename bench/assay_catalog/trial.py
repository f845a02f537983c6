"""Calls a reference once while its catalog loads, to find mistakes and the form of its result."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .arguments import Floats
from .context import Context
from .description import Description
from .oracle import is_float
from .record import Function
from .sizes import Sizes

# Far apart, so that a result's dimension shows which size it has.
_SIZES = (7, 11, 13, 5, 17, 19, 23, 29)


class Result(NamedTuple):
    dimensions: list[str | int]
    """The name of each one's size, or the number that it had."""
    has_gradient: bool

    def elements(self, sizes: Sizes) -> int:
        return math.prod(sizes[each] if isinstance(each, str) else each for each in self.dimensions)


def _fill(out: Tensor, seed: int, normal: bool, scale: float, shift: float) -> None:
    generator = torch.Generator().manual_seed(seed)
    (out.normal_ if normal else out.uniform_)(generator=generator).mul_(scale).add_(shift)


def _described(given: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name} of the shape {list(each.shape)}"
        if isinstance(each, Tensor)
        else f"{name}={each!r}"
        for name, each in given.items()
    )


def results_of(reference: Function, description: Description) -> list[Result]:
    space = description.space.sizes
    if len(space) > len(_SIZES):
        raise ValueError(f"an operator may have {len(_SIZES)} sizes, but got {', '.join(space)}")
    sizes = {
        name: size.nearest(n * size.multiple)
        for (name, size), n in zip(space.items(), _SIZES, strict=False)
    }
    case = description.make("trial", description.plain(description.dtypes[0], sizes, False))
    place = {"device": torch.device("cpu"), "rank": 0, "world": 1, "scratch": ""}
    call = case.inputs(Context(key="", variant=0, fill=_fill, **place))  # type: ignore[arg-type]
    given = dict(zip(case.parameters, call.args, strict=True)) | call.kwargs
    before = {name: given[name].clone() for name in description.tensors}
    try:
        with torch.no_grad():
            reference(*call.args, **call.kwargs)
        for name, values in before.items():
            if not given[name].allclose(values, 0, 0, equal_nan=True):
                raise ValueError(
                    f"a reference must not change its arguments, but it changed {name}"
                )
            argument = description.tensors[name]
            given[name].requires_grad_(isinstance(argument, Floats) and argument.gradient)
        results = tree_leaves(reference(*call.args, **call.kwargs))
    except Exception as error:
        error.add_note(f"(the description gave it {_described(given)})")
        raise
    if not results or not all(isinstance(each, Tensor) for each in results):
        kinds = ", ".join(type(each).__name__ for each in results)
        raise TypeError(f"a reference must return a tensor or several, but it returned {kinds}")
    names = {size: name for name, size in sizes.items()}
    return [
        Result(
            [names.get(size, size) for size in each.shape], is_float(each) and each.requires_grad
        )
        for each in results
    ]
