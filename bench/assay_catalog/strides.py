"""The ways in which a tensor's elements can lie in memory."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

LAYOUTS = {
    "contiguous": ("contiguous", "misaligned"),
    "rows": ("sliced", "padded rows", "last position cut", "all cut", "sequence first"),
    "strided": ("transposed", "channels last", "every other", "expanded"),
}
"""By the least that a candidate must declare to get them. Each includes those before it."""


def _dense(shape: Sequence[int]) -> list[int]:
    return [math.prod(max(1, n) for n in shape[dim + 1 :]) for dim in range(len(shape))]


def _in_order(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    """Dense, with the dimensions in this order in memory."""
    strides = _dense([shape[dim] for dim in order])
    return [strides[order.index(dim)] for dim in range(len(shape))]


def _placement(shape: Sequence[int], layout: str) -> tuple[list[int], int]:
    *outer, last = shape
    match layout:
        case "misaligned":
            return _dense(shape), 1
        case "sliced":
            return _dense([*outer, last + 3]), 1
        case "padded rows":
            return _dense([*outer, last // 64 * 64 + 64]), 0
        case "last position cut" if outer:
            return _dense([*outer[:-1], outer[-1] + 1, last]), 0
        case "all cut":
            return _dense([*(n + 1 for n in outer), last]), 0
        case "sequence first" if len(outer) > 1:
            return _in_order(shape, [1, 0, *range(2, len(shape))]), 0
        case "channels last" if len(outer) > 1:
            return _in_order(shape, [0, *range(2, len(shape)), 1]), 0
        case "transposed":
            return _dense(shape[::-1])[::-1], 0
        case "every other":
            return [2 * stride for stride in _dense(shape)], 0
        case "expanded":
            return [0, *_dense(shape)[1:]], 0
    return _dense(shape), 0


def extent(shape: Sequence[int], strides: Sequence[int] | None, offset: int) -> int:
    """The elements of memory that such a tensor spans."""
    if strides is None or 0 in shape:
        return offset + math.prod(shape)
    return offset + 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))


def strided(values: Tensor, strides: Sequence[int] | None, offset: int) -> Tensor:
    """A copy. What lies between its elements is NaN, so that reading there shows."""
    gap = math.nan if values.is_floating_point() else 0
    memory = values.new_full([extent(values.shape, strides, offset)], gap)
    strides = strides or _dense(values.shape)
    tensor = memory.as_strided(values.shape, strides, offset)
    once = tuple(slice(1 if stride == 0 else None) for stride in strides)
    tensor[once] = values[once]
    return tensor


def laid_out(values: Tensor, layout: str) -> Tensor:
    if layout == "contiguous" or values.dim() == 0:
        return values.clone(memory_format=torch.contiguous_format)
    return strided(values, *_placement(values.shape, layout))
