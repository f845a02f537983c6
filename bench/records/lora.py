"""LoRA merging and unmerging, on real PEFT models."""

import copy
import itertools
import math
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from assay_catalog import Floats, Number, OneOf, Size, series
from assay_catalog.context import Context
from assay_catalog.description import Description
from assay_catalog.layouts import FSDP2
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
    returns,
    shape_name,
)
from assay_reference.exact import Exact, accumulator_for
from assay_reference.exact import lora as exact

F64, F32, BF16, F16 = FLOATS
ROOT = "base_model.model."
# Half a unit is one rounding. The terms are for a sum over ranks, and for DoRA's norm.
BOUND = Bound(ulps=0.501, terms=8)

Config = dict[str, Any]
Build = Callable[[], nn.Module]
Group = Sequence[str] | None


class Patches(NamedTuple):
    merge: Function
    unmerge: Function


def _bind(utilities: Any) -> Function:
    """A contender here gives both utilities, since most cases need both."""
    patches = Patches(utilities.patch_lora_merge, utilities.patch_lora_unmerge)
    return lambda: patches


def _conv1d(inputs: int, outputs: int) -> nn.Module:
    from transformers.pytorch_utils import Conv1D

    return Conv1D(outputs, inputs)


KINDS: dict[str, Build] = {
    "Linear": lambda: nn.Linear(37, 13),
    "Conv1D": lambda: _conv1d(13, 21),
    "Embedding": lambda: nn.Embedding(19, 18),
    "Conv1d": lambda: nn.Conv1d(3, 7, 3),
    "Conv2d": lambda: nn.Conv2d(3, 7, (2, 3)),
    "Conv3d": lambda: nn.Conv3d(2, 5, 2),
}
DORA: Config = {"use_dora": True}
_AROUND_TILES = [(1, 1), (63, 65), (129, 127), (515, 17), (9, 259)]


def _named(**builds: Build) -> Build:
    return lambda: nn.ModuleDict({name: build() for name, build in builds.items()})


def _adapt(base: nn.Module, configs: Sequence[Config]) -> Any:
    """One active adapter for each config, on every innermost module unless it says otherwise."""
    from peft import LoraConfig, get_peft_model

    leaves = [name for name, module in base.named_modules() if not list(module.children())]
    defaults = {"r": 3, "lora_alpha": 6, "target_modules": leaves}
    names = [f"adapter{i}" for i in range(len(configs))]
    with warnings.catch_warnings(action="ignore"):
        model = get_peft_model(base, LoraConfig(**defaults | configs[0]), names[0])
        for name, config in zip(names[1:], configs[1:], strict=True):
            model.add_adapter(name, LoraConfig(**defaults | config))
    model.base_model.set_adapter(names)
    return model.eval()


def _model(build: Build, configs: Sequence[Config], dtype: torch.dtype, context: Context) -> Any:
    model = _adapt(build().to(context.device, dtype), configs)
    for name, parameter in model.named_parameters():
        mean = 1.0 if "magnitude" in name else 0.0
        parameter.data.copy_(context.normal(parameter.shape, parameter.dtype, std=0.125, mean=mean))
    return model


def _values(model: nn.Module) -> list[Tensor]:
    return [parameter.data for parameter in model.parameters()]


def _inputs(
    build: Build, configs: Sequence[Config] = ({},), dtype: torch.dtype = F32, **arguments: Any
) -> Callable[[Context], Call]:
    def inputs(context: Context) -> Call:
        model = _model(build, configs, dtype, context)
        return Call(model, **arguments).holding(partial(_values, model))

    return inputs


def _take_state(model: nn.Module) -> dict[str, Any]:
    """What each layer holds. It then forgets its merge, so that the model can be refilled."""
    state = {}
    for name, layer in exact.layers(model).items():
        parameters = {key: p.data.clone() for key, p in layer.base_layer.named_parameters()}
        state[name] = {
            **parameters,
            "merged": layer.merged_adapters[:],
            "kept": sorted(key for key in layer._caches if key.endswith("-weight_norm")),
        }
        layer.merged_adapters.clear()
        layer._caches.clear()
    return state


def _merge(patches: Function, model: Any, group: Group = None, **options: Any) -> Any:
    with patches().merge(model, group) as entered:
        entered.merge_adapter(**options)
    return _take_state(model)


