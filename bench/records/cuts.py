"""Which sets of tokens a top-p filter other than assay's may keep."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from assay_catalog.record import Instead
from assay_reference.exact import PLAIN_TERMS
from assay_reference.exact import sampling as exact


class AllTies(NamedTuple):
    """The result of a peer that keeps every token which ties at its cut."""

    probabilities: Tensor


def _slack(p: Tensor, topp: float) -> Tensor:
    """What summing each row in float32 may lose: nothing, where it holds every sum exactly."""
    total = p.sum(-1, keepdim=True)
    unit = 2 ** (total.log2().ceil() - 24)
    is_exact = ((p % unit == 0).all(-1, keepdim=True)) & (topp % unit == 0)
    roundings = PLAIN_TERMS + p.shape[-1] ** 0.5 / 2
    return total * roundings * torch.finfo(torch.float32).eps * ~is_exact


def _is_right(
    kept: Tensor, p: Tensor, topp: float, min_topk: int | None, all_ties: bool, zeros_hide: bool
) -> Tensor:
    def mass(tokens: Tensor) -> Tensor:
        return p.where(tokens, 0).sum(-1, keepdim=True)

    least = p.where(kept, math.inf).amin(-1, keepdim=True)
    count, fewest = kept.sum(-1, keepdim=True), len(range(p.shape[-1])[:min_topk])
    needed = (p > 0).sum(-1, keepdim=True).clamp_max(fewest) if zeros_hide else fewest
    before_the_last = mass(p > least) if all_ties else mass(kept) - least
    slack = _slack(p, topp)
    return (
        (kept | (p <= least)).all(-1, keepdim=True)
        & (count >= needed)
        & (mass(kept) >= p.sum(-1, keepdim=True).clamp_max(topp) - slack)
        & ((before_the_last < topp + slack) | (count <= fewest))
    )


def kept_by(
    value: Tensor,
    gradient: Tensor | None,
    logits: Tensor,
    topp: float = 0.9,
    filter_value: float = 0,
    min_topk: int | None = 1,
    all_ties: bool = False,
) -> Tensor | None:
    """What a result kept, in rows where that is right but for ties and for the rounding of the
    mass, and otherwise what assay keeps. None if that is the same."""
    if not 0 < topp < 1 or logits.dim() == 0 or logits.numel() == 0:
        return None
    filter_value = logits.new_tensor(filter_value).item()
    p, value, ours = (
        logits.double(),
        value.detach().double(),
        exact.kept_tokens(logits, topp, min_topk),
    )
    unscaled = value * (p.amax(-1, keepdim=True) / value.amax(-1, keepdim=True))
    # A token that is about as probable as the filter's value shows only in the gradient.
    shows = (p - filter_value).abs() > p.clamp_min(filter_value) / 32
    hidden = (
        ours if gradient is None else (gradient != 0).where(gradient.any(-1, keepdim=True), ours)
    )
    theirs = ((unscaled - p).abs() < (unscaled - filter_value).abs()).where(shows, hidden)
    kept = theirs.where(_is_right(theirs, p, topp, min_topk, all_ties, filter_value == 0), ours)
    return None if kept.equal(ours) else kept


def any_right_cut(result: Any, logits: Tensor, *upstream: Tensor, **keywords: Any) -> Any:
    """The leeway of a call, or of one with its backward pass."""
    all_ties = isinstance(result, AllTies)
    result = result.probabilities if all_ties else result
    value, gradient = (result["value"], result["gradient"]) if upstream else (result, None)
    kept = kept_by(value, gradient, logits, **keywords, all_ties=all_ties)
    if kept is None:
        return result
    right: Any = exact.top_p_logits(logits, **keywords, kept=kept)
    if upstream:
        slopes = exact.top_p_logits_gradient(logits, upstream[0], **keywords, kept=kept)
        right = {"value": right, "gradient": slopes}
    return Instead(result, right)
