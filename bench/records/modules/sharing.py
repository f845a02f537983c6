"""Records for making one model share, or copy, another's state."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from assay_catalog.context import Context
from assay_catalog.layouts import FSDP2
from assay_catalog.record import ANY_WORLD, Call, Case, Divergence, Function, Record, returns

from .trees import (
    Dice,
    Node,
    attempt,
    linear,
    network,
    other_values,
    random_cases,
    random_tree,
    weight,
    with_lora,
)

_NONE = Divergence("the original raises at a child or buffer that is None")
_DROPPED = Divergence("the original shares a whole frozen block, and drops the adapters in it")
_STATELESS = Divergence("the original shares modules without parameters, and so their mode")
_UNTIED = Divergence("the original gives each use of a tied tensor a copy of its own")
_HALF_DONE = Divergence("the original leaves the target half changed when it raises")
_NO_PARAMETER = Divergence("the original's copies are plain tensors, joined to the source's graph")


def _pair(build: Callable[[], nn.Module], *args: Any, **kwargs: Any) -> Callable[[Context], Call]:
    return lambda _: Call(build(), build(), *args, **kwargs)


def _shared(tie: Function, target: nn.Module, source: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """The result, and the names in the target of the modules that are the source's own."""
    theirs = list(source.modules())
    result = attempt(tie, target, source, *args, **kwargs)
    assert list(source.modules()) == theirs
    modules = target.named_modules(remove_duplicate=False)
    return [result, [name for name, module in modules if module in theirs]]


def _blocks() -> Node:
    return Node(
        frozen=Node(fc=linear(False), drop=nn.Dropout()),
        mixed=Node(fc=linear(False), head=linear()),
        head=linear(),
    )


def _adapted(
    build: Callable[[], nn.Module], *targets: str, trains: bool, flag: bool = True
) -> Callable[[Context], Call]:
    def inputs(context: Context) -> Call:
        target = with_lora(build(), *targets)
        if not trains:
            target.requires_grad_(False)
        return Call(target, build().requires_grad_(False), tie_tgt_lora_base_layer=flag)

    return inputs


def _flat() -> Node:
    return Node(fc=linear(), out=linear())


def _deep() -> Node:
    return Node(block=_flat(), plain=Node(out=linear()))


def _attention() -> Node:
    return Node(attention=nn.MultiheadAttention(2, 1))


def _draw_tie(dice: Dice) -> Call:
    source = random_tree(dice, gaps=False, ties=dice.chance(50))
    target = other_values(source)
    for module in list(target.modules()):
        if dice.chance(10):
            next(module.parameters()).requires_grad_(dice.chance(50))
        if dice.chance(10):
            module._modules.pop("b", None)
    return Call(target, source, dice.chance(50))


def _tie_case(name: str, inputs: Callable[[Context], Call], *shared: str, **options: Any) -> Case:
    return Case(name, inputs, drive=_shared, exact=returns([None, list(shared)]), **options)


def _sharded_pair(context: Context) -> Call:
    def build() -> nn.Module:
        return FSDP2.apply(network(context)[:2], context)

    return Call(build(), build())