def _merge_one_by_one(patches: Function, model: Any) -> Any:
    for name in model.active_adapters:
        with patches().merge(model) as entered:
            entered.merge_adapter(adapter_names=[name])
    return _take_state(model)


def _merged(model: nn.Module, group: Group = None, **options: Any) -> Any:
    state = {}
    for name, layer in exact.layers(model).items():
        names = options.get("adapter_names") or exact.adapters(layer)
        names = names if exact.in_group(name, group) else []
        kept = [f"{n}-weight_norm" for n in names if layer.use_dora[n]]
        state[name] = {**exact.merged(layer, names), "merged": names, "kept": kept}
    return state


def _norms(layer: Any) -> dict[str, Tensor]:
    """Any positive norms will do for a layer that only poses as merged."""
    return {name: dora.weight.data.square() for name, dora in layer.lora_magnitude_vector.items()}


def _unmerge(patches: Function, model: Any) -> Any:
    for layer in exact.layers(model).values():
        layer.merged_adapters.extend(exact.adapters(layer))
        layer._caches.update({f"{name}-weight_norm": n for name, n in _norms(layer).items()})
    with patches().unmerge(model) as entered:
        entered.unmerge_adapter()
    return _take_state(model)


def _unmerged(model: nn.Module) -> Any:
    return {
        name: {
            **exact.unmerged(layer, exact.adapters(layer), _norms(layer)),
            "merged": [],
            "kept": [],
        }
        for name, layer in exact.layers(model).items()
    }


def _offloaded(drive: Function, patches: Function, model: Any) -> Any:
    """With the adapters on the CPU. They must then be where the model can use them."""
    adapters = [parameter for name, parameter in model.named_parameters() if "lora_" in name]
    for parameter in adapters:
        parameter.data = parameter.data.cpu()
    state = drive(patches, model)
    return state | {"devices": len({parameter.device for parameter in model.parameters()})}


def _offloaded_case(drive: Function, right: Function, config: Config) -> Case:
    return Case(
        f"{'DoRA' if config else 'LoRA'} offloaded to the CPU",
        _inputs(_named(fc=KINDS["Linear"], conv=KINDS["Conv2d"]), (config,)),
        F32,
        drive=partial(_offloaded, drive),
        exact=lambda model: right(model) | {"devices": 1},
        mutates=True,
    )


def _cycle(patches: Function, model: Any) -> None:
    with patches().merge(model):
        model.merge_adapter()
    with patches().unmerge(model):
        model.unmerge_adapter()


def _bits_after_a_cycle(patches: Function, model: Any) -> list[Tensor]:
    _cycle(patches, model)
    return [value.clone() for value in _values(model)]


def _round_trip(patches: Function, model: Any) -> Any:
    _cycle(patches, model)
    return _take_state(model)


def _unchanged(model: nn.Module) -> Any:
    return _merged(model, ["nothing"])


def _restored(model: nn.Module) -> Any:
    """As it was, but for the rounding of terms the size of the merge's."""
    state = _unchanged(model)
    for name, layer in exact.layers(model).items():
        weight = state[name]["weight"]
        terms = exact.unmerged(layer, exact.adapters(layer), _magnitudes(layer))["weight"].terms
        state[name]["weight"] = replace(weight, terms=terms)
    return state


def _magnitudes(layer: Any) -> dict[str, Tensor]:
    return {name: dora.weight.data for name, dora in layer.lora_magnitude_vector.items()}


def _tree(seed: int) -> tuple[Build, list[Config], list[str]]:
    """A random tree of layers, its adapters, and a parameter group. No name starts another."""
    draw = random.Random(seed).random
    paths = [".".join("abc"[int(draw() * 3)] for _ in range(i % 3 + 1)) + f"{i}x" for i in range(5)]
    kinds = [list(KINDS)[int(draw() * len(KINDS))] for _ in paths]
    kinds = ["Linear" if kind == "Conv1D" else kind for kind in kinds]

    def build() -> nn.Module:
        root = nn.Module()
        for path, kind in zip(paths, kinds, strict=True):
            *parents, leaf = path.split(".")
            owner = root
            for parent in parents:
                if not hasattr(owner, parent):
                    owner.add_module(parent, nn.Module())
                owner = getattr(owner, parent)
            owner.add_module(leaf, KINDS[kind]())
        return root

    configs = [
        {"r": 1 + int(draw() * 8), "use_rslora": draw() < 0.5, "use_dora": draw() < 0.3}
        for _ in range(1 + seed % 2)
    ]
    return build, configs, [f"{ROOT}{path}.base_layer.weight" for path in paths if draw() < 0.6]


