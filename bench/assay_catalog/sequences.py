"""Cases of many calls, for faults that no single call shows.

They have no golden: each call is like one that has, and there would be hundreds to store.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from .context import Context
from .record import Call, Case, Function, Shape

CALLS = 40
RETIRED = ("many sizes/float32", "unforeseen sizes/float32")
"""Series of calls that older baselines have. Described cases took their place."""

At = Callable[[Shape], Case]
"""Makes a case whose main input has this shape."""


def many_calls(at: At, exact: Function) -> Case:
    """For a kernel that goes wrong once it has warmed up, as an autotuner or a graph can."""
    step = at((2, 43))

    def inputs(context: Context) -> Call:
        calls = (step.inputs(context) for _ in range(CALLS))
        return Call({f"call {i + 1}": (call.args, call.kwargs) for i, call in enumerate(calls)})

    def drive(utility: Function, calls: Any) -> dict[str, Any]:
        return {label: step.drive(utility, *a, **k) for label, (a, k) in calls.items()}

    def right(calls: Any) -> dict[str, Any]:
        return {label: (step.exact or exact)(*a, **k) for label, (a, k) in calls.items()}

    return Case("many calls", inputs, step.dtype, drive=drive, exact=right, golden=False)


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
    """Both. `value` must stand out among the others, so that it changes the result."""
    yield many_calls(at, exact)
    yield one_element_changed(at((5, 8009)), exact, pick, value)