_TIE_CASES = [
    _tie_case("frozen parts", _pair(_blocks), "frozen", "frozen.fc", "frozen.drop", "mixed.fc"),
    _tie_case(
        "frozen on one side only",
        lambda _: Call(Node(a=linear(), b=linear(False)), Node(a=linear(False), b=linear())),
    ),
    _tie_case(
        "children that only one has",
        lambda _: Call(Node(a=linear(False)), Node(b=linear(False))),
    ),
    _tie_case("a LoRA layer", _adapted(_flat, "fc", trains=True), "fc.base_layer", "out"),
    _tie_case("a frozen LoRA layer", _adapted(_flat, "fc", trains=False), "fc.base_layer", "out"),
    _tie_case("a LoRA layer, flag off", _adapted(_flat, "fc", trains=True, flag=False), "out"),
    _tie_case(
        "a frozen LoRA layer, flag off",
        _adapted(_flat, "fc", trains=False, flag=False),
        *("fc", "out"),
    ),
    Case(
        "LoRA layers on both sides",
        _pair(lambda: with_lora(_deep(), "fc").requires_grad_(False), True),
        drive=_shared,
    ),
    _tie_case(
        "a frozen LoRA layer one level down",
        _adapted(_deep, "fc", trains=False),
        *("block.fc.base_layer", "block.out", "plain", "plain.out"),
        divergence=_DROPPED,
    ),
    _tie_case(
        "a frozen LoRA layer inside another's base layer",
        _adapted(_attention, "attention", trains=False),
        "attention.base_layer.out_proj.base_layer",
        divergence=_DROPPED,
    ),
    _tie_case("Dropout", _pair(lambda: Node(drop=nn.Dropout())), divergence=_STATELESS),
    _tie_case(
        "BatchNorm without parameters, in a block",
        _pair(lambda: Node(block=Node(norm=nn.BatchNorm1d(2, affine=False)))),
        divergence=_STATELESS,
    ),
    _tie_case(
        "None children",
        lambda _: Call(
            Node(a=None, b=None, c=linear(False), d=linear(False)),
            Node(a=None, b=linear(False), c=None, d=linear(False)),
        ),
        "d",
        divergence=_NONE,
    ),
    Case("no source", lambda _: Call(_flat(), None), raises=AttributeError),
    _tie_case("under FSDP2", _sharded_pair, "1", worlds=ANY_WORLD, mesh=FSDP2.mesh),
    *random_cases(_draw_tie, _shared),
]


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return {
        **dict(model.named_parameters(remove_duplicate=False)),
        **dict(model.named_buffers(remove_duplicate=False)),
    }


def _copied(clone: Function, target: nn.Module, source: nn.Module, **kwargs: Any) -> list[object]:
    """Under no_grad: the result, then each tensor's values, and whose memory it is."""
    owners = {
        tensor.data_ptr(): (f"{side} {name}", tensor)
        for side, model in (("target's", target), ("source's", source))
        for name, tensor in _tensors(model).items()
    }
    with torch.no_grad():
        found: list[object] = [attempt(clone, target, source, **kwargs)]
    for name, tensor in _tensors(target).items():
        owner, _ = owners.setdefault(tensor.data_ptr(), (f"new {name}", tensor))
        found.append(f"{name}: {tensor.tolist()[0]}, {owner}" + ", trains" * tensor.requires_grad)
    return found


def _kinds(clone: Function, target: nn.Module, source: nn.Module, grad: bool) -> list[str]:
    with torch.set_grad_enabled(grad):
        clone(target, source)
    copies = _tensors(target).values()
    for tensor in copies:
        if tensor.requires_grad:
            tensor.sum().backward()
    return [
        *(f"{type(t).__name__}, leaf {t.is_leaf}, trains {t.requires_grad}" for t in copies),
        f"source reached {any(t.grad is not None for t in _tensors(source).values())}",
    ]


def _state(value: float) -> Node:
    return Node(w=weight(value), steps=torch.tensor([float(value)]), child=Node(w=weight(value)))


def _three_kinds() -> Node:
    return Node(a=weight(), b=weight(trains=False), c=torch.ones(1, requires_grad=True))


def _tied(value: float) -> Node:
    tied, steps = weight(value), torch.tensor([float(value)])
    return Node(a=Node(w=tied, steps=steps), b=Node(w=tied, steps=steps))


def _already_shared(context: Context) -> Call:
    target, source = _state(0), _state(1)
    target.child = source.child
    return Call(target, source)


def _tied_and_shared(context: Context) -> Call:
    target, source = _tied(0), _tied(1)
    target.b = source.b
    return Call(target, source)


def _none_buffer(context: Context) -> Call:
    source = Node(w=weight(1))
    source.register_buffer("steps", None)
    return Call(Node(w=weight(0), steps=torch.tensor([0.0])), source)


def _draw_clone(dice: Dice) -> Call:
    source = random_tree(dice, ties=False, gaps=False)
    target = other_values(source)
    for name, module in list(source.named_modules())[1:]:
        if dice.chance(15):
            target.set_submodule(name, module)
    return Call(target, source, recursive=dice.chance(80))


