"""Records for nucleus filtering and padding."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from assay_catalog import Number, OneOf, sequences, series
from assay_catalog.context import Context, rounded
from assay_catalog.description import Description
from assay_catalog.given import Given, varied
from assay_catalog.record import (
    FLOATS,
    INVALID,
    OUT_OF_RANGE,
    TWO_OR_MORE,
    Bound,
    Call,
    Case,
    Custom,
    Divergence,
    Function,
    Instead,
    Record,
    Shape,
    Tolerance,
    Workload,
    in_new_pages,
    returns,
    shape_name,
)
from assay_reference.exact import Exact
from assay_reference.exact import sampling as exact

from . import ordinary_logits as ordinary
from .cuts import any_right_cut, kept_by
from .logits import QWEN_VOCABULARY
from .model import real_logits

F64, F32, BF16, F16 = FLOATS

Sample = Callable[[Context], Tensor]
"""Makes probabilities."""

_ROUNDS_MASS = "the original rounds the cumulative mass to the input's dtype, which moves the cut"
_MAY_ROUND_MASS = Divergence(f"{_ROUNDS_MASS}, and its sort is not stable", certain=False)
_BATCHED = "the original applies min_topk to the second dimension, not to the last"


def _powers(shape: Sequence[int], dtype: torch.dtype, squarings: int, total: float = 1) -> Sample:
    """Uniform draws, squared repeatedly. A row's sum is `total` on average."""

    def sample(context: Context) -> Tensor:
        values = context.uniform(shape, F64)
        for _ in range(squarings):
            values *= values
        return rounded(values * ((2**squarings + 1) * total / shape[-1]), dtype)

    return sample


def _flat(shape: Sequence[int], dtype: torch.dtype = F32, total: float = 1) -> Sample:
    return _powers(shape, dtype, 1, total)


def _peaked(shape: Sequence[int], dtype: torch.dtype = F32) -> Sample:
    """Like a language model's: a few tokens have most of the mass, and the tail is long."""

    def sample(context: Context) -> Tensor:
        ranks = context.uniform(shape, F64) * shape[-1] + 4
        return rounded(4 / (ranks * ranks), dtype)

    return sample


def _coarse(shape: Sequence[int], dtype: torch.dtype) -> Sample:
    """Multiples of 1/256 below 1/16, with many ties. Every dtype sums them exactly up to 1."""
    return lambda context: (context.integers(shape, 16) / 256).to(dtype)


def _distinct(shape: Sequence[int], dtype: torch.dtype) -> Sample:
    """1/256 to 22/256 once each, among zeros. Every dtype sums them exactly."""

    def sample(context: Context) -> Tensor:
        ranks = context.uniform(shape, F64).argsort(stable=True)
        return ((22 - ranks).clamp_min(0) / 256).to(dtype)

    return sample


def _literal(rows: Any, dtype: torch.dtype = F32) -> Sample:
    return lambda context: torch.tensor(rows, dtype=dtype, device=context.device)


def _viewed(sample: Sample, view: Callable[[Tensor], Tensor]) -> Sample:
    return lambda context: view(sample(context))


def _forward(name: str, dtype: torch.dtype, sample: Sample, /, **keywords: Any) -> Case:
    return Case(name, lambda c: Call(sample(c), **keywords), dtype, leeway=any_right_cut)


def _differentiate(utility: Function, logits: Tensor, upstream: Tensor, **keywords: Any) -> Any:
    logits = logits.detach().requires_grad_()
    result = utility(logits, **keywords)
    return {"value": result, "gradient": torch.autograd.grad(result, logits, upstream)[0]}


def _exact_gradient(logits: Tensor, upstream: Tensor, **keywords: Any) -> Any:
    return {
        "value": exact.top_p_logits(logits, **keywords),
        "gradient": exact.top_p_logits_gradient(logits, upstream, **keywords),
    }


def _backward(name: str, dtype: torch.dtype, sample: Sample, /, **keywords: Any) -> Case:
    def inputs(context: Context) -> Call:
        logits = sample(context)
        # Small, so that the tolerance made for probabilities holds where a gradient cancels.
        return Call(logits, context.normal(logits.shape, dtype, std=2**-10), **keywords)

    return Case(
        f"{name}, backward",
        inputs,
        dtype,
        drive=_differentiate,
        exact=_exact_gradient,
        leeway=any_right_cut,
    )


