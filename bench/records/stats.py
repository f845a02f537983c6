"""Records for means and variances across ranks. Most cases run both alone and on ranks."""

import copy
import math
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from assay_catalog import Floats, Mask, OneOf, Size, sequences, series
from assay_catalog.context import Context
from assay_catalog.description import Description
from assay_catalog.given import Given, varied
from assay_catalog.record import (
    ANY_WORLD,
    FLOATS,
    INVALID,
    OUT_OF_RANGE,
    Bound,
    Call,
    Case,
    Custom,
    Divergence,
    Function,
    Record,
    Shape,
    Tolerance,
    Workload,
    returns,
    shape_name,
)
from assay_reference.exact import Exact, accumulator_for
from assay_reference.exact import stats as exact

F64, F32, BF16, F16 = FLOATS
SEVERAL = ANY_WORLD[1:]

Sample = Callable[[Context], tuple[Tensor, Tensor | None]]
"""Makes values and a mask."""
MakeCase = Callable[..., Case]
"""Makes a case from a name, a dtype, a Sample and other fields."""

_SUMS_MASKED = Divergence("the original's mean sums masked values too, but does not count them")
_UNBROADCAST = Divergence("the original counts the mask before it is broadcast")
_NOTHING = Divergence("with nothing to count, the original divides 0 by 0")
_ROUNDS_MEAN = Divergence("the original rounds the mean to the values' dtype before subtracting it")
_OVERFLOWS = Divergence("the original's sum overflows float16")
_NEEDS_MASK = Divergence("the original takes no mask only on several ranks")
_ROUNDS_COUNT = Divergence("the original rounds the count and the sums to the values' dtype")
_DTYPES = "float32 statistics and a float64 count"


@cache
def the_accelerator() -> Any:
    from accelerate import Accelerator

    return Accelerator()


def _on_ranks(case: Case, worlds: range = ANY_WORLD) -> Any:
    return replace(case, name=f"{case.name}, on ranks", worlds=worlds)


def _alone_and_on_ranks(cases: Iterable[Case]) -> Iterator[Any]:
    for case in cases:
        yield case
        yield _on_ranks(case)


def _whole(result: object) -> object:
    return result


def counting_collectives(case: Case, divergence: Divergence | None) -> Case:
    def drive(utility: Function, *args: Any, **kwargs: Any) -> int:
        group: Any = dist.group.WORLD
        before = group._get_sequence_number_for_group()
        case.drive(utility, *args, **kwargs)
        return group._get_sequence_number_for_group() - before

    return Case(
        "one collective",
        case.inputs,
        drive=drive,
        exact=returns(1),
        divergence=divergence,
        promise="one collective a call",
        worlds=SEVERAL,
    )


_TWO_COLLECTIVES = Divergence("the original makes two collectives")


def _padded(
    shape: Sequence[int],
    dtype: torch.dtype = F32,
    *,
    mask_dtype: torch.dtype = torch.bool,
    padding: float = 0,
    view: Callable[[Tensor], Tensor] = lambda tensor: tensor,
) -> Sample:
    """A quarter of the values are masked. The originals are right only where those are 0."""

    def sample(context: Context) -> tuple[Tensor, Tensor]:
        values, mask = context.normal(shape, std=3, mean=2), context.uniform(shape) > 0.25
        return view(values.masked_fill(~mask, padding).to(dtype)), view(mask.to(mask_dtype))

    return sample


def _literal(values: Any, mask: Any, dtype: torch.dtype = F32) -> Sample:
    def sample(context: Context) -> tuple[Tensor, Tensor]:
        made = partial(torch.tensor, device=context.device)
        return made(values, dtype=dtype), made(mask, dtype=torch.bool)

    return sample


def _all_counted(draw: Callable[[Context], Tensor]) -> Sample:
    def sample(context: Context) -> tuple[Tensor, Tensor]:
        values = draw(context)
        return values, torch.ones_like(values, dtype=torch.bool)

    return sample


