"""Log-probs, entropy and their gradients in closed form, a few rows at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import PLAIN_TERMS, Exact, accumulator_for, running_share

# On a GPU, and on the CPU, where they then stay in the cache.
_CHUNK_ELEMENTS = (1 << 21, 1 << 16)
_EPSILON = torch.finfo(torch.float32).eps
# Float32 arithmetic may flush smaller probabilities to zero.
_SMALLEST_PROBABILITY = 1e-30


class Shaping:
    """What turns logits into the exponents of the softmax, with a value for each row."""

    def __init__(
        self,
        labels: Tensor,
        temperature: float | Tensor = 1.0,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        mask: Tensor | None = None,
    ) -> None:
        def column(values: float | Tensor) -> Tensor:
            values = torch.as_tensor(values, dtype=torch.float64, device=labels.device)
            return values.expand(labels.shape).reshape(-1, 1)

        self.counts = column(1 if mask is None else mask) != 0
        self.temperature = column(temperature).where(self.counts, 1.0)
        self.logit_scale, self.softcap, self.has_mask = logit_scale, softcap, mask is not None
        self.steepest = logit_scale / self.temperature * self.counts

    def apply(self, logits: Tensor, at: slice) -> tuple[Tensor, Tensor | None]:
        """The exponents, and with a cap their slope as a share of the steepest."""
        x = logits.double().where(self.counts[at], 0.0) if self.has_mask else logits.double()
        if self.softcap is None:
            return x / (self.temperature[at] / self.logit_scale), None
        x = self.logit_scale * x / self.softcap
        return self.softcap * x.tanh() / self.temperature[at], x.cosh() ** -2


@dataclass(frozen=True)
class _Rows:
    """The softmax of a chunk of rows."""

    at: slice
    logp: Tensor
    p: Tensor
    entropy: Tensor
    size: Tensor
    """For each element, the size of the terms whose sum is its `logp`."""
    running: Tensor
    """For each row, what summing it in float32 adds to the growth."""
    slope: Tensor | None


def _chunks(logits: Tensor, shaping: Shaping, blur: Tensor | None) -> Iterator[_Rows]:
    """`blur` is the size of the terms behind each logit, where those were computed too."""
    vocabulary = logits.shape[-1]
    rows = logits.detach().reshape(math.prod(logits.shape[:-1]), vocabulary)
    step = max(1, _CHUNK_ELEMENTS[logits.is_cpu] // vocabulary)
    for start in range(0, len(rows), step):
        at = slice(start, start + step)
        x, slope = shaping.apply(rows[at], at)
        top = x.amax(-1, keepdim=True)
        log_sum = (x - top).exp_().sum(-1, keepdim=True).log()
        logp = (x - top).sub_(log_sum)
        p = logp.exp()
        entropy = -torch.where(p == 0, 0.0, p * logp).sum(-1, keepdim=True)
        least = 1 + top.abs() + log_sum
        size = x.abs().nan_to_num_(posinf=0.0).add_(least)
        if blur is not None:
            size += blur[at] + (p * blur[at]).sum(-1, keepdim=True)
        # A running sum rounds at each term, and loses those too small to change it.
        lost = p.where(p < _EPSILON, 0.0).sum(-1, keepdim=True) / _EPSILON
        # Equal terms all round the same way, in each of a vector's eight lanes or more.
        ties = (p[:, 1:] == p[:, :-1]).logical_and_(p[:, 1:] > 0).sum(-1, keepdim=True)
        biased = running_share((ties * vocabulary).sqrt() / 8)
        running = (vocabulary**0.5 / 2 + lost / 4 + biased) / (PLAIN_TERMS * least)
        yield _Rows(at, logp, p, entropy, size, running.nan_to_num_(0), slope)


def _labelled(logits: Tensor, labels: Tensor) -> Tensor:
    """The rows that have a label: as with `gather`, there may be fewer labels than rows."""
    return logits[tuple(slice(size) for size in labels.shape)]


def _targets(labels: Tensor, ignore_index: int | None, shaping: Shaping) -> tuple[Tensor, Tensor]:
    """A column of labels that are safe to index with, and whether each one counts."""
    labels = labels.reshape(-1, 1).long()
    counts = shaping.counts if ignore_index is None else shaping.counts & (labels != ignore_index)
    return labels * counts, counts


def token_stats(
    logits: Tensor,
    labels: Tensor,
    *,
    ignore_index: int | None = None,
    dtype: torch.dtype | None = None,
    blur: Tensor | None = None,
    **options: Any,
) -> tuple[Exact, Exact]:
    shaping = Shaping(labels, **options)
    index, counts = _targets(labels, ignore_index, shaping)
    found = logits.new_zeros((5, labels.numel(), 1), dtype=torch.float64)
    logprob, logprob_terms, entropy, entropy_terms, running = found
    for rows in _chunks(_labelled(logits, labels), shaping, blur):
        running[rows.at] = rows.running
        logprob[rows.at] = rows.logp.gather(-1, index[rows.at]).where(counts[rows.at], 0.0)
        logprob_terms[rows.at] = rows.size.gather(-1, index[rows.at]).where(counts[rows.at], 0.0)
        entropy[rows.at] = rows.entropy
        entropy_terms[rows.at] = (rows.p * rows.size).sum(-1, keepdim=True)
        if blur is not None:
            slopes = rows.p * (rows.logp + rows.entropy).abs().nan_to_num_(posinf=0)
            entropy_terms[rows.at] += (slopes * blur[rows.at]).sum(-1, keepdim=True)

    found.masked_fill_(~shaping.counts, 0)

    def shaped(*columns: Tensor) -> Exact:
        value, terms, more = (column.reshape(labels.shape) for column in columns)
        return Exact(value, dtype or logits.dtype, terms, accumulator_for(logits.dtype), 1 + more)

    # An error in the sum scales every probability, and so the entropy.
    scaled = running * (1 + entropy.nan_to_num(0))
    return shaped(logprob, logprob_terms, running), shaped(entropy, entropy_terms, scaled)


def token_stats_gradient(
    logits: Tensor,
    labels: Tensor,
    logprob_upstream: Tensor,
    entropy_upstream: Tensor,
    *,
    ignore_index: int | None = None,
    blur: Tensor | None = None,
    **options: Any,
) -> Exact:
    shaping = Shaping(labels, **options)
    index, counts = _targets(labels, ignore_index, shaping)
    a = logprob_upstream.reshape(-1, 1).double() * counts * shaping.steepest
    b = entropy_upstream.reshape(-1, 1).double() * shaping.steepest
    value = logits.new_zeros((labels.numel(), logits.shape[-1]), dtype=torch.float64)
    terms = torch.zeros_like(value, dtype=torch.float32)
    running = value.new_zeros(())
    for rows in _chunks(_labelled(logits, labels), shaping, blur):
        at, p, running = rows.at, rows.p, running.maximum(rows.running.max())
        hit = torch.zeros_like(p).scatter_(-1, index[at], 1.0)
        logp = rows.logp.where(p != 0, 0.0)
        value[at] = a[at] * (hit - p) - b[at] * p * (logp + rows.entropy)
        if rows.slope is not None:
            value[at] *= rows.slope
        weight = a[at].abs() + b[at].abs() * (1 + logp.abs() + rows.entropy)
        # A probability may underflow, and so may its product with a small upstream.
        underflow = weight.maximum(weight.sign()) * _SMALLEST_PROBABILITY
        terms[at] = a[at].abs() * hit + weight * p * rows.size + underflow

    def padded(rows: Tensor) -> Tensor:
        rows = rows.reshape(*labels.shape, logits.shape[-1])
        if rows.shape == logits.shape:
            return rows
        whole = rows.new_zeros(logits.shape)
        _labelled(whole, labels).copy_(rows)
        return whole

    accumulator = accumulator_for(logits.dtype)
    return Exact(padded(value), logits.dtype, padded(terms), accumulator, 1 + running)


def logprobs_from_logits(
    logits: Tensor,
    labels: Tensor,
    *,
    ignore_index: int | None = None,
    dtype: torch.dtype | None = None,
) -> Exact:
    return token_stats(logits, labels, ignore_index=ignore_index, dtype=dtype)[0]


def any_labels(logits: Tensor) -> Tensor:
    """Labels for every row, for a caller that wants entropy alone."""
    return logits.new_zeros(logits.shape[:-1], dtype=torch.int64)


def entropy_from_logits(
    logits: Tensor, chunk_size: int = 1, *, dtype: torch.dtype | None = None
) -> Exact:
    return token_stats(logits, any_labels(logits), dtype=dtype)[1]


def get_category_distribution_entropy(
    bsz: int, logits: Tensor, *, dtype: torch.dtype | None = None
) -> Exact:
    return entropy_from_logits(logits.reshape(bsz, -1, logits.shape[-1]), dtype=dtype)