def _backward_with_ties(name: str, dtype: torch.dtype, sample: Sample, /, **keywords: Any) -> Case:
    """Tied tokens get the same upstream gradient, so that either can stand for the other."""

    def inputs(context: Context) -> Call:
        logits = sample(context)
        return Call(logits, logits.sqrt() * 2**-8, **keywords)

    return replace(_backward(name, dtype, sample), inputs=inputs)


def _shape_cases() -> Iterator[Case]:
    for dtype in FLOATS:
        for make in (_forward, _backward):
            yield make("batch", dtype, _distinct((5, 45), dtype), topp=0.75)
        unaligned = _viewed(_distinct((3, 50), dtype), lambda rows: rows[:, 1:-2])
        yield _forward("unaligned rows", dtype, unaligned, topp=0.5)
    for dtype in (F64, F32):
        yield _forward("flat", dtype, _flat((3, 301), dtype))
        yield _forward("peaked, vocabulary of 50257", dtype, _peaked((2, 50_257), dtype))
    yield _forward("one long flat row", F64, _flat((1, QWEN_VOCABULARY), F64))
    yield _forward("flat, vocabulary of 9001", F32, _flat((2, 9001)))
    yield _forward("many short rows", F32, _flat((3001, 5)))
    yield _forward("one token", F32, _flat((4, 1)))
    yield _forward("transposed", F32, _viewed(_flat((67, 5), total=5 / 67), torch.t))
    yield _forward("expanded", F32, _viewed(_flat((1, 50)), lambda row: row.expand(3, 50)))
    yield _forward("no rows", F32, _flat((0, 7)))
    yield replace(_forward("no tokens", F32, _literal([[], []])), excuse=INVALID)


def _is_a_copy(utility: Function, logits: Tensor, **keywords: Any) -> bool:
    return utility(logits, **keywords).data_ptr() != logits.data_ptr()


def _argument_cases() -> Iterator[Case]:
    rows = _flat((3, 97))
    for topp in (1e-30, 0.3, 0.999):
        yield _forward(f"topp {topp}", F32, rows, topp=topp)
    for topp in (1, 1.5):
        yield _forward(f"topp {topp}", F32, _flat((3, 97), total=0.5), topp=topp)
    unchecked = _literal([[2, -1, math.inf]])
    for topp in (0, -1):
        case = _forward(f"topp {topp}", F32, unchecked, topp=topp, filter_value=-math.inf)
        yield replace(case, excuse=INVALID)
    for min_topk in (0, 2, 60, 97, 1000, -1, -90, -1000, None):
        case = _forward(f"min_topk {min_topk}", F32, rows, topp=0.05, min_topk=min_topk)
        yield replace(case, excuse=INVALID if min_topk is None or min_topk < 0 else None)
    for make in (_forward, _backward):
        yield make("filter_value 0.001", F32, rows, topp=0.5, filter_value=0.001)
    yield _backward("topp 0", F32, rows, topp=0)
    copied = _forward("topp 0, a copy", F32, rows, topp=0)
    yield replace(copied, drive=_is_a_copy, exact=returns(True), leeway=None)
    integers = _forward("integers", F32, _literal([[1, 0, 0]], torch.int64))
    yield replace(integers, dtype=None, raises=RuntimeError)


def _value_cases() -> Iterator[Case]:
    for total in (0.01, 30):
        yield _forward(f"rows that sum to {total}", F32, _flat((3, 200), total=total))
    yield _forward("a sum of just topp", F32, _literal([[0.125, 0.5, 0.25, 0.0625]]), topp=0.75)
    yield replace(_forward("a row of zeros", F32, _literal([[0, 0, 0], [0, 1, 0]])), excuse=INVALID)
    yield _forward("negative zero", F32, _literal([[-0.0, 0.75, 0.0, 0.25]]))
    subnormals = _forward("subnormals", F32, _literal([[1e-40, 3e-40, 1e-45]]))
    yield replace(subnormals, excuse=OUT_OF_RANGE)


def _tie_cases() -> Iterator[Case]:
    """Which ties the original keeps depends on the processor, so only how many has a golden."""

    def in_order(utility: Function, logits: Tensor, **keywords: Any) -> Tensor:
        return utility(logits, **keywords).sort().values

    def exact_in_order(logits: Tensor, **keywords: Any) -> Any:
        result = exact.top_p_logits(logits, **keywords)
        assert isinstance(result, Exact)
        ordered = result.value.sort().values
        return replace(result, value=ordered, terms=ordered)

    cases = [_forward("ties", dtype, _coarse((5, 45), dtype), topp=0.75) for dtype in FLOATS]
    cases += [
        _forward("min_topk among ties", BF16, _coarse((4, 40), BF16), topp=0.25, min_topk=20),
        _forward("4096 equal tokens", F32, _literal([[2**-12] * 4096]), topp=0.3),
    ]
    for case in cases:
        yield replace(
            case, name=f"{case.name}, in order", drive=in_order, exact=exact_in_order, leeway=None
        )
    cases.append(_backward_with_ties("ties", F32, _coarse((5, 45), F32), topp=0.75))
    cases += [_forward("thousands of ties", d, _flat((2, 70_001), d)) for d in (BF16, F16)]
    unstable = Divergence("the original's sort is not stable", certain=False)
    for case in cases:
        yield replace(case, golden=False, divergence=unstable)


