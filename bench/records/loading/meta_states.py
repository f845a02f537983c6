"""The records for the small utilities around empty models."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from assay_catalog import layouts
from assay_catalog.context import Context
from assay_catalog.record import ANY_WORLD, Call, Case, Divergence, Function, Record, returns
from assay_reference.exact import loading as exact

from .models import Toy, emptied


def _nothing(context: Context) -> Call:
    return Call()


def _describe(model: nn.Module, parameters_on: str | None = None) -> dict[str, str]:
    def line(state: torch.Tensor) -> str:
        moved = parameters_on and isinstance(state, nn.Parameter)
        device = parameters_on if moved else state.device.type
        return (
            f"{type(state).__name__} {state.dtype} {[*state.shape]} {device} {state.requires_grad}"
        )

    return {name: line(state) for name, state in exact.states(model).items()}


class _Subclass(nn.Parameter):
    pass


def _holding(**parameters: nn.Parameter | None) -> nn.Module:
    module = nn.Module()
    for name, parameter in parameters.items():
        module.register_parameter(name, parameter)
    return module


def _kinds() -> nn.Module:
    return _holding(
        none=None,
        half_precision=nn.Parameter(torch.ones(2, dtype=torch.bfloat16)),
        integer=nn.Parameter(torch.ones(2, dtype=torch.int64), requires_grad=False),
        subclass=_Subclass(torch.ones(2)),
        empty=nn.Parameter(torch.ones(2, device="meta")),
    )


def _flagged() -> nn.Module:
    parameter = nn.Parameter(torch.ones(2))
    parameter._is_hf_initialized = True  # type: ignore[attr-defined]
    return _holding(weight=parameter)


def _tied() -> nn.Module:
    parameter = nn.Parameter(torch.ones(2))
    return nn.Sequential(_holding(weight=parameter), _holding(weight=parameter))


def _tied_afterwards() -> nn.Module:
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    return model


def _built(name: str, make: Callable[[], nn.Module], fault: str | None = None) -> Case:
    def drive(init_empty_weights: Function) -> list[object]:
        with init_empty_weights() as entered:
            model = make()
        return [entered, _describe(model), exact.ties(model)]

    def right() -> list[object]:
        return [None, _describe(make(), "meta"), exact.ties(make())]

    divergence = Divergence(fault) if fault else None
    return Case(name, _nothing, drive=drive, exact=right, divergence=divergence)


def _is_on() -> bool:
    return nn.Linear(1, 1).weight.is_meta


def _nested(init_empty_weights: Function) -> list[bool]:
    register, manager = nn.Module.register_parameter, init_empty_weights()
    seen = [_is_on()]
    with manager:
        with init_empty_weights():
            seen.append(_is_on())
        seen.append(_is_on())
    return [*seen, _is_on(), nn.Module.register_parameter is register]


def _raising(init_empty_weights: Function) -> list[bool]:
    swallowed = False
    with suppress(KeyError):
        with init_empty_weights():
            raise KeyError
        swallowed = True
    return [swallowed, _is_on()]


def _decorating(init_empty_weights: Function) -> list[bool]:
    decorated = init_empty_weights()(_is_on)
    return [decorated(), decorated(), _is_on()]


def _empty_cases() -> Iterator[Case]:
    yield _built("parameters and buffers", Toy)
    yield _built("kinds of parameter", _kinds)
    yield _built("parameters tied afterwards", _tied_afterwards)
    yield _built("a flagged parameter", _flagged, "the original passes attributes as arguments")
    yield _built("a parameter registered twice", _tied, "the original unties it")
    yield Case("nested", _nothing, drive=_nested, exact=returns([False, True, True, False, True]))
    yield Case("a body that raises", _nothing, drive=_raising, exact=returns([False, False]))
    yield Case("as a decorator", _nothing, drive=_decorating, exact=returns([True, True, False]))


def _tree(context: Context) -> Call:
    leaf = nn.Linear(1, 1)
    model = nn.Sequential(nn.Sequential(leaf), nn.ReLU(), leaf)
    model.register_module("absent", None)
    for module in (model, leaf):
        module._is_hf_initialized = True  # type: ignore[assignment]
    return Call(model)


def _flags(reset: Function, model: nn.Module) -> list[object]:
    return [reset(model), *(getattr(m, "_is_hf_initialized", "unset") for m in model.modules())]


def _reset_cases() -> Iterator[Case]:
    yield Case("a tree", _tree, drive=_flags, exact=returns([None, False, "unset", False, "unset"]))
    yield Case("no module", lambda context: Call(None), raises=AttributeError)


def _find(find: Function, model: nn.Module, name: str) -> list[object]:
    found = find(model, name)
    owner = next(path for path, module in model.named_modules() if module is found[0])
    return [type(found).__name__, owner, found[1]]


def _find_cases() -> Iterator[Case]:
    def named(name: Any) -> Function:
        return lambda context: Call(nn.ModuleDict({"layers": nn.ModuleList([Toy()])}), name)

    def split(model: nn.Module, name: str) -> list[object]:
        return ["tuple", *name.rpartition(".")[::2]]

    yield Case("a dotted name", named("layers.0.q_proj.weight"), drive=_find, exact=split)
    yield Case("no dot", named("layers"), drive=_find, exact=split)
    yield Case("an empty name", named(""), drive=_find, exact=split)
    yield Case("a leaf that is absent", named("layers.0.nope"), drive=_find, exact=split)
    yield Case("a module that is absent", named("layers.1.gain"), raises=AttributeError)
    yield Case("no name", named(None), raises=AttributeError)


def _materialize(materialize: Function, model: nn.Module, *device: Any) -> dict[str, object]:
    real = {name: state for name, state in exact.states(model).items() if not state.is_meta}
    returned = materialize(model, *device)
    now = exact.states(model)
    return {
        "returned it": returned is model,
        "real states kept": all(now[name] is state for name, state in real.items()),
        "states": _describe(model),
        "strides": [str(state.stride()) for state in now.values()],
        "local shapes": [str(exact.local(state).shape) for state in now.values()],
        **exact.structure(model),
    }


def _materialized(model: nn.Module, device: Any = "cpu") -> dict[str, object]:
    now, where = exact.states(model), torch.device(device).type
    return {
        "returned it": True,
        "real states kept": True,
        "states": {name: line.replace("meta", where) for name, line in _describe(model).items()},
        "strides": [str(state.stride()) for state in now.values()],
        "local shapes": [str(exact.local(state).shape) for state in now.values()],
        **exact.structure(model),
    }


def _mixed() -> nn.Module:
    model = emptied(Toy())
    model.q_proj = nn.Linear(2, 2, bias=False)
    model.transposed = nn.Parameter(torch.empty(2, 3, dtype=torch.bfloat16, device="meta").t())
    model.register_buffer("absent", None)
    model.register_module("no_child", None)
    return model


def _tied_buffers() -> nn.Module:
    model, buffer = nn.Module(), torch.empty(2, device="meta")
    model.register_buffer("first", buffer)
    model.register_buffer("second", buffer)
    return model


def _materialize_cases() -> Iterator[Case]:
    def case(name: str, inputs: Callable[[Context], Call], **more: Any) -> Case:
        return Case(name, inputs, drive=_materialize, exact=_materialized, mutates=True, **more)

    def on_device(make: Callable[[], nn.Module]) -> Callable[[Context], Call]:
        return lambda context: Call(make(), context.device.type)

    untied = Divergence("the original unties them")
    yield case("the default device", lambda context: Call(Toy().to("meta")))
    yield case("a device object", lambda context: Call(Toy().to("meta"), torch.device("cpu")))
    yield case("meta and real states", on_device(_mixed))
    yield case("nothing on meta", on_device(Toy))
    yield case("tied parameters", on_device(lambda: emptied(_tied())), divergence=untied)
    yield case("tied buffers", on_device(_tied_buffers), divergence=untied)
    yield case(
        "under FSDP2",
        lambda c: Call(layouts.FSDP2.apply(emptied(Toy()).requires_grad_(), c), c.device.type),
        worlds=ANY_WORLD,
        mesh=layouts.FSDP2.mesh,
    )
    yield Case(
        "the meta device", lambda _: Call(Toy(), torch.device("meta")), raises=AssertionError
    )
    yield Case(
        "the string meta",
        lambda context: Call(Toy(), "meta"),
        raises=AssertionError,
        divergence=Divergence("the original compares a string with a device, and accepts it"),
    )


def _record(utility: str, summary: str, cases: Iterator[Case]) -> Record:
    return Record(utility=utility, family="loading", summary=summary, cases=list(cases))


RECORDS = [
    _record("init_empty_weights", "Puts new parameters on the meta device", _empty_cases()),
    _record("reset_hf_initialized_flag", "Lets transformers initialise again", _reset_cases()),
    _record("_find_submodule", "The module that owns a dotted name", _find_cases()),
    _record("materialize_meta_states", "Gives memory to meta tensors", _materialize_cases()),
]
