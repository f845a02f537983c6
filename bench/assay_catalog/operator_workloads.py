"""The workloads of a user's operator: at its own shapes, or those of `--shape` and `--inputs`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .arguments import ABSENT, ROWS, Floats, Labels, Number, OneOf
from .context import Context
from .description import Description
from .given import Given, varied
from .record import Call, Case, Custom, Shape, Workload, shape_name
from .sizes import Sizes
from .trial import Result

_ELEMENTS = {"small": 1 << 19, "full": 1 << 23}


@dataclass(frozen=True)
class Workloads:
    description: Description
    results: Sequence[Result]
    timed: Mapping[str, Sequence[Shape]]
    """By `--size`."""
    floor: bool

    def usual(self, size: str, device: str, dtype: torch.dtype | None = None) -> list[Workload]:
        largest = self.description.space.largest(_ELEMENTS[size])
        shapes = self.timed.get(size) or [tuple(largest.values())]
        dtype = dtype or self.description.dtypes[0]
        return [each for shape in shapes for each in self.shaped(shape, dtype)]

    def custom(self) -> Custom:
        description, names = self.description, list(self.description.space.sizes)
        return Custom(
            shaped=self.shaped,
            retyped=self.usual,
            given=None if description.shards else self.given,
            dtype=description.dtypes[0],
            dimensions=range(len(names), 1 << 31 if names[:1] == [ROWS] else len(names) + 1),
            meaning=" x ".join(names),
            elements=lambda shape: 4 * max(description.elements_at(self._sizes(shape)).values()),
        )

    def _sizes(self, shape: Shape) -> Sizes:
        """Any further numbers multiply the rows."""
        names = list(self.description.space.sizes)
        more = len(shape) - len(names) + 1
        return dict(zip(names, (math.prod(shape[:more]), *shape[more:]), strict=False))

    def shaped(self, shape: Shape, dtype: torch.dtype) -> list[Workload]:
        return self._both(shape_name(shape), self._sizes(shape), dtype, {})

    def _both(
        self, name: str, sizes: Sizes, dtype: torch.dtype, choices: Mapping[str, str]
    ) -> list[Workload]:
        description = self.description
        world = dist.get_world_size() if dist.is_initialized() else 1

        def size_of(place: str | int, elements: int) -> int:
            """Labels and masks count as a byte each, so the floor is never too high."""
            is_float = isinstance(description.tensors.get(str(place), Floats("")), Floats)
            share = elements // (world if place in description.shards else 1)
            return share * (dtype.itemsize if is_float else 1) * self.floor

        elements = description.elements_at(sizes)
        inputs = {n: size_of(n, count) for n, count in elements.items() if choices.get(n) != ABSENT}
        reads = sum(inputs.values())
        writes = sum(size_of(i, each.elements(sizes)) for i, each in enumerate(self.results))
        gradients = sum(inputs.get(each, 0) for each in description.differentiable)
        moved = {name: (reads, writes), f"{name}, backward": (reads + writes, writes + gradients)}
        found = []
        for title, (reads, writes) in list(moved.items())[: 1 + bool(description.differentiable)]:
            plain = description.plain(dtype, sizes, backward=title != name)
            case = description.make(title, {**plain, **choices}, timed=True)
            fields: dict[str, Any] = vars(case) | {"golden": False, "choices": ""}
            found.append(Workload(**fields, reads=reads, writes=writes))
        return found

    def given(self, given: Given) -> list[Workload]:
        description = self.description
        sizes: Sizes = {}
        tensors: dict[str, Tensor] = {}
        for name, argument in description.tensors.items():
            if argument.optional and given.optional(name) is None:
                continue
            tensors[name] = (given.floats if isinstance(argument, Floats) else given.tensor)(name)
            shape, wanted = list(tensors[name].shape), argument.dimensions
            if wanted[:1] == ["..."] and len(shape) >= len(wanted):
                more = len(shape) - len(wanted) + 1
                shape = [math.prod(shape[:more]), *shape[more:]]
            for each, size in zip(wanted, shape, strict=False):
                sizes.setdefault(ROWS if each == "..." else each, size)
            if len(shape) != len(wanted) or shape != argument.shape_in(sizes, [sizes.get(ROWS, 1)]):
                given.refuse(
                    f"needs '{name}' to be [{argument.shape}], but got {[*tensors[name].shape]}"
                )
        kinds = {
            name: type(each.low if type(each.low) is type(each.high) else 0.0)
            if isinstance(each, Number)
            else type(each.options[0])
            for name, each in description.arguments.items()
            if isinstance(each, Number | OneOf)
        }
        scalars = given.scalars(
            **{n: kind for n, kind in kinds.items() if kind in (bool, int, float)}
        )
        absent = {name: ABSENT for name in description.tensors if name not in tensors}
        first = next(iter(tensors.values()))
        dtype = next(
            (t.dtype for t in tensors.values() if t.is_floating_point()), description.dtypes[0]
        )
        name = f"{given.name} {shape_name(first.shape)}"
        sizes = description.space.all_near(1) | sizes

        def with_these(case: Case) -> Any:
            def inputs(context: Context) -> Call:
                call = case.inputs(context)
                made = dict(zip(case.parameters, call.args, strict=True)) | call.kwargs | scalars
                for each, tensor in tensors.items():
                    is_labels = isinstance(description.tensors[each], Labels)
                    made[each] = varied(
                        tensor, replace(context, variant=0) if is_labels else context, scaled=False
                    )
                return Call(*[made.pop(each) for each in case.parameters], **made)

            return replace(case, inputs=inputs)

        return list(map(with_these, self._both(name, sizes, dtype, absent)))
