"""The record for the sharded gradient norm."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from operator import itemgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Placement,
    Replicate,
    Shard,
    distribute_tensor,
)

from assay_catalog import Floats, OneOf, Size, layouts, sequences, series
from assay_catalog.context import Context
from assay_catalog.description import Description
from assay_catalog.given import Given, varied
from assay_catalog.record import (
    ANY_WORLD,
    FLOATS,
    OUT_OF_RANGE,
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
    call,
    shape_name,
)
from assay_catalog.strides import laid_out
from assay_reference.exact import grads as exact

F64, F32, BF16, F16 = FLOATS
MANY = ANY_WORLD[1:]
Grads = Callable[[Context], Sequence[Tensor | None]]

_SHARDS_AS_REPLICAS = Divergence("the original averages shards as if they were replicas")
_UNSUMMED = Divergence("the original squares the terms of a Partial gradient before their sum")
_NARROW_SQUARES = Divergence("the original's squares overflow or vanish in the gradient's dtype")


def _model(grads: Sequence[Tensor | None]) -> nn.ParameterList:
    model = nn.ParameterList()
    for grad in grads:
        model.append(nn.Parameter(torch.zeros(2) if grad is None else torch.empty_like(grad)))
        model[-1].grad = grad
    return model


def _call(model: nn.Module, max_norm: float) -> Call:
    def dense() -> list[Tensor]:
        return [exact.local_values(g) for g in exact.gradients(model).values() if not g.is_sparse]

    return Call(model, max_norm).holding(dense)


def _clip(
    clip: Function, model: nn.Module, max_norm: float, pick: Function = exact.local_values
) -> dict[str, object]:
    norm = clip(model, max_norm)
    return {"norm": norm, "grads": {name: pick(g) for name, g in exact.gradients(model).items()}}


def _collectives() -> int:
    groups: Any = dist.distributed_c10d._world.pg_names
    return sum(group._get_sequence_number_for_group() for group in groups)


def _in_one_collective(case: Case) -> Case:
    """Also counts the collectives of every group, where there are other ranks to talk to."""

    def drive(clip: Function, model: nn.Module, max_norm: float) -> dict[str, object]:
        before = _collectives()
        result = _clip(clip, model, max_norm)
        return result | {"collectives": _collectives() - before if others() else None}

    def right(model: nn.Module, max_norm: float) -> dict[str, object]:
        return as_if_one(exact.clip_grad(model, max_norm))

    def as_if_one(result: dict[str, object], *_: object) -> dict[str, object]:
        return result | {"collectives": 1 if others() else None}

    def leeway(result: dict[str, object], *args: Any) -> Any:
        found = case.leeway(result, *args) if case.leeway else result
        return found if isinstance(found, Instead) else as_if_one(found)

    def others() -> bool:
        return dist.get_world_size() > 1

    return replace(case, drive=drive, exact=right, leeway=leeway)


def _on_model(
    name: str, inputs: Callable[[Context], Call], dtype: torch.dtype | None = F32, **more: Any
) -> Case:
    more.setdefault("worlds", ANY_WORLD)
    return Case(
        name, inputs, dtype, drive=_clip, mutates=True, replicated=itemgetter("norm"), **more
    )


def _case(
    name: str, grads: Grads, dtype: torch.dtype | None = F32, max_norm: float = 1.0, **more: Any
) -> Case:
    return _on_model(name, lambda context: _call(_model(grads(context)), max_norm), dtype, **more)


def _values(values: Sequence[float], dtype: torch.dtype = F32) -> Grads:
    return lambda context: [torch.tensor(values, dtype=dtype, device=context.device)]


def _random(*shapes: Sequence[int], dtype: torch.dtype = F32, std: float = 1.0) -> Grads:
    return lambda context: [context.normal(s, dtype, std=std, shared=True) for s in shapes]


def _mixed(context: Context) -> list[Tensor]:
    return [context.normal([131], dtype, shared=True) for dtype in FLOATS]


def _views(context: Context) -> list[Tensor]:
    first, second, third = (context.normal(s, shared=True) for s in ([9, 7], [8, 10], [70]))
    return [first.t(), second[:, 1:8:2], third[1:]]


def _frozen_and_tied(context: Context) -> Call:
    model = _model([*_random([5], [6], [7])(context), None])
    model[1].requires_grad_(False)
    model.append(model[0])
    return _call(nn.ModuleList([model, nn.Identity(), model]), 1.0)


def _sparse(context: Context) -> Call:
    table = nn.Embedding(6, 4, sparse=True, device=context.device)
    table(torch.tensor([1, 4, 1], device=context.device)).backward(
        context.integers([3, 4], 9, shared=True).float()
    )
    return _call(table, 1.0)


def _any_gradients(result: dict[str, Any], model: nn.Module, max_norm: float) -> Any:
    """After a norm that is not finite the step is skipped, whatever the gradients then hold."""
    if math.isfinite(result["norm"]):
        return result
    return Instead(type(result["norm"]).__name__, "float")


def _plain_cases() -> Iterator[Case]:
    for dtype in FLOATS:
        shapes = _random([], [0, 3], [1], [33, 5], [70_001], dtype=dtype)
        yield _in_one_collective(_case("clipped", shapes, dtype, max_norm=100.0))
    yield _case("below the limit", _random([33, 5], [7]), max_norm=100.0)
    yield _case("at the limit", _values([3, 4]), max_norm=5.0)
    yield _case("a limit of zero", _random([9]), max_norm=0.0)
    yield _case("zeros", _values([0, 0]))
    yield _case("mixed dtypes", _mixed, BF16)
    yield _case("transposed, strided and offset", _views)
    yield _on_model("frozen, tied and unused parameters", _frozen_and_tied)
    yield _case("a NaN", _values([3, math.nan, 4]), leeway=_any_gradients)
    yield _case("an infinity", _values([3, -math.inf, 4]), leeway=_any_gradients)
    yield _case(
        "a NaN on one rank",
        lambda c: _values([3, math.nan if c.rank == 0 else 4])(c),
        leeway=_any_gradients,
    )
    yield _case("300", _values([300], F16), F16, divergence=_NARROW_SQUARES)
    for dtype in (F32, BF16):
        huge = _random([131], dtype=dtype, std=2.0**124)
        yield _case(
            "huge", huge, dtype, max_norm=2.0**-20, divergence=_NARROW_SQUARES, excuse=OUT_OF_RANGE
        )
    # With no dtype, the original's tolerance has no absolute part to hide these in.
    for dtype, std in ((F32, 2.0**-140), (BF16, 2.0**-100), (F16, 2.0**-20)):
        tiny = _random([131], dtype=dtype, std=std)
        case = _case(f"tiny {dtype}", tiny, None, max_norm=std, divergence=_NARROW_SQUARES)
        yield replace(case, excuse=None if dtype == F16 else OUT_OF_RANGE)
    yield _on_model(
        "sparse",
        _sparse,
        divergence=Divergence("the original cannot flatten it"),
        promise="to take a sparse gradient",
    )
    yield _case(
        "no gradients", lambda _: [None], divergence=Divergence("the original needs a gradient")
    )
    yield _case(
        "no process group",
        _random([33, 5], [7]),
        worlds=None,
        divergence=Divergence("the original needs a process group"),
    )
    yield Case(
        "no limit", lambda c: Call(_model(_values([1])(c)), None), worlds=(1,), raises=TypeError
    )


def _sequence_cases() -> Iterator[Case]:
    def norm_at(shape: Shape) -> Case:
        return Case("", lambda c: _call(_model(_random(shape)(c)), math.inf), F32)

    for case in sequences.cases(norm_at, exact.norm_alone, lambda model, _: model[0].grad, 100):
        yield replace(case, worlds=ANY_WORLD)
    yield Case(
        "unfrozen since the last call",
        lambda c: _call(_model([c.normal([9], shared=True) for _ in range(4)]), 1.0),
        F32,
        drive=_after_a_call_with_fewer,
        mutates=True,
        golden=False,
        worlds=ANY_WORLD,
    )


def _as_gradient(index: int, row: Tensor, ragged: bool) -> Tensor:
    """In memory of its own, and about as the row is laid out. Some get more dimensions."""
    values = row[index * 7919 % len(row) :] if ragged and index % 2 else row
    if index % 2 == 0 and len(values) % 4 == 0:
        values = values.unflatten(0, (2, 2, 1, -1) if index % 4 else (4, -1))
    if row.stride(0) == 1:
        return laid_out(values, "misaligned" if row.storage_offset() % 2 else "contiguous")
    return laid_out(values, {1: "every other", 2: "transposed", 4: "channels last"}[values.dim()])


def _in_one_buffer(grads: list[Tensor]) -> list[Tensor]:
    """As DDP's buckets hold them."""
    parts = torch.cat([grad.flatten() for grad in grads]).split([grad.numel() for grad in grads])
    return [part.view(grad.shape) for part, grad in zip(parts, grads, strict=True)]