def _sequence_cases() -> Iterator[Case]:
    """The cut is among large probabilities, where the CPU's rounding of the mass cannot move it."""

    def at(shape: Shape) -> Case:
        return _forward("", F32, _peaked(shape), topp=0.45)

    # A GPU also accumulates in float32, and one row here is four units from the cut.
    on_a_gpu = Divergence(_ROUNDS_MASS, devices=["cuda"], certain=False)
    for case in sequences.cases(at, exact.top_p_logits, lambda logits: logits, 0.375):
        yield replace(case, divergence=on_a_gpu, leeway=None)
    yield sequences.another_call_first(_backward("", F32, _peaked((3, 97)), topp=0.45))


def _fault_cases() -> Iterator[Case]:
    def fault(case: Case, reason: str, **more: Any) -> Case:
        more |= {"leeway": None} if "drive" in more else {}
        return replace(case, divergence=Divergence(reason), **more)

    def count(utility: Function, logits: Tensor, **keywords: Any) -> Tensor:
        return utility(logits, **keywords).count_nonzero(-1)

    def exact_count(logits: Tensor, **keywords: Any) -> Tensor:
        return exact.kept_tokens(logits, **keywords).sum(-1)

    tail = _forward("topp 1, a tiny tail", F32, _literal([[1 - 2e-8] + [1e-9] * 20]), topp=1)
    yield fault(tail, _ROUNDS_MASS, drive=count, exact=exact_count)
    heavy = _forward("topp 1, rows that sum to 3", F32, _flat((2, 40), total=3), topp=1)
    yield fault(heavy, "the original drops tokens even at topp = 1")
    for dtype in (BF16, F16):
        wide = _forward("flat, a large vocabulary", dtype, _flat((2, 50_257), dtype), topp=0.9)
        yield fault(wide, _ROUNDS_MASS, drive=count, exact=exact_count)

    twice = _literal([[[0.7, 0.2, 0.1]] * 2])
    yield fault(_forward("three dimensions", F32, twice, topp=0.5), _BATCHED)
    yield fault(_backward("five dimensions", F32, _flat((2, 1, 3, 2, 19)), topp=0.5), _BATCHED)
    needs_rows = "the original indexes two dimensions, and raises"
    yield fault(_forward("one dimension", F32, _flat((33,))), needs_rows)
    yield fault(_forward("no dimensions", F32, _literal(0.5)), needs_rows, excuse=INVALID)

    no_number = _forward("topp nan", F32, _flat((2, 40)), topp=math.nan)
    unfiltered = "the original filters nothing if topp is NaN"
    yield fault(no_number, unfiltered, raises=ValueError, promise="refusing a NaN topp")
    for value in (-math.inf, math.inf, math.nan, -1):
        case = _forward(f"filter_value {value}", F32, _flat((2, 40)), topp=0.5, filter_value=value)
        yield fault(case, "the original returns no distribution", raises=ValueError)
    for name, row in (
        ("raw logits", [2, 1, -3]),
        ("a NaN", [0.5, math.nan, 0.5]),
        ("+inf", [0.5, math.inf, 0.5]),
    ):
        reason = "the original does not check that it was given probabilities"
        case = _forward(name, F32, _literal([row]))
        yield fault(case, reason, raises=ValueError, devices=["cpu"])
    beside = _forward("a bad row beside a good one", F32, _literal([[2, 1, -3], [0.75, 0.25, 0]]))
    yield fault(beside, reason, devices=["cuda"], excuse=INVALID)


def _softmax(logits: Tensor) -> Tensor:
    """Without the probabilities that float32 arithmetic may flush to zero. Some rows have lost
    mass, as to an earlier filter."""
    probabilities = logits.softmax(-1)
    probabilities[2::4] *= 0.75
    return torch.threshold(probabilities, 1e-30, 0)


