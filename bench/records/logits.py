"""Records for log-probs and entropy. The four utilities share their cases."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from assay_catalog import Size, sequences, series
from assay_catalog.context import Context
from assay_catalog.description import Description
from assay_catalog.given import Given, varied
from assay_catalog.record import (
    FLOATS,
    INVALID,
    TWO_OR_MORE,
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
    dtype_name,
    in_new_pages,
    shape_name,
)
from assay_reference.exact import logits as exact

from . import ordinary_logits as ordinary
from . import vocabulary
from .model import real_logits

F64, F32, BF16, F16 = FLOATS
QWEN_VOCABULARY = 151_936
_ROWS = {"cpu": {"small": 16, "full": 256}, "cuda": {"small": 256, "full": 8192}}
_ADDITIONS = ("dtype", "ignore_index", "inplace_backward", "logit_scale", "softcap", "mask")

Sample = Callable[[Context], tuple[Tensor, Tensor]]
"""Makes logits and labels."""

ROUNDS_TERMS = "the original rounds every log-prob and probability to 16 bits before it sums them"
_ZERO_TIMES_INF = Divergence("the original computes 0 * -inf, which is NaN, for a masked token")
_ROUNDS_NORMALISER = Divergence("the original rounds a large log-sum-exp to 16 bits")
_CANCELS = Divergence("the original subtracts a log-sum-exp that has no digits left at -1e9")
_CLAMP_OVERFLOWS = Divergence(
    "the original clamps -inf to the lowest float, which overflows in the gradient and gives NaN"
)


@dataclass(frozen=True)
class _Subject:
    """How one utility takes logits and labels, and which of the two results it returns."""

    name: str
    exact: Function
    arguments: Callable[[Tensor, Tensor], tuple[Any, ...]]
    scalars: dict[str, type]
    """The other parameters, which a user's file may set."""
    logprobs: bool = False
    entropy: bool = False

    def forward(self, name: str, dtype: torch.dtype, sample: Sample, /, **keywords: Any) -> Case:
        def inputs(context: Context) -> Call:
            return Call(*self.arguments(*sample(context)), **keywords)

        case = Case(name, inputs, dtype, additions=self._additions(keywords))
        return replace(case, max_error=1e-5) if keywords.get("dtype") == F32 else case

    def backward(self, name: str, dtype: torch.dtype, sample: Sample, /, **keywords: Any) -> Case:
        def inputs(context: Context) -> Call:
            logits, labels = sample(context)
            draws = context.normal((2, *labels.shape))
            # Away from 0, where any gradient would pass, and from 1, where an ignored one would.
            upstream = (draws / 2 + draws.sign() * 1.25).to(keywords.get("dtype", logits.dtype))
            return Call(logits, labels, upstream, **keywords)

        return Case(
            f"{name}, backward",
            inputs,
            dtype,
            drive=self._differentiate,
            exact=self._exact_gradient,
            additions=self._additions(keywords),
        )

    def both(self, name: str, dtype: torch.dtype, sample: Sample, /, **keywords: Any) -> list[Case]:
        return [make(name, dtype, sample, **keywords) for make in (self.forward, self.backward)]

    @staticmethod
    def _additions(keywords: dict[str, Any]) -> list[str]:
        return [keyword for keyword in keywords if keyword in _ADDITIONS]

    def _differentiate(
        self, utility: Function, logits: Tensor, labels: Tensor, upstream: Tensor, **keywords: Any
    ) -> dict[str, Any]:
        # Overwriting the logits is then the job, so they must not be the watched input.
        logits = logits.clone() if keywords.get("inplace_backward") else logits.detach()
        logits.requires_grad_()
        result = utility(*self.arguments(logits, labels), **keywords)
        if self.logprobs and self.entropy:
            seeds: Any = tuple(upstream)
        else:
            seeds = upstream[int(self.entropy)].reshape(result.shape)
        return {"value": result, "gradient": torch.autograd.grad(result, logits, seeds)[0]}

    def _exact_gradient(
        self, logits: Tensor, labels: Tensor, upstream: Tensor, **keywords: Any
    ) -> dict[str, Any]:
        keywords.pop("inplace_backward", None)
        value = self.exact(*self.arguments(logits, labels), **keywords)
        keywords.pop("dtype", None)
        seeds = upstream[0] * self.logprobs, upstream[1] * self.entropy
        gradient = exact.token_stats_gradient(logits, labels, *seeds, **keywords)
        return {"value": value, "gradient": gradient}