def _after_a_call_with_fewer(clip: Function, model: nn.Module, max_norm: float) -> Any:
    """As when layers are unfrozen during training."""
    later = [(each, each.grad) for each in list(model.parameters())[1::2]]
    for parameter, _ in later:
        parameter.requires_grad_(False).grad = None
    clip(model, math.inf)
    for parameter, grad in later:
        parameter.requires_grad_().grad = grad
    return _clip(clip, model, max_norm)


def _described_call(context: Context, made: dict[str, Any]) -> Call:
    """Each row of the described matrix is a gradient."""
    kind = made["parameters"]
    apart = [_as_gradient(i, row, kind != "alike") for i, row in enumerate(made["grads"])]
    grads: list[Any] = [*(_in_one_buffer(apart) if kind == "in one buffer" else apart)]
    for i in range(1, len(grads), 3):
        if kind == "some in float32" and grads[i].dtype.itemsize == 2:
            grads[i] = grads[i].float()
        grads[i] = None if kind == "some unused" else grads[i]
    mixed = [Shard(0), None, Replicate(), Shard(-1)]
    for i, grad in enumerate(grads if "sharded" in made else ()):
        placement = mixed[i % len(mixed)] if made["sharded"] == "mixed" else Shard(0)
        if grad is not None and placement is not None:
            grads[i] = distribute_tensor(grad, _line(context), [placement], src_data_rank=None)
    return _call(_model(grads), made["max_norm"])