def _copied_shards(clone: Function, target: Any, source: Any) -> list[object]:
    with torch.no_grad():
        clone(target, source)
        for parameter in source.parameters():
            parameter.zero_()
    return [(str(p.placements), p.full_tensor().tolist()[-1]) for p in target.parameters()]


def _clone_case(name: str, inputs: Callable[[Context], Call], *seen: Any, **options: Any) -> Case:
    return Case(name, inputs, drive=_copied, exact=returns(list(seen)), **options)


def _lora_pair(context: Context) -> Call:
    source = with_lora(Node(fc=nn.Linear(1, 1)), "fc")
    for parameter in source.parameters():
        parameter.detach().fill_(3)
    return Call(other_values(source), source)


_CLONE_CASES = [
    _clone_case(
        "parameters and buffers",
        lambda _: Call(_state(0), _state(1)),
        *(None, "w: 1.0, new w", "child.w: 1.0, new child.w", "steps: 1.0, new steps"),
    ),
    Case("the root only", lambda _: Call(_state(0), _state(1), recursive=False), drive=_copied),
    Case("what is shared stays shared", _already_shared, drive=_copied),
    Case("a LoRA layer", _lora_pair, drive=_copied),
    Case(
        "with gradients enabled",
        _pair(_three_kinds, True),
        drive=_kinds,
        exact=returns(
            [
                "Parameter, leaf True, trains True",
                "Parameter, leaf True, trains False",
                "Tensor, leaf True, trains True",
                "source reached False",
            ]
        ),
        divergence=_NO_PARAMETER,
    ),
    Case(
        "with gradients disabled",
        _pair(_three_kinds, False),
        drive=_kinds,
        exact=returns(
            [
                *["Parameter, leaf True, trains False"] * 2,
                "Tensor, leaf True, trains False",
                "source reached False",
            ]
        ),
        divergence=Divergence("the original registers plain tensors as parameters"),
    ),
    _clone_case(
        "tied weights and buffers",
        lambda _: Call(_tied(0), _tied(1)),
        *(None, "a.w: 1.0, new a.w", "b.w: 1.0, new a.w"),
        *("a.steps: 1.0, new a.steps", "b.steps: 1.0, new a.steps"),
        divergence=_UNTIED,
    ),
    _clone_case(
        "tied to what is shared",
        _tied_and_shared,
        *(None, "a.w: 1.0, source's b.w, trains", "b.w: 1.0, source's b.w, trains"),
        *("a.steps: 1.0, source's b.steps", "b.steps: 1.0, source's b.steps"),
        divergence=_UNTIED,
    ),
    _clone_case(
        "None children",
        lambda _: Call(Node(a=None, b=None, c=_state(0).child), Node(a=None, b=_state(1), c=None)),
        *(None, "c.w: 0.0, target's c.w, trains"),
        divergence=_NONE,
    ),
    _clone_case(
        "a None buffer",
        _none_buffer,
        *(None, "w: 1.0, new w", "steps: 0.0, target's steps"),
        divergence=_NONE,
    ),
    _clone_case(
        "a target that lacks a part",
        lambda _: Call(Node(w=weight(0)), _state(1)),
        *("raises KeyError", "w: 0.0, target's w, trains"),
        divergence=_HALF_DONE,
    ),
    Case("no source", lambda _: Call(_flat(), None), raises=AttributeError),
    Case("under FSDP2", _sharded_pair, drive=_copied_shards, worlds=ANY_WORLD, mesh=FSDP2.mesh),
    *random_cases(_draw_clone, _copied),
]

RECORDS = [
    Record(
        utility="tie_untrained_submodules",
        family="modules",
        summary="Shares the submodules that are frozen in two models",
        cases=_TIE_CASES,
    ),
    Record(
        utility="clone_params",
        family="modules",
        summary="Copies one model's parameters and buffers into another",
        cases=_CLONE_CASES,
    ),
]
