"""A whole record from a reference function and a description of its arguments."""

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from . import series
from .arguments import ROWS, Argument, Labels, TensorArgument
from .description import DTYPES, Description
from .operator_workloads import Workloads
from .oracle import Oracle
from .record import ANY_WORLD, DEVICES, TWO_OR_MORE, Bound, Case, Function, Record, Shape, Tolerance
from .sizes import Size, Sizes
from .trial import Result, results_of

# Two units allow for a rounding to 16 bits before a last product, as many kernels have.
_BOUND = Bound(ulps=2, terms=16)
_RESULT = "return"


def operator(
    reference: Function,
    arguments: Mapping[str, Argument],
    *,
    kernel: Function | None = None,
    name: str | None = None,
    family: str = "operators",
    sizes: Mapping[str, Size] | None = None,
    dtypes: Sequence[torch.dtype] = DTYPES[:3],
    devices: Sequence[str] = DEVICES,
    bound: Bound = _BOUND,
    timed: Sequence[Shape] | Mapping[str, Sequence[Shape]] = (),
    floor: bool = True,
    sharded: Mapping[str, Any] | None = None,
    even: bool = False,
) -> Record:
    """docs/operators.md describes the parameters. A mistake in them raises here."""
    for function in (reference, kernel or reference):
        if not callable(function):
            raise TypeError(f"a reference and a kernel are functions, but got {function!r}")
    name = name or getattr(reference, "__name__", "")
    if not name or not name.isidentifier():
        raise ValueError(f"an operator's name is an identifier, but got '{name}'; pass name=")
    _require_some("dtypes", dtypes, DTYPES)
    _require_some("devices", devices, DEVICES)
    if not isinstance(bound, Bound):
        raise TypeError(f"bound= takes a Bound, but got {bound!r}")
    description = _describe(reference, arguments, sizes or {}, dtypes)
    results = results_of(reference, description)
    if inspect.isfunction(kernel):
        _require_parameters(kernel, description)
    fields: dict[str, Any] = {"devices": devices}
    if sharded is not None:
        if kernel is None:
            raise ValueError("a sharded operator needs kernel=, which gets each rank's shards")
        fields |= {"worlds": ANY_WORLD}
        description = _sharded(description, results, sharded, even)
    oracle = Oracle(reference, description.shards)
    differentiable = [index for index, result in enumerate(results) if result.has_gradient]
    description = replace(
        description,
        differentiate=oracle.differentiate if differentiable else None,
        results=differentiable,
        cost=partial(_cost, description, results),
        case=fields | {"original": sharded is None},
    )
    # One rank proves nothing of the shards, so there these are skipped, and not passed.
    several: dict[str, Any] = fields | ({} if sharded is None else {"worlds": TWO_OR_MORE})
    workloads = Workloads(description, results, _timed(timed, description), floor)
    return Record(
        utility=name,
        family=family,
        summary=(inspect.getdoc(reference) or "").partition("\n")[0],
        cases=[*_plain_cases(description), *series.cases(description, share=1, **several)],
        exact=oracle.exact,
        bound=bound,
        tolerances={dtype: _tolerance(dtype) for dtype in DTYPES},
        workloads=workloads.usual,
        custom=workloads.custom(),
        reference=reference,
        bind=lambda _: kernel or oracle.rounded,
    )


def _require_some(what: str, given: Any, known: Sequence[Any]) -> None:
    if not isinstance(given, list | tuple) or not given or not set(given) <= set(known):
        raise ValueError(f"{what}= takes a list of some of {list(known)}, but got {given!r}")


def _require_parameters(kernel: Function, description: Description) -> None:
    keywords = {name: None for name in description.arguments if name in description.keywords}
    positional = [None] * (len(description.arguments) - len(keywords))
    try:
        inspect.signature(kernel).bind(*positional, **keywords)
    except TypeError as error:
        raise TypeError(f"the kernel must take the reference's arguments, but {error}") from None


