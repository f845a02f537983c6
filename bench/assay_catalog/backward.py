"""Drives a call and its backward pass, with upstream gradients as real losses give them."""

import functools
import math
import random
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .record import Function
from .strides import laid_out

UPSTREAMS = ("random", "of a sum", "of a mean", "masked", "clipped", "strided", "scaled", "tiny")
CALLS = ("once", "twice", "after another call", "after an update in place")


@functools.cache
def _pool() -> Tensor:
    """Away from 0, where any gradient would pass. Its length is a prime, so that rows differ."""
    draw = random.Random(0).random
    numbers = [(0.5 + 1.5 * draw()) * (1 if draw() < 0.5 else -1) for _ in range(10_007)]
    return torch.tensor(numbers, dtype=torch.float32)


def _upstream(
    kind: str, scale: float, salt: int, shape: torch.Size, dtype: torch.dtype, device: Any
) -> Tensor:
    """It follows from the result's shape, so that a failing input can be shrunk without it."""
    count = math.prod(shape)
    if kind in ("of a sum", "of a mean"):
        value = scale if kind == "of a sum" else scale / max(1, count)
        return torch.full((), value, dtype=dtype, device=device).expand(shape)
    pool = (_pool().roll(1009 * salt) * scale).to(device, dtype)
    seeds = pool.repeat(count // len(pool) + 1)[:count].view(shape)
    if kind == "masked" and shape:
        seeds[1::3] = 0
        seeds[..., : shape[-1] // 3] = 0
    if kind == "strided":
        return laid_out(seeds, "transposed" if len(shape) > 1 else "every other")
    if kind == "clipped":  # Unlike a mask's, its zeros differ from one result to the next.
        return seeds.relu_()
    # A mean over a hundred million tokens. Float16 is trained with a scaled loss.
    tiny = 2**-8 if dtype == torch.float16 else 2**-27
    return seeds.mul_({"scaled": 64, "tiny": tiny}.get(kind, 1))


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
    scale: float = 1
    """Of every upstream."""
    others: Mapping[int | str, Any] = field(default_factory=dict)
    """By position or keyword: plain arguments for another call."""

    def upstreams(self, results: Any) -> list[Tensor | None]:
        """For tensors, or for their exact versions."""

        def of(index: int, result: Any) -> Tensor:
            like = getattr(result, "value", result)
            salt = index + (7 * dist.get_rank() if index in self.split else 0)
            make = _kept_upstream if self.timed else _upstream
            return make(self.upstream, self.scale, salt, like.shape, result.dtype, like.device)

        leaves = enumerate(tree_leaves(results))
        return [of(index, result) if index in self.results else None for index, result in leaves]

    def drive(self, utility: Function, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if self.calls == "after an update in place":
            utility = functools.partial(_after_an_update, utility)
        found = {} if self.timed else {"without gradients": utility(*args, **kwargs)}
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs
        leaves = [given[place].detach().requires_grad_() for place in self.places.values()]
        given.update(zip(self.places.values(), leaves, strict=True))

        def call(given: Mapping[Any, Any]) -> Any:
            return utility(*(given[i] for i in range(len(args))), **{k: given[k] for k in kwargs})

        value = found["value"] = call(given)
        if self.calls == "after another call":
            call(tree_map_only(Tensor, _another, given) | self.others)
        outputs, seeds = _chosen(tree_leaves(value), self.upstreams(value))
        for again in [True] * (self.calls == "twice") + [False]:
            gradients = torch.autograd.grad(outputs, leaves, seeds, again, materialize_grads=True)
        found["gradient"] = dict(zip(self.places, gradients, strict=True))
        if not self.timed:
            _, fresh = _chosen(tree_leaves(value), self.upstreams(value))
            found["upstream unchanged"] = all(map(torch.equal, seeds, fresh))
        return found

    def exact(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        value, gradients = self.differentiate(self.upstreams, *args, **kwargs)
        found = {"value": value, "gradient": {name: gradients[name] for name in self.places}}
        if self.timed:
            return found
        return {"without gradients": value, **found, "upstream unchanged": True}


def _after_an_update(utility: Function, /, *args: Any, **kwargs: Any) -> Any:
    """The same tensors held other values in the call before, as weights do in training."""
    leaves = tree_leaves((args, kwargs))
    tensors = [t.data for t in leaves if isinstance(t, Tensor) and 0 not in t.stride()]

    def flip() -> None:
        for tensor in tensors:
            tensor.copy_(tensor.flip(list(range(tensor.dim()))))

    flip()
    try:
        utility(*args, **kwargs)
    finally:
        flip()
    return utility(*args, **kwargs)


def _another(tensor: Tensor) -> Tensor:
    other = tensor.detach().roll(1, 0) if tensor.dim() else tensor.detach()
    return other.contiguous().requires_grad_(tensor.requires_grad)


def _chosen(
    results: Sequence[Any], seeds: Sequence[Tensor | None]
) -> tuple[list[Any], list[Tensor]]:
    """A result need not depend on the arguments that have a gradient in this call."""
    pairs = zip(results, seeds, strict=True)
    used = [(result, seed) for result, seed in pairs if seed is not None and result.requires_grad]
    return [result for result, _ in used], [seed for _, seed in used]
