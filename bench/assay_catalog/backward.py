"""Drives a call and its backward pass, with upstream gradients as real losses give them."""

import functools
import math
import random
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .record import Function
from .strides import laid_out

UPSTREAMS = ("random", "of a sum", "of a mean", "masked", "strided", "scaled")
CALLS = ("once", "twice", "after another call")


@functools.cache
def _pool() -> Tensor:
    """Away from 0, where any gradient would pass. Its length is a prime, so that rows differ."""
    draw = random.Random(0).random
    numbers = [(0.5 + 1.5 * draw()) * (1 if draw() < 0.5 else -1) for _ in range(10_007)]
    return torch.tensor(numbers, dtype=torch.float32)


def _upstream(kind: str, salt: int, shape: torch.Size, dtype: torch.dtype, device: Any) -> Tensor:
    """It follows from the result's shape, so that a failing input can be shrunk without it."""
    count = math.prod(shape)
    if kind in ("of a sum", "of a mean"):
        value = 1 if kind == "of a sum" else 1 / max(1, count)
        return torch.full((), value, dtype=dtype, device=device).expand(shape)
    pool = _pool().roll(1009 * salt).to(device, dtype)
    seeds = pool.repeat(count // len(pool) + 1)[:count].view(shape)
    if kind == "masked" and shape:
        seeds[1::3] = 0
        seeds[..., : shape[-1] // 3] = 0
    if kind == "strided":
        return laid_out(seeds, "transposed" if len(shape) > 1 else "every other")
    return seeds * 64 if kind == "scaled" else seeds


_kept_upstream = functools.lru_cache(maxsize=4)(_upstream)


@dataclass(frozen=True)
class Backward:
    places: Mapping[str, int | str]
    """The arguments that need a gradient: each one's position or keyword."""
    results: Container[int]
    """The results that get an upstream gradient."""
    differentiate: Function
    """The exact version: `Description.differentiate`."""
    split: Container[int] = ()
    """The results of which each rank has its own part, and so its own upstream."""
    upstream: str = UPSTREAMS[0]
    calls: str = CALLS[0]
    timed: bool = False
    """Only the two passes are made."""

    def upstreams(self, results: Any) -> list[Tensor | None]:
        """For tensors, or for their exact versions."""

        def of(index: int, result: Any) -> Tensor:
            like = getattr(result, "value", result)
            salt = index + (7 * dist.get_rank() if index in self.split else 0)
            make = _kept_upstream if self.timed else _upstream
            return make(self.upstream, salt, like.shape, result.dtype, like.device)

        leaves = enumerate(tree_leaves(results))
        return [of(index, result) if index in self.results else None for index, result in leaves]

    def drive(self, utility: Function, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        found = {} if self.timed else {"without gradients": utility(*args, **kwargs)}
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs
        leaves = [given[place].detach().requires_grad_() for place in self.places.values()]
        given.update(zip(self.places.values(), leaves, strict=True))

        def call(given: Mapping[Any, Any]) -> Any:
            return utility(*(given[i] for i in range(len(args))), **{k: given[k] for k in kwargs})

        value = found["value"] = call(given)
        if self.calls == "after another call":
            call(tree_map_only(Tensor, _another, given))
        outputs, seeds = _chosen(tree_leaves(value), self.upstreams(value))
        for again in [True] * (self.calls == "twice") + [False]:
            gradients = torch.autograd.grad(outputs, leaves, seeds, again, materialize_grads=True)
        found["gradient"] = dict(zip(self.places, gradients, strict=True))
        if not self.timed:
            fresh = [seed for seed in self.upstreams(value) if seed is not None]
            found["upstream unchanged"] = all(map(torch.equal, seeds, fresh))
        return found

    def exact(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        value, gradients = self.differentiate(self.upstreams, *args, **kwargs)
        found = {"value": value, "gradient": {name: gradients[name] for name in self.places}}
        if self.timed:
            return found
        return {"without gradients": value, **found, "upstream unchanged": True}


def _another(tensor: Tensor) -> Tensor:
    other = tensor.detach().roll(1, 0) if tensor.dim() else tensor.detach()
    return other.contiguous().requires_grad_(tensor.requires_grad)


def _chosen(
    results: Sequence[Any], seeds: Sequence[Tensor | None]
) -> tuple[list[Any], list[Tensor]]:
    outputs = [result for result, seed in zip(results, seeds, strict=True) if seed is not None]
    return outputs, [seed for seed in seeds if seed is not None]
