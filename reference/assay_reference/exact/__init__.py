"""Exact versions: each utility's mathematics in float64, written for clarity and not for speed."""

from dataclasses import dataclass

import torch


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
    """The narrowest dtype in which those terms may be summed."""


def accumulator_for(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
