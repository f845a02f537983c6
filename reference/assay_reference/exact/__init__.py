"""Exact versions: each utility's mathematics in float64, written for clarity and not for speed."""

from dataclasses import dataclass
from typing import Any

import torch

PLAIN_TERMS = 16
"""The roundings that a careful kernel in float32 may add up, each of the size of the terms."""


@dataclass(frozen=True)
class Exact:
    """A number or tensor that a contender may miss by rounding, and by nothing else.

    Anything else in an exact version's result must be matched exactly.
    """

    value: torch.Tensor
    """In float64, on the device where the result belongs."""
    dtype: torch.dtype | None
    """The dtype that the result must have, or None for a Python float."""
    terms: torch.Tensor | float = 0.0
    """The size of the terms summed, which limits the accuracy of results near zero."""
    accumulator: torch.dtype = torch.float32
    """The narrowest dtype in which assay may sum those terms."""
    growth: torch.Tensor | float = 1.0
    """By how much careful float32 code may exceed the usual `PLAIN_TERMS`, as in a long sum."""


def plain_share(dtype: torch.dtype | None) -> float:
    """Of the terms, the error allowed to candidates and peers on inputs of this dtype."""
    # Float64 has digits to spare, so it need not be careful.
    is_wide = dtype == torch.float64
    return PLAIN_TERMS * (2.0**-44 if is_wide else torch.finfo(torch.float32).eps)


def running_share(length: Any) -> Any:
    """The roundings, each of the size of the sum so far, that a running sum may add up.

    A matrix product may be one. Equal or tiny terms all round the same way.
    """
    return length / 8


def accumulator_for(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