def _near_a_million(context: Context) -> Tensor:
    """The mean is 1e6 + 1/32, halfway between two float32 numbers."""
    half = context.normal([1500], mean=1e6)
    return torch.cat([half, 1e6 - (half - 1e6) + 1 / 16])


def _unequal(context: Context) -> Tensor:
    return context.normal([1 + 700 * context.rank], mean=5 * context.rank)


def _none_on_rank_0(context: Context) -> Tensor:
    return context.normal([37 * context.rank], mean=3)


def _broadcast(shape: Sequence[int], mask_shape: Sequence[int]) -> Sample:
    return lambda context: (context.normal(shape, mean=2), context.uniform(mask_shape) > 0.25)


def _weighted(context: Context) -> tuple[Tensor, Tensor]:
    return context.normal([3, 50], mean=2), context.uniform([3, 50])


def _negative_on_rank_0(context: Context) -> tuple[Tensor, Tensor]:
    values = context.normal([3])
    return values, values.new_tensor([1, 2 * context.rank - 0.5, 1])


def _masked_cases(make: MakeCase) -> Iterator[Case]:
    """The cases that `whiten` and `get_global_statistics` share."""
    for dtype in FLOATS:
        yield from _alone_and_on_ranks([make("batch", dtype, _padded((3, 41), dtype))])
        unaligned = _padded((3, 70), dtype, view=lambda tensor: tensor[:, 1:-2])
        yield make("unaligned rows", dtype, unaligned)
    for kind, mask_dtype in (("int64", torch.int64), ("int8", torch.int8), ("float", F32)):
        yield make(f"{kind} mask", F32, _padded((3, 41), mask_dtype=mask_dtype))
    yield make("integers", F32, _padded((3, 41), torch.int64))
    yield make("transposed", F32, _padded((67, 5), view=torch.t))
    backwards = _padded((2, 3, 2, 3, 2), view=lambda tensor: tensor.permute(4, 3, 2, 1, 0))
    yield make("five strides", F32, backwards)
    yield make("expanded", F32, _padded((1, 50), view=lambda tensor: tensor.expand(3, 50)))
    yield make("many blocks", F32, _padded((7, 10_001)))
    yield make("a scalar", F32, _literal(5, 1))
    yield make("constant", F32, _literal([7] * 9, [1] * 9))
    yield make("a NaN that counts", F32, _literal([1, math.nan, 3], [1, 1, 1]))
    yield make("an inf that counts", F32, _literal([1, math.inf, 3], [1, 1, 1]), excuse=INVALID)
    yield make(
        "near 1e6",
        F64,
        _all_counted(lambda c: c.normal([3000], F64, mean=1e6)),
        golden=False,
        original=False,
    )
    yield make("a mask of another shape", F32, _broadcast((3, 4), (3, 5)), raises=RuntimeError)
    yield make("bools", F32, _literal([1, 0], [1, 1], torch.bool), raises=RuntimeError)

    yield from _alone_and_on_ranks(
        [
            make("1, 3, 100", F32, _literal([1, 3, 100], [1, 1, 0]), divergence=_SUMS_MASKED),
            make("everything masked", F32, _literal([1, 2], [0, 0]), divergence=_NOTHING),
            make("near 1e6", F32, _all_counted(_near_a_million), divergence=_ROUNDS_MEAN),
        ]
    )
    negative = make(
        "a negative weight",
        F32,
        _negative_on_rank_0,
        raises=ValueError,
        divergence=Divergence("the original counts negative weights"),
        promise="refusing a negative weight",
        devices=["cpu"],
    )
    yield from (negative, _on_ranks(replace(negative, golden=False), SEVERAL))
    for padding in (math.nan, -math.inf):
        sample = _padded((3, 41), padding=padding)
        yield make(f"{padding} under the mask", F32, sample, divergence=_SUMS_MASKED)
    yield make("weights", F32, _weighted, divergence=_SUMS_MASKED)
    yield make("a mask for each column", F32, _broadcast((4, 30), (30,)), divergence=_UNBROADCAST)
    yield make("a mask for each row", F32, _broadcast((30, 4), (30, 1)), divergence=_UNBROADCAST)
    yield make("a larger mask", F32, _broadcast((30,), (4, 30)), divergence=_UNBROADCAST)
    large = _all_counted(lambda context: context.normal([1000], F16, mean=100))
    yield make("a sum above 65504", F16, large, divergence=_OVERFLOWS)

    yield _on_ranks(make("unequal batches", F32, _all_counted(_unequal)), SEVERAL)
    yield _on_ranks(make("an empty batch", F32, _all_counted(_none_on_rank_0)), SEVERAL)
    yield counting_collectives(make("", F32, _padded((3, 41))), _TWO_COLLECTIVES)