def _cost(of_a_tensor: int, sizes: Mapping[str, int]) -> int:
    return sizes["tensors"] * (sizes["length"] + of_a_tensor)


def _described_cases() -> Iterator[Case]:
    description = Description(
        arguments={
            "grads": Floats("tensors length", small=2**-16, large=300, outlier=1000, written=True),
            "parameters": OneOf(
                ["ragged", "alike", "in one buffer", "some unused", "some in float32"]
            ),
            "max_norm": OneOf([1.0, 0.1, 5, 1000.0, math.inf]),
        },
        sizes={"tensors": Size(1, 1100, real=(723,)), "length": Size(1, 1 << 20)},
        arrange=_described_call,
        case={"drive": _clip, "mutates": True, "replicated": itemgetter("norm")},
        cost=partial(_cost, 3000),
    )
    # A candidate may need a process group, as the original does.
    yield from series.cases(description, share=1, worlds=ANY_WORLD)
    arguments = {**description.arguments, "sharded": OneOf(["rows", "mixed"])}
    # A DTensor takes several times as long to make.
    sharded = replace(description, arguments=arguments, cost=partial(_cost, 12_000))
    yield from series.cases(sharded, ", sharded", worlds=MANY)


def _line(context: Context) -> DeviceMesh:
    return layouts.device_mesh(context.device.type, dp=context.world)