def _layer_cases() -> Iterator[Case]:
    """What both utilities are given."""

    def case(name: str, build: Build, *configs: Config, dtype: torch.dtype = F32) -> Case:
        return Case(name, _inputs(build, configs or ({},), dtype), dtype, mutates=True)

    linear = _named(fc=KINDS["Linear"])
    others = _named(**{kind: build for kind, build in KINDS.items() if kind != "Conv1D"})
    for dtype in FLOATS:
        yield case("every kind of layer", others, dtype=dtype)
    for dtype in (F32, BF16):
        yield case("DoRA on every kind of layer", others, DORA, dtype=dtype)
        yield case("three adapters", linear, {}, {"r": 1}, {"r": 5, "lora_alpha": 2}, dtype=dtype)
    yield case("GPT-2's Conv1D", _named(fc=KINDS["Conv1D"]))
    yield case("rsLoRA", linear, {"use_rslora": True, "r": 7})
    yield case("lora_bias", _named(fc=KINDS["Linear"], conv=KINDS["Conv2d"]), {"lora_bias": True})
    yield case("DoRA after LoRA", linear, {}, DORA)
    yield case("two DoRA adapters", others, DORA, DORA)
    yield case("DoRA on GPT-2's Conv1D", _named(fc=KINDS["Conv1D"]), DORA)


_SIZED: dict[str, Callable[[int, int], nn.Module]] = {
    "Linear": nn.Linear,
    "Conv1D": _conv1d,
    "Embedding": nn.Embedding,
    "Conv2d": partial(nn.Conv2d, kernel_size=1),
}


def _described_call(context: Context, made: dict[str, Any]) -> Call:
    weight, kind, rank = made["weight"], made["layer"], len(made["a"])
    config = {"lora_alpha": made["alpha"], "use_rslora": made["rslora"]}
    shared = {"r": rank, "lora_bias": made["lora_bias"] and kind != "Embedding"}
    configs = [config | shared, shared, shared | {"lora_alpha": 1}][: made["adapters"]]
    with torch.device("meta"):
        base = _named(fc=partial(_SIZED[kind], *weight.shape[::-1]))()
    model = _adapt(base.to(weight.dtype).to_empty(device=context.device), configs)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            wide = made["widened"] and "lora_" in name
            dtype = accumulator_for(weight.dtype) if wide else weight.dtype
            values = context.normal(parameter.shape, dtype)
        elif "lora_" in name:
            values = made["a" if "_A." in name else "b"]
            values = values.roll(1, 0) if "adapter1" in name else values
            values = values.to(accumulator_for(weight.dtype)) if made["widened"] else values
        else:
            values = weight
            if kind in ("Conv1D", "Embedding"):  # They hold the outputs last.
                values = weight.T.contiguous() if weight.is_contiguous() else weight.T
        parameter.data = values.view(parameter.shape)
    for layer in exact.layers(model).values():
        layer.scale_layer(made["scale"])
    return Call(model).holding(partial(_values, model))


def _described_cases(drive: Function) -> list[Case]:
    factor = partial(Floats, std=0.05, large=8, offset=4)
    description = Description(
        arguments={
            "weight": Floats("outputs inputs", std=0.05, large=16, written=True),
            "a": factor("rank inputs"),
            "b": factor("outputs rank"),
            "layer": OneOf(list(_SIZED)),
            "alpha": Number(1, 256, usual=(16,)),
            "scale": OneOf([1, 0.5, 0, -1]),
            "rslora": OneOf([False, True]),
            "adapters": OneOf([1, 2, 3]),
            "lora_bias": OneOf([False, True]),
            "widened": OneOf([True, False]),
        },
        sizes={"rank": Size(1, 256), "outputs": Size(real=(11_008,)), "inputs": Size(real=(576,))},
        arrange=_described_call,
        case={"drive": drive, "mutates": True},
        elements=2_200_000,
        cost=lambda n: (
            (n["outputs"] + n["rank"]) * (n["inputs"] + n["rank"]) * (1 + n["rank"] / 64)
        ),
    )
    return series.cases(description)