def _random(
    shape: Sequence[int],
    dtype: torch.dtype,
    view: Callable[[Tensor], Tensor] = lambda logits: logits,
    std: float = 2.0,
    mean: float = 0.0,
) -> Sample:
    def sample(context: Context) -> tuple[Tensor, Tensor]:
        logits = view(context.normal(shape, dtype, std=std, mean=mean))
        return logits, context.integers(logits.shape[:-1], logits.shape[-1])

    return sample


def _tempered(shape: Sequence[int], dtype: torch.dtype) -> Sample:
    """Each row has its own spread. Long rows with one spread share an entropy, in 16 bits."""

    def sample(context: Context) -> tuple[Tensor, Tensor]:
        logits, labels = _random(shape, dtype)(context)
        return logits.mul_((context.uniform((*shape[:-1], 1)) + 0.25).to(dtype)), labels

    return sample


def _literal(rows: list[Any], dtype: torch.dtype = F32) -> Sample:
    def sample(context: Context) -> tuple[Tensor, Tensor]:
        logits = torch.tensor(rows, dtype=dtype, device=context.device)
        return logits, exact.any_labels(logits)

    return sample


def _edited(sample: Sample, edit: Callable[[Tensor, Tensor], object]) -> Sample:
    def edited(context: Context) -> tuple[Tensor, Tensor]:
        logits, labels = sample(context)
        edit(logits, labels)
        return logits, labels

    return edited


def _masked(dtype: torch.dtype, mask: float, vocabulary: int = 1500) -> Sample:
    """Only the last tokens are allowed, so a kernel meets whole blocks of masked ones first."""

    def edit(logits: Tensor, labels: Tensor) -> None:
        logits[..., :-40] = mask
        labels.remainder_(40).add_(vocabulary - 40)

    return _edited(_random((2, vocabulary), dtype), edit)


def _peak_at_the_ends(logits: Tensor, labels: Tensor) -> None:
    logits[0, 0] = logits[1, -1] = 12
    labels[0], labels[1] = logits.shape[-1] - 1, 0


def _padded(dtype: torch.dtype) -> Sample:
    return _edited(_random((2, 4, 301), dtype), lambda _, labels: labels[:, 2:].fill_(-100))


def _with_upstream(case: Case, view: Callable[[Tensor], Tensor]) -> Case:
    def inputs(context: Context) -> Call:
        logits, labels, upstream = case.inputs(context).args
        return Call(logits, labels, view(upstream))

    return replace(case, inputs=inputs)


def _declare(cases: Sequence[Case], divergence: Divergence | None) -> list[Case]:
    return [replace(case, divergence=divergence) for case in cases]


def _shape_cases(subject: _Subject) -> Iterator[Case]:
    for dtype in FLOATS:
        yield from subject.both("batch", dtype, _random((2, 3, 97), dtype))
        shifted = _random((2, 4, 131), dtype, lambda logits: logits[:, :-1])
        yield from subject.both("all but the last position", dtype, shifted)
        unaligned = _random((3, 260), dtype, lambda logits: logits[:, 1:-2])
        yield from subject.both("unaligned rows", dtype, unaligned)
        yield from subject.both("transposed", dtype, _random((67, 5), dtype, torch.t))
    for name, view in (
        ("gradient of a sum", lambda seeds: seeds[:, :1, :1].expand(seeds.shape)),
        ("strided gradient", lambda seeds: seeds.mT.contiguous().mT),
    ):
        yield _with_upstream(subject.backward(name, F32, _random((2, 3, 97), F32)), view)
    yield from subject.both("five dimensions", F32, _random((2, 1, 3, 2, 19), F32))
    yield from subject.both("one token", F32, _random((4, 1), F32))
    yield subject.forward("many short rows", F32, _random((3001, 5), F32))
    yield subject.forward("expanded", F32, _random((1, 50), F32, lambda x: x.expand(3, 50)))
    odd = _edited(_random((3, 50_257), F32), _peak_at_the_ends)
    yield from subject.both("vocabulary of 50257", F32, odd)
    yield from subject.both("one long row", F64, _random((1, 262_147), F64))


