"""The record for running a method through a wrapper's forward pass."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from assay_catalog.layouts import DDP, FSDP2
from assay_catalog.record import Call, Case, Divergence, Function, Record, returns

from .trees import Dice, attempt, random_cases, spread_case

_STAYS_PATCHED = Divergence("the original leaves forward patched unless the wrapper calls it")


class _Inner(nn.Module):
    def forward(self, *args: Any, **kwargs: Any) -> str:
        return f"forward{args}{kwargs}"

    def step(self, *args: Any, **kwargs: Any) -> str:
        return f"step({self(*args, **kwargs)})"

    def fail(self) -> None:
        raise KeyError


def _passing(inner: Function, /, *args: Any, **kwargs: Any) -> str:
    return f"wrapper({inner(*args, **kwargs)})"


def _twice(inner: Function, /, *args: Any, **kwargs: Any) -> list[str]:
    return [inner(*args, **kwargs), inner(*args, **kwargs)]


def _raising(inner: Function) -> None:
    raise OSError


def _redirect(
    redirection: Any, behaviour: Function, method: str, /, *args: Any, **kwargs: Any
) -> list[object]:
    """The result, the hooks that ran, and what a plain call gives afterwards."""
    inner, hooks = _Inner(), []

    def wrapper(*args: Any, **kwargs: Any) -> object:
        return behaviour(inner, *args, **kwargs)

    def hook(name: str) -> Function:
        return lambda self, *modules: hooks.append((name, modules == (wrapper, inner)))

    overrides = {f"on_after_{name}_forward": hook(name) for name in ("inner", "outer")}
    listening = type("Listening", (redirection,), overrides)
    result = attempt(listening(), wrapper, inner, getattr(inner, method), *args, **kwargs)
    return [result, repr(hooks), attempt(inner)]


def _by_keyword(redirection: Any) -> list[object]:
    inner, redirect = _Inner(), redirection()
    modules = {"wrapper_module": nn.Sequential(inner), "original_module": inner}
    return [
        redirect(**modules, method=inner.step, input=1),
        redirect.on_after_inner_forward(**modules),
        redirect.on_after_outer_forward(**modules),
    ]


def _own_forward(redirection: Any, own: Callable[[], str] | None) -> bool:
    """Whether the instance has the `forward` that it had before."""
    inner = _Inner()
    if own:
        vars(inner)["forward"] = own
    redirection()(inner, inner, inner.step)
    return vars(inner).get("forward") is own


def _within_itself(redirection: Any) -> list[str]:
    inner, redirect = _Inner(), redirection()
    return [redirect(inner, inner, lambda: redirect(inner, inner, inner.step, 1)), inner()]


def _gradients(redirection: Any, wrapper: Any, batch: Tensor) -> list[object]:
    """Only through the wrapper are the parameters gathered and the gradients averaged."""
    inner = getattr(wrapper, "module", wrapper)
    loss = redirection()(wrapper, inner, lambda x: inner[0](x).sum() * 12, batch)
    loss.backward()
    grad = inner[0].weight.grad
    whole = grad.full_tensor() if hasattr(grad, "full_tensor") else grad
    return [round(loss.item()), whole.round().long().cpu()]


def _draw(dice: Dice) -> Call:
    args = [dice.below(10) for _ in range(dice.below(4))]
    names = [name for name in ("wrapper", "module", "saved", "args") if dice.chance(40)]
    behaviour, method = dice.pick([_passing, _twice]), dice.pick(["step", "forward"])
    return Call(behaviour, method, *args, **dict.fromkeys(names, 1))


_CASES = [
    Case(
        "a method that calls forward",
        lambda _: Call(_passing, "step", 1, k=2),
        drive=_redirect,
        exact=returns(
            [
                "wrapper(step(forward(1,){'k': 2}))",
                "[('inner', True), ('outer', True)]",
                "forward(){}",
            ]
        ),
    ),
    Case("a wrapper that calls twice", lambda _: Call(_twice, "step"), drive=_redirect),
    Case("a method that raises", lambda _: Call(_passing, "fail"), drive=_redirect),
    Case("by keyword", lambda _: Call(), drive=_by_keyword),
    Case("within itself", lambda _: Call(), drive=_within_itself),
    Case("an instance's own forward", lambda _: Call(str), drive=_own_forward, exact=returns(True)),
    Case(
        "no forward is left on the instance",
        lambda _: Call(None),
        drive=_own_forward,
        exact=returns(True),
        divergence=Divergence("the original leaves a bound forward on the instance"),
    ),
    Case(
        "a wrapper that raises first",
        lambda _: Call(_raising, "step"),
        drive=_redirect,
        exact=returns(["raises OSError", "[]", "forward(){}"]),
        divergence=_STAYS_PATCHED,
    ),
    Case(
        "a wrapper that skips the module",
        lambda _: Call(lambda inner: "skipped", "step"),
        drive=_redirect,
        exact=returns(["skipped", "[('outer', True)]", "forward(){}"]),
        divergence=_STAYS_PATCHED,
    ),
    Case(
        "no module",
        lambda _: Call(print, None, print),
        drive=lambda redirection, *args: redirection()(*args),
        raises=AttributeError,
    ),
    spread_case(DDP, _gradients),
    spread_case(FSDP2, _gradients),
    *random_cases(_draw, _redirect),
]

RECORDS = [
    Record(
        utility="_ForwardRedirection",
        family="modules",
        summary="Runs a module's method through its wrapper's forward pass",
        cases=_CASES,
    )
]