def _square(context: Context) -> DeviceMesh:
    return layouts.device_mesh(context.device.type, dp=2, tp=2)


@cache
def _last_two_ranks(device_type: str) -> DeviceMesh:
    return DeviceMesh(device_type, [dist.get_world_size() - 2, dist.get_world_size() - 1])


@cache
def _own_pair(device_type: str) -> DeviceMesh:
    return DeviceMesh.from_group(dist.new_subgroups(2)[0], device_type)


def _spread(grads: Grads, mesh: Callable[[Context], DeviceMesh], *placements: Placement) -> Grads:
    return lambda context: [
        distribute_tensor(grad, mesh(context), placements, src_data_rank=None)
        for grad in grads(context)
        if grad is not None
    ]


def _terms(grads: Grads, mesh: Callable[[Context], DeviceMesh], *placements: Placement) -> Grads:
    return lambda context: [
        DTensor.from_local(grad, mesh(context), placements)
        for grad in grads(context)
        if grad is not None
    ]


def _together(*parts: Grads) -> Grads:
    return lambda context: [grad for part in parts for grad in part(context)]


def _sharded(name: str, grads: Grads, axes: str = "dp={}", **more: Any) -> Case:
    more.setdefault("worlds", MANY)
    more.setdefault("divergence", _SHARDS_AS_REPLICAS)
    return _case(name, grads, mesh=axes.format, **more)


def _fsdp_without_root_parameters(context: Context) -> Call:
    from torch.distributed.fsdp import fully_shard

    model = nn.Sequential(nn.Linear(3, 5, device=context.device))
    for module in (model[0], model):
        fully_shard(module, mesh=_line(context))
    grads = _spread(_random([5, 3], [5]), _line, Shard(0))(context)
    for parameter, grad in zip(model.parameters(), grads, strict=True):
        parameter.grad = grad
    return _call(model, 1.0)


def _ones_under_fsdp_and_tensor_parallel(context: Context) -> Call:
    from torch.distributed.fsdp import fully_shard

    model = _model(_spread(_values([1] * 4), lambda c: _square(c)["tp"], Shard(0))(context))
    root = nn.Module()
    root.weight = model[0]
    fully_shard(root, mesh=_square(context)["dp"])
    root.weight.grad = torch.ones_like(root.weight)
    return _call(root, 1.0)


def _shard_cases() -> Iterator[Case]:
    square: dict[str, Any] = {"axes": "dp=2 x tp=2", "worlds": (4,)}
    some = _random([7, 5], [1, 3])
    yield _sharded("3 and 4 as shards", _spread(_values([3, 4]), _line, Shard(0)))
    yield _sharded(
        "uneven and empty shards, replicas and plain tensors",
        _together(
            _spread(some, _line, Shard(0)),
            _spread(some, _line, Shard(1)),
            _spread(some, _line, Replicate()),
            some,
        ),
    )
    yield _sharded("shards of mixed dtypes", _spread(_mixed, _line, Shard(0)), dtype=BF16)
    nan = _spread(_values([3, 4, math.nan]), _line, Shard(0))
    yield _sharded("a NaN in one shard", nan, divergence=None, leeway=_any_gradients)
    yield _sharded(
        "slices of a mesh",
        _together(
            _spread(some, lambda context: _square(context)["tp"], Shard(0)),
            _spread(some, lambda context: _square(context)["dp"], Replicate()),
            _spread(some, _square, Replicate(), Shard(1)),
            _spread(some, _square, Shard(0), Shard(1)),
        ),
        **square,
    )
    yield _sharded(
        "meshes from the user's groups",
        _spread(some, lambda context: _own_pair(context.device.type), Shard(0)),
        "2 pairs",
        worlds=(4,),
    )
    yield _on_model(
        "ones under FSDP and tensor parallel",
        _ones_under_fsdp_and_tensor_parallel,
        worlds=(4,),
        mesh=layouts.FSDP2_TENSOR_PARALLEL.mesh,
        divergence=_SHARDS_AS_REPLICAS,
    )
    yield _on_model(
        "an FSDP root with no parameters of its own",
        _fsdp_without_root_parameters,
        mesh=layouts.FSDP2.mesh,
        divergence=Divergence("the original reads the root's own parameter group"),
    )