def _exact_on_any(upstreams: Function, logits: Tensor, **keywords: Any) -> Any:
    if "kept" not in keywords:
        cut = keywords.get("topp", 0.9), keywords.get("min_topk", 1)
        keywords["kept"] = exact.kept_tokens(logits, *cut)
    value = exact.top_p_logits(logits, **keywords)
    return value, {"logits": exact.top_p_logits_gradient(logits, *upstreams(value), **keywords)}


def _with_any_right_cut(case: Case) -> Case:
    def leeway(result: Any, logits: Tensor, **keywords: Any) -> Any:
        assert case.exact is not None
        gradient = result["gradient"]["logits"]
        # Whether a token that equals the filler was kept shows nowhere else, so any slope will do.
        shows = logits != logits.new_tensor(keywords.get("filter_value", 0))
        kept = kept_by(result["value"], gradient, logits, **keywords)
        if kept is None and shows.all():
            return result
        right = case.exact(logits, **keywords, **({} if kept is None else {"kept": kept}))
        right["gradient"]["logits"].value.mul_(shows)
        return Instead(result | {"gradient": {"logits": gradient * shows}}, right)

    return replace(case, leeway=leeway if case.exact else any_right_cut)


_DESCRIPTION = Description(
    arguments={
        "logits": replace(ordinary.LOGITS, offset=8, special=(-math.inf,), through=_softmax),
        "topp": Number(0.01, 0.999, usual=(0.95, 0.99, 1.0), optional=True),
        "filter_value": OneOf([0.0, 2**-40, 2**-14], optional=True),
        "min_topk": OneOf([1, 2, 5, 50, 3000], optional=True),
    },
    sizes={"vocabulary": ordinary.VOCABULARY},
    differentiate=_exact_on_any,
    elements=2_200_000,
)


def _timed(case: Case, shape: Sequence[int]) -> Workload:
    """The backward pass reads the kept probabilities and the upstream, and writes the gradient."""
    assert case.dtype is not None
    size, backward = math.prod(shape) * case.dtype.itemsize, case.exact is not None
    fault = _MAY_ROUND_MASS if len(shape) == 2 else Divergence(_BATCHED, certain=False)
    fields: dict[str, Any] = vars(case) | {
        "divergence": fault,
        "golden": False,
    }
    outputs = 1 + backward
    return Workload(
        **fields,
        reads=size * (3 if backward else 1),
        writes=size * outputs,
        new_bytes=in_new_pages(size) * outputs,
    )


def _rows(size: str, device: str) -> int:
    return 4 if (size, device) == ("small", "cpu") else 64


def _workloads(size: str, device: str) -> list[Workload]:
    def at(rows: int, dtype: torch.dtype, kind: str = "flat") -> Workload:
        shape = (rows, QWEN_VOCABULARY)
        sample = (_flat if kind == "flat" else _peaked)(shape, dtype)
        return _timed(_forward(f"{shape_name(shape)}, {kind}", dtype, sample), shape)

    found = [at(_rows(size, device), F32)]
    if size == "small":
        return found
    found += [at(64, F32, "peaked"), at(64, BF16), at(1, F32)]
    return found if device == "cpu" else [*found, at(1024, F32)]


def _both_timed(
    name: str, dtype: torch.dtype, sample: Sample, shape: Sequence[int], /, **keywords: Any
) -> list[Workload]:
    makers = (_forward, _backward_with_ties)
    return [_timed(make(name, dtype, sample, **keywords), shape) for make in makers]


def _shaped(shape: Shape, dtype: torch.dtype) -> list[Workload]:
    return _both_timed(f"{shape_name(shape)}, flat", dtype, _flat(shape, dtype), shape)


def _retyped(size: str, device: str, dtype: torch.dtype) -> list[Workload]:
    return _shaped((_rows(size, device), QWEN_VOCABULARY), dtype)


def _given(given: Given) -> list[Workload]:
    logits = given.floats("logits", dimensions=2)
    if not (logits.min() >= 0 and logits.max().isfinite() and logits.amax(-1).min() > 0):
        given.refuse(
            "needs probabilities in 'logits', despite the name: finite, not negative, "
            "and not all 0 in a row"
        )
    keywords = given.scalars(topp=float, filter_value=float, min_topk=int)
    if not 0 <= (filter_value := keywords.get("filter_value", 0)) < math.inf:
        given.refuse(f"needs a finite 'filter_value' of 0 or more, but got {filter_value}")
    name, sample = f"{given.name} {shape_name(logits.shape)}", partial(varied, logits, scaled=False)
    return _both_timed(name, logits.dtype, sample, logits.shape, **keywords)