def _value_cases(subject: _Subject) -> Iterator[Case]:
    yield from subject.both("peaked", F32, _random((4, 500), F32, std=30))
    for dtype, mean in itertools.product(FLOATS, (200, -200)):
        shifted = subject.both(f"values near {mean}", dtype, _random((3, 200), dtype, mean=mean))
        rounds = subject is _CATEGORICAL and dtype.itemsize == 2
        yield from _declare(shifted, _ROUNDS_NORMALISER if rounds else None)
    yield from subject.both("masked with -1e9", F32, _masked(F32, -1e9))
    padding = subject.forward("a row of only -1e9", F32, _literal([[1, 2, 3], [-1e9] * 3]))
    yield replace(padding, golden=False, divergence=_CANCELS if subject is _CATEGORICAL else None)
    yield subject.forward("masked with the lowest float", F32, _masked(F32, torch.finfo(F32).min))

    masked = [
        *subject.both("0, 0, -inf", F32, _literal([[0, 0, -math.inf]])),
        *(case for d in FLOATS for case in subject.both("masked", d, _masked(d, -math.inf))),
        subject.forward("long row, masked", F32, _masked(F32, -math.inf, 70_001)),
    ]
    for case in masked:
        if subject is _CATEGORICAL:
            yield replace(case, divergence=_CLAMP_OVERFLOWS if case.exact else None)
        else:
            yield replace(case, divergence=_ZERO_TIMES_INF if subject.entropy else None)

    for name, row in (
        ("only -inf", [-math.inf] * 3),
        ("a NaN", [0, math.nan, 1]),
        ("+inf", [0, math.inf, 1]),
    ):
        case = subject.forward(f"a row with {name}", F32, _literal([[1, 2, 3], row]))
        case = replace(case, excuse=INVALID)
        yield replace(case, raises=ValueError, devices=["cpu"]) if subject is _CATEGORICAL else case

    zeros = _literal([[0.0] * QWEN_VOCABULARY], BF16)
    rounding = Divergence(ROUNDS_TERMS) if subject in (_ENTROPY, _TOKEN_STATS) else None
    yield from _declare([subject.forward("151936 zeros", BF16, zeros)], rounding)
    yield subject.forward("151936 zeros, as float32", BF16, zeros, dtype=F32)
    for dtype in (BF16, F16):
        wide = _random((2, QWEN_VOCABULARY), dtype)
        yield from subject.both("long rows, as float32", dtype, wide, dtype=F32)
    yield from subject.both("as bfloat16", F32, _random((3, 97), F32), dtype=BF16)


def _sequence_cases(subject: _Subject) -> Iterator[Case]:
    def at(make: Function, shape: Shape) -> Case:
        return make("", F32, _random(shape, F32))

    def logits(*args: Any) -> Tensor:
        return next(arg for arg in args if isinstance(arg, Tensor))

    yield from sequences.cases(partial(at, subject.forward), subject.exact, logits, 12)
    yield sequences.another_call_first(at(subject.backward, (3, 97)))