def _stages(context: Context, *grads: Grads) -> Call:
    """The ranks are shared evenly among the stages, which have different names."""
    stage = context.rank * len(grads) // context.world
    return _call(nn.ModuleDict({f"stage{stage}": _model(grads[stage](context))}), 1.0)


def _uneven_cases() -> Iterator[Case]:
    """Ranks that hold different gradients."""
    some = _random([7, 5], [1, 3])
    as_copies = Divergence("the original averages pipeline stages as if they were copies")
    yield _on_model(
        "a spike in the last stage",
        lambda context: _stages(
            context, _together(_values([0.3]), _values([0.4])), _values([1000])
        ),
        worlds=(2, 4),
        mesh=lambda world: f"pp=2 x dp={world // 2}",
        divergence=as_copies,
    )
    sharded = _spread(some, lambda context: _square(context)["tp"], Shard(0))
    yield _on_model(
        "sharded stages",
        lambda context: _stages(context, sharded, _together(sharded, some)),
        worlds=(4,),
        mesh=lambda _: "pp=2 x tp=2",
        divergence=as_copies,
    )
    for name, grads in {
        "copies that differ": lambda context: [context.normal([50])],
        "copies that differ, of one norm": lambda c: _values([3, 4] if c.rank else [4, 3])(c),
    }.items():
        yield _case(
            name,
            grads,
            worlds=MANY,
            raises=ValueError,
            promise="to refuse it",
            divergence=Divergence("the original averages different gradients as copies"),
        )
    yield _sharded(
        "a mesh of only some ranks",
        _together(
            _spread(some, lambda context: _last_two_ranks(context.device.type), Shard(0)),
            _spread(some, lambda context: _last_two_ranks(context.device.type), Replicate()),
        ),
        "2 of {}",
        worlds=MANY[1:],
    )
    yield _case(
        "one rank without gradients",
        lambda context: [None] if context.rank == 0 else _values([3, 4])(context),
        worlds=(2,),
        divergence=Divergence("the original raises on that rank, and the others hang", fatal=True),
    )
    yield _case(
        "one rank without one gradient",
        lambda context: [*some(context), *([None] if context.rank == 0 else _values([9])(context))],
        worlds=MANY,
        divergence=Divergence("the original averages in zeros for the missing copy"),
    )


def _partial_cases() -> Iterator[Case]:
    def cancelling(context: Context) -> Sequence[Tensor | None]:
        return _values([-1.5, -2] if context.rank else [1.5, 2])(context)

    def random(context: Context) -> list[Tensor]:
        return [context.normal([3, 40_001]), context.normal([5, 3]).t()]

    unsummed = partial(_sharded, divergence=_UNSUMMED)
    yield unsummed("equal terms", _terms(_values([1.5, 2]), _line, Partial()))
    yield unsummed("terms that cancel", _terms(cancelling, _line, Partial()), worlds=(2,))
    yield unsummed("terms to average", _terms(random, _line, Partial("avg")))
    yield unsummed(
        "terms whose sum overflows", _terms(_values([6e4, 1], F16), _line, Partial()), dtype=F16
    )
    yield unsummed(
        "terms beside shards",
        _together(_terms(random, _line, Partial()), _spread(_random([7]), _line, Shard(0))),
    )
    yield unsummed(
        "terms on two dimensions",
        _together(
            _terms(random, _square, Partial("avg"), Partial()),
            _terms(random, _square, Partial(), Shard(0)),
        ),
        "dp=2 x tp=2",
        worlds=(4,),
    )
    yield unsummed(
        "a pending maximum",
        _terms(random, _line, Partial("max")),
        raises=NotImplementedError,
        promise="to refuse it",
    )
    yield unsummed(
        "terms on only one rank",
        lambda c: (_terms(random, _line, Partial()) if c.rank else random)(c),
        raises=RuntimeError,
        promise="to refuse it",
    )


