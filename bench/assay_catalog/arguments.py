"""What is ordinary for an argument: the aspects in which it varies, and how each choice is made."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor

from . import values
from .context import Context
from .covering import Aspects, Choice, Draw, pick

ROWS = "rows"
"""The name of the size that `...` stands for."""
ABSENT = "absent"

_MASKS = (
    *("bool", "int64", "uint8", "int32", "float32", "float16", "values' dtype"),
    *("counts", "weights", "weights that sum to under 1"),
)


@dataclass(frozen=True)
class Scene:
    """What all the arguments of one call share."""

    context: Context
    dtype: torch.dtype
    sizes: Mapping[str, int]
    leading: Sequence[int]
    """The dimensions over which the rows are spread."""
    plain: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Argument:
    optional: bool = False
    """It is also left out."""

    def aspects(self) -> Aspects:
        raise NotImplementedError

    def drawn(self, aspect: str, options: Sequence[Choice], draw: Draw) -> Choice:
        return pick(options, draw)

    def make(self, chosen: Mapping[str, Any], scene: Scene) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class Number(Argument):
    """Any number in a range: an int if both ends are."""

    low: float
    high: float
    _: KW_ONLY
    usual: Sequence[float] = ()

    def __post_init__(self) -> None:
        if not -math.inf < self.low <= self.high < math.inf:
            raise ValueError(
                f"a Number needs finite ends, low to high, but got {self.low, self.high}"
            )

    def _at(self, share: float) -> float:
        low, high = self.low, self.high
        is_wide = 0 < 200 * low < high
        value = low * (high / low) ** share if is_wide else low + (high - low) * share
        if type(low) is type(high) is int:
            return round(value)
        return min(max(float(f"{value:.3g}"), low), high)

    def aspects(self) -> Aspects:
        return {"": list(dict.fromkeys([*self.usual, *map(self._at, (0.4, 0, 1, 0.1, 0.8))]))}

    def drawn(self, aspect: str, options: Sequence[Choice], draw: Draw) -> Choice:
        return pick(options, draw) if draw() < 0.3 else self._at(draw())

    def make(self, chosen: Mapping[str, Any], scene: Scene) -> Any:
        return chosen[""]


@dataclass(frozen=True)
class OneOf(Argument):
    """Any of a list of plain values. The first is the usual one."""

    options: Sequence[Any]

    def __post_init__(self) -> None:
        if not isinstance(self.options, list | tuple) or not self.options:
            raise TypeError(f"OneOf takes a list of values, but got {self.options!r}")

    def _by_name(self) -> dict[str, Any]:
        return {getattr(each, "__name__", repr(each)): each for each in self.options}

    def aspects(self) -> Aspects:
        return {"": list(self._by_name())}

    def make(self, chosen: Mapping[str, Any], scene: Scene) -> Any:
        return self._by_name()[chosen[""]]


@dataclass(frozen=True)
class TensorArgument(Argument):
    shape: str
    """Names and numbers, as in "... width". `...` is one or more dimensions of rows."""

    def __post_init__(self) -> None:
        if not isinstance(self.shape, str) or not re.fullmatch(
            r"\s*(\.\.\.)?(\s*\b(\d+|[^\W\d]\w*)\b)*\s*", self.shape
        ):
            raise ValueError(
                f'a shape is a string of names and numbers, perhaps after "...", such as '
                f'"... width", but got {self.shape!r}'
            )

    @property
    def dimensions(self) -> list[str]:
        return self.shape.replace("...", "... ").split()

    @property
    def names(self) -> list[str]:
        return [ROWS if each == "..." else each for each in self.dimensions if not each.isdigit()]

    def shape_in(self, sizes: Mapping[str, int], leading: Sequence[int]) -> list[int]:
        shape: list[int] = []
        for each in self.dimensions:
            shape += leading if each == "..." else [int(each) if each.isdigit() else sizes[each]]
        return shape

    def make(self, chosen: Mapping[str, Any], scene: Scene) -> Tensor:
        shape = self.shape_in(scene.sizes, scene.leading)
        rows, columns = math.prod(shape[:-1]), math.prod(shape[-1:])
        matrix = self.matrix(max(1, rows), max(1, columns), chosen, scene)
        return matrix[:rows, :columns].reshape(shape)

    def matrix(self, rows: int, columns: int, chosen: Mapping[str, Any], scene: Scene) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class Floats(TensorArgument):
    """A tensor of numbers about `mean`. The four limits after `std` are multiples of it."""

    _: KW_ONLY
    mean: float = 0
    std: float = 1
    small: float = 2**-8
    large: float = 32
    offset: float = 8
    outlier: float = 8
    special: Sequence[float] = ()
    """Such as -inf for masked tokens. A row never holds only these. One that is beyond the dtype
    stands for its lowest or highest number."""
    through: Callable[[Tensor], Tensor] | None = None
    """Maps a matrix of such rows to valid ones, as `torch.abs` does for positive numbers."""
    dtype: torch.dtype | None = None
    """Where it does not follow the call's."""
    gradient: bool = True
    written: bool = False
    """The call changes it, so it is never expanded."""

    def aspects(self) -> Aspects:
        if not self.special:
            return {"values": values.VALUES}
        specials = [repr(float(each)) for each in self.special]
        return {"values": values.VALUES, "special": values.SPECIALS, "special value": specials}

    def matrix(self, rows: int, columns: int, chosen: Mapping[str, Any], scene: Scene) -> Tensor:
        context, dtype = scene.context, self.dtype or scene.dtype
        limits = torch.finfo(dtype)
        found = values.shaped(
            context.normal((rows, columns), torch.promote_types(dtype, torch.float32)),
            chosen["values"],
            context,
            small=self.small,
            large=self.large,
            offset=min(self.offset, 0.5 / limits.eps),  # Beyond that, no spread would be left.
            outlier=self.outlier,
        )
        found.mul_(self.std).add_(self.mean + self.std * context.rank)
        found.clamp_(limits.min / 2, limits.max / 2)
        if chosen.get("special", "none") != "none":
            places = values.special_places(rows, columns, chosen["special"], context)
            if rows == 1 and chosen.get("layout") == "expanded":
                places = places.clone()
                places[:, :1] = False  # It may become the whole row.
            special = float(chosen["special value"])
            if math.isfinite(special):
                special = min(max(special, limits.min), limits.max)
            found.masked_fill_(places, special)
        return (self.through(found) if self.through else found).to(dtype)


