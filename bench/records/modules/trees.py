"""The module trees that the cases are built from, and what can be observed of one."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from assay_catalog.context import Context
from assay_catalog.layouts import Layout
from assay_catalog.record import ANY_WORLD, Call, Case, Function

T = TypeVar("T")


class Node(nn.Module):
    """Registers each keyword as what it is. None is an absent child, and a tensor is a buffer."""

    def __init__(self, **members: Any) -> None:
        super().__init__()
        for name, member in members.items():
            if member is None:
                self.add_module(name, None)
            elif type(member) is torch.Tensor:
                self.register_buffer(name, member)
            else:
                setattr(self, name, member)


def weight(value: float = 1.0, trains: bool = True) -> nn.Parameter:
    return nn.Parameter(torch.full((2,), float(value)), trains)


def linear(trains: bool = True) -> nn.Module:
    return nn.Linear(2, 2).requires_grad_(trains)


def network(context: Context) -> nn.Sequential:
    """The same on every rank, and its second layer is frozen."""
    layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False), nn.Dropout(0))
    with torch.no_grad():
        for parameter in layers.to(context.device).parameters():
            parameter.copy_(context.integers(parameter.shape, 5, shared=True))
    return layers


def with_lora(model: nn.Module, *targets: str, **options: Any) -> Any:
    """The same model, in which only the new adapters train."""
    from peft import LoraConfig, inject_adapter_in_model

    return inject_adapter_in_model(LoraConfig(r=1, target_modules=list(targets), **options), model)


def spread_case(layout: Layout, drive: Function, **options: Any) -> Case:
    """Its arguments are `network` in this layout, and a batch for it."""

    def inputs(context: Context) -> Call:
        batch = torch.full((1, 4), context.rank + 1.0, device=context.device)
        return Call(layout.apply(network(context), context), batch)

    name = options.pop("name", f"under {layout.name}")
    return Case(name, inputs, drive=drive, worlds=ANY_WORLD, mesh=layout.mesh, **options)


def flags(model: nn.Module) -> list[bool]:
    return [parameter.requires_grad for parameter in model.parameters()]


def modes(model: nn.Module) -> list[bool]:
    return [module.training for module in model.modules()]


def attempt(function: Function, *args: Any, **kwargs: Any) -> object:
    """The result or the exception's type, for cases that go on to look at what is left."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return f"raises {type(error).__name__}"


class Dice:
    """Choices that are the same on every platform."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.rolls: list[int] = []

    def below(self, limit: int) -> int:
        self.rolls = self.rolls or self.context.integers([512], 1 << 30).tolist()
        return self.rolls.pop() % limit

    def chance(self, percent: int) -> bool:
        return self.below(100) < percent

    def pick(self, options: Sequence[T]) -> T:
        return options[self.below(len(options))]


def random_tree(dice: Dice, *, ties: bool = True, gaps: bool = True, large: bool = False) -> Node:
    """`ties` reuses parameters and modules, and `gaps` adds None and modules without parameters.

    `large` gives it millions of parameters, on the meta device.
    """
    parameters: list[nn.Parameter] = []
    modules: list[Node] = []

    def parameter(trains: bool) -> nn.Parameter:
        if ties and parameters and dice.chance(20):
            return dice.pick(parameters)
        size = dice.pick([5_000, 500_000, 1_000_000, dice.below(3_000_000)])
        data = torch.empty(size, device="meta") if large else torch.tensor([float(size)])
        parameters.append(nn.Parameter(data, trains))
        return parameters[-1]

    def grow(levels: int, share_training: int) -> Node:
        members: dict[str, Any] = {}
        for index in range(dice.below(3) if gaps else 1 + dice.below(2)):
            members[f"w{index}"] = parameter(dice.chance(share_training))
        if dice.chance(30):
            members["steps"] = torch.tensor([dice.below(100)])
        for name in "abc"[: levels and 1 + dice.below(3)]:
            if gaps and dice.chance(10):
                members[name] = None
            elif ties and modules and dice.chance(15):
                members[name] = dice.pick(modules)
            else:
                members[name] = grow(dice.below(levels), dice.pick([0, 100, share_training]))
        modules.append(Node(**members))
        if gaps and dice.chance(20):
            modules[-1].register_parameter("absent", None)
        return modules[-1]

    return grow(4, 50)


def other_values(model: Node) -> Node:
    twin = copy.deepcopy(model)
    for tensor in (*twin.parameters(), *twin.buffers()):
        tensor.detach().fill_(-1)
    return twin


def random_cases(draw: Callable[[Dice], Call], drive: Function) -> Iterator[Case]:
    """Each drives the utility on several drawn calls. The original is their only oracle."""

    def inputs(context: Context) -> Call:
        dice = Dice(context)
        return Call([draw(dice) for _ in range(8)])

    def drive_each(utility: Function, calls: list[Call]) -> list[str]:
        return [repr(drive(utility, *call.args, **call.kwargs)) for call in calls]

    for seed in range(4):
        yield Case(f"random trees {seed}", inputs, drive=drive_each)