def _described_cases(subject: _Subject) -> Iterator[Case]:
    def differentiate(upstreams: Function, logits: Tensor, labels: Any = None, **more: Any) -> Any:
        value = subject.exact(*subject.arguments(logits, labels), **more)
        labels = exact.any_labels(logits) if labels is None else labels
        seeds = ordinary.both_upstreams(upstreams, value, int(not subject.logprobs))
        keywords = {
            name: given for name, given in more.items() if name not in ("dtype", "chunk_size")
        }
        return value, {"logits": exact.token_stats_gradient(logits, labels, *seeds, **keywords)}

    def by_batch(case: Case) -> Case:
        def drive(utility: Function, *args: Any, **more: Any) -> Any:
            return case.drive(lambda x, **more: utility(len(x), x, **more), *args, **more)

        def forward(logits: Tensor, **more: Any) -> Any:
            return subject.exact(len(logits), logits, **more)

        return replace(case, drive=drive, exact=case.exact or forward)

    keywords = [name for name in ordinary.KEYWORDS if name in (*subject.scalars, "dtype")]
    description = Description(
        arguments={
            "logits": ordinary.LOGITS,
            **({"labels": ordinary.LABELS} if subject.logprobs else {}),
            **{name: ordinary.KEYWORDS[name] for name in keywords},
        },
        sizes={"vocabulary": ordinary.VOCABULARY},
        additions=_ADDITIONS,
        differentiate=differentiate,
        results=range(subject.logprobs + subject.entropy),
    )
    if subject is _CATEGORICAL:  # No batch can be made of no rows.
        sizes = {**description.sizes, "rows": Size(1, 70_001)}
        yield from series.cases(replace(description, sizes=sizes), wrap=by_batch)
    else:
        yield from series.cases(description)
        yield from vocabulary.described(description)
    if subject is _TOKEN_STATS:
        yield from ordinary.with_options(description)


def _large_model_cases(subject: _Subject) -> Iterator[Case]:
    for dtype in (F32, BF16):
        long_rows = _edited(_random((3, 70_001), dtype), _peak_at_the_ends)
        yield subject.backward("in place", dtype, long_rows, inplace_backward=True)
    shardable = [
        *(subject.backward("batch", dtype, _random((2, 3, 97), dtype)) for dtype in FLOATS),
        subject.backward("peaked", F32, _random((4, 500), F32, std=30)),
        subject.backward("masked", F32, _masked(F32, -math.inf)),
        subject.backward("one token", F32, _random((4, 1), F32)),
    ]
    if subject.logprobs:
        shardable.append(subject.backward("ignored labels", F32, _padded(F32), ignore_index=-100))
    if subject is _TOKEN_STATS:
        shardable.append(subject.backward("at 0.7", F32, _random((3, 97), F32), temperature=0.7))
        capped = subject.backward(
            "a soft cap", F32, _random((3, 97), F32), softcap=2.0, logit_scale=0.5
        )
        shardable.append(capped)
    yield from vocabulary.cases(shardable)


def _label_cases(subject: _Subject) -> Iterator[Case]:
    for dtype in (F32, BF16):
        yield from subject.both("ignored labels", dtype, _padded(dtype), ignore_index=-100)
    pad_token = _edited(_random((2, 4, 5), F32), lambda _, labels: labels[:, 2:].fill_(0))
    yield from subject.both("a pad token ignored", F32, pad_token, ignore_index=0)
    too_high = _edited(_random((2, 9), F32), lambda _, labels: labels[1].fill_(9))
    for name, sample in (("label -100", _padded(F32)), ("label past the vocabulary", too_high)):
        yield replace(subject.forward(name, F32, sample), raises=RuntimeError, devices=["cpu"])


def _relabelled(change: Callable[[Tensor], Tensor]) -> Sample:
    def sample(context: Context) -> tuple[Tensor, Tensor]:
        logits, labels = _random((3, 4, 33), F32)(context)
        return logits, change(labels)

    return sample


def _entropy_cases() -> Iterator[Case]:
    yield _ENTROPY.forward("chunks of 2", F32, _random((5, 3, 40), F32), chunk_size=2)
    yield from _ENTROPY.both("no rows", F32, _random((0, 7), F32))
    yield from _declare(
        _ENTROPY.both("one dimension", F32, _literal([0, 0])),
        Divergence("the original splits a single row into chunks, and raises"),
    )


