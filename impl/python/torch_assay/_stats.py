"""Means and variances across ranks, each from one read of the values and one collective."""

from typing import Any

import torch
from torch import Tensor

from ._C.stats import RunningMoments, get_global_statistics, reduce_mean, whiten_on_ranks

__all__ = ["RunningMoments", "get_global_statistics", "reduce_mean", "whiten"]


def whiten(
    xs: Tensor, mask: Tensor | None, shift_mean: bool = True, accelerator: Any = None
) -> Tensor:
    """Scales to a variance of 1 under the mask, and with `shift_mean` moves the mean to 0.

    With a distributed `accelerator`, the statistics are those of all ranks. There is no gradient.
    """
    if accelerator is not None and accelerator.use_distributed:
        return whiten_on_ranks(xs, mask, bool(shift_mean), accelerator)
    return torch.ops.assay.whiten(xs, mask, bool(shift_mean))