def _on_model(model: str) -> list[Case]:
    logits = real_logits(model)[0][:, -32:].flatten(0, 1)

    def probabilities(dtype: torch.dtype, context: Context) -> Tensor:
        return logits.roll(context.variant, 0).softmax(-1).to(context.device, dtype)

    single, half = partial(probabilities, F32), partial(probabilities, BF16)
    untimed = [
        _forward(f"{model}, topp 0.5, min_topk 50", F32, single, topp=0.5, min_topk=50),
        _forward(f"{model}, topp 0.99", F16, partial(probabilities, F16), topp=0.99),
        _backward_with_ties(model, F32, single),
    ]
    return [
        _timed(_forward(model, F32, single), logits.shape),
        _timed(_forward(model, BF16, half), logits.shape),
        *(replace(case, golden=False, divergence=_MAY_ROUND_MASS) for case in untimed),
    ]


def _pad_cases() -> Iterator[Case]:
    def observe(utility: Function, seqs: Any, *args: Any, **keywords: Any) -> Any:
        before = copy.deepcopy(seqs)
        rows = utility(seqs, *args, **keywords)
        fresh = all(row is not seq for row in rows for seq in seqs)
        return {"rows": rows, "new lists": fresh, "input unchanged": seqs == before}

    def expect(*args: Any, **keywords: Any) -> Any:
        return observe(exact.pad_sequences, *args, **keywords)

    def case(name: str, *args: Any, **keywords: Any) -> Case:
        return Case(
            name,
            lambda context: Call(*copy.deepcopy(args), **keywords),
            drive=observe,
            exact=expect,
        )

    ragged = [[1, 2, 3], [], [4]]
    yield case("by default", ragged, 0)
    for side in ("right", "left"):
        yield case(side, ragged, -100, side)
        for pad_to in (5, 2, 0, -1):
            yield case(f"{side}, to {pad_to}", ragged, 0, padding=side, pad_to=pad_to)
    yield case("a tuple of rows of any objects", (["a", 1.5], [[2]]), None)
    yield case("only empty rows", [[], []], 0)
    yield case("no rows, to 3", [], 0, pad_to=3)
    yield replace(case("rows that are tuples", [(1, 2), (3,)], 0), raises=TypeError)
    yield replace(case("a row with no length", [[1], 2], 0), raises=TypeError)
    yield replace(case("to 4.0", ragged, 0, pad_to=4.0), raises=TypeError)
    yield replace(
        case("a generator", ragged, 0),
        drive=lambda utility, seqs, pad: utility((seq for seq in seqs), pad),
        exact=returns([[1, 2, 3], [0, 0, 0], [4, 0, 0]]),
        divergence=Divergence("the original uses up a generator, and returns no rows"),
    )
    yield replace(
        case("rows that are arrays", [[1, 2]], 9),
        drive=lambda utility, seqs, pad: utility(np.array(seqs), pad, pad_to=3)[0].tolist(),
        raises=TypeError,
        divergence=Divergence("the original adds the padding to an array's elements"),
    )
    yield replace(
        case("center", ragged, 0, "center"),
        raises=ValueError,
        divergence=Divergence("the original asserts ValueError instead of raising it"),
    )
    yield replace(
        case("no rows", [], 0), divergence=Divergence("the original takes the max of nothing")
    )


RECORDS = [
    Record(
        utility="top_p_logits",
        family="sampling",
        summary="Each row's most probable tokens up to a mass of topp, renormalised",
        cases=[
            *_shape_cases(),
            *_argument_cases(),
            *_value_cases(),
            *_tie_cases(),
            *_sequence_cases(),
            *_fault_cases(),
            *series.cases(_DESCRIPTION, wrap=_with_any_right_cut),
        ],
        retired=dict.fromkeys(sequences.RETIRED),
        exact=exact.top_p_logits,
        bound=Bound(ulps=1, terms=8),
        tolerances={
            F64: Tolerance(1e-16, 1e-12),
            F32: Tolerance(1e-9, 1e-5),
            BF16: Tolerance(2**-15, 2**-6),
            F16: Tolerance(2**-18, 2**-9),
        },
        kernels=True,
        workloads=_workloads,
        on_model=_on_model,
        custom=Custom(
            shaped=_shaped,
            retyped=_retyped,
            given=_given,
            dimensions=TWO_OR_MORE,
            meaning="rows and a vocabulary, such as 64x32000",
        ),
    ),
    Record(
        utility="pad_sequences",
        family="sampling",
        summary="Lists padded to one length, on the right or the left",
        cases=list(_pad_cases()),
        exact=exact.pad_sequences,
    ),
]