def _logprob_cases() -> Iterator[Case]:
    yield from _label_cases(_LOGPROBS)
    yield from _LOGPROBS.both("no rows", F32, _random((0, 7), F32))
    yield from _LOGPROBS.both("one dimension", F32, _literal([0, 1]))
    yield from _LOGPROBS.both("fewer labels than rows", F32, _relabelled(lambda y: y[:2, 1:]))
    for dtype, mask in ((F32, -2e4), (F32, -math.inf), (BF16, -math.inf)):
        at_mask = _edited(_masked(dtype, mask), lambda _, labels: labels[0].fill_(3))
        yield from _LOGPROBS.both(f"a label at {mask:g}", dtype, at_mask)
    yield _LOGPROBS.forward("int32 labels", F32, _relabelled(Tensor.int))
    for name, change in (
        ("more labels than rows", lambda labels: labels.repeat(2, 1)),
        ("labels of another rank", Tensor.flatten),
        ("float labels", Tensor.float),
    ):
        yield replace(_LOGPROBS.forward(name, F32, _relabelled(change)), raises=RuntimeError)


def _categorical_cases() -> Iterator[Case]:
    def regrouped(bsz: int) -> Callable[[Context], Call]:
        return lambda context: Call(bsz, context.normal((6, 11)))

    yield Case("rows regrouped", regrouped(2), F32)
    yield Case("a batch that does not divide the rows", regrouped(4), F32, raises=RuntimeError)


def _token_stats_cases() -> Iterator[Case]:
    yield from _label_cases(_TOKEN_STATS)
    yield from _TOKEN_STATS.both("no rows", F32, _random((0, 7), F32))
    for dtype, temperature in ((F64, 0.7), (F32, 0.7), (F32, 2.5), (BF16, 0.5)):
        sample = _random((2, 3, 97), dtype)
        yield from _TOKEN_STATS.both(f"at {temperature}", dtype, sample, temperature=temperature)


def _timed(case: Case, elements: int) -> Workload:
    assert case.dtype is not None
    size, backward = elements * case.dtype.itemsize, case.exact is not None
    rounding = Divergence(ROUNDS_TERMS, certain=False) if case.dtype.itemsize == 2 else None
    fields: dict[str, Any] = vars(case) | {"divergence": rounding, "golden": False}
    writes = size * backward
    return Workload(**fields, reads=size + writes, writes=writes, new_bytes=in_new_pages(writes))


def _in_place(shape: Shape, dtype: torch.dtype) -> Workload:
    """Each contender overwrites a copy of the logits, which is made again before the next call."""
    case = _LOGPROBS.backward(
        f"{shape_name(shape)}, in place", dtype, _tempered(shape, dtype), inplace_backward=True
    )

    def inputs(context: Context) -> Call:
        logits, labels, upstream = case.inputs(context).args
        return Call(logits.clone(), logits, labels, upstream)

    def drive(utility: Function, copy: Tensor, _: Tensor, labels: Tensor, upstream: Tensor) -> Any:
        return _LOGPROBS._differentiate(
            partial(utility, inplace_backward=True), copy, labels, upstream
        )

    return replace(
        _timed(case, math.prod(shape)),
        new_bytes=0,
        inputs=inputs,
        drive=drive,
        exact=lambda copy, *args: _LOGPROBS._exact_gradient(*args),
        mutates=True,
        reset=lambda copy, logits, *_: copy.copy_(logits),
    )


