"""Statistics of the softmax over the last dimension, each from one read of the logits.

`dtype` is the result's. By default it is that of the logits, or float32 under CUDA autocast.
`inplace_backward` lets the backward pass write the gradient over logits that fill their storage.
The logits may be a DTensor, sharded over the vocabulary.
"""

from typing import Any

import torch
from torch import Tensor

from ._C.logits import dtensor_head_stats, dtensor_stats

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
        return dtensor_stats(logits, None, dtype=dtype, inplace_backward=inplace_backward)[1]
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
        return dtensor_stats(
            logits,
            labels,
            ignore_index=ignore_index,
            dtype=dtype,
            inplace_backward=inplace_backward,
        )[0]
    return torch.ops.assay.logprobs_from_logits(
        logits, labels, ignore_index=ignore_index, dtype=dtype, inplace_backward=inplace_backward
    )


def get_category_distribution_entropy(
    bsz: int, logits: Tensor, *, dtype: torch.dtype | None = None
) -> Tensor:
    """The entropy of each row, in nats, in the shape `(bsz, -1)`."""
    return torch.ops.assay.get_category_distribution_entropy(bsz, logits, dtype=dtype)


def _constants(**numbers: Any) -> dict[str, Any]:
    for name, number in numbers.items():
        if isinstance(number, Tensor) and number.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError(f"{name} gets no gradient; detach it, or apply it yourself")
    return numbers


def _temperature(temperature: float | Tensor) -> dict[str, Any]:
    if isinstance(temperature, Tensor):
        return {"temperatures": temperature}
    if torch.compiler.is_compiling():
        from torch.fx.experimental.symbolic_shapes import has_static_value

        # An operator's float is a constant of the graph, so one that changes must be a tensor.
        if not has_static_value(temperature):
            return {"temperatures": torch.ones((), dtype=torch.float64, device="cpu") * temperature}
    return {"temperature": temperature}


def token_stats(
    logits: Tensor,
    labels: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    mask: Tensor | None = None,
    ignore_index: int | None = None,
    dtype: torch.dtype | None = None,
    inplace_backward: bool = False,
) -> tuple[Tensor, Tensor]:
    """Log-probs and entropy of `softcap * tanh(logit_scale * logits / softcap) / temperature`.

    Rows under a `mask` of 0 give zeros, and are not read. `ignore_index` affects log-probs only.
    """
    function = dtensor_stats if hasattr(logits, "device_mesh") else torch.ops.assay.token_stats
    return function(
        logits,
        labels,
        **_temperature(temperature),
        **_constants(logit_scale=logit_scale, softcap=softcap),
        mask=mask,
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
    temperature: float | Tensor = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    mask: Tensor | None = None,
    ignore_index: int | None = None,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`token_stats` of `linear(hidden, weight, bias)`, without ever holding all the logits.

    `weight` may be a DTensor: FSDP2's if `hidden` is plain, and tensor parallel's if not.
    """
    is_sharded = hasattr(weight, "device_mesh") or hasattr(hidden, "device_mesh")
    function = dtensor_head_stats if is_sharded else torch.ops.assay.token_stats_from_hidden
    return function(
        hidden,
        weight,
        labels,
        bias=bias,
        **_temperature(temperature),
        **_constants(logit_scale=logit_scale, softcap=softcap),
        mask=mask,
        ignore_index=ignore_index,
        dtype=dtype,
    )
