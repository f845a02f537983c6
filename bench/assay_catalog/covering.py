"""Few sets of choices, among which every two choices meet: pairwise testing."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")
Choice = str | int | float
Choices = dict[str, Choice]
Aspects = Mapping[str, Sequence[Choice]]
"""What can be chosen for each aspect of an input. The plainest choice comes first."""
Draw = Callable[[], float]
"""`Random.random`, the one method whose numbers Python promises to keep."""


def pick(options: Sequence[T], draw: Draw) -> T:
    return options[int(draw() * len(options))]


def mostly_plain(options: Sequence[T], draw: Draw) -> T:
    """A kernel's fast path needs many plain choices at once."""
    return options[0] if draw() < 0.6 else pick(options, draw)


def every_pair(aspects: Aspects, draw: Draw) -> Iterator[Choices]:
    """Each set starts from a pair that has not met, and greedily adds the most such pairs."""
    names = sorted(aspects, key=lambda name: -len(aspects[name]))
    unmet = {
        frozenset(pair): pair
        for a, b in itertools.combinations(names, 2)
        for pair in itertools.product(((a, x) for x in aspects[a]), [(b, y) for y in aspects[b]])
    }
    while unmet:
        chosen = dict(next(iter(unmet.values())))
        for name in (name for name in names if name not in chosen):
            gains = {
                choice: sum(frozenset([(name, choice), other]) in unmet for other in chosen.items())
                for choice in aspects[name]
            }
            most = max(gains.values())
            best = [choice for choice, gain in gains.items() if gain == most]
            chosen[name] = (pick if most else mostly_plain)(best, draw)
        for pair in itertools.combinations(chosen.items(), 2):
            unmet.pop(frozenset(pair), None)
        yield chosen
