"""The record for GRPO's advantages."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from assay_catalog import Floats, Labels, Number, OneOf, Size, series
from assay_catalog.context import Context
from assay_catalog.description import Description
from assay_catalog.record import (
    FLOATS,
    TWO_OR_MORE,
    Bound,
    Call,
    Case,
    Record,
    Tolerance,
    Workload,
    shape_name,
)
from assay_reference.exact import advantages as exact

from .stats import counting_collectives, the_accelerator

_case = partial(Case, golden=False, original=False)
_KEYWORDS: dict[str, Any] = {
    "eps": Number(1e-8, 0.1, usual=(1e-4,), optional=True),
    "correction": OneOf([0, 1], optional=True),
    "scale": OneOf([False, True], optional=True),
}


def _by_size(context: Context, given: dict[str, Any]) -> Call:
    rewards = given.pop("rewards")
    return Call(rewards, rewards.shape[-1], **given)


_BY_SIZE = Description(
    arguments={"rewards": Floats("prompts size", offset=100), **_KEYWORDS},
    sizes={"prompts": Size(0, 1025), "size": Size(1, 1025, real=(8, 16))},
    arrange=_by_size,
    elements=20_000,
)
_BY_ID = Description(
    arguments={
        "rewards": Floats("rewards", offset=100),
        "groups": Labels("rewards", "prompts", dtypes=(torch.int64, torch.int32)),
        **_KEYWORDS,
    },
    sizes={"rewards": Size(0, 20_000), "prompts": Size(1, 257)},
    elements=20_000,
)


def _on_ranks(lengths: list[int], size: int | None, context: Context) -> Call:
    """The last rank completes the last group."""
    counts = (lengths * context.world)[: context.world]
    counts[-1] += -sum(counts) % (size or 1)
    rewards = context.normal([counts[context.rank]])
    groups = size or context.integers(rewards.shape, 4) * 10**15 - 7
    return Call(rewards, groups, accelerator=the_accelerator())


def _literal(rewards: list[Any], groups: int, context: Context, **keywords: Any) -> Call:
    return Call(torch.tensor(rewards, device=context.device), groups, **keywords)


def _cases() -> Iterator[Case]:
    single = FLOATS[1]
    yield _case("equal rewards", partial(_literal, [0.1] * 3 + [1e9] * 3, 3, eps=0), single)
    yield _case("groups of one", partial(_literal, [1.0, 2.0], 1, eps=0), single)
    yield _case("right or wrong", partial(_literal, [True, False, False, True], 4), single)
    yield _case("a group cut short", partial(_literal, [1.0] * 3, 2), single, raises=ValueError)
    for name, lengths, size in (
        ("whole groups", [8], 4),
        ("groups that span ranks", [5, 2, 0, 7], 4),
        ("one group", [0, 3, 1], 16),
        ("ids", [9, 0, 4], None),
    ):
        yield _case(
            f"{name}, on ranks", partial(_on_ranks, lengths, size), single, worlds=TWO_OR_MORE
        )
    counted = counting_collectives(_case("", partial(_on_ranks, [5, 2], 4)), None)
    yield replace(counted, dtype=single, golden=False, original=False, worlds=TWO_OR_MORE)
    yield from series.cases(_BY_SIZE)
    yield from series.cases(_BY_ID, ", by id")


def _by_hand(rewards: Tensor, groups: int) -> Tensor:
    rows = rewards.view(-1, groups)
    return ((rows - rows.mean(1, True)) / (rows.std(1, keepdim=True) + 1e-4)).view_as(rewards)


def _workloads(size: str, device: str) -> list[Workload]:
    # Large enough that a copy of the rewards counts as a large allocation.
    shape = (2048 if size == "small" else 4096, 16)

    def inputs(context: Context) -> Call:
        return Call(context.normal(shape).flatten(), shape[1])

    moved = shape[0] * shape[1] * 4
    return [Workload(shape_name(shape), inputs, FLOATS[1], reads=moved, writes=moved)]


RECORDS = [
    Record(
        utility="group_advantages",
        family="stats",
        summary="Rewards normalised within each group, as GRPO has them",
        cases=list(_cases()),
        exact=exact.group_advantages,
        bound=Bound(ulps=1, terms=8),
        tolerances={FLOATS[1]: Tolerance(1e-5, 1e-5)},
        kernels=True,
        workloads=_workloads,
        bind_original=lambda originals: _by_hand,
    )
]