@dataclass(frozen=True)
class Labels(TensorArgument):
    """Indices into the dimension that `below` names."""

    below: str
    _: KW_ONLY
    padding: int | str | None = None
    """The label that stands for padding, or the name of the argument that gives it."""
    dtypes: Sequence[torch.dtype] = (torch.int64,)

    @property
    def names(self) -> list[str]:
        return [*super().names, self.below]

    def aspects(self) -> Aspects:
        padding = {} if self.padding is None else {"padding": values.PADDINGS}
        return {"dtype": [str(dtype) for dtype in self.dtypes], **padding}

    def matrix(self, rows: int, columns: int, chosen: Mapping[str, Any], scene: Scene) -> Tensor:
        count = scene.sizes[self.below]
        labels = scene.context.integers((rows, columns), count)
        labels.view(-1)[1::7], labels.view(-1)[2::5] = 0, count - 1
        pad = scene.plain.get(self.padding) if isinstance(self.padding, str) else self.padding
        if pad is not None:
            labels = labels.where(
                values.counted(rows, columns, chosen["padding"], scene.context), pad
            )
        return labels.to(next(dtype for dtype in self.dtypes if str(dtype) == chosen["dtype"]))


@dataclass(frozen=True)
class Mask(TensorArgument):
    """True where a value counts. With `weights`, also numbers of any dtype, 0 or more."""

    _: KW_ONLY
    weights: bool = False

    def aspects(self) -> Aspects:
        return {"padding": values.PADDINGS, "kind": _MASKS if self.weights else _MASKS[:1]}

    def matrix(self, rows: int, columns: int, chosen: Mapping[str, Any], scene: Scene) -> Tensor:
        context = scene.context
        counted = values.counted(rows, columns, chosen["padding"], context)
        match chosen["kind"]:
            case "counts":
                return counted * (context.integers(counted.shape, 3) + 1)
            case "weights":
                return counted * (2 * context.uniform(counted.shape))
            case "weights that sum to under 1":
                return counted * context.uniform(counted.shape) / counted.numel()
            case "values' dtype":
                return counted.to(scene.dtype)
        return counted.to(getattr(torch, chosen["kind"]))