def _after_backward(layout: layouts.Layout, context: Context) -> Call:
    model = layout.apply(layouts.small_llama(context), context)
    tokens = context.integers([context.world, 2, 9], 37, shared=True)[layout.data_rank(context)]
    model(input_ids=tokens, labels=tokens).loss.backward()
    return _call(model, 0.25)


def _layout_cases() -> Iterator[Case]:
    for layout in layouts.LAYOUTS:
        case = _on_model(
            f"a transformer under {layout.name}",
            partial(_after_backward, layout),
            worlds=layout.worlds,
            mesh=layout.mesh,
        )
        if "tp" not in layout.axes(4):
            yield case
            continue
        if 1 in layout.worlds:
            excuse = "tensor parallelism is judged on two ranks or more"
            yield replace(case, name=f"{case.name}, alone", worlds=(1,), excuse=excuse)
        several = tuple(world for world in (2, 3, 4) if world in layout.worlds)
        yield replace(case, worlds=several, divergence=_SHARDS_AS_REPLICAS)


def _llama_shapes(vocabulary: int, width: int, keys: int, mlp: int, layers: int) -> list[list[int]]:
    attention = [[width, width], [keys, width], [keys, width], [width, width]]
    layer = [*attention, [mlp, width], [mlp, width], [width, mlp], [width], [width]]
    return [[vocabulary, width], *layer * layers, [width]]


_SIZES = {
    "2M": _llama_shapes(4096, 192, 64, 512, 3),
    "135M": _llama_shapes(49_152, 576, 192, 1536, 30),
    "1B": _llama_shapes(32_000, 2048, 256, 5632, 22),
}


def _get_total_norm(model: nn.Module, max_norm: float) -> float:
    grads = [p.grad for p in model.parameters() if p.grad is not None]
    return nn.utils.get_total_norm(grads, foreach=True).item()


def _clip_grad_norm(model: nn.Module, max_norm: float) -> float:
    return nn.utils.clip_grad_norm_(model.parameters(), max_norm, foreach=True).item()


@dataclass(frozen=True)
class _Timed:
    """Gradients to time, whose norm alone is taken or which are clipped too."""

    name: str
    grads: Grads
    dtype: torch.dtype
    bytes: int

    def _workload(self, name: str, max_norm: float, **fields: Any) -> Workload:
        narrow = replace(_NARROW_SQUARES, certain=False) if self.dtype == F16 else None
        return Workload(
            name,
            lambda context: _call(_model(self.grads(context)), max_norm),
            self.dtype,
            divergence=narrow,
            worlds=ANY_WORLD,
            **fields,
        )

    def norm(self, max_norm: float = math.inf) -> Workload:
        return self._workload(
            self.name,
            max_norm,
            exact=exact.norm_alone,
            replicated=float,
            reads=self.bytes,
            peers={"get_total_norm": _get_total_norm},
        )

    def clipped(self, max_norm: float, pick: Function = exact.local_values) -> Workload:
        return self._workload(
            f"{self.name}, clipped",
            max_norm,
            drive=partial(_clip, pick=pick),
            exact=partial(exact.clip_grad, pick=pick),
            mutates=True,
            replicated=itemgetter("norm"),
            timed=call,
            reset=_grow,
            reads=2 * self.bytes,
            writes=self.bytes,
            peers={"clip_grad_norm_": _clip_grad_norm},
        )


