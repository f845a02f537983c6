"""Nucleus filtering, and padding."""

import torch
from torch import Tensor

from ._C.sampling import pad_sequences

__all__ = ["pad_sequences", "top_p_logits"]


def top_p_logits(
    logits: Tensor, topp: float = 0.9, filter_value: float = 0, min_topk: int | None = 1
) -> Tensor:
    """Keeps each row's most probable tokens until they sum to `topp`, and renormalises.

    Despite its name, `logits` holds probabilities. At least `min_topk` tokens are kept, and the
    others become `filter_value`. Ties go to the lower index.
    """
    return torch.ops.assay.top_p_logits(logits, topp, filter_value, min_topk)
