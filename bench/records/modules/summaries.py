"""Records for what a model's parameters amount to."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from assay_catalog.layouts import DDP, FSDP2
from assay_catalog.record import Call, Case, Function, Record, call, returns

from .trees import Dice, Node, linear, random_cases, random_tree, spread_case, weight, with_lora


class _TrainableOnly(Node):
    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        return (parameter for parameter in super().parameters(recurse) if parameter.requires_grad)


def _sized(count: int, trains: bool = True) -> nn.Parameter:
    return nn.Parameter(torch.empty(count, device="meta"), trains)


def _lora() -> nn.Module:
    with torch.device("meta"):
        layers = Node(fc=nn.Linear(10_000, 300), attention=nn.MultiheadAttention(1000, 1))
    return with_lora(layers, "fc", "attention")


def _tied() -> Node:
    tied = _sized(1_000_000)
    return Node(a=Node(w=tied), b=Node(c=Node(w=tied), d=Node(w=tied, v=_sized(500_000))))


def _first_argument(utility: Function, model: nn.Module, batch: Any) -> Any:
    return utility(model)


def _model_cases() -> Iterator[Case]:
    def choosy() -> Node:
        return Node(a=_TrainableOnly(on=_sized(1_000_000), off=_sized(2_000_000, False)))

    yield Case("LoRA layers", lambda _: Call(model=_lora()))
    yield Case("an override of parameters", lambda _: Call(choosy()))
    yield Case("no model", lambda _: Call(None), raises=AttributeError)
    yield spread_case(DDP, _first_argument)
    yield spread_case(FSDP2, _first_argument)
    yield from random_cases(lambda dice: Call(random_tree(dice, large=True)), call)


def _draw_modules(dice: Dice) -> Call:
    modules = list(random_tree(dice).modules())
    return Call([dice.pick(modules) for _ in range(dice.below(3))])


def _record(utility: str, summary: str, *cases: Case) -> Record:
    return Record(utility=utility, family="modules", summary=summary, cases=cases)


RECORDS = [
    _record(
        "all_frozen",
        "Whether no parameter of some modules trains",
        Case("frozen", lambda _: Call([linear(False), nn.ReLU()]), exact=returns(True)),
        Case("one trains", lambda _: Call((linear(False), linear())), exact=returns(False)),
        Case("no modules", lambda _: Call(modules=[]), exact=returns(True)),
        Case("it stops early", lambda _: Call(iter([linear(), None])), exact=returns(False)),
        Case("LoRA layers", lambda _: Call([_lora()]), exact=returns(False)),
        Case("a bare module", lambda _: Call(linear()), raises=TypeError),
        Case("None among them", lambda _: Call([None]), raises=AttributeError),
        *random_cases(_draw_modules, call),
    ),
    _record(
        "get_training_param_info",
        "Which parts of a model train",
        Case(
            "each kind of child",
            lambda _: Call(Node(on=linear(), off=linear(False), none=nn.ReLU())),
            exact=returns({"on(Linear)": "true", "off(Linear)": "false", "none(ReLU)": "true"}),
        ),
        Case(
            "a mixed module's own parameters are left out",
            lambda _: Call(Node(mixed=Node(w=weight(), fc=linear(False)))),
            exact=returns({"mixed(Node)": {"fc(Linear)": "false"}}),
        ),
        *_model_cases(),
    ),
    _record(
        "get_param_count_tree",
        "The number of parameters in each module",
        Case(
            "a tied parameter counts once",
            lambda _: Call(_tied()),
            exact=returns(
                {
                    "model (Node, 1.50M)": {
                        "a (Node, 1M)": {},
                        "b (Node, 1.50M)": {"c (Node, 1M)": {}, "d (Node, 1.50M)": {}},
                    }
                }
            ),
        ),
        Case(
            "rounding",
            lambda _: Call(
                nn.Sequential(*(Node(w=_sized(n)) for n in (0, 1, 125_000, 999_999, 7 * 10**12)))
            ),
        ),
        Case("a lazy module", lambda _: Call(nn.LazyLinear(2)), raises=ValueError),
        *_model_cases(),
    ),
]