def _nested(patches: Function, model: Any) -> list[list[bool]]:
    seen: list[list[bool]] = []

    def merge() -> None:
        model.merge_adapter()
        seen.append([layer.merged for layer in exact.layers(model).values()])
        for layer in exact.layers(model).values():
            layer.merged_adapters.clear()

    with patches().merge(model, [f"{ROOT}a.weight"]):
        with patches().merge(model, [f"{ROOT}b.weight"]):
            merge()
        merge()
    merge()
    return seen


def _warnings_of_unmerge(model: Any) -> int:
    with warnings.catch_warnings(record=True, action="always") as caught:
        model.unmerge_adapter()
    return len(caught or ())


def _nested_unmerge(patches: Function, model: Any) -> list[int]:
    with patches().unmerge(model):
        with patches().unmerge(model):
            inner = _warnings_of_unmerge(model)
        outer = _warnings_of_unmerge(model)
    return [inner, outer, _warnings_of_unmerge(model)]


def _left_behind(which: str, patches: Function, model: Any) -> list[str]:
    before = [set(vars(module)) for module in model.modules()]
    with suppress(KeyError), getattr(patches(), which)(model):
        raise KeyError
    pairs = zip(model.modules(), before, strict=True)
    return sorted(name for module, names in pairs for name in set(vars(module)) ^ names)


def _same(model: nn.Module, other: nn.Module, within: float = 0) -> bool:
    pairs = zip(model.state_dict().values(), other.state_dict().values(), strict=True)
    return all(torch.allclose(a, b, 0, within, equal_nan=True) for a, b in pairs)


def _as_peft_alone(patches: Function, model: Any) -> list[bool]:
    model, alone = copy.deepcopy(model), copy.deepcopy(model)
    alone.merge_adapter()
    with patches().merge(model):
        model.merge_adapter()
    same = _same(model, alone)
    alone.unmerge_adapter()
    with patches().unmerge(model):
        model.unmerge_adapter()
    return [same, _same(model, alone, within=1e-6)]  # PEFT's subtraction rounds.


def _refusal(patches: Function, model: Any, poison: bool = False, **options: Any) -> list[Any]:
    """The exception, and whether the model is as it was."""
    model = copy.deepcopy(model)
    if poison:
        list(exact.layers(model).values())[-1].lora_A["adapter0"].weight.data[0, 0] = math.nan
    before = copy.deepcopy(model)
    raised = None
    try:
        with patches().merge(model):
            model.merge_adapter(**options)
    except (ValueError, RuntimeError) as error:
        raised = type(error).__name__
    return [raised, _same(model, before)]


def _tied() -> nn.Module:
    model = nn.ModuleDict({"fc": nn.Linear(8, 8), "embed": nn.Embedding(11, 8)})
    model["lm_head"] = nn.Linear(8, 11, bias=False)
    model["lm_head"].weight = model["embed"].weight
    return model


def _many_cycles(patches: Function, model: Any) -> Any:
    """The adapter changes between cycles, as it does in training."""
    (layer,) = exact.layers(model).values()
    for step in range(1000):
        layer.scaling["adapter0"] = 1 + step / 500
        _cycle(patches, model)
    return layer.base_layer.weight.data.clone()


_TWO = _named(a=KINDS["Linear"], b=KINDS["Linear"])
_KEEPS_ATTRIBUTES = Divergence("the original leaves its attributes on every layer")


def _behaviour(
    name: str, inputs: Callable[[Context], Call], drive: Function, right: object, fault: str = ""
) -> Case:
    divergence = Divergence(fault) if fault else None
    excuse = INVALID if drive is _refusal else None
    fields: dict[str, Any] = {"drive": drive, "divergence": divergence, "excuse": excuse}
    return Case(name, inputs, exact=returns(right), mutates=True, **fields)