def _half_masked(whole: Workload) -> Workload:
    def inputs(context: Context) -> Call:
        logits, labels = whole.inputs(context).args
        return Call(logits, labels, mask=ordinary.half_masked(labels))

    name = f"{whole.name}, half masked"
    return replace(whole, name=name, inputs=inputs, additions=["mask"], reads=whole.reads // 2)


def _workloads(subject: _Subject, size: str, device: str) -> list[Workload]:
    rows = _ROWS[device][size]

    def at(rows: int, dtype: torch.dtype, make: Function, suffix: str = "", /, **more: Any) -> Any:
        sample = _tempered((rows, QWEN_VOCABULARY), dtype)
        case = make(f"{rows}x{QWEN_VOCABULARY}{suffix}", dtype, sample, **more)
        return _timed(case, rows * QWEN_VOCABULARY)

    found = [at(rows, BF16, subject.forward), at(rows, BF16, subject.backward)]
    if subject is _LOGPROBS:
        found.append(_in_place((rows, QWEN_VOCABULARY), BF16))
    if size == "full":
        found += [
            at(rows, BF16, subject.forward, ", as float32", dtype=F32),
            at(rows, F32, subject.forward),
            at(1, BF16, subject.forward),
        ]
    if size == "full" and subject is _TOKEN_STATS:
        found += [
            at(rows, BF16, make, ", soft cap", softcap=30.0)
            for make in (subject.forward, subject.backward)
        ]
        short = subject.forward(
            "512x32000, as float32", BF16, _tempered((512, 32_000), BF16), dtype=F32
        )
        found += [_half_masked(found[0]), _timed(short, 512 * 32_000)]
    return found


def _shaped(subject: _Subject, shape: Shape, dtype: torch.dtype) -> list[Workload]:
    both = subject.both(shape_name(shape), dtype, _tempered(shape, dtype))
    found = [_timed(case, math.prod(shape)) for case in both]
    return [*found, _in_place(shape, dtype)] if subject is _LOGPROBS else found


def _retyped(subject: _Subject, size: str, device: str, dtype: torch.dtype) -> list[Workload]:
    return _shaped(subject, (_ROWS[device][size], QWEN_VOCABULARY), dtype)


def _given_labels(given: Given, logits: Tensor, ignore_index: int | None) -> Tensor:
    labels, vocabulary = given.tensor("labels"), logits.shape[-1]
    if labels.dtype not in (torch.int64, torch.int32) or labels.shape != logits.shape[:-1]:
        given.refuse(
            f"needs 'labels' of int64 or int32 and the shape {[*logits.shape[:-1]]}, "
            f"but got {dtype_name(labels.dtype)} {[*labels.shape]}"
        )
    outside = labels[(labels < 0) | (labels >= vocabulary)].unique().tolist()
    if bad := [label for label in outside if label != ignore_index]:
        given.refuse(
            f"got the label {bad[0]}, outside a vocabulary of {vocabulary}; "
            "to skip padding, add 'ignore_index'"
        )
    return labels


def _given_scalars(subject: _Subject, given: Given, rows: int) -> tuple[_Subject, dict[str, Any]]:
    """A subject that passes the file's positional arguments, and the file's keywords."""
    scalars = given.scalars(**subject.scalars)
    for name, value in scalars.items():
        if name != "ignore_index" and not 0 < value < math.inf:
            given.refuse(f"needs a positive '{name}', but got {value}")
    if chunk_size := scalars.pop("chunk_size", None):
        subject = replace(subject, arguments=lambda x, y: (x, chunk_size))
    if bsz := scalars.pop("bsz", None):
        if rows % bsz:
            given.refuse(f"needs a 'bsz' that divides the {rows} rows, but got {bsz}")
        subject = replace(subject, arguments=lambda x, y: (bsz, x))
    return subject, scalars


def _given(subject: _Subject, given: Given) -> list[Workload]:
    logits = given.floats("logits", dimensions=2)
    if not logits.amax(-1).isfinite().all():
        given.refuse(
            f"needs a distribution in each row, but as {dtype_name(logits.dtype)} "
            "one has NaN, +inf or only -inf"
        )
    labels = exact.any_labels(logits)
    fault = _CLAMP_OVERFLOWS if subject is _CATEGORICAL else _ZERO_TIMES_INF
    subject, keywords = _given_scalars(subject, given, labels.numel())
    if subject.logprobs:
        labels = _given_labels(given, logits, keywords.get("ignore_index"))

    def sample(context: Context) -> tuple[Tensor, Tensor]:
        return varied(logits, context, scaled=True), labels.to(context.device, copy=True)

    both = subject.both(
        f"{given.name} {shape_name(logits.shape)}", logits.dtype, sample, **keywords
    )
    found = [_timed(case, logits.numel()) for case in both]
    if subject.entropy and logits.min().isinf():
        return [replace(case, divergence=replace(fault, certain=False)) for case in found]
    return found


def _on_model(subject: _Subject, model: str) -> list[Case]:
    logits, tokens = real_logits(model)

    def next_tokens(dtype: torch.dtype, context: Context) -> tuple[Tensor, Tensor]:
        mine = logits.roll(context.variant, 1).to(context.device, dtype)
        return mine[:, :-1], tokens[:, 1:].to(context.device, copy=True)

    single, half = partial(next_tokens, F32), partial(next_tokens, BF16)
    elements = logits[:, :-1].numel()
    return [
        _timed(subject.forward(model, F32, single), elements),
        _timed(subject.forward(model, BF16, half), elements),
        replace(subject.backward(model, F32, single), golden=False),
        subject.backward(f"{model}, as {dtype_name(F32)}", BF16, half, dtype=F32),
    ]


def two_originals(originals: Any) -> Function:
    logprobs, entropy = originals.logprobs_from_logits, originals.entropy_from_logits

    def token_stats(logits: Tensor, labels: Tensor, *, temperature: float = 1.0) -> Any:
        logits = logits if temperature == 1 else logits / temperature
        return logprobs(logits, labels), entropy(logits)

    return token_stats


def _record(subject: _Subject, summary: str, own_cases: Iterator[Case], **more: Any) -> Record:
    return Record(
        utility=subject.name,
        family="logits",
        summary=summary,
        cases=[
            *_shape_cases(subject),
            *_value_cases(subject),
            *_sequence_cases(subject),
            *own_cases,
            *(() if subject is _CATEGORICAL else _large_model_cases(subject)),
            *_described_cases(subject),
        ],
        retired=dict.fromkeys((*sequences.RETIRED, "many sizes, backward/float32")),
        exact=subject.exact,
        bound=Bound(ulps=1, terms=8),
        tolerances={
            F64: Tolerance(1e-12, 1e-12),
            F32: Tolerance(1e-4, 1e-4),
            BF16: Tolerance(0.05, 2**-8),
            F16: Tolerance(0.01, 2**-10),
        },
        kernels=True,
        workloads=partial(_workloads, subject),
        on_model=partial(_on_model, subject),
        custom=Custom(
            shaped=partial(_shaped, subject),
            retyped=partial(_retyped, subject),
            given=partial(_given, subject),
            dtype=BF16,
            dimensions=TWO_OR_MORE,
            meaning="rows and a vocabulary, such as 64x32000",
        ),
        **more,
    )


_ENTROPY = _Subject(
    "entropy_from_logits",
    exact.entropy_from_logits,
    lambda x, y: (x,),
    {"chunk_size": int},
    entropy=True,
)
_LOGPROBS = _Subject(
    "logprobs_from_logits",
    exact.logprobs_from_logits,
    lambda x, y: (x, y),
    {"ignore_index": int},
    logprobs=True,
)
_CATEGORICAL = _Subject(
    "get_category_distribution_entropy",
    exact.get_category_distribution_entropy,
    lambda x, y: (len(x), x),
    {"bsz": int},
    entropy=True,
)
_TOKEN_STATS = _Subject(
    "token_stats",
    exact.token_stats,
    lambda x, y: (x, y),
    {"temperature": float, "ignore_index": int},
    logprobs=True,
    entropy=True,
)

RECORDS = [
    _record(_ENTROPY, "The entropy of each row of logits", _entropy_cases()),
    _record(_LOGPROBS, "The log-probability of each row's label", _logprob_cases()),
    _record(_CATEGORICAL, "The entropy of each row, grouped by batch", _categorical_cases()),
    _record(
        _TOKEN_STATS,
        "Log-probs and entropy from one read of the logits",
        _token_stats_cases(),
        bind_original=two_originals,
    ),
]
