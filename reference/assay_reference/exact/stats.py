"""Means and variances by their definitions, on every rank's values gathered in float64."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import Exact, accumulator_for, plain_share

F32, F64 = torch.float32, torch.float64


@dataclass(frozen=True)
class _Moments:
    count: Tensor
    mean: Tensor
    variance: Tensor
    size: Tensor
    """The mean magnitude."""

    @property
    def variance_terms(self) -> Tensor:
        """Each squared distance moves by the distance, times the rounding of the mean."""
        return self.variance + self.size * (self.variance.sqrt() + self.size * torch.finfo(F64).eps)

    @property
    def growth(self) -> Tensor:
        """Of those terms in float32, where the square of the mean's rounding can be the largest."""
        return (1 + self.size**2 * plain_share(F32) / self.variance_terms).nan_to_num(1)

    def exact_variance(self, dtype: torch.dtype) -> Exact:
        return Exact(self.variance, dtype, self.variance_terms, F64, self.growth)

    def sample_std(self, dtype: torch.dtype | None) -> Exact:
        std = (self.variance * self.count / (self.count - 1)).sqrt()
        return Exact(std, dtype, std + self.size, F64)


def _gathered(mine: Tensor) -> list[Tensor]:
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, mine.cpu())
    return [theirs.to(mine.device) for theirs in everyone]


def _sample(accelerator: Any, xs: Tensor, mask: Tensor | None = None) -> Tensor:
    """A row of values above a row of their weights."""
    weights = torch.ones_like(xs) if mask is None else mask
    pair = torch.broadcast_tensors(xs.detach().double(), weights.double())
    mine = torch.stack([tensor.flatten() for tensor in pair])
    shared = accelerator is not None and accelerator.use_distributed
    return torch.cat(_gathered(mine), 1) if shared else mine


def _moments(sample: Tensor) -> _Moments:
    values, weights = sample[:, sample[1] != 0]
    count = weights.sum()

    def average(terms: Tensor) -> Tensor:
        return (weights * terms).sum() / count if count else count

    mean = average(values)
    return _Moments(count, mean, average((values - mean) ** 2), average(values.abs()))


def get_global_statistics(
    accelerator: Any, xs: Tensor, mask: Tensor | None = None, device: Any = "cpu"
) -> tuple[Exact, Exact, Exact]:
    found = _moments(_sample(accelerator, xs, mask).to(device))
    dtype = accumulator_for(xs.dtype)
    weighted = mask is not None and mask.is_floating_point()
    return (
        Exact(found.mean, dtype, found.size, F64),
        found.exact_variance(dtype),
        Exact(found.count, F64, found.count * weighted, F64),
    )


def whiten(
    xs: Tensor, mask: Tensor | None, shift_mean: bool = True, accelerator: Any = None
) -> Exact:
    found, values = _moments(_sample(accelerator, xs, mask)), xs.detach().double()
    dtype = (xs - xs.sum() / (1 if mask is None else mask.sum())).dtype
    if not found.count:
        return Exact(torch.zeros_like(values), dtype)
    variance = found.variance + 1e-6
    whitened = (values - found.mean) / variance.sqrt()
    terms = (values.abs() + found.size) / variance.sqrt()
    terms += whitened.abs() * found.variance_terms / variance
    if shift_mean:
        return Exact(whitened, dtype, terms, F64)
    return Exact(whitened + found.mean, dtype, terms + found.size, F64)


def running_moments(
    accelerator: Any,
    batches: Sequence[Tensor],
    mean: float = 0,
    var: float = 1,
    count: float = 1e-24,
) -> dict[str, Any]:
    """What each update returns, and the attributes after the last, from this starting state."""
    samples = [_sample(accelerator, batch) for batch in batches]
    returned = [
        (
            Exact(batch.mean, None, batch.size, F64),
            batch.sample_std(None) if batch.count > 1 else 0.0,
        )
        for batch in map(_moments, samples)
    ]
    # Two values that have the starting state's moments.
    start = samples[0].new_tensor([[mean - var**0.5, mean + var**0.5], [count / 2] * 2])
    stream = torch.cat([start, *samples], 1)
    found = _moments(stream.cpu() if accelerator.use_distributed else stream)
    if not any(sample.numel() for sample in samples):
        return {"returned": returned, "mean": mean, "var": var, "std": 1, "count": count}
    dtype = accumulator_for(batches[-1].dtype) if accelerator.use_distributed else F32

    def kept(state: Exact) -> Exact:
        """Others may carry on from the attribute as it is rounded, even for float64 batches."""
        narrower = plain_share(state.dtype) / plain_share(batches[-1].dtype)
        return replace(state, growth=state.growth * narrower)

    return {
        "returned": returned,
        "mean": kept(Exact(found.mean, dtype, found.size, F64)),
        "var": kept(found.exact_variance(dtype)),
        "std": kept(found.sample_std(F32)) if found.count > 1 else 1,
        "count": found.count.item(),
    }


def reduce_mean(tensor: Tensor) -> Exact | Tensor:
    if not dist.is_initialized():
        return tensor.clone()
    everyone = torch.stack(_gathered(tensor.detach().double()))
    size = everyone.abs().mean(0)
    if not tensor.is_floating_point():
        return Exact(everyone.mean(0), torch.get_default_dtype(), size, F64)
    return Exact(everyone.mean(0), tensor.dtype, size, accumulator_for(tensor.dtype))
