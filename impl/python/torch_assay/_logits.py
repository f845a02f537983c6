"""Statistics of the softmax over the last dimension, each from one read of the logits.

`dtype` is the result's. By default it is that of the logits, or float32 under CUDA autocast.
`inplace_backward` lets the backward pass write the gradient over logits that fill their storage.
The logits may be a DTensor, sharded over the vocabulary.
"""

import torch
from torch import Tensor

from ._C.logits import dtensor_stats

__all__ = [
    "entropy_from_logits",
    "get_category_distribution_entropy",
    "logprobs_from_logits",
    "token_stats",
    "token_stats_from_hidden",
]


def entropy_from_logits(
    logits: Tensor,
    chunk_size: int = 1,
    *,
    dtype: torch.dtype | None = None,
    inplace_backward: bool = False,
) -> Tensor:
    """The entropy of each row, in nats. No softmax is stored, so `chunk_size` has no effect."""
    if hasattr(logits, "device_mesh"):
        return dtensor_stats(logits, None, 1.0, None, dtype, inplace_backward)[1]
    return torch.ops.assay.entropy_from_logits(
        logits, chunk_size, dtype=dtype, inplace_backward=inplace_backward
    )


def logprobs_from_logits(
    logits: Tensor,
    labels: Tensor,
    *,
    ignore_index: int | None = None,
    dtype: torch.dtype | None = None,
    inplace_backward: bool = False,
) -> Tensor:
    """The log-prob of each label. A label equal to `ignore_index` gives 0 and no gradient."""
    if hasattr(logits, "device_mesh"):
        return dtensor_stats(logits, labels, 1.0, ignore_index, dtype, inplace_backward)[0]
    return torch.ops.assay.logprobs_from_logits(
        logits, labels, ignore_index=ignore_index, dtype=dtype, inplace_backward=inplace_backward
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
    inplace_backward: bool = False,
) -> tuple[Tensor, Tensor]:
    """Log-probs and entropy of `logits / temperature`. `ignore_index` affects log-probs only."""
    if hasattr(logits, "device_mesh"):
        return dtensor_stats(logits, labels, temperature, ignore_index, dtype, inplace_backward)
    return torch.ops.assay.token_stats(
        logits,
        labels,
        temperature=temperature,
        ignore_index=ignore_index,
        dtype=dtype,
        inplace_backward=inplace_backward,
    )


def token_stats_from_hidden(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    ignore_index: int | None = None,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`token_stats` of `linear(hidden, weight, bias)`, without ever holding all the logits."""
    return torch.ops.assay.token_stats_from_hidden(
        hidden,
        weight,
        labels,
        bias=bias,
        temperature=temperature,
        ignore_index=ignore_index,
        dtype=dtype,
    )
