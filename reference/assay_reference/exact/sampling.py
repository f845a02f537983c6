"""Nucleus filtering by a stable sort in float64, and padding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import Exact, accumulator_for


def kept_tokens(probabilities: Tensor, topp: float, min_topk: int | None = 1) -> Tensor:
    """A mask of the tokens that a positive `topp` keeps."""
    ordered, columns = probabilities.double().sort(dim=-1, descending=True, stable=True)
    preceding = torch.zeros_like(ordered)
    preceding[..., 1:] = ordered[..., :-1].cumsum(-1)
    kept = (preceding < topp) | (topp >= 1)
    kept[..., :min_topk] = True
    return torch.empty_like(kept).scatter_(-1, columns, kept)


def _filled(
    logits: Tensor, topp: float, filter_value: float, min_topk: int | None, kept: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The mask, and the rows before they are normalised. A bad row is NaN."""
    kept = kept_tokens(logits, topp, min_topk) if kept is None else kept
    good = (logits.isfinite() & (logits >= 0)).all(-1, keepdim=True)
    return kept, logits.masked_fill(~kept, filter_value).double().where(good, torch.nan)


def top_p_logits(
    logits: Tensor,
    topp: float = 0.9,
    filter_value: float = 0,
    min_topk: int | None = 1,
    *,
    kept: Tensor | None = None,
) -> Exact | Tensor:
    """`kept` is the mask of the tokens to keep, where that is known."""
    if not topp > 0:
        return logits.clone()
    _, values = _filled(torch.atleast_1d(logits), topp, filter_value, min_topk, kept)
    result = (values / values.sum(-1, keepdim=True)).reshape(logits.shape)
    return Exact(result, logits.dtype, result, accumulator_for(logits.dtype))


def top_p_logits_gradient(
    logits: Tensor,
    upstream: Tensor,
    topp: float = 0.9,
    filter_value: float = 0,
    min_topk: int | None = 1,
    *,
    kept: Tensor | None = None,
) -> Exact | Tensor:
    """The gradient of `(top_p_logits(logits) * upstream).sum()`."""
    if not topp > 0:
        return upstream.clone()
    kept, values = _filled(logits, topp, filter_value, min_topk, kept)
    total = values.sum(-1, keepdim=True)
    seeds = upstream.double()
    weighted = seeds * values / total
    gradient = kept * (seeds - weighted.sum(-1, keepdim=True)) / total
    terms = kept * (seeds.abs() + weighted.abs().sum(-1, keepdim=True)) / total
    return Exact(gradient, logits.dtype, terms, accumulator_for(logits.dtype))


def pad_sequences(
    seqs: Sequence[list[Any]], pad_value: Any, padding: str = "right", pad_to: int | None = None
) -> list[list[Any]]:
    width = max(map(len, seqs), default=0) if pad_to is None else pad_to
    rows = [list(seq) for seq in seqs]
    for row in rows:
        while len(row) < width:
            row.insert(0 if padding == "left" else len(row), pad_value)
    return rows
