"""Records for the context managers that switch gradient flags and training modes."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from assay_catalog.layouts import DDP, FSDP2
from assay_catalog.record import Call, Case, Divergence, Function, Record, returns

from .trees import (
    Dice,
    Node,
    attempt,
    flags,
    linear,
    modes,
    random_cases,
    random_tree,
    spread_case,
    weight,
    with_lora,
)

_ONE_MODE = Divergence("the original gives every submodule the root's mode afterwards")


def _states(model: nn.Module) -> str:
    """A digit for each parameter's flag, and then for each module's mode."""
    return " ".join("".join("01"[on] for on in states) for states in (flags(model), modes(model)))


def _mixed() -> Node:
    return Node(a=weight(), b=weight(trains=False), child=nn.Dropout())


def _once(manager: Function, module: nn.Module, *args: Any, **kwargs: Any) -> list[object]:
    block = manager(module, *args, **kwargs)
    with block as value:
        inside = _states(module)
    return [value, inside, _states(module)]


def _attributes(manager: Function, module: nn.Module) -> list[str]:
    def shown() -> str:
        return repr(vars(block) | {"module": block.module is module})

    block = manager(module=module)
    before = shown()
    with block:
        inside = repr(block.prev)
    return [before, inside, shown()]


def _raising(manager: Function, module: nn.Module, *args: Any) -> list[object]:
    def body() -> None:
        with manager(module, *args):
            raise KeyError

    return [attempt(body), _states(module)]


def _failed_entry(manager: Function, module: nn.Module, *args: Any) -> list[object]:
    return [attempt(manager(module, *args).__enter__), _states(module)]


def _nested(manager: Function, module: nn.Module, *args: Any) -> list[str]:
    with (block := manager(module, *args)):
        with block:
            pass
        between = _states(module)
    return [between, _states(module)]


def _twice(manager: Function, module: nn.Module, *args: Any) -> str:
    with (block := manager(module, *args)):
        pass
    module.requires_grad_(False).eval()
    with block:
        pass
    return _states(module)


def _around_a_step(manager: Function, model: nn.Module, batch: Tensor, *args: Any) -> list[object]:
    with manager(model, *args):
        inside = _states(model), model(batch).requires_grad
    after = _states(model)
    model(batch).sum().backward()
    return [*inside, after, _states(model), [p.grad is not None for p in model.parameters()]]


def _frozen_step(manager: Function, model: nn.Module, batch: Tensor) -> list[object]:
    model(batch).sum().backward()  # FSDP2 settles its dtypes on what trains in the first step.
    model.zero_grad()
    return _around_a_step(manager, model, batch, False)


def _growing(manager: Function, module: nn.Module) -> str:
    with manager(module, False):
        module.first = weight(trains=False)
    return _states(module)


def _replacing(manager: Function, module: nn.Module) -> str:
    with manager(module, False):
        module.a = weight(trains=False)
    return _states(module)


class _Listener(nn.Module):
    """Like DoRA's layers, it does more in `train` than set the mode."""

    heard: bool | None = None

    def train(self, mode: bool = True) -> "_Listener":
        self.heard = mode
        return super().train(mode)


class _Refusing(nn.Module):
    def train(self, mode: bool = True) -> "_Refusing":
        raise OSError


def _last_heard(manager: Function, module: nn.Module) -> list[object]:
    with manager(module):
        inside = module.child.heard  # type: ignore[union-attr]
    return [inside, module.child.heard]  # type: ignore[union-attr]


def _training_child_of_eval_root() -> Node:
    root = Node(child=_Listener()).eval()
    root.get_submodule("child").train()
    return root


def _with_integers() -> Node:
    return Node(
        a=weight(trains=False),
        codes=nn.Parameter(torch.zeros(2, dtype=torch.int8), False),
        mask=nn.Parameter(torch.zeros(2, dtype=torch.bool), False),
        phase=nn.Parameter(torch.zeros(2, dtype=torch.complex64), False),
    )


def _with_non_leaf() -> Node:
    module = Node(a=weight())
    module._parameters["b"] = weight() * 2  # type: ignore[assignment]
    return module


def _lora() -> nn.Module:
    layers = Node(fc=linear(), attention=nn.MultiheadAttention(2, 1))
    return with_lora(layers, "fc", "attention", lora_dropout=0.1)


def _draw_flags(dice: Dice) -> Call:
    return Call(random_tree(dice), dice.chance(50))


def _draw_modes(dice: Dice) -> Call:
    return Call(random_tree(dice).train(dice.chance(70)))


def _exit_alone(manager: Function, module: nn.Module) -> list[object]:
    with suppress(ValueError):
        manager(module).__exit__(exc_type=None, exc_value=None, traceback=None)
        return [None, _states(module)]
    return ["raises ValueError", _states(module)]


