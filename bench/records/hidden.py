"""The record for log-probs and entropy from hidden states."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

import torch_assay
from assay_catalog import Floats, Size, series
from assay_catalog.context import Context
from assay_catalog.description import Description
from assay_catalog.layouts import TENSOR_PARALLEL, device_mesh
from assay_catalog.record import (
    FLOATS,
    Bound,
    Call,
    Case,
    Divergence,
    Function,
    Record,
    Shape,
    Tolerance,
    Workload,
    call,
    shape_name,
)
from assay_catalog.sizes import Sizes
from assay_reference.exact import hidden as exact

from . import ordinary_logits as ordinary
from .logits import QWEN_VOCABULARY, ROUNDS_TERMS, two_originals

F64, F32, BF16, F16 = FLOATS
_SIZES = {
    ("cpu", "small"): ((256, 64), 32_000, F32),
    ("cpu", "full"): ((2048, 256), QWEN_VOCABULARY, F32),
    ("cuda", "small"): ((1024, 256), QWEN_VOCABULARY, BF16),
    ("cuda", "full"): ((8192, 4096), QWEN_VOCABULARY, BF16),
}


def _on_a_grid(context: Context, shape: Shape, dtype: torch.dtype, std: float) -> Tensor:
    """Multiples of 1/2, whose logits every dtype holds exactly. So `linear` adds no error."""
    return context.normal(shape, std=2 * std).round_().div_(2).to(dtype)


def _inputs(
    shape: Shape, vocabulary: int, dtype: torch.dtype, context: Context, /, **keywords: Any
) -> Call:
    hidden = _on_a_grid(context, shape, dtype, 0.5)
    weight = _on_a_grid(context, (vocabulary, shape[-1]), dtype, max(0.15, 4 / shape[-1] ** 0.5))
    labels = context.integers(shape[:-1], vocabulary)
    if "ignore_index" in keywords:
        labels[..., 1::2] = keywords["ignore_index"]
    if keywords.pop("bias", False):
        keywords["bias"] = _on_a_grid(context, (vocabulary,), dtype, 1)
    draws = context.normal((2, *labels.shape))
    upstream = (draws / 2 + draws.sign() * 1.25).to(keywords.get("dtype", dtype))
    return Call(hidden, weight, labels, upstream, **keywords)


def _differentiate(
    utility: Function, hidden: Tensor, weight: Tensor, labels: Tensor, upstream: Tensor, **more: Any
) -> dict[str, Any]:
    leaves = [tensor.detach().requires_grad_() for tensor in (hidden, weight)]
    if "bias" in more:
        leaves.append(more["bias"].detach().requires_grad_())
        more["bias"] = leaves[-1]
    value = utility(*leaves[:2], labels, **more)
    return {"value": value, "gradients": list(torch.autograd.grad(value, leaves, tuple(upstream)))}


def _exact(hidden: Tensor, weight: Tensor, labels: Tensor, upstream: Tensor, **more: Any) -> Any:
    more.setdefault("on_a_grid", True)
    value = exact.token_stats_from_hidden(hidden, weight, labels, **more)
    more.pop("dtype", None)
    gradients = exact.hidden_gradients(hidden, weight, labels, upstream, **more)
    return {"value": value, "gradients": gradients}


def _case(name: str, shape: Shape, vocabulary: int, dtype: torch.dtype, /, **keywords: Any) -> Case:
    return Case(
        f"{name}, backward",
        partial(_inputs, shape, vocabulary, dtype, **keywords),
        dtype,
        drive=_differentiate,
        additions=[keyword for keyword in keywords if keyword in ("dtype", "ignore_index")],
    )


def _exact_on_any(
    upstreams: Function, hidden: Tensor, weight: Tensor, labels: Tensor, **more: Any
) -> Any:
    value = exact.token_stats_from_hidden(hidden, weight, labels, **more)
    more.pop("dtype", None)
    upstream = ordinary.both_upstreams(upstreams, value)
    gradients = exact.hidden_gradients(hidden, weight, labels, upstream, **more)
    return value, dict(zip(("hidden", "weight", "bias"), gradients, strict=False))


def _cost(sizes: Sizes) -> float:
    rows, width, vocabulary = sizes["rows"], sizes["width"], sizes["vocabulary"]
    return rows * vocabulary * (1 + width / 48) + (rows + vocabulary) * width / 3


_DESCRIPTION = Description(
    arguments={
        "hidden": Floats("... width", large=12, offset=2, outlier=4),
        # So that the logits have a spread of 2, or with large values reach 100.
        "weight": Floats(
            "vocabulary width", std=2, large=3, offset=1, through=lambda w: w / w.shape[-1] ** 0.5
        ),
        "labels": ordinary.LABELS,
        "bias": Floats(
            "vocabulary", large=16, offset=100, special=(-math.inf, -1e4), optional=True
        ),
        **{name: ordinary.KEYWORDS[name] for name in ("temperature", "ignore_index", "dtype")},
    },
    sizes={"vocabulary": ordinary.VOCABULARY, "width": Size(1, 8192, real=(576, 896, 2880))},
    additions=("dtype", "ignore_index"),
    case={"exact": exact.token_stats_from_hidden},
    differentiate=_exact_on_any,
    results=(0, 1),
    elements=2_200_000,
    cost=_cost,
)


def _on_shards(
    utility: Function, hidden: Tensor, weight: Tensor, labels: Tensor, bias: Tensor
) -> Any:
    """Differentiably, so that the gradients come back whole."""
    from torch.distributed.tensor import DTensor, Shard

    mesh = device_mesh(hidden.device.type, tp=torch.distributed.get_world_size())
    weight, bias = (
        DTensor.from_local(t, mesh).redistribute(mesh, [Shard(0)]) for t in (weight, bias)
    )
    results = utility(DTensor.from_local(hidden, mesh), weight, labels, bias=bias)
    return tuple(result.full_tensor() for result in results)


def _tensor_parallel(case: Case) -> Case:
    return replace(
        case,
        name=f"{case.name}, {TENSOR_PARALLEL.name}",
        inputs=lambda context: case.inputs(replace(context, rank=0)),
        drive=lambda f, *args, **more: case.drive(partial(_on_shards, f), *args, **more),
        additions=["a weight as a DTensor"],
        promise="the weight may be a DTensor",
        worlds=TENSOR_PARALLEL.worlds,
        mesh=TENSOR_PARALLEL.mesh,
        replicated=lambda result: result,
    )


def _cases() -> Iterator[Case]:
    for dtype in FLOATS:
        rounds = Divergence(ROUNDS_TERMS) if dtype == BF16 else None
        yield replace(_case("batch", (2, 3, 8), 601, dtype), divergence=rounds)
    yield _case("one part", (5, 16), 97, F32)
    yield _case("one row", (16,), 300, F32)
    yield _case("a bias, at 0.5", (2, 3, 8), 601, F32, bias=True, temperature=0.5)
    yield _case("ignored labels", (2, 4, 8), 601, F32, ignore_index=-100)
    yield _case("as float32", (7, 32), 50_257, BF16, bias=True, dtype=F32)
    yield _frozen(_case("a bias, at 0.5", (2, 3, 8), 601, F32, bias=True, temperature=0.5))
    yield _frozen(_case("ignored labels", (2, 4, 8), 601, F64, ignore_index=-100))
    for dtype in (BF16, F16):
        yield _frozen(_case("as float32", (7, 32), 50_257, dtype, bias=True, dtype=F32))
    yield from series.cases(_DESCRIPTION)
    yield from ordinary.with_options(_DESCRIPTION)
    yield _tensor_parallel(_case("a bias", (2, 3, 8), 601, F32, bias=True))


def _unfused(token_stats: Function) -> Function:
    def from_hidden(
        hidden: Tensor, weight: Tensor, labels: Tensor, *, bias: Tensor | None = None, **more: Any
    ) -> Any:
        # The originals take no single row.
        logits = linear(hidden, weight, bias)
        if labels.dim() > 0:
            return token_stats(logits, labels, **more)
        return tuple(result[0] for result in token_stats(logits[None], labels[None], **more))

    return from_hidden


def _logprobs_alone(
    utility: Function, hidden: Tensor, weight: Tensor, labels: Tensor, upstream: Tensor
) -> dict[str, Any]:
    return _differentiate(lambda *args: utility(*args)[:1], hidden, weight, labels, upstream[:1])


def _exact_logprobs(hidden: Tensor, weight: Tensor, labels: Tensor, upstream: Tensor) -> Any:
    found = _exact(hidden, weight, labels, torch.stack([upstream[0], upstream[1] * 0]))
    return found | {"value": found["value"][:1]}


def _with_a_frozen_head(
    utility: Function, hidden: Tensor, weight: Tensor, labels: Tensor, upstream: Tensor, **more: Any
) -> dict[str, Any]:
    leaf = hidden.detach().requires_grad_()
    logprobs = utility(leaf, weight, labels, **more)[0]
    return {"value": logprobs, "gradient": torch.autograd.grad(logprobs, leaf, upstream[0])[0]}


def _exact_with_a_frozen_head(
    hidden: Tensor, weight: Tensor, labels: Tensor, upstream: Tensor, **more: Any
) -> Any:
    found = _exact(hidden, weight, labels, torch.stack([upstream[0], upstream[1] * 0]), **more)
    return {"value": found["value"][0], "gradient": found["gradients"][0]}


def _frozen(case: Any, **more: Any) -> Any:
    """As under LoRA, and with the log-probs' gradient alone."""
    name = f"{case.name}, frozen head"
    drives = {"drive": _with_a_frozen_head, "exact": _exact_with_a_frozen_head}
    return replace(case, name=name, golden=False, **drives, **more)


