"""The sizes at which an operator is tried. Few dimensions are large at once, so they stay cheap."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

from .covering import Draw, pick

Sizes = dict[str, int]


@dataclass(frozen=True)
class Size:
    """What is ordinary for a dimension."""

    least: int = 1
    most: int = 16_384
    _: KW_ONLY
    real: Sequence[int] = ()
    """Those of real models."""
    multiple: int = 1

    def __post_init__(self) -> None:
        numbers = (self.least, self.most, self.multiple, *self.real)
        if not all(type(number) is int for number in numbers):
            raise TypeError(f"a Size holds whole numbers, but got {self}")
        if not 0 <= self.least <= self.most or not 0 < self.multiple <= self.most:
            raise ValueError(
                f"a Size needs 0 <= least <= most and a multiple in it, but got {self}"
            )

    def nearest(self, size: int) -> int:
        units = -(-max(size, self.least) // self.multiple)
        return min(units, self.most // self.multiple) * self.multiple

    def steps(self) -> list[int]:
        """Kernels choose their blocks by the size, so these reach each choice and its edges."""
        powers = [2**exponent for exponent in range(self.most.bit_length())]
        between = [3 * power for power in powers[:11:2]] + [power - 1 for power in powers[:13:3]]
        steps = {*powers, *(power + 1 for power in powers), *between, *self.real, self.most}
        return sorted({self.nearest(step) for step in steps})


class Space:
    """All of an operator's dimensions. `cost` is about the elements that a call has to handle."""

    def __init__(self, sizes: Mapping[str, Size], cost: Callable[[Sizes], float]) -> None:
        self.sizes, self._cost = sizes, cost

    def all_near(self, size: int) -> Sizes:
        return {name: each.nearest(size) for name, each in self.sizes.items()}

    def _small(self, draw: Draw, options: Sequence[int] = (3, 4, 5)) -> Sizes:
        return {name: each.nearest(pick(options, draw)) for name, each in self.sizes.items()}

    def _grown(
        self, sizes: Sizes, names: Sequence[str], budget: float, most: int = 1 << 30
    ) -> Sizes:
        """With these as large as the budget allows."""

        def at(size: int) -> Sizes:
            return sizes | {name: self.sizes[name].nearest(size) for name in names}

        return at(
            max(1, bisect.bisect(range(1, most + 1), budget, key=lambda n: self._cost(at(n))))
        )

    def largest(self, budget: float) -> Sizes:
        return self._grown({}, list(self.sizes), budget)

    def alone(self, budget: float, draw: Draw) -> Iterator[Sizes]:
        """Each dimension at each of its steps, from the smallest."""
        steps = [(step, name) for name, size in self.sizes.items() for step in size.steps()]
        for step, name in sorted(steps):
            if self._cost(sizes := self._small(draw) | {name: step}) <= budget:
                yield sizes
        yield from map(self.all_near, (1, 64))

    def in_pairs(self, budget: float, draw: Draw) -> Iterator[Sizes]:
        """Each two dimensions, from the most of one to the most of the other."""
        names = sorted(self.sizes, key=lambda name: -self.sizes[name].most)
        for first, second in itertools.combinations(names, 2):
            size = self.sizes[first]
            steps = sorted(set(map(size.nearest, (size.most, *size.real))), reverse=True)
            while steps[-1] > 64:
                steps.append(size.nearest(2 ** (steps[-1].bit_length() - 3) + 1))
                if steps[-1] >= steps[-2]:
                    break
            for step in steps:
                sizes = self._grown(self._small(draw) | {first: step}, [second], budget)
                if self._cost(sizes) <= budget:
                    yield sizes
                if sizes[second] + self.sizes[second].multiple > self.sizes[second].most:
                    break
        if len(names) > 2:
            yield self.largest(budget)

    def stretches(self) -> list[str]:
        each = [f"{amount} {name}" for amount in ("some", "many") for name in self.sizes]
        return ["small", "equal", "all", *each]

    def stretched(self, stretch: str, budget: float, draw: Draw) -> Sizes:
        amount, _, name = stretch.partition(" ")
        match amount:
            case "small":
                return self._small(draw, range(2, 20))
            case "equal":
                return self._grown({}, list(self.sizes), budget, pick((8, 33, 64), draw))
            case "all":
                sizes = self.largest(budget / 2)
                return {name: self._varied(name, size, draw) for name, size in sizes.items()}
        most = self.sizes[name].most // (48 if amount == "some" else 1)
        sizes = self._grown(self._small(draw), [name], budget, max(most, 24))
        return sizes | {name: self._varied(name, sizes[name], draw)}

    def _varied(self, name: str, size: int, draw: Draw) -> int:
        """Somewhat smaller. Half are round, as the fast paths need."""
        size = int(size * (1 - draw() / 2))
        unit = (64 if size >= 64 else 8 if size >= 8 else 1) if draw() < 0.5 else 1
        return self.sizes[name].nearest(max(1, size // unit * unit))

    def drawn(self, budget: float, draw: Draw) -> Sizes:
        """Each octave is as likely as any other."""
        sizes = self.all_near(1)
        for name in sorted(self.sizes, key=lambda _: draw()):
            most = self._grown(sizes, [name], budget)[name]
            sizes[name] = self._varied(name, min(most, int((2 * most) ** draw()) + 1), draw)
        return sizes
