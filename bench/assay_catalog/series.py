"""The cases that a description gives. Each is a series of inputs, with one row in the report."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from random import Random
from typing import Any

from .covering import Aspects, Choices, Draw, every_pair, mostly_plain, pick
from .description import DTYPE, Description, sized
from .record import Call, Case, Support

_DRAWN_INPUTS = 24

Plan = Callable[[Description, Aspects, float, Draw], Iterator[Choices]]


def _sizes(
    description: Description, aspects: Aspects, budget: float, draw: Draw
) -> Iterator[Choices]:
    """Outliers make the ends of a long row count. The largest inputs take the fast paths."""
    space, dtypes = description.space, aspects[DTYPE]
    ends = {name: "outliers" for name, options in aspects.items() if "outliers" in options}
    for sizes in space.alone(budget, draw):
        others = {name: mostly_plain(options, draw) for name, options in aspects.items()}
        yield sized(sizes) | others | ends | {DTYPE: pick([*dtypes[:2], *dtypes], draw)}
    for count, sizes in enumerate(space.in_pairs(budget, draw)):
        plain = {name: options[0] for name, options in aspects.items()}
        yield sized(sizes) | plain | ends | {DTYPE: dtypes[count % min(2, len(dtypes))]}


def _pairs(
    description: Description, aspects: Aspects, budget: float, draw: Draw
) -> Iterator[Choices]:
    space = description.space
    for choices in every_pair({"": space.stretches(), **aspects}, draw):
        stretch = str(choices.pop(""))
        sizes = space.stretched(stretch, budget / (8 if stretch.startswith("many") else 24), draw)
        yield sized(sizes) | {name: choices[name] for name in aspects}


def _drawn(
    description: Description, aspects: Aspects, budget: float, draw: Draw
) -> Iterator[Choices]:
    def choose(name: str) -> Any:
        owner, _, aspect = name.partition(" ")
        if len(aspects[name]) == 1 or owner not in description.arguments:
            return pick(aspects[name], draw)
        return description.arguments[owner].drawn(aspect, aspects[name], draw)

    for _ in range(_DRAWN_INPUTS):
        sizes = description.space.drawn(budget / 8, draw)
        yield sized(sizes) | {name: choose(name) for name in aspects}


@dataclass(frozen=True, kw_only=True)
class Series(Case):
    description: Description
    plan: Plan
    wrap: Callable[[Case], Case]
    share: float

    def parts(self, seed: int, support: Support | None, scale: float = 1) -> Iterator[Case]:
        """A candidate gets a series of what it supports, and not what is left of another."""
        description, on_ranks = self.description, self.worlds is not None
        aspects = description.aspects(support, on_ranks)
        if aspects[DTYPE]:
            budget = description.elements * self.share * scale
            draw = Random(seed if self.plan is _drawn else 0).random
            yield from map(self.part, self.plan(description, aspects, budget, draw))

    def part(self, choices: Choices) -> Case:
        case = self.wrap(self.description.make(self.name, choices))
        return replace(case, name=self.name, worlds=self.worlds, original=False, repeated=False)

    def simpler(self, case: Case, aspect: str) -> Iterator[Case]:
        """Parts that differ from `case` in that aspect alone, from the simplest."""
        choices, description = json.loads(case.choices), self.description
        size = description.space.sizes.get(aspect.removeprefix("the size of "))
        if size and aspect.startswith("the size of "):
            steps = (2**power + 1 for power in range(20))
            smaller = dict.fromkeys(map(size.nearest, (1, *steps)))
            options: Any = [each for each in smaller if each < choices[aspect]]
        else:
            options = description.aspects(on_ranks=True)[aspect][: aspect != DTYPE]
        # A candidate may lack an argument that it was not given.
        if choices[aspect] != "absent":
            yield from (self.part(choices | {aspect: o}) for o in options if o != choices[aspect])

    @property
    def has_free_sizes(self) -> bool:
        sizes = self.description.space.sizes.values()
        tensors = self.description.tensors.values()
        is_fixed = any(each.isdigit() for tensor in tensors for each in tensor.dimensions)
        return not is_fixed and all(size.least <= 1 and size.multiple == 1 for size in sizes)


def cases(
    description: Description,
    suffix: str = "",
    wrap: Callable[[Case], Case] = lambda case: case,
    share: float | None = None,
    **fields: Any,
) -> list[Case]:
    """`wrap` changes each input's case. `fields` are those of the whole, such as `worlds`.

    `share` is of the description's `elements`. It is small on ranks, where exact versions are slow.
    """
    share = share or (1 / 16 if "worlds" in fields else 1)
    plans = {"described pairs": _pairs, "described sizes": _sizes, "drawn": _drawn}
    return [
        Series(
            name + suffix,
            lambda context: Call(),
            description=description,
            plan=plan,
            wrap=wrap,
            share=share,
            original=False,
            **fields,
        )
        for name, plan in plans.items()
    ]