_FLAG_CASES = [
    Case("on by default", lambda _: Call(_mixed()), drive=_once),
    Case("off", lambda _: Call(_mixed(), requires_grad=False), drive=_once),
    Case("its attributes", lambda _: Call(_mixed()), drive=_attributes),
    Case("a body that raises", lambda _: Call(_mixed(), False), drive=_raising),
    Case("a flag that is no bool", lambda _: Call(_mixed(), 1), drive=_failed_entry),
    Case("an exit without an entry", lambda _: Call(_mixed()), drive=_exit_alone),
    Case("no module", lambda _: Call(None), drive=_once, raises=AttributeError),
    Case("LoRA layers, on", lambda _: Call(_lora()), drive=_once),
    Case("LoRA layers, off", lambda _: Call(_lora(), False), drive=_once),
    Case("a parameter replaced inside", lambda _: Call(_mixed()), drive=_replacing),
    Case(
        "a parameter added inside",
        lambda _: Call(Node(child=linear())),
        drive=_growing,
        exact=returns("011 11"),
        divergence=Divergence("the original restores flags by position, onto other parameters"),
    ),
    Case(
        "used twice",
        lambda _: Call(_mixed()),
        drive=_twice,
        exact=returns("00 00"),
        divergence=Divergence("the original restores the flags that its first use saw"),
    ),
    Case(
        "entered again inside",
        lambda _: Call(_mixed()),
        drive=_nested,
        exact=returns(["11 11", "10 11"]),
        divergence=Divergence("the original's inner exit ends the outer block too"),
    ),
    Case(
        "integer parameters",
        lambda _: Call(_with_integers()),
        drive=_once,
        exact=returns([None, "1001 1", "0000 1"]),
        divergence=Divergence("the original raises half way at a parameter that cannot train"),
    ),
    Case(
        "a parameter that refuses",
        lambda _: Call(_with_non_leaf(), False),
        drive=_failed_entry,
        exact=returns(["raises RuntimeError", "11 1"]),
        divergence=Divergence("the original leaves the earlier flags changed when it raises"),
    ),
    spread_case(
        FSDP2,
        _frozen_step,
        exact=returns(["0000 1111", False, "1100 1111", "1100 1111", [True, True, False, False]]),
        divergence=Divergence("the original restores only the gathered copies, so nothing trains"),
    ),
    *random_cases(_draw_flags, _once),
]

_MODE_CASES = [
    Case("a training model", lambda _: Call(_mixed()), drive=_once),
    Case("a model in eval mode", lambda _: Call(_mixed().eval()), drive=_once),
    Case("its attributes", lambda _: Call(_mixed()), drive=_attributes),
    Case("a body that raises", lambda _: Call(_mixed()), drive=_raising),
    Case("used twice", lambda _: Call(_mixed()), drive=_twice),
    Case("an exit without an entry", lambda _: Call(_mixed()), drive=_exit_alone),
    Case("no module", lambda _: Call(None), drive=_once, raises=AttributeError),
    Case("LoRA layers", lambda _: Call(_lora()), drive=_once),
    Case("an override of train", lambda _: Call(Node(child=_Listener())), drive=_last_heard),
    Case(
        "a child in eval mode",
        lambda _: Call(Node(a=nn.Dropout().eval(), b=nn.Dropout())),
        drive=_once,
        exact=returns([None, " 000", " 101"]),
        divergence=_ONE_MODE,
    ),
    Case(
        "a training child that overrides train",
        lambda _: Call(_training_child_of_eval_root()),
        drive=_last_heard,
        exact=returns([False, True]),
        divergence=_ONE_MODE,
    ),
    Case(
        "entered again inside",
        lambda _: Call(_mixed()),
        drive=_nested,
        exact=returns(["10 00", "10 11"]),
        divergence=Divergence("the original forgets the outer block's mode, and stays in eval"),
    ),
    Case(
        "a child that refuses",
        lambda _: Call(Node(a=nn.Dropout(), b=_Refusing())),
        drive=_failed_entry,
        exact=returns(["raises OSError", " 111"]),
        divergence=Divergence("the original leaves the earlier modes changed when it raises"),
    ),
    spread_case(DDP, _around_a_step),
    *random_cases(_draw_modes, _once),
]

RECORDS = [
    Record(
        utility="module_requires_grad",
        family="modules",
        summary="Sets a module's gradient flags for a block",
        cases=_FLAG_CASES,
    ),
    Record(
        utility="module_eval",
        family="modules",
        summary="Puts a module in eval mode for a block",
        cases=_MODE_CASES,
    ),
]
