"""The exact version of a user's operator, from its reference function."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from assay_reference.exact import Exact, accumulator_for
from assay_reference.exact.traced import InFloat64, Traced

from .description import shard_of
from .record import Function


def is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _gathered(mine: Tensor, dim: int) -> Tensor:
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, mine.detach().cpu().contiguous())
    return torch.cat(everyone, dim).to(mine.device)


class Oracle:
    def __init__(self, reference: Function, shards: Mapping[str | int, int]) -> None:
        self._reference, self._shards = reference, shards
        self._signature = inspect.signature(reference)
        self._dtypes: dict[str, list[torch.dtype | None]] = {}

    def exact(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.differentiate(None, *args, **kwargs)[0]

    def rounded(self, /, *args: Any, **kwargs: Any) -> Any:
        """The reference in float64, as a contender."""
        given = self._signature.bind(*args, **kwargs).arguments
        wide = {name: each.double() if is_float(each) else each for name, each in given.items()}
        with InFloat64().entered():
            results, structure = tree_flatten(self._call(wide))
        pairs = zip(results, self._result_dtypes(given), strict=True)
        return tree_unflatten([r.to(dtype) if dtype else r for r, dtype in pairs], structure)

    def differentiate(self, upstreams: Function | None, /, *args: Any, **kwargs: Any) -> Any:
        mine = self._signature.bind(*args, **kwargs).arguments
        given = {name: self._whole(name, each) for name, each in mine.items()}
        floats = {
            name: each.detach().to(torch.float64, copy=True).requires_grad_(upstreams is not None)
            for name, each in given.items()
            if is_float(each)
        }
        widest = (
            torch.float64 if all(given[n].dtype == torch.float64 for n in floats) else torch.float32
        )
        trace = Traced()

        def exact(place: str | int, found: Any, dtype: torch.dtype | None) -> Any:
            if not is_float(found):
                return self._part(place, found)
            value, terms = found.detach().double(), trace.terms(found.detach())
            limits = torch.finfo(widest)
            terms = terms + limits.smallest_normal / limits.eps  # A step may underflow.
            parts = self._part(place, value), self._part(place, terms)
            return Exact(parts[0], dtype, parts[1], accumulator_for(widest))

        with trace.entered():
            results, structure = tree_flatten(self._call(given | floats))
        dtypes = self._result_dtypes(given)
        value = tree_unflatten(list(map(exact, range(len(results)), results, dtypes)), structure)
        if upstreams is None:
            return value, {}

        seeds = {i: self._whole(i, s) for i, s in enumerate(upstreams(value)) if s is not None}
        wide = tree_map_only(Tensor, Tensor.double, list(seeds.values()))
        with trace.entered():
            gradients = torch.autograd.grad(
                [results[i] for i in seeds], list(floats.values()), wide, materialize_grads=True
            )
        return value, {
            n: exact(n, g, given[n].dtype) for n, g in zip(floats, gradients, strict=True)
        }

    def _call(self, given: Mapping[str, Any]) -> Any:
        bound = inspect.BoundArguments(self._signature, dict(given))
        return self._reference(*bound.args, **bound.kwargs)

    def _result_dtypes(self, given: Mapping[str, Any]) -> list[torch.dtype | None]:
        """Those that the reference gives for these arguments as they are."""
        key = repr(
            {name: each.dtype if isinstance(each, Tensor) else each for name, each in given.items()}
        )
        if key not in self._dtypes:
            with torch.no_grad():
                results = tree_leaves(self._call(given))
            self._dtypes[key] = [each.dtype if is_float(each) else None for each in results]
        return self._dtypes[key]

    def _whole(self, place: str | int, mine: Any) -> Any:
        return _gathered(mine, self._shards[place]) if place in self._shards else mine

    def _part(self, place: str | int, whole: Any) -> Any:
        if place not in self._shards:
            return whole
        return shard_of(whole, self._shards[place], dist.get_rank(), dist.get_world_size())