def _merge_cases() -> Iterator[Case]:
    def case(name: str, build: Build, configs: Sequence[Config] = ({},), **arguments: Any) -> Case:
        return Case(name, _inputs(build, configs, **arguments), F32, drive=_merge, mutates=True)

    yield from (replace(layers, drive=_merge) for layers in _layer_cases())
    for seed in range(6):
        build, configs, group = _tree(seed)
        yield case(f"random tree {seed}", build, configs, group=group, safe_merge=seed % 3 == 0)
    yield from (_offloaded_case(_merge, _merged, config) for config in ({}, DORA))
    yield case("an empty group", _TWO, group=[])
    yield case("a group that names nothing", _TWO, group=["head.weight"])
    yield case("one adapter of two", _TWO, ({}, {}), adapter_names=["adapter1"])
    in_turn = case("LoRA, then DoRA in another call", _TWO, ({}, DORA))
    yield replace(in_turn, drive=_merge_one_by_one, golden=False, original=False)
    yield replace(
        case("a string of adapter names", _TWO, adapter_names="adapter0"), raises=TypeError
    )
    grouped = _named(conv=lambda: nn.Conv2d(4, 4, 1, groups=2))
    yield replace(case("a grouped convolution", grouped, ({"r": 2},)), raises=NotImplementedError)
    yield replace(
        case(
            "a group that names fc10",
            _named(fc1=KINDS["Linear"], fc10=KINDS["Linear"]),
            group=[f"{ROOT}fc10.base_layer.weight"],
        ),
        divergence=Divergence("the original matches part of a name, and merges fc1 too"),
    )
    yield _behaviour(
        "nested",
        _inputs(_TWO),
        _nested,
        [[False, True], [True, False], [True, True]],
        "the original ignores the inner group, and the inner exit undoes the outer",
    )
    yield replace(
        _behaviour("an exception", _inputs(_TWO), partial(_left_behind, "merge"), []),
        divergence=_KEEPS_ATTRIBUTES,
    )
    yield _behaviour(
        "MultiheadAttention",
        _inputs(_named(attn=lambda: nn.MultiheadAttention(8, 2)), ({"target_modules": ["attn"]},)),
        _as_peft_alone,
        [True, True],
        "the original raises, looking for a `weight` that the layer lacks",
    )
    for target in ("lm_head", "embed"):
        yield _behaviour(
            f"a tied {target}",
            _inputs(_tied, ({"target_modules": ["fc", target]},)),
            _refusal,
            ["ValueError", True],
            "the original changes both users of the weight, and so the logits",
        )
    yield _behaviour(
        "safe_merge with a NaN in the last layer",
        _inputs(_TWO, poison=True, safe_merge=True),
        _refusal,
        ["ValueError", True],
        "the original raises with the earlier layers merged",
    )
    yield _behaviour(
        "lora_bias without a bias",
        _inputs(_named(fc=lambda: nn.Linear(5, 4, bias=False)), ({"lora_bias": True},)),
        _refusal,
        ["RuntimeError", True],
        "the original raises after it has changed the weight",
    )


def _unmerge_cases() -> Iterator[Case]:
    yield from (replace(layers, drive=_unmerge) for layers in _layer_cases())
    for seed in range(6, 10):
        inputs = _inputs(*_tree(seed)[:2])
        yield Case(f"random tree {seed}", inputs, F32, drive=_unmerge, mutates=True)
    stays = Divergence("the original leaves the matrices on the CPU, and raises", devices=["cuda"])
    for config in ({}, DORA):
        yield replace(_offloaded_case(_unmerge, _unmerged, config), divergence=stays)
    yield Case(
        "DoRA on GPT-2's Conv1D, merged first",
        _inputs(_named(square=lambda: _conv1d(9, 9), wide=KINDS["Conv1D"]), (DORA,)),
        F32,
        drive=_round_trip,
        exact=_restored,
        mutates=True,
    )
    yield Case(
        "1,000 exact cycles in bfloat16",
        _inputs(_named(fc=KINDS["Linear"]), dtype=BF16),
        drive=_many_cycles,
        exact=lambda model: model.fc.base_layer.weight.data.clone(),
        divergence=Divergence("the original rounds twice a cycle, and the weights drift"),
        promise="that an unmerge restores every bit",
        mutates=True,
    )
    edges = _named(**{f"fc{i}": partial(nn.Linear, *s) for i, s in enumerate(_AROUND_TILES)})
    for dtype, (name, build, configs) in itertools.product(
        FLOATS,
        [
            ("sizes around tiles", edges, ({"r": 5},)),
            ("a row of many words", _named(fc=lambda: nn.Linear(4133, 3)), ({},)),
            ("DoRA after LoRA", _named(fc=KINDS["Linear"], embed=KINDS["Embedding"]), ({}, DORA)),
        ],
    ):
        yield Case(
            f"every bit restored, {name}, {dtype_name(dtype)}",
            _inputs(build, configs, dtype),
            drive=_bits_after_a_cycle,
            exact=lambda model: [value.clone() for value in _values(model)],
            divergence=Divergence("the original's subtraction rounds", certain=False),
            promise="that an unmerge restores every bit",
            mutates=True,
            golden=False,
        )
    yield _behaviour(
        "nested", _inputs(_TWO), _nested_unmerge, [0, 0, 2], "the inner exit undoes the outer"
    )
    yield replace(
        _behaviour("an exception", _inputs(_TWO), partial(_left_behind, "unmerge"), []),
        divergence=_KEEPS_ATTRIBUTES,
    )


