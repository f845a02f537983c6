"""Cases of many calls, for faults that no single call shows.

They have no golden: each call is like one that has, and there would be hundreds to store.
"""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from .context import Context
from .record import Call, Case, Function, Shape, shape_name

CALLS = 40

_AROUND_POWERS = sorted({2**power + step for power in range(1, 14) for step in (-1, 0, 1)})
_BETWEEN_POWERS = [11, 24, 48, 90, 192, 333, 768, 1234, 3000, 6144, 10_007, 20_480, 32_003]
LENGTHS = [*_AROUND_POWERS, *_BETWEEN_POWERS]
"""Kernels choose their block size by the length, so these reach each choice and its edges."""

# A GPU's grid has at most 65,535 blocks in its second and third dimensions.
_SHAPES = [*((1 + i % 3, length) for i, length in enumerate(LENGTHS)), (66_000, 2)]

Steps = Mapping[str, Shape]
"""The shape of each call, by the name that a failure gives it."""
At = Callable[[Shape], Case]
"""Makes a case whose main input has this shape."""


def _in_turn(name: str, at: At, exact: Function, shapes: Callable[[Context], Steps]) -> Case:
    any_step = at((1, 1))

    def inputs(context: Context) -> Call:
        calls = {label: at(shape).inputs(context) for label, shape in shapes(context).items()}
        return Call({label: (call.args, call.kwargs) for label, call in calls.items()})

    def drive(utility: Function, calls: Any) -> dict[str, Any]:
        return {label: any_step.drive(utility, *a, **k) for label, (a, k) in calls.items()}

    def right(calls: Any) -> dict[str, Any]:
        return {label: (any_step.exact or exact)(*a, **k) for label, (a, k) in calls.items()}

    return Case(name, inputs, any_step.dtype, drive=drive, exact=right, golden=False)


def _by_name(shapes: Iterable[Shape]) -> Steps:
    return {shape_name(shape): shape for shape in shapes}


def many_sizes(at: At, exact: Function, name: str = "many sizes") -> Case:
    """For a kernel that is right only at the sizes that its author tried."""
    return _in_turn(name, at, exact, lambda _: _by_name(_SHAPES))


def unforeseen_shapes(secret: str) -> list[Shape]:
    """A length in each of several octaves. Python promises the same `random()` everywhere."""
    draw = random.Random(secret).random
    return [(1 + int(draw() * 4), int(2**power * (1 + draw()))) for power in range(4, 16, 2)]


def unforeseen_sizes(at: At, exact: Function) -> Case:
    """For a kernel that was fitted to this catalog. A failure names the shape, for `--shape`."""
    return _in_turn("unforeseen sizes", at, exact, lambda c: _by_name(unforeseen_shapes(c.secret)))


def many_calls(at: At, exact: Function) -> Case:
    """For a kernel that goes wrong once it has warmed up, as an autotuner or a graph can."""
    steps = {f"call {i + 1}": (2, 43) for i in range(CALLS)}
    return _in_turn("many calls", at, exact, lambda _: steps)


def one_element_changed(case: Case, exact: Function, pick: Function, value: float) -> Case:
    """For a result cached on a sample of the values. `pick` finds the tensor in the arguments."""

    def series(run: Function, *args: Any, **kwargs: Any) -> dict[str, Any]:
        tensor: Tensor = pick(*args)
        values, results = tensor.data.view(-1), {"before": run(*args, **kwargs)}
        for share in (0.382, 0.707):
            index = min(int(len(values) * share) | 1, len(values) - 1)
            kept, values[index] = values[index].item(), value
            try:
                results[f"element {index} changed"] = run(*args, **kwargs)
            finally:
                values[index] = kept
        return results

    def drive(utility: Function, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return series(lambda *a, **k: case.drive(utility, *a, **k), *args, **kwargs)

    def right(*args: Any, **kwargs: Any) -> dict[str, Any]:
        return series(case.exact or exact, *args, **kwargs)

    return replace(case, name="one element changed", drive=drive, exact=right, golden=False)


def another_call_first(case: Case) -> Case:
    """For a kernel that keeps what its backward pass needs where the next call overwrites it."""

    def other(argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        return argument.detach().roll(1, 0).requires_grad_(argument.requires_grad)

    def drive(utility: Function, *args: Any, **kwargs: Any) -> Any:
        def twice(*args: Any, **kwargs: Any) -> Any:
            result = utility(*args, **kwargs)
            utility(*map(other, args), **kwargs)
            return result

        return case.drive(twice, *args, **kwargs)

    return replace(case, name="another call before the backward pass", drive=drive, golden=False)


def cases(at: At, exact: Function, pick: Function, value: float) -> Iterator[Case]:
    """All of them. `value` must stand out among the others, so that it changes the result."""
    yield many_sizes(at, exact)
    yield unforeseen_sizes(at, exact)
    yield many_calls(at, exact)
    yield one_element_changed(at((5, 8009)), exact, pick, value)