def _describe(
    reference: Function,
    arguments: Mapping[str, Argument],
    sizes: Mapping[str, Size],
    dtypes: Sequence[torch.dtype],
) -> Description:
    if inspect.isbuiltin(reference):
        raise TypeError(f"{reference.__name__} has no signature; call it from a function of yours")
    parameters = inspect.signature(reference).parameters
    if not isinstance(arguments, Mapping):
        raise TypeError(f"the description is a dict by parameter name, but got {arguments!r}")
    for name, argument in arguments.items():
        if name not in parameters or parameters[name].kind.name.startswith("VAR_"):
            raise ValueError(
                f"the reference has no parameter '{name}', only {', '.join(parameters)}"
            )
        if not isinstance(argument, Argument):
            raise TypeError(
                f"'{name}' must be described by Floats, Labels, Mask, Number or OneOf, "
                f"but got {argument!r}"
            )
        pad = argument.padding if isinstance(argument, Labels) else None
        if isinstance(pad, str) and pad not in arguments:
            raise ValueError(f"the padding of '{name}' names '{pad}', which is not described")
    ordered: dict[str, Argument] = {}
    keywords: list[str] = []
    for name, parameter in parameters.items():
        has_default = parameter.default is not parameter.empty
        if name not in arguments and not has_default and not parameter.kind.name.startswith("VAR_"):
            raise ValueError(f"the parameter '{name}' has no default, so it needs a description")
        if keywords or has_default or parameter.kind is parameter.KEYWORD_ONLY:
            keywords.append(name)
        if name in arguments:
            ordered[name] = replace(arguments[name], optional=has_default)
    if not any(isinstance(argument, TensorArgument) for argument in ordered.values()):
        raise ValueError("an operator needs a tensor among its described arguments")
    # Tracing the terms takes several times as long as an exact version in closed form.
    found = Description(
        arguments=ordered, sizes=sizes, dtypes=dtypes, keywords=keywords, elements=1_100_000
    )
    for name, size in sizes.items():
        if name not in found.space.sizes or not isinstance(size, Size):
            known = ", ".join(found.space.sizes)
            raise ValueError(f"sizes= takes a Size for some of {known}, but got {name!r}: {size!r}")
    return found


def _cost(description: Description, results: Sequence[Result], sizes: Sizes) -> float:
    """The largest tensor, or the work of a product over all the sizes."""
    tensors = [*description.elements_at(sizes).values(), *(r.elements(sizes) for r in results)]
    return max(*tensors, math.prod(sizes.values()) / 64)


def _sharded(
    description: Description, results: Sequence[Result], sharded: Mapping[str, Any], even: bool
) -> Description:
    """Turns the name of each split dimension into its index, from the end unless it is `...`."""
    if not isinstance(sharded, Mapping):
        raise TypeError(f"sharded= takes a dict by parameter name, but got {sharded!r}")
    of_results = sharded.get(_RESULT)
    of_results = of_results if isinstance(of_results, list | tuple) else [of_results] * len(results)
    if len(of_results) != len(results):
        raise ValueError(f"the reference has {len(results)} results, but sharded= has {of_results}")
    wanted: dict[Any, Any] = {**sharded, **dict(enumerate(of_results)), _RESULT: None}
    shapes: dict[Any, Sequence[Any]] = {i: result.dimensions for i, result in enumerate(results)}
    for name, tensor in description.tensors.items():
        shapes[name] = [ROWS if each == "..." else each for each in tensor.dimensions]
    shards, names = {}, set()
    for place, name in wanted.items():
        if name is None:
            continue
        what = "the result" if isinstance(place, int) else f"'{place}'"
        if place not in shapes:
            raise ValueError(f"sharded= names {what}, which is no described tensor")
        name, shape = ROWS if name == "..." else name, list(shapes[place])
        if name not in shape:
            raise ValueError(
                f"sharded= splits {what} over {name!r}, but its dimensions are {shape}"
            )
        shards[place] = 0 if shape[0] == name == ROWS else shape.index(name) - len(shape)
        names.add(name)
    if not shards:
        raise ValueError("sharded= splits no argument and no result")
    return replace(description, shards=shards, even=names if even else ())


def _timed(timed: Any, description: Description) -> Mapping[str, Sequence[Shape]]:
    by_size = timed if isinstance(timed, Mapping) else {"small": timed, "full": timed}
    names = list(description.space.sizes)

    def fits(shape: Any) -> bool:
        is_shape = isinstance(shape, list | tuple) and len(shape) == len(names)
        return is_shape and all(type(size) is int and size > 0 for size in shape)

    if not set(by_size) <= {"small", "full"} or not all(
        all(map(fits, s)) for s in by_size.values()
    ):
        raise ValueError(
            f"timed= takes a list of ({', '.join(names)}) tuples, or a dict of such lists "
            f"for 'small' and 'full', but got {timed!r}"
        )
    return by_size


def _tolerance(dtype: torch.dtype) -> Tolerance:
    """The reference as it is written may round every step to its arguments' dtype."""
    limits = torch.finfo(dtype)
    return Tolerance(limits.tiny, 2 * limits.eps, 2 if dtype.itemsize == 2 else 32)


def _plain_cases(description: Description) -> Iterator[Case]:
    """A golden shows when the reference itself changes. One dtype is enough for that."""
    space = description.space.sizes.items()
    sizes = {name: size.nearest(5 + 14 * (i % 2) + i) for i, (name, size) in enumerate(space)}
    recorded = min(description.dtypes, key=DTYPES.index)
    for dtype in description.dtypes:
        for backward in (False, True)[: 1 + bool(description.differentiable)]:
            name = "plain, backward" if backward else "plain"
            case = description.make(name, description.plain(dtype, sizes, backward))
            yield replace(case, golden=dtype == recorded, choices="")