def _llama_shapes(width: int, keys: int, mlp: int, layers: int) -> list[tuple[int, int]]:
    attention = [(width, width), (keys, width), (keys, width), (width, width)]
    return [*attention, (mlp, width), (mlp, width), (width, mlp)] * layers


_SIZES = {
    "7M": _llama_shapes(576, 192, 1536, 2),
    "135M": _llama_shapes(576, 192, 1536, 38),
    "1B": _llama_shapes(2048, 256, 5632, 22),
}
_RANK = 16


def _large_model(
    shapes: Sequence[tuple[int, int]], rank: int, dtype: torch.dtype, context: Context
) -> Call:
    """Each parameter is another window on one draw, since drawing them all takes seconds."""
    linears = {
        f"fc{i}": nn.Linear(inputs, outputs, bias=False, device="meta", dtype=dtype)
        for i, (outputs, inputs) in enumerate(shapes)
    }
    base = nn.ModuleDict(linears).to_empty(device=context.device)
    model = _adapt(base, [{"r": rank, "lora_alpha": 2 * rank}])
    parameters = _values(model)
    pool = context.normal([max(map(Tensor.numel, parameters)) + len(parameters)], std=0.0625)
    for i, parameter in enumerate(parameters):
        parameter.copy_(pool[i : i + parameter.numel()].view_as(parameter))
    return Call(model).holding(partial(_values, model))


def _sample(weight: Tensor, step: int) -> Tensor:
    whole = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
    return whole.reshape(-1)[::step].clone()


def _sampled_cycle(step: int, patches: Function, model: Any) -> list[Tensor]:
    def weights() -> Tensor:
        layers = exact.layers(model).values()
        return torch.cat([_sample(layer.base_layer.weight.data, step) for layer in layers])

    with patches().merge(model):
        model.merge_adapter()
    merged = weights()
    with patches().unmerge(model):
        model.unmerge_adapter()
    return [merged, weights()]


def _exact_cycle(step: int, dtype: torch.dtype, model: nn.Module) -> list[Exact]:
    samples = []
    for layer in exact.layers(model).values():
        weight = exact.merged(layer, exact.adapters(layer))["weight"]
        tensors = (layer.base_layer.weight.data, weight.value, torch.as_tensor(weight.terms))
        samples.append([_sample(tensor, step).double() for tensor in tensors])
    base, merged, terms = (torch.cat(column) for column in zip(*samples, strict=True))
    # The merged weight was rounded by up to half a unit, and rounding again can double that.
    wide, limits = accumulator_for(dtype), torch.finfo(dtype)
    unit = merged.abs().clamp_min(limits.smallest_normal) * limits.eps
    lost = unit / (BOUND.terms * torch.finfo(wide).eps)
    return [Exact(merged, dtype, terms, wide), Exact(base, dtype, 2 * terms + lost, wide)]


@contextmanager
def _by_addmm(method: str, sign: int, model: Any) -> Iterator[None]:
    """Gives the model a method that is one `addmm_` a layer, in the weight's dtype."""

    def add() -> None:
        for layer in exact.layers(model).values():
            weight = layer.base_layer.weight.data
            for name in layer.active_adapters:
                b, a = (f[name].weight.data.to(weight.dtype) for f in (layer.lora_B, layer.lora_A))
                weight.addmm_(b, a, alpha=sign * layer.scaling[name])

    setattr(model, method, add)
    try:
        yield
    finally:
        delattr(model, method)


