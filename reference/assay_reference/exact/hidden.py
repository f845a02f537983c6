"""Log-probs and entropy of a projection, and their gradients, a few rows at a time."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from . import Exact, accumulator_for
from .logits import token_stats, token_stats_gradient

_CHUNK_ELEMENTS = 1 << 24


def _projected(
    hidden: Tensor, weight: Tensor, bias: Tensor | None
) -> Iterator[tuple[slice, Tensor]]:
    """Chunks of rows of the logits, rounded to the inputs' dtype as `linear` rounds them."""
    rows, matrix = hidden.detach().reshape(-1, hidden.shape[-1]).double(), weight.detach().double()
    step = max(1, _CHUNK_ELEMENTS // len(weight))
    for start in range(0, max(1, len(rows)), step):
        at = slice(start, start + step)
        logits = rows[at] @ matrix.T
        yield at, (logits if bias is None else logits + bias.detach()).to(hidden.dtype)


def token_stats_from_hidden(
    hidden: Tensor, weight: Tensor, labels: Tensor, *, bias: Tensor | None = None, **keywords: Any
) -> tuple[Exact, ...]:
    chunks = [
        token_stats(logits, labels.flatten()[at], **keywords)
        for at, logits in _projected(hidden, weight, bias)
    ]

    def joined(parts: tuple[Any, ...]) -> Exact:
        value = torch.cat([part.value for part in parts]).view(labels.shape)
        terms = torch.cat([part.terms for part in parts]).view(labels.shape)
        return replace(parts[0], value=value, terms=terms)

    return tuple(map(joined, zip(*chunks, strict=True)))


def hidden_gradients(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    upstream: Tensor,
    *,
    bias: Tensor | None = None,
    **keywords: Any,
) -> list[Exact]:
    """Of the hidden states, the weight, and any bias. `upstream` is both results', stacked."""
    accumulator = accumulator_for(hidden.dtype)
    # The logits' gradient is rounded to their dtype on the way, which counts as a term.
    rounding = torch.finfo(hidden.dtype).eps / torch.finfo(accumulator).eps / 8
    smallest = torch.finfo(hidden.dtype).smallest_normal
    rows, matrix = hidden.detach().reshape(-1, hidden.shape[-1]).double(), weight.detach().double()
    values = [rows.new_zeros(like) for like in (rows.shape, weight.shape, len(weight))]
    terms = [torch.zeros_like(value, dtype=torch.float32) for value in values]
    magnitudes = weight.detach().abs().float()
    for at, logits in _projected(hidden, matrix, bias):
        seeds = upstream.reshape(2, -1)[:, at]
        found = token_stats_gradient(logits, labels.flatten()[at], seeds[0], seeds[1], **keywords)
        size = found.value.abs().float().add_(smallest).mul_(rounding).add_(found.terms)
        for sums, grad, left, right in (
            (values, found.value, rows[at], matrix),
            (terms, size, rows[at].abs().float(), magnitudes),
        ):
            sums[0][at] = grad @ right
            sums[1].addmm_(grad.T, left)
            sums[2] += grad.sum(0)
    inputs = [hidden, weight] if bias is None else [hidden, weight, bias]
    return [
        Exact(value.view(like.shape), like.dtype, size.view(like.shape), accumulator)
        for like, value, size in zip(inputs, values, terms, strict=False)
    ]
