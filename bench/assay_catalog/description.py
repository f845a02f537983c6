"""What is ordinary for a call, and the case that one set of choices makes of it."""

import json
import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .arguments import ABSENT, ROWS, Argument, Floats, Number, Scene, TensorArgument
from .backward import CALLS, UPSTREAMS, Backward
from .context import Context
from .covering import Aspects, Choice, Choices
from .record import Call, Case, Function, Support, dtype_name
from .sizes import Size, Sizes, Space
from .strides import LAYOUTS, laid_out

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

DTYPE = "the dtype"
"""Like the other aspects of the whole call, it is named apart from any argument."""

# A GPU's grid has at most 65,535 blocks in its second and third dimensions.
_ANY_ROWS = Size(0, 70_001)
_SPREADS: dict[Choice, Callable[[int], list[int]]] = {
    "one": lambda n: [n],
    "few sequences": lambda n: [count := 1 + n % 3, -(-n // count)],
    "short sequences": lambda n: [-(-n // 2), 2],
    "three": lambda n: [2, -(-n // 4), 2],
}
_BATCHES = ("equal", "unequal", "empty on rank 0")


def shard_of(tensor: Tensor, dim: int, rank: int, world: int) -> Tensor:
    """As DTensor cuts it: the last shards may be short, or empty."""
    size = tensor.shape[dim]
    each = -(-size // world)
    start = min(rank * each, size)
    return tensor.narrow(dim, start, min(each, size - start))


def _has_extremes(chosen: Choices) -> bool:
    return any(
        chosen[aspect.removesuffix(" value")] != "none" and 1e30 < abs(float(choice)) < math.inf
        for aspect, choice in chosen.items()
        if aspect.endswith(" special value")
    )


@dataclass(frozen=True, kw_only=True)
class Description:
    arguments: Mapping[str, Argument]
    """In order. Those from the first optional one on are passed by keyword."""
    sizes: Mapping[str, Size] = field(default_factory=dict)
    dtypes: Sequence[torch.dtype] = DTYPES
    additions: Container[str] = ()
    """Optional arguments that a candidate may lack."""
    keywords: Container[str] = ()
    """Others that can be passed only by keyword."""
    arrange: Callable[[Context, dict[str, Any]], Call] | None = None
    """Makes the call, where it takes something else than these, such as a model that holds them."""
    case: Mapping[str, Any] = field(default_factory=dict)
    """Other fields of each `Case`, such as `drive`."""
    differentiate: Function | None = None
    """`differentiate(upstreams, *args, **kwargs)` returns the exact result, and the exact gradients
    by name. `upstreams(result)` lists a tensor for each of its parts, or None."""
    results: Sequence[int] = (0,)
    """The parts of the result that have a gradient."""
    elements: int = 4_200_000
    """The `cost` of the largest input."""
    cost: Callable[[Sizes], float] | None = None
    """By default, the elements of the largest tensor."""
    shared: bool = True
    """Whether all ranks draw the same values."""
    batch: str | None = None
    """The size that they may differ in."""
    shards: Mapping[str | int, int] = field(default_factory=dict)
    """The dimension in which each rank has a part: of arguments by name, and results by number."""
    even: Container[str] = ()
    """Sizes that the ranks must divide."""

    @cached_property
    def tensors(self) -> dict[str, TensorArgument]:
        return {n: a for n, a in self.arguments.items() if isinstance(a, TensorArgument)}

    @cached_property
    def space(self) -> Space:
        names = dict.fromkeys(name for tensor in self.tensors.values() for name in tensor.names)
        sizes = {
            name: self.sizes.get(name, _ANY_ROWS if name == ROWS else Size()) for name in names
        }
        return Space(sizes, self.cost or (lambda sizes: max(self.elements_at(sizes).values())))

    @cached_property
    def differentiable(self) -> list[str]:
        """A copy's gradient is a sum over the ranks, which some kernels leave to their callers."""
        floats = [n for n, a in self.tensors.items() if isinstance(a, Floats) and a.gradient]
        return [n for n in floats if self.differentiate and (not self.shards or n in self.shards)]

    def elements_at(self, sizes: Sizes) -> dict[str, int]:
        leading = [sizes.get(ROWS, 1)]
        return {n: math.prod(a.shape_in(sizes, leading)) for n, a in self.tensors.items()}

    def aspects(self, support: Support | None = None, on_ranks: bool = False) -> Aspects:
        """All that can be chosen but the sizes, within what a candidate supports."""
        support = support or Support()
        kinds = list(LAYOUTS)[: list(LAYOUTS).index(support.layout) + 1]
        names = [
            name for name in map(dtype_name, self.dtypes) if name in (support.dtypes or [name])
        ]
        found: dict[str, Sequence[Choice]] = {DTYPE: names}
        if any("..." in tensor.dimensions for tensor in self.tensors.values()):
            found["the leading dimensions"] = list(_SPREADS)[
                : 1 if 0 in self.shards.values() else None
            ]
        for name, argument in self.arguments.items():
            own = dict(argument.aspects())
            if isinstance(argument, TensorArgument):
                unfit = "expanded" if getattr(argument, "written", False) else ""
                own["layout"] = [each for kind in kinds for each in LAYOUTS[kind] if each != unfit]
                if argument.optional:
                    own[""] = ["given", ABSENT]
            elif argument.optional:
                own[""] = [ABSENT, *own[""]]
            if name in self.additions and support.lacks([name]):
                own = {"": [ABSENT]}
            found |= {f"{name} {aspect}".strip(): options for aspect, options in own.items()}
        if self.differentiable and support.gradients:
            found |= {"the upstream": UPSTREAMS, "the backward pass": CALLS}
            for aspect, each in (
                ("the result used", self.results),
                ("the gradient of", self.differentiable),
            ):
                found[aspect] = ["all", *each] if len(each) > 1 else ["all"]
        if on_ranks and self.batch:
            found["the batches"] = _BATCHES
        return found

    def plain(self, dtype: torch.dtype, sizes: Sizes, backward: bool) -> Choices:
        first = {
            name: options[0] for name, options in self.aspects(Support(gradients=backward)).items()
        }
        return first | {DTYPE: dtype_name(dtype)} | sized(sizes)

    def make(self, name: str, choices: Choices, timed: bool = False) -> Case:
        """A choice that is left out is the plainest, so a saved case outlives a new aspect."""
        plain = {aspect: options[0] for aspect, options in self.aspects().items()}
        chosen, text = plain | choices, json.dumps(choices, sort_keys=True)
        present = [each for each in self.arguments if chosen.get(each) != ABSENT]
        positional = []
        for each, argument in self.arguments.items():
            if argument.optional or each in self.keywords:
                break
            positional.append(each)

        # Each contender gets a copy. A workload's would be kept for the whole run.
        kept: dict[int, dict[str, Any]] = {}

        def inputs(context: Context) -> Call:
            if context.variant not in kept:
                kept[context.variant] = self._draw(chosen, present, replace(context, key=text))
            made = kept.pop(context.variant) if timed else dict(kept[context.variant])
            for each in (each for each in present if each in self.tensors):
                made[each] = laid_out(made[each], str(chosen[f"{each} layout"]))
            if self.arrange:
                return self.arrange(replace(context, key=text, draws=1000), made)
            return Call(*[made.pop(each) for each in positional], **made)

        fields = dict(self.case)
        wanted = [each for each in self.differentiable if each in present]
        if "the upstream" in choices and wanted and self.differentiate:
            wanted = [chosen["the gradient of"]] if chosen["the gradient of"] in wanted else wanted
            used = chosen["the result used"]
            places = {n: positional.index(n) if n in positional else n for n in present}
            backward = Backward(
                {each: places[each] for each in wanted},
                self.results if used == "all" else [int(used)],
                self.differentiate,
                [place for place in self.shards if isinstance(place, int)],
                str(chosen["the upstream"]),
                str(chosen["the backward pass"]),
                timed,
                # So that an upstream times the dtype's lowest number is still in range.
                2**-7 if _has_extremes(chosen) else 1,
                {
                    places[each]: number.high if chosen[each] == number.low else number.low
                    for each, number in self.arguments.items()
                    if each in present and isinstance(number, Number)
                },
            )
            fields |= {"drive": backward.drive, "exact": backward.exact}
        absent = tuple(f"{each} " for each in self.arguments if each not in present)
        odd = {k: v for k, v in choices.items() if v != plain.get(k) and not k.startswith(absent)}
        told = (
            f"{key.removeprefix('the ').removeprefix('size of ')} = {odd[key]}"
            for key in odd
            if key != DTYPE
        )
        return Case(
            name,
            inputs,
            getattr(torch, str(chosen[DTYPE])),
            parameters=() if self.arrange else positional,
            choices=text,
            about=", ".join([str(chosen[DTYPE]), *told]),
            **fields,
        )

    def _draw(self, chosen: Choices, present: Sequence[str], context: Context) -> dict[str, Any]:
        rank, world = context.rank, context.world
        sizes = {name: int(chosen[f"the size of {name}"]) for name in self.space.sizes}
        for name in (name for name in sizes if name in self.even):
            sizes[name] += -sizes[name] % (world * self.space.sizes[name].multiple)
        if self.batch and (batches := chosen.get("the batches", "equal")) != "equal":
            sizes[self.batch] = sizes[self.batch] * rank + (batches == "unequal")
        leading = _SPREADS[chosen.get("the leading dimensions", "one")](sizes.get(ROWS, 1))
        own = replace(context, rank=0) if self.shared else context
        scene = Scene(own, getattr(torch, str(chosen[DTYPE])), sizes, leading)

        def make(name: str) -> Any:
            mine = {k[len(name) :].strip(): v for k, v in chosen.items() if k.split()[0] == name}
            made = self.arguments[name].make(mine, scene)
            return shard_of(made, self.shards[name], rank, world) if name in self.shards else made

        scene.plain.update({name: make(name) for name in present if name not in self.tensors})
        return {name: make(name) if name in self.tensors else scene.plain[name] for name in present}


def sized(sizes: Sizes) -> Choices:
    return {f"the size of {name}": size for name, size in sizes.items()}