def _addmm() -> Patches:
    return Patches(
        partial(_by_addmm, "merge_adapter", 1), partial(_by_addmm, "unmerge_adapter", -1)
    )


def _timed(
    name: str, shapes: Sequence[tuple[int, int]], rank: int, dtype: torch.dtype, step: int
) -> Workload:
    """Every `step`th element of the weights is checked."""
    weights = sum(map(math.prod, shapes)) * dtype.itemsize
    adapters = sum(map(sum, shapes)) * rank * accumulator_for(dtype).itemsize
    return Workload(
        f"merge and unmerge {name} at rank {rank}",
        partial(_large_model, shapes, rank, dtype),
        dtype,
        drive=partial(_sampled_cycle, step),
        exact=partial(_exact_cycle, step, dtype),
        mutates=True,
        timed=_cycle,
        reads=2 * (weights + adapters),
        writes=2 * weights,
        peers={"addmm_": _addmm},
    )


def _subtracting(whole: Workload) -> Workload:
    def inexact(drive: Function, patches: Function, model: Any) -> Any:
        merge = partial(patches().merge, exact=False)
        return drive(lambda: Patches(merge, patches().unmerge), model)

    return replace(
        whole,
        name=f"{whole.name}, exact=False",
        drive=partial(inexact, whole.drive),
        timed=partial(inexact, _cycle),
        additions=["exact"],
        peers={},
    )


def _sharded(whole: Workload) -> Workload:
    """The plain model stays beside its sharded copy, for the exact version."""

    def inputs(context: Context) -> Call:
        (model,) = whole.inputs(replace(context, rank=0)).args
        return Call(FSDP2.apply(copy.deepcopy(model), context), model)

    assert whole.exact is not None
    right = whole.exact
    return replace(
        whole,
        name=f"{whole.name}, {FSDP2.name}",
        inputs=inputs,
        drive=lambda patches, sharded, _: whole.drive(patches, sharded),
        exact=lambda _, model: right(model),
        timed=lambda patches, sharded, _: _cycle(patches, sharded),
        worlds=TWO_OR_MORE,
        mesh=FSDP2.mesh,
        reads=0,
        writes=0,
        peers={},
    )


def _workloads(size: str, device: str, dtype: torch.dtype = BF16) -> list[Workload]:
    name = "7M" if size == "small" else "1B" if device == "cuda" else "135M"
    whole = _timed(f"{name} parameters", _SIZES[name], _RANK, dtype, 101)
    return [whole, _sharded(whole), *([_subtracting(whole)] if size == "full" else [])]


def _shaped(shape: Shape, dtype: torch.dtype) -> list[Workload]:
    outputs, inputs, rank = (*shape, _RANK)[:3]
    return [_timed(shape_name(shape[:2]), [(outputs, inputs)], rank, dtype, 1)]


def _elements(shape: Shape) -> int:
    outputs, inputs, rank = (*shape, _RANK)[:3]
    return outputs * inputs + (outputs + inputs) * rank


_record = partial(
    Record,
    family="lora",
    bound=BOUND,
    # The original rounds after each adapter, and weights here are below 1.
    tolerances={
        F64: Tolerance(1e-14, 1e-13),
        F32: Tolerance(1e-6, 1e-5),
        BF16: Tolerance(2**-8, 2**-7),
        F16: Tolerance(2**-11, 2**-10),
    },
    kernels=True,
    retired={"sizes around tiles/float32": None},
    bind=_bind,
    bind_candidate=_bind,
    custom=Custom(
        shaped=_shaped,
        retyped=_workloads,
        dtype=BF16,
        dimensions=(2, 3),
        meaning="a weight's outputs and inputs, and perhaps a rank, such as 4096x1024x16",
        elements=_elements,
    ),
)

RECORDS = [
    _record(
        utility="patch_lora_merge",
        summary="Merges a group of LoRA layers in place",
        cases=[*_merge_cases(), *_described_cases(_merge)],
        exact=_merged,
        workloads=_workloads,
    ),
    _record(
        utility="patch_lora_unmerge",
        summary="Unmerges LoRA layers in place",
        cases=[*_unmerge_cases(), *_described_cases(_unmerge)],
        exact=_unmerged,
    ),
]