def _forward(both: Workload, masked: bool) -> Workload:
    def inputs(context: Context) -> Call:
        hidden, weight, labels, _ = both.inputs(context).args
        return Call(
            hidden, weight, labels, **{"mask": ordinary.half_masked(labels)} if masked else {}
        )

    return replace(
        both,
        name=both.name.replace(", backward", ", half masked" if masked else ""),
        inputs=inputs,
        drive=call,
        exact=partial(exact.token_stats_from_hidden, on_a_grid=True),
        additions=["mask"] if masked else [],
        reads=both.reads // 2,
        writes=0,
        flops=both.flops // (6 if masked else 3),
    )


def _both(shape: Shape, vocabulary: int, dtype: torch.dtype) -> Workload:
    case = _case(shape_name((*shape, vocabulary)), shape, vocabulary, dtype)
    rounds = Divergence(ROUNDS_TERMS, certain=False) if dtype == BF16 else None
    fields: dict[str, Any] = vars(case) | {"golden": False, "divergence": rounds}
    size_in_bytes = (shape[0] + vocabulary) * shape[1] * dtype.itemsize
    return Workload(
        **fields,
        reads=2 * size_in_bytes,
        writes=size_in_bytes,
        flops=3 * 2 * math.prod(shape) * vocabulary,
        peers={"unfused": _unfused(torch_assay.token_stats)},
    )


