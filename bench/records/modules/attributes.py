"""Records for reading, writing and deleting along a dotted path."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from assay_catalog.context import Context
from assay_catalog.layouts import DDP, FSDP2
from assay_catalog.record import ANY_WORLD, Call, Case, Divergence, Function, Record, returns

from .trees import Dice, Node, attempt, linear, network, random_cases, random_tree, with_lora

_GOES_ON = Divergence("the original looks up the rest of the path on the default")


class _Broken:
    @property
    def value(self) -> int:
        raise ZeroDivisionError


def _settings() -> SimpleNamespace:
    return SimpleNamespace(a=SimpleNamespace(b=1, zero=0, nothing=None), broken=_Broken())


def _on_settings(name: str, *args: Any, **options: Any) -> Case:
    return Case(name, lambda _: Call(_settings(), *args), **options)


def _places(root: nn.Module) -> Iterator[tuple[str, object]]:
    """Everything that a path can reach in a tree, by its real name."""
    for prefix, module in root.named_modules(remove_duplicate=False):
        plain = {name: value for name, value in vars(module).items() if name.startswith("mark")}
        for name, value in (module._modules | module._parameters | module._buffers | plain).items():
            yield f"{prefix}.{name}".lstrip("."), value


def _effects(utility: Function, root: nn.Module, *calls: tuple[Any, ...]) -> list[object]:
    """For each call, where its result lives, and the places that it changed."""
    effects: list[object] = []
    for arguments in calls:
        before = dict(_places(root))
        result = attempt(utility, root, *arguments)
        after = dict(_places(root))
        if isinstance(result, nn.Module | torch.Tensor):
            result = [name for name, value in after.items() if value is result]
        changed = [name for name in before | after if before.get(name, 0) is not after.get(name, 0)]
        effects.append([result, changed])
    return effects


def _fsdp1(context: Context) -> nn.Module:
    from torch.distributed.fsdp import FullyShardedDataParallel

    return FullyShardedDataParallel(
        network(context), device_id=context.device, use_orig_params=True
    )


def _tree_cases(*rest: object) -> Iterator[Case]:
    """The cases that all four share. `rest` is what follows the path in a call."""

    def along(root: nn.Module, *paths: str) -> Call:
        return Call(root, *[(path, *rest) for path in paths])

    def wrapped(wrapper: nn.Module) -> Call:
        return along(Node(net=wrapper), "net.0.bias", "net.2", "net.mark", "net.module", "net")

    def draw(dice: Dice) -> Call:
        root = random_tree(dice)
        paths = [name for name, _ in _places(root)]
        ends = ["", "", "", ".mark", ".nope.mark", ".w0", "."]
        return along(root, *[dice.pick(paths) + dice.pick(ends) for _ in range(4)])

    yield from random_cases(draw, _effects)
    yield Case(
        "through DataParallel",
        lambda context: wrapped(nn.DataParallel(network(context))),
        drive=_effects,
    )
    yield Case(
        "through a LoRA layer",
        lambda _: along(
            with_lora(Node(fc=linear()), "fc"), "fc.lora_A.default.weight", "fc.base_layer", "fc.x"
        ),
        drive=_effects,
    )
    for name, wrap in {
        "DDP": lambda context: DDP.apply(network(context), context),
        "FSDP2": lambda context: FSDP2.apply(network(context), context),
        "FSDP's wrapper class": _fsdp1,
    }.items():

        def inputs(context: Context, wrap: Function = wrap) -> Call:
            return wrapped(wrap(context))

        yield Case(f"through {name}", inputs, drive=_effects, worlds=ANY_WORLD)
    yield _on_settings("a path that is not a string", 3, *rest, raises=AttributeError)
    yield _on_settings("a path of bytes", b"a.b", *rest, raises=TypeError)
    yield _on_settings("a property that raises", "broken.value.x", *rest, raises=ZeroDivisionError)


def _by_keyword(**rest: object) -> Case:
    def drive(utility: Function, **arguments: Any) -> list[object]:
        return [utility(**arguments), vars(arguments["obj"].a)]

    return Case("by keyword", lambda _: Call(attr="a.b", obj=_settings(), **rest), drive=drive)


def _record(utility: str, summary: str, *cases: Case) -> Record:
    return Record(utility=utility, family="modules", summary=summary, cases=cases)


RECORDS = [
    _record(
        "rgetattr",
        "getattr along a dotted path, through wrappers",
        _on_settings("a nested value", "a.b", exact=returns(1)),
        _on_settings("None is a value", "a.nothing", "x", exact=returns(None)),
        _on_settings("a missing end", "a.nope", raises=AttributeError),
        _on_settings("a missing end, with a default", "a.nope", "x", exact=returns("x")),
        _on_settings("a missing start, with a default", "nope.b", 7, exact=returns(7)),
        _on_settings(
            "a path that fits the default",
            "nope.count",
            "x",
            exact=returns("x"),
            divergence=_GOES_ON,
        ),
        _on_settings("a default hides no other error", "broken.value", 7, raises=ZeroDivisionError),
        _on_settings("two defaults", "a.b", 1, 2, raises=TypeError),
        _on_settings("an empty path", "", raises=AttributeError),
        _by_keyword(),
        *_tree_cases(),
    ),
    _record(
        "rsetattr",
        "setattr along a dotted path, through wrappers",
        _on_settings("a missing parent", "nope.b", 2, raises=AttributeError),
        Case(
            "a number for a parameter",
            lambda _: Call(Node(fc=linear()), "fc.weight", 2),
            raises=TypeError,
        ),
        _by_keyword(val=2),
        *_tree_cases(None),
    ),
    _record(
        "rhasattr",
        "Whether a dotted path leads to something other than None",
        _on_settings("a false value", "a.zero", exact=returns(True)),
        _on_settings("None counts as missing", "a.nothing", exact=returns(False)),
        _on_settings("a missing start", "nope.b", exact=returns(False)),
        _on_settings(
            "a path that fits None", "nope.__class__", exact=returns(False), divergence=_GOES_ON
        ),
        _by_keyword(),
        *_tree_cases(),
    ),
    _record(
        "rdelattr",
        "delattr along a dotted path, through wrappers",
        _on_settings("a missing end", "a.nope", raises=AttributeError),
        _by_keyword(),
        *_tree_cases(),
    ),
]
