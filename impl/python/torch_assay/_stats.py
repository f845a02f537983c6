"""Means and variances across ranks, each from one read of the values and one collective."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ._C.stats import (
    RunningMoments,
    advantages_on_ranks,
    get_global_statistics,
    reduce_mean,
    whiten_on_ranks,
)

__all__ = ["RunningMoments", "get_global_statistics", "group_advantages", "reduce_mean", "whiten"]


def whiten(
    xs: Tensor, mask: Tensor | None, shift_mean: bool = True, accelerator: Any = None
) -> Tensor:
    """Scales to a variance of 1 under the mask, and with `shift_mean` moves the mean to 0.

    With a distributed `accelerator`, the statistics are those of all ranks. There is no gradient.
    """
    if accelerator is not None and accelerator.use_distributed:
        return whiten_on_ranks(xs, mask, bool(shift_mean), accelerator)
    return torch.ops.assay.whiten(xs, mask, bool(shift_mean))


def group_advantages(
    rewards: Tensor,
    groups: int | Tensor | Sequence[int],
    *,
    eps: float = 1e-4,
    correction: float = 1,
    scale: bool = True,
    accelerator: Any = None,
) -> Tensor:
    """`(reward - mean) / (std + eps)` within each group, or without `scale` just `reward - mean`.

    `groups` is the size of a group of consecutive rewards, or an integer id for each reward. With
    a distributed `accelerator`, a group may span ranks. There is no gradient.
    """
    if isinstance(scale, str):
        raise TypeError(f"group_advantages: scale needs True or False, got {scale!r}")
    if isinstance(groups, int | Integral):
        ids, size = None, int(groups)
    else:
        try:
            ids, size = torch.as_tensor(groups, device=rewards.device), 1
        except (TypeError, ValueError) as error:
            raise TypeError("group_advantages: groups needs a size, or integer ids") from error
    if accelerator is not None and accelerator.use_distributed:
        return advantages_on_ranks(rewards, ids, size, eps, correction, bool(scale), accelerator)
    return torch.ops.assay.group_advantages(rewards, ids, size, eps, correction, bool(scale))