def _workloads(size: str, device: str) -> list[Workload]:
    both = _both(*_SIZES[device, size])
    # It is all that some fused peers give, and those need a GPU.
    name = f"{both.name}, log-probs alone"
    alone = replace(both, name=name, drive=_logprobs_alone, exact=_exact_logprobs)
    found = [both] if (device, size) == ("cpu", "full") else [both, alone]
    if size == "small":
        return found
    wide = _both((512, 1024), 32_000, F32) if device == "cpu" else both
    frozen = _frozen(wide, writes=0, flops=wide.flops // 3 * 2)
    found += [wide] if device == "cpu" else []
    return [*found, frozen, _forward(both, False), _forward(both, True)]


RECORDS = [
    Record(
        utility="token_stats_from_hidden",
        family="logits",
        summary="Log-probs and entropy from hidden states, without the full logits",
        cases=list(_cases()),
        retired={"many rows, backward/float32": "one part, backward/float32"},
        exact=_exact,
        bound=Bound(ulps=1, terms=8),
        tolerances={
            F64: Tolerance(1e-12, 1e-12),
            F32: Tolerance(1e-4, 1e-4),
            BF16: Tolerance(0.05, 2**-8),
            F16: Tolerance(0.05, 2**-8),
        },
        kernels=True,
        workloads=_workloads,
        bind_original=lambda originals: _unfused(two_originals(originals)),
    )
]