def _grow(model: nn.Module, max_norm: float) -> None:
    torch._foreach_mul_(list(exact.gradients(model).values()), 2)


def _sample(grad: Tensor) -> Tensor:
    """With the last element, which a kernel that drops its tail misses."""
    return torch.cat([grad.view(-1)[::101], grad.view(-1)[-1:]])


def _llama(size: str, device: str, dtype: torch.dtype) -> _Timed:
    name = "2M" if size == "small" else "1B" if device == "cuda" else "135M"
    shapes = _SIZES[name]

    def grads(context: Context) -> list[Tensor]:
        """Each gradient is another window on one draw, since drawing them all takes seconds."""
        pool = context.normal([max(map(math.prod, shapes))], dtype, std=0.01, shared=True)
        return [pool[i : i + math.prod(s)].view(s).clone() for i, s in enumerate(shapes)]

    return _Timed(f"{name} parameters", grads, dtype, sum(map(math.prod, shapes)) * dtype.itemsize)


def _workloads(size: str, device: str) -> list[Workload]:
    single, half = _llama(size, device, F32), _llama(size, device, BF16)
    return [single.norm(), *([half.norm()] if size == "full" else []), half.clipped(1.0, _sample)]


def _retyped(size: str, device: str, dtype: torch.dtype) -> list[Workload]:
    timed = _llama(size, device, dtype)
    return [timed.norm(), timed.clipped(1.0, _sample)]


def _shaped(shape: Shape, dtype: torch.dtype) -> list[Workload]:
    elements = math.prod(shape)
    timed = _Timed(shape_name(shape), _random(shape, dtype=dtype), dtype, elements * dtype.itemsize)
    return [timed.norm(), timed.clipped(math.sqrt(elements) / 4)]


def _given(given: Given) -> list[Workload]:
    """The original takes a model, so every tensor but `max_norm` is a gradient."""
    max_norm = given.scalars(max_norm=float).get("max_norm", math.inf)
    if max_norm < 0:
        given.refuse(f"needs a 'max_norm' of 0 or more, but got {max_norm}")
    tensors = [given.floats(name) for name in given.unclaimed()]
    if not tensors:
        given.refuse("needs at least one gradient, under any name")
    timed = _Timed(
        f"{given.name} {sum(map(Tensor.numel, tensors))} parameters",
        lambda context: [varied(tensor, context, scaled=True, shared=True) for tensor in tensors],
        max((tensor.dtype for tensor in tensors), key=lambda dtype: torch.finfo(dtype).eps),
        sum(tensor.nbytes for tensor in tensors),
    )
    norm = math.hypot(*(torch.linalg.vector_norm(t, dtype=F64).item() for t in tensors))
    return [timed.clipped(max_norm) if norm > max_norm else timed.norm(max_norm)]


RECORDS = [
    Record(
        utility="kai_zhang_clip_grad",
        family="grads",
        summary="Clips gradients by their norm over all ranks",
        cases=[
            *_plain_cases(),
            *_sequence_cases(),
            *map(_in_one_collective, (*_shard_cases(), *_layout_cases())),
            *_uneven_cases(),
            *_partial_cases(),
            *_described_cases(),
        ],
        retired=dict.fromkeys(sequences.RETIRED),
        exact=exact.clip_grad,
        # Half a unit is one rounding. The rest is for 16-bit results, which pass through float32.
        bound=Bound(ulps=0.501, terms=128),
        tolerances={
            None: Tolerance(0, 2**-7),
            F64: Tolerance(0, 1e-6),
            F32: Tolerance(1e-6, 1e-5),
            BF16: Tolerance(0, 2**-7),
            F16: Tolerance(2**-24, 2**-10),
        },
        kernels=True,
        workloads=_workloads,
        custom=Custom(shaped=_shaped, retyped=_retyped, given=_given),
    )
]