def _sequence_cases(make: MakeCase, right: Function, values_at: int) -> Iterator[Case]:
    def at(shape: Shape) -> Case:
        return make("", F32, _all_counted(lambda context: context.normal(shape, std=3, mean=2)))

    return sequences.cases(at, right, lambda *args: args[values_at], 100)


_VALUES = Floats("... length", mean=1, std=3, small=2**-12, large=300, offset=1000, outlier=1000)
_LENGTH = {"length": Size(1, 1 << 20)}


def _described(arguments: dict[str, Any], call: Function, **case: Any) -> Iterator[Case]:
    """`call` makes the call from the arguments by name. Ranks may differ in their rows."""
    description = Description(
        arguments=arguments,
        sizes=_LENGTH,
        arrange=lambda context, made: call(**made),
        case=case,
        shared=False,
        batch="rows",
    )
    yield from series.cases(description)
    yield from series.cases(description, ", on ranks", worlds=SEVERAL)


def _masked() -> dict[str, Any]:
    return {
        "xs": _VALUES,
        "mask": Mask("... length", weights=True, optional=True),
        "mask_of": OneOf(["each value", "each column", "each row"]),
        "padding": OneOf([None, 0, -1e9, math.inf, math.nan]),
    }


def _with_padding(
    xs: Tensor, mask_of: str, padding: float | None, mask: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """The mask is cut so that it must be broadcast, and `padding` is put under its zeros."""
    if mask is None or not mask.numel():
        return xs, mask
    if mask_of != "each value":
        mask = mask[(-1,) * (mask.dim() - 1)] if mask_of == "each column" else mask[..., -1:]
    if padding is not None and 0 not in xs.stride():
        xs.masked_fill_(mask == 0, max(padding, torch.finfo(xs.dtype).min))
    return xs, mask


def _widened(utility: Function, accelerator: Any, xs: Tensor, mask: Tensor | None) -> Any:
    """In assay's dtypes, so that the original's values can be compared."""
    mean, variance, count = utility(accelerator, xs, mask)
    return (
        mean.to(accumulator_for(xs.dtype)),
        variance.to(accumulator_for(xs.dtype)),
        count.double(),
    )


def _statistics_case(name: str, dtype: torch.dtype, sample: Sample, **fields: Any) -> Case:
    fields = {"drive": _widened, "replicated": _whole} | fields
    return Case(name, lambda context: Call(the_accelerator(), *sample(context)), dtype, **fields)


def _statistics_cases() -> Iterator[Case]:
    def unconverted(utility: Function, *args: Any) -> Any:
        return utility(*args)

    def near_100(context: Context) -> tuple[Tensor, None]:
        return context.normal([1001], BF16, mean=100), None

    def many(context: Context) -> tuple[Tensor, None]:
        return torch.ones((), device=context.device).expand(2**24 + 1), None

    def has_gradient(utility: Function, accelerator: Any, xs: Tensor, mask: Tensor) -> bool:
        found = utility(accelerator, xs.detach().requires_grad_(), mask)
        return any(tensor.requires_grad for tensor in found)

    def count(utility: Function, *args: Any) -> int:
        return int(utility(*args)[2])

    make = _statistics_case
    yield from _masked_cases(make)
    yield from _sequence_cases(make, exact.get_global_statistics, 1)
    yield from _described(
        _masked(),
        lambda **made: Call(the_accelerator(), *_with_padding(**made)),
        drive=_widened,
        replicated=_whole,
    )
    yield make("result dtypes", F64, _padded((3, 41), F64), drive=unconverted)
    for dtype in (F32, BF16, F16):
        sample = _padded((3, 41), dtype)
        yield make(
            "result dtypes",
            dtype,
            sample,
            drive=unconverted,
            divergence=_ROUNDS_COUNT,
            promise=_DTYPES,
        )
    yield make(
        "2^24 + 1 values",
        F32,
        many,
        drive=count,
        exact=returns(2**24 + 1),
        divergence=_ROUNDS_COUNT,
    )
    yield Case("a list", lambda context: Call(the_accelerator(), [1.0]), raises=AttributeError)
    yield from _alone_and_on_ranks(
        [
            make("no mask", F32, lambda context: (context.normal([3, 41]), None)),
            make("no values", F32, _padded((0, 4)), divergence=_NOTHING),
            make(
                "1001 values near 100",
                BF16,
                near_100,
                drive=unconverted,
                divergence=_ROUNDS_COUNT,
                promise=_DTYPES,
            ),
            make("no gradient", F32, _padded((3, 41)), drive=has_gradient, exact=returns(False)),
        ]
    )


def _whiten_case(
    name: str, dtype: torch.dtype, sample: Sample, shift_mean: bool = True, **fields: Any
) -> Case:
    def inputs(context: Context) -> Call:
        return Call(
            *sample(context), shift_mean, the_accelerator() if dist.is_initialized() else None
        )

    return Case(name, inputs, dtype, **fields)


def _whiten_cases() -> Iterator[Case]:
    def with_a_shared_row(context: Context) -> tuple[Tensor, Tensor]:
        values = torch.stack([context.normal([50], shared=True), context.normal([50], mean=3)])
        return values, torch.ones_like(values)

    def has_gradient(utility: Function, xs: Tensor, *args: Any) -> bool:
        return utility(xs.detach().requires_grad_(), *args).requires_grad

    def described(shift_mean: bool, **made: Any) -> Call:
        accelerator = the_accelerator() if dist.is_initialized() else None
        return Call(*_with_padding(**made), shift_mean, accelerator)

    def unmasked(context: Context) -> tuple[Tensor, None]:
        return context.normal([3, 41]), None

    make = _whiten_case
    yield from _masked_cases(make)
    yield from _sequence_cases(make, exact.whiten, 0)
    yield from _described(_masked() | {"shift_mean": OneOf([True, False])}, described)
    yield from _alone_and_on_ranks(
        [
            make("mean kept", F32, _padded((3, 41)), shift_mean=False),
            make("no values", F32, _padded((0, 4))),
            make("no gradient", F32, _padded((3, 41)), drive=has_gradient, exact=returns(False)),
        ]
    )
    promoted = _padded((3, 41), torch.int32, mask_dtype=F64)
    excuse = "the original's dtype there is an accident of type promotion"
    yield make("integers with a float64 mask", F64, promoted, excuse=excuse)
    yield make("no mask", F32, unmasked, divergence=_NEEDS_MASK)
    yield _on_ranks(make("no mask", F32, unmasked), SEVERAL)
    yield _on_ranks(make("a shared row", F32, with_a_shared_row, replicated=lambda out: out[0]))
    yield _on_ranks(Case("no accelerator", lambda context: Call(*_padded((3, 41))(context)), F32))


def _stream(
    kind: Function,
    accelerator: Any,
    batches: Sequence[Tensor],
    between: Function = _whole,
    **state: float,
) -> dict[str, Any]:
    moments, returned = kind(accelerator), []
    for name, value in state.items():
        setattr(moments, name, value)
    for batch in batches:
        returned.append(moments.update(batch))
        moments = between(moments)
    found = {name: getattr(moments, name) for name in ("mean", "var", "std")}
    return {"returned": returned, **found, "count": float(moments.count)}


def _any_start(result: dict[str, Any], *_: Any, **state: float) -> dict[str, Any]:
    """An attribute that still has its first value may be a tensor, or a number of any type."""
    first = {"std": 1} if result["count"] < 1.5 else {}
    same = {"count": 1e-24} if result["count"] < 1e-20 else {}
    first |= {"mean": 0, "var": 1} if same else {}
    return result | same | {name: value for name, value in first.items() if result[name] == value}


_STREAM = {"drive": _stream, "replicated": _whole, "leeway": _any_start}


def _through_pickle(moments: Any) -> Any:
    """Pickles the state alone, since the original's class cannot be imported by name."""
    restored = object.__new__(type(moments))
    vars(restored).update(pickle.loads(pickle.dumps(vars(moments))))
    return restored


def _moments_case(
    name: str, dtype: torch.dtype, batches: Callable[[Context], list[Tensor]], **fields: Any
) -> Case:
    state, fields = fields.pop("state", {}), _STREAM | fields
    return Case(
        name, lambda context: Call(the_accelerator(), batches(context), **state), dtype, **fields
    )


def _moments_cases() -> Iterator[Case]:
    def drifting(*sizes: int, dtype: torch.dtype = F32) -> Callable[[Context], list[Tensor]]:
        return lambda context: [
            context.normal([size], std=2, mean=step).to(dtype) for step, size in enumerate(sizes)
        ]

    def in_batches(xs: Tensor, updates: int, last_batch: str) -> Call:
        """The later ones are longer. Few values leave the first ones empty."""
        dim = 0 if len(xs) >= updates else -1
        ends = [xs.shape[dim] * step**2 // updates**2 for step in range(1, updates)]
        *batches, last = xs.tensor_split(ends, dim)
        last = last if last_batch == "as drawn" else torch.full_like(last, 2.5)
        return Call(the_accelerator(), [*batches, last])

    def one_sample(context: Context) -> list[Tensor]:
        return [torch.full([int(context.rank == 0)], 5.0, device=context.device)]

    make, three = _moments_case, drifting(20, 7, 33)
    one = Divergence("the original divides by a count less one, which is 0")
    yield from _alone_and_on_ranks(
        [
            *(make("three batches", d, drifting(20, 7, 33, dtype=d)) for d in FLOATS),
            make("attributes set", F32, three, state={"mean": 4.0, "var": 9.0, "count": 50.0}),
            make("pickled", F32, three, drive=partial(_stream, between=_through_pickle)),
            make("one sample", F32, one_sample, divergence=one),
            make("only an empty batch", F32, drifting(0), divergence=_NOTHING),
            make("an empty batch between two", F32, drifting(20, 0, 33), divergence=_NOTHING),
        ]
    )
    yield from _described(
        {
            "xs": _VALUES,
            "updates": OneOf([3, 1, 2, 12]),
            "last_batch": OneOf(["as drawn", "equal"]),
        },
        in_batches,
        **_STREAM,
    )
    yield make("copied", F32, three, drive=partial(_stream, between=copy.deepcopy))
    yield make("one sample at a time", F32, drifting(1, 1, 1), divergence=one)
    yield make("a list", F32, lambda context: [[1.0]], raises=AttributeError)  # type: ignore[list-item]
    million = Divergence(
        "the original keeps the mean in float32, and its rounding becomes variance"
    )
    yield from _alone_and_on_ranks(
        [
            make(
                "near 1e6",
                F32,
                lambda c: [_near_a_million(c), c.normal([3000], mean=1e6 + 2)],
                divergence=million,
            )
        ]
    )
    integers = make("integers", F32, drifting(20, 7, dtype=torch.int64))
    yield replace(
        integers, divergence=Divergence("the original takes integers only on several ranks")
    )
    yield _on_ranks(integers, SEVERAL)
    yield _on_ranks(
        make("unequal batches", F32, lambda c: [_unequal(c), _none_on_rank_0(c)]), SEVERAL
    )
    yield counting_collectives(make("", F32, drifting(20)), _TWO_COLLECTIVES)


def _mean_case(
    name: str, dtype: torch.dtype, draw: Callable[[Context], Tensor], **fields: Any
) -> Case:
    case = Case(name, lambda c: Call(draw(c)), dtype, worlds=ANY_WORLD, replicated=_whole)
    return replace(case, **fields)


def _mean_gradient(utility: Function, tensor: Tensor) -> Tensor:
    tensor = tensor.detach().requires_grad_()
    return torch.autograd.grad(utility(tensor), tensor, tensor.detach())[0]


def _exact_mean_gradient(tensor: Tensor) -> Exact:
    return Exact(tensor.double() / dist.get_world_size(), tensor.dtype)


_MEAN_GRADIENT: dict[str, Any] = {
    "drive": _mean_gradient,
    "exact": _exact_mean_gradient,
    "replicated": None,
}


class _OverNccl(tuple[str, ...]):
    """A divergence's devices, where Gloo on the same tensors has none."""

    def __contains__(self, device: object) -> bool:
        return device == "cuda" and dist.is_initialized() and dist.get_backend() == "nccl"


_STRIDED = Divergence(
    "the original raises for a transposed tensor on NCCL, which takes only contiguous ones",
    devices=_OverNccl(["cuda"]),
)


def _exact_on_any(upstreams: Function, tensor: Tensor) -> Any:
    value = exact.reduce_mean(tensor)
    return value, {"tensor": _exact_mean_gradient(*upstreams(value))}


_MEANS = Description(
    arguments={"tensor": _VALUES}, sizes=_LENGTH, differentiate=_exact_on_any, shared=False
)


def _mean_cases() -> Iterator[Case]:
    def normal(*shape: int, dtype: torch.dtype = F32) -> Callable[[Context], Tensor]:
        return lambda context: context.normal(shape, dtype)

    def full(value: float, dtype: torch.dtype) -> Callable[[Context], Tensor]:
        return lambda context: torch.full([3], value, dtype=dtype, device=context.device)

    def is_same(utility: Function, tensor: Tensor) -> bool:
        return utility(tensor) is tensor

    def integers(context: Context) -> Tensor:
        return context.integers([20], 1000)

    make = _mean_case
    yield make("the same object", F32, normal(3), drive=is_same, exact=returns(True), worlds=None)
    yield make("integers, alone", F32, integers, worlds=None)
    yield make("a new object", F32, normal(3), drive=is_same, exact=returns(False))
    for dtype in FLOATS:
        yield make("matrix", dtype, normal(5, 31, dtype=dtype))
    for dtype in (F32, BF16):
        draw = normal(9, dtype=dtype)
        yield make("gradient", dtype, draw, **_MEAN_GRADIENT)
    yield make("a scalar", F32, normal())
    yield make("no values", F32, normal(0, 3))
    yield make("transposed", F32, lambda context: context.normal([5, 31]).t(), divergence=_STRIDED)
    yield make("near the largest float", F32, full(3e38, F32), excuse=OUT_OF_RANGE)
    yield make("a list", F32, lambda context: [1.0], raises=AttributeError)  # type: ignore[arg-type,return-value]
    yield make("65504", F16, full(65504, F16), worlds=(1, 2, 4))
    rounds_up = Divergence("the original rounds each third up in float16, and their sum overflows")
    yield make("65504 in thirds", F16, full(65504, F16), worlds=(3,), divergence=rounds_up)
    in_place = Divergence("the original divides in place, which raises for integers")
    yield make("integers", F32, integers, divergence=in_place)
    yield make("bools", F32, lambda context: integers(context) > 500, divergence=in_place)
    yield counting_collectives(make("", F32, normal(3)), None)
    yield from series.cases(_MEANS, worlds=ANY_WORLD)


def _timed(case: Case, **fields: Any) -> Workload:
    assert case.dtype is not None
    rounding = replace(_ROUNDS_COUNT, certain=False) if case.dtype.itemsize == 2 else None
    merged: dict[str, Any] = vars(case) | {"divergence": rounding, "golden": False} | fields
    return Workload(**merged)


At = Callable[[Shape, torch.dtype], Workload]
_ROWS = {"cpu": 2048, "cuda": 16_384}


def _also_on_ranks(workload: Workload) -> list[Workload]:
    return [workload] if workload.worlds else [workload, _on_ranks(workload, SEVERAL)]


def _workloads(at: At, size: str, device: str) -> list[Workload]:
    first, *on_ranks = _also_on_ranks(at((64, 2048), F32))
    more = [at((64, 2048), BF16), at((_ROWS[device], 2048), F32)] if size == "full" else []
    return [first, *more, *on_ranks]


def _custom(
    at: At,
    given: Callable[[Given], Workload],
    expand: Callable[[Workload], list[Workload]] = _also_on_ranks,
) -> Custom:
    def retyped(size: str, device: str, dtype: torch.dtype) -> list[Workload]:
        rows = [64, _ROWS[device]] if size == "full" else [64]
        return [workload for count in rows for workload in expand(at((count, 2048), dtype))]

    return Custom(
        shaped=lambda shape, dtype: expand(at(shape, dtype)),
        retyped=retyped,
        given=lambda file: expand(given(file)),
    )


def _statistics_at(shape: Shape, dtype: torch.dtype) -> Workload:
    case = _statistics_case(shape_name(shape), dtype, _padded(shape, dtype))
    return _timed(case, reads=math.prod(shape) * (dtype.itemsize + 1))


def _whiten_at(shape: Shape, dtype: torch.dtype) -> Workload:
    case, count = _whiten_case(shape_name(shape), dtype, _padded(shape, dtype)), math.prod(shape)
    return _timed(case, reads=count * (dtype.itemsize + 1), writes=count * dtype.itemsize)


def _moments_at(shape: Shape, dtype: torch.dtype) -> Workload:
    case = _moments_case(shape_name(shape), dtype, lambda context: [context.normal(shape, dtype)])
    return _timed(case, reads=math.prod(shape) * dtype.itemsize)


def _mean_at(shape: Shape, dtype: torch.dtype) -> Workload:
    case = _mean_case(shape_name(shape), dtype, lambda c: c.normal(shape, dtype), worlds=SEVERAL)
    size = math.prod(shape) * dtype.itemsize
    return _timed(case, reads=size, writes=size)


def _with_backward(mean: Workload) -> list[Workload]:
    twice: dict[str, Any] = {"reads": 2 * mean.reads, "writes": 2 * mean.writes}
    return [mean, replace(mean, name=f"{mean.name}, backward", **twice, **_MEAN_GRADIENT)]


def _given_mask(given: Given, xs: Tensor) -> Tensor | None:
    if (mask := given.optional("mask")) is None:
        return None
    sizes = zip(reversed(mask.shape), reversed(xs.shape), strict=False)
    if mask.dim() > xs.dim() or any(size not in (1, other) for size, other in sizes):
        given.refuse(f"needs a 'mask' that broadcasts to {[*xs.shape]}, but got {[*mask.shape]}")
    kinds = (*FLOATS, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
    if mask.dtype not in kinds or not ((mask >= 0) & mask.isfinite()).all():
        given.refuse("needs a 'mask' of bools, or of finite weights that are not negative")
    return mask


def _given_masked(make: MakeCase, given: Given, writes: bool = False) -> Workload:
    xs = given.floats("xs")
    mask = _given_mask(given, xs)

    def sample(context: Context) -> tuple[Tensor, Tensor | None]:
        weights = mask if mask is None else varied(mask, context, scaled=False)
        return varied(xs, context, scaled=True), weights

    case = make(f"{given.name} {shape_name(xs.shape)}", xs.dtype, sample)
    workload = _timed(case, reads=xs.nbytes, writes=xs.nbytes * writes)
    if mask is None:
        return workload
    if mask.shape != xs.shape or ((mask != 1) & (xs != 0)).any():
        fault = _SUMS_MASKED if mask.shape == xs.shape else _UNBROADCAST
        workload = replace(workload, divergence=replace(fault, certain=False))
    return replace(workload, reads=xs.nbytes + mask.nbytes)


def _given_statistics(given: Given) -> Workload:
    return _given_masked(_statistics_case, given)


def _given_whiten(given: Given) -> Workload:
    make = partial(_whiten_case, **given.scalars(shift_mean=bool))
    workload = _given_masked(make, given, writes=True)
    if given.optional("mask") is None:
        return replace(workload, divergence=replace(_NEEDS_MASK, certain=False))
    return workload


def _given_moments(given: Given) -> Workload:
    xs = given.floats("xs")
    name = f"{given.name} {shape_name(xs.shape)}"
    case = _moments_case(name, xs.dtype, lambda context: [varied(xs, context, scaled=True)])
    return _timed(case, reads=xs.nbytes)


def _given_mean(given: Given) -> Workload:
    tensor = given.floats("tensor")
    name = f"{given.name} {shape_name(tensor.shape)}"
    case = _mean_case(name, tensor.dtype, partial(varied, tensor, scaled=True), worlds=SEVERAL)
    return _timed(case, reads=tensor.nbytes, writes=tensor.nbytes)


_TOLERANCES: dict[torch.dtype | None, Tolerance] = {
    F64: Tolerance(1e-12, 1e-12),
    F32: Tolerance(1e-5, 1e-5),
    BF16: Tolerance(0.03, 2**-6),
    F16: Tolerance(0.004, 2**-9),
}

_record = partial(Record, family="stats", bound=Bound(ulps=1, terms=8), tolerances=_TOLERANCES)

RECORDS = [
    _record(
        utility="get_global_statistics",
        summary="The mean, variance and count of the values on all ranks",
        cases=list(_statistics_cases()),
        retired=dict.fromkeys(sequences.RETIRED),
        exact=exact.get_global_statistics,
        kernels=True,
        workloads=partial(_workloads, _statistics_at),
        custom=_custom(_statistics_at, _given_statistics),
    ),
    _record(
        utility="whiten",
        summary="Values shifted and scaled to a mean of 0 and a variance of 1",
        cases=list(_whiten_cases()),
        retired=dict.fromkeys(sequences.RETIRED),
        exact=exact.whiten,
        kernels=True,
        workloads=partial(_workloads, _whiten_at),
        custom=_custom(_whiten_at, _given_whiten),
    ),
    _record(
        utility="RunningMoments",
        summary="The mean and standard deviation of a stream of batches",
        cases=list(_moments_cases()),
        retired={"many batches/float32": None},
        exact=exact.running_moments,
        # The original works in float32 even on float64 values.
        tolerances=_TOLERANCES | {F64: _TOLERANCES[F32]},
        kernels=True,
        workloads=partial(_workloads, _moments_at),
        custom=_custom(_moments_at, _given_moments),
    ),
    _record(
        utility="reduce_mean",
        summary="The mean of a tensor over the ranks",
        cases=list(_mean_cases()),
        exact=exact.reduce_mean,
        bound=Bound(ulps=1, terms=2),
        workloads=partial(_workloads, _mean_at),
        custom=_custom(_mean_at, _given_mean, _with_backward),
    ),
]
