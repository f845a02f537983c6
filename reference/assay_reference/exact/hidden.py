"""Log-probs and entropy of a projection, and their gradients, a few rows at a time."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from . import PLAIN_TERMS, Exact, accumulator_for, products, running_share
from .logits import Shaping, token_stats, token_stats_gradient

_CHUNK_ELEMENTS = 1 << 24
# Those of the record's bound.
_TERMS = 8


def _steepest(labels: Tensor, keywords: dict[str, Any]) -> Tensor:
    return Shaping(labels, **{k: v for k, v in keywords.items() if k != "ignore_index"}).steepest


def _of_rows(labels: Tensor, at: slice, keywords: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value.expand(labels.shape).flatten()[at] if isinstance(value, Tensor) else value
        for name, value in keywords.items()
    }


def _projected(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, steepest: Tensor, on_a_grid: bool
) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
    """Chunks of rows of the logits, and their `blur`. On a grid every dtype holds them exactly."""
    rows, matrix = hidden.detach().reshape(-1, hidden.shape[-1]).double(), weight.detach().double()
    shift: Any = 0 if bias is None else bias.detach().double()
    step = max(1, _CHUNK_ELEMENTS // len(weight))
    for start in range(0, max(1, len(rows)), step):
        at = slice(start, start + step)
        product = products.product(rows[at], matrix.T, hidden.dtype)
        if on_a_grid:
            yield at, (product + shift).to(hidden.dtype), None
            continue
        # `linear` rounds them to the inputs' dtype, and may do so before the bias too.
        logits = product + shift
        size = logits.abs() if bias is None else logits.abs() + product.abs()
        rounding = (size * (torch.finfo(hidden.dtype).eps * steepest[at])).clamp_max_(
            40
        ).expm1_() / 2
        terms = (rows[at].abs() @ matrix.abs().T + abs(shift)) * steepest[at]
        terms += rounding / (_TERMS * torch.finfo(accumulator_for(hidden.dtype)).eps)
        yield at, logits, terms.masked_fill_(logits.isneginf(), 0)


def token_stats_from_hidden(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    dtype: torch.dtype | None = None,
    on_a_grid: bool = False,
    **keywords: Any,
) -> tuple[Exact, ...]:
    steepest = _steepest(labels, keywords)
    chunks = [
        token_stats(logits, labels.flatten()[at], blur=blur, **_of_rows(labels, at, keywords))
        for at, logits, blur in _projected(hidden, weight, bias, steepest, on_a_grid)
    ]

    def joined(parts: tuple[Any, ...]) -> Exact:
        value, terms, growth = (
            torch.cat([getattr(part, name) for part in parts]).view(labels.shape)
            for name in ("value", "terms", "growth")
        )
        return Exact(value, dtype or hidden.dtype, terms, accumulator_for(hidden.dtype), growth)

    return tuple(map(joined, zip(*chunks, strict=True)))


def hidden_gradients(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    upstream: Tensor,
    *,
    bias: Tensor | None = None,
    on_a_grid: bool = False,
    **keywords: Any,
) -> list[Exact]:
    """Of the hidden states, the weight, and any bias. `upstream` is both results', stacked."""
    accumulator = accumulator_for(hidden.dtype)
    # The logits' gradient is rounded to their dtype on the way, which counts as a term.
    rounding = torch.finfo(hidden.dtype).eps / torch.finfo(accumulator).eps / _TERMS
    smallest = torch.finfo(hidden.dtype).smallest_normal
    rows, matrix = hidden.detach().reshape(-1, hidden.shape[-1]).double(), weight.detach().double()
    values = [rows.new_zeros(like) for like in (rows.shape, weight.shape, len(weight))]
    terms = [torch.zeros_like(value, dtype=torch.float32) for value in values]
    magnitudes = weight.detach().abs().float()
    # The largest gradient of a logit, in each row and in each column.
    by_row, by_column = rows.new_zeros(len(rows), 1), rows.new_zeros(len(weight), 1)
    growth, steepest = rows.new_ones(()), _steepest(labels, keywords)
    for at, logits, blur in _projected(hidden, matrix, bias, steepest, on_a_grid):
        seeds = upstream.reshape(2, -1)[:, at]
        found = token_stats_gradient(
            logits,
            labels.flatten()[at],
            seeds[0],
            seeds[1],
            blur=blur,
            **_of_rows(labels, at, keywords),
        )
        growth = growth.clamp_min(found.growth)
        if len(logits):
            by_row[at] = found.value.abs().amax(1, keepdim=True)
            by_column = by_column.maximum(found.value.abs().amax(0)[:, None])
        size = found.value.abs().float().add_(smallest).mul_(rounding).add_(found.terms)
        values[0][at] = products.product(found.value, matrix, hidden.dtype)
        products.add_product(values[1], found.value.T, rows[at], hidden.dtype)
        values[2] += found.value.sum(0)
        terms[0][at] = size @ magnitudes
        terms[1].addmm_(size.T, rows[at].abs().float())
        terms[2] += size.sum(0)
    inputs = [hidden, weight] if bias is None else [hidden, weight, bias]
    widest = rows.abs().amax(0) if len(rows) else 0
    largest = (by_row * magnitudes.amax(0), by_column * widest, by_column[:, 0])

    def exact(like: Tensor, value: Tensor, size: Tensor, term: Tensor, length: int) -> Exact:
        lost = (value.abs() + term).mul_(running_share(length) / PLAIN_TERMS).div_(size)
        value, size, lost = (
            each.view(like.shape) for each in (value, size, lost.nan_to_num_(0, 0))
        )
        return Exact(value, like.dtype, size, accumulator, growth + lost)

    return list(map(exact, inputs, values, terms, largest, (len(weight), len(rows), len(rows))))
