"""Statistics of the softmax over the last dimension, each from one read of the logits.

`dtype` is the result's. By default it is that of the logits, or float32 under CUDA autocast.
"""

import torch
from torch import Tensor

__all__ = [
    "entropy_from_logits",
    "get_category_distribution_entropy",
    "logprobs_from_logits",
    "token_stats",
]


def entropy_from_logits(
    logits: Tensor, chunk_size: int = 1, *, dtype: torch.dtype | None = None
) -> Tensor:
    """The entropy of each row, in nats. No softmax is stored, so `chunk_size` has no effect."""
    return torch.ops.assay.entropy_from_logits(logits, chunk_size, dtype=dtype)


def logprobs_from_logits(
    logits: Tensor,
    labels: Tensor,
    *,
    ignore_index: int | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The log-prob of each label. A label equal to `ignore_index` gives 0 and no gradient."""
    return torch.ops.assay.logprobs_from_logits(
        logits, labels, ignore_index=ignore_index, dtype=dtype
    )


def get_category_distribution_entropy(
    bsz: int, logits: Tensor, *, dtype: torch.dtype | None = None
) -> Tensor:
    """The entropy of each row, in nats, in the shape `(bsz, -1)`."""
    return torch.ops.assay.get_category_distribution_entropy(bsz, logits, dtype=dtype)


def token_stats(
    logits: Tensor,
    labels: Tensor,
    *,
    temperature: float = 1.0,
    ignore_index: int | None = None,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Log-probs and entropy of `logits / temperature`. `ignore_index` affects log-probs only."""
    return torch.ops.assay.token_stats(
        logits, labels, temperature=temperature, ignore_index=ignore_index, dtype=dtype
    )
