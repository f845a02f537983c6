"""Records for the helpers that take and return plain values."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from assay_catalog.context import Context
from assay_catalog.record import ANY_WORLD, Call, Case, Divergence, returns

from .cases import SEEDS, draws, each, given, record


def _combine(*numbers: Any, scale: int = 1) -> tuple[Any, Any]:
    return sum(numbers) * scale, len(numbers)


def _random_lists(context: Context) -> Call:
    [(lists, length, scale)] = draws(context, 1, 4, 6, 9)
    columns = context.integers([lists + 1, length + 1], 100).tolist()
    return Call(_combine, *columns, scale=scale)


def _multi_apply_cases() -> Iterator[Case]:
    def case(name: str, right: object, *args: Any, **kwargs: Any) -> Case:
        return Case(name, given(*args, **kwargs), exact=returns(right))

    yield case("two outputs", ([3, 2], [1, 2]), divmod, [7, 8], [2, 3])
    yield case("keywords", ([8, 12], [2, 2]), _combine, [1, 2], [3, 4], scale=2)
    dropped = Divergence("the original drops what the shortest list or result lacks")
    for name, args in (("lists", (divmod, [7, 8, 9], [2])), ("results", (list, ["ab", "c"]))):
        yield Case(f"unequal {name}", given(*args), raises=ValueError, divergence=dropped)
    yield case("empty lists", (), divmod, [], [])
    yield Case(
        "an endless iterator",
        lambda context: Call(divmod, range(5, 7), itertools.repeat(2)),
        exact=returns(([2, 3], [1, 0])),
    )
    yield Case(
        "tensors",
        lambda context: Call(torch.aminmax, [context.normal([5]), context.normal([3])]),
        exact=lambda _, tensors: ([x.min() for x in tensors], [x.max() for x in tensors]),
    )
    yield Case("no lists", given(func=divmod), raises=TypeError)
    yield Case("func twice", given(divmod, [1], func=divmod), raises=TypeError)
    yield Case("a single output", given(abs, [1]), raises=TypeError)
    yield Case("a function that raises", given(divmod, [1], [0]), raises=ZeroDivisionError)
    for seed in SEEDS:
        yield Case(f"random {seed}", _random_lists)


def _dealt(num_reqs: int, num_workers: int) -> list[list[int]]:
    return [list(range(first, num_reqs, num_workers)) for first in range(num_workers)]


def _round_robin_cases() -> Iterator[Case]:
    yield Case("uneven", given(7, 3))
    yield Case("idle workers", given(num_reqs=2, num_workers=4))
    yield Case("no requests", given(0, 2))
    yield Case("negative requests", given(-1, 2))
    yield Case("a count in a tensor", lambda context: Call(torch.tensor(5), 2))
    yield Case("a float", given(4.0, 2), raises=TypeError)
    for name, sizes, reason in (
        ("no workers", (3, 0), "the original divides by zero"),
        ("negative workers", (3, -1), "the original raises IndexError"),
        ("no workers and no requests", (0, 0), "the original accepts no workers while it is idle"),
    ):
        yield Case(name, given(*sizes), raises=ValueError, divergence=Divergence(reason))
    yield Case(
        "random",
        lambda context: Call([(n, workers + 1) for n, workers in draws(context, 24, 30, 9)]),
        drive=each,
        exact=lambda rows: each(_dealt, rows),
    )


def _misspelt(context: Context) -> Call:
    """Each name with one character dropped, or whole where the position is past its end."""
    names = ("bfloat16", "float16", "float32", "float64")
    rows = draws(context, 32, len(names), 12)
    return Call([(names[name][:at] + names[name][at + 1 :],) for name, at in rows])


def _dtype_cases() -> Iterator[Case]:
    for name in ("bfloat16", "float16", "float32"):
        yield Case(name, given(dtype_str=name), exact=returns(getattr(torch, name)))
    for name, value in {
        "another dtype": "float64",
        "capitals": "Float32",
        "not UTF-8": "float\udcff",
        "bytes": b"float32",
        "a dtype itself": torch.float32,
        "None": None,
    }.items():
        yield Case(name, given(value), raises=ValueError)
    yield Case("random", _misspelt, drive=each)


def _accumulation_cases() -> Iterator[Case]:
    def case(name: str, per_rank: float, bs: int, **expected: Any) -> Case:
        return Case(
            name,
            lambda context: Call(global_bs=per_rank * context.world, bs=bs),
            worlds=ANY_WORLD,
            **expected,
        )

    def refused(reason: str) -> dict[str, Any]:
        return {"raises": ValueError, "divergence": Divergence(reason)}

    def random_sizes(context: Context) -> Call:
        return Call([(4 * total + 4, bs + 1) for total, bs in draws(context, 48, 60, 6)])

    yield case("six steps", 24, 4, exact=returns(6))
    yield case("a float", 24.0, 4, exact=returns(6.0))
    yield case("beyond 64 bits", 2**70, 2, exact=returns(2**69))
    yield case("not a multiple", 10, 4, raises=AssertionError)
    yield case("a float that is not a multiple", 10.0, 4, raises=AssertionError)
    yield case("less than one step", 2, 4, raises=AssertionError)
    yield case("a batch of 0", 8, 0, **refused("the original divides by zero"))
    yield case("a global batch of 0", 0, 4, **refused("the original returns 0 steps"))
    yield case("a negative batch", 8, -4, **refused("the original returns negative steps"))
    yield case("a negative float", -8.0, 4, **refused("the original returns negative steps"))
    yield case("both negative", -8, -4, **refused("the original lets the signs cancel"))
    yield Case(
        "a multiple of one rank's batch", given(4, 4), worlds=ANY_WORLD[1:], raises=AssertionError
    )
    yield Case("text", given("8", 4), worlds=ANY_WORLD, raises=TypeError)
    yield Case("random", random_sizes, drive=each, worlds=ANY_WORLD)
    yield Case(
        "no process group",
        given(32, 4),
        exact=returns(8),
        divergence=Divergence("the original raises without a process group"),
    )


RECORDS = [
    record("multi_apply", "Maps a function, and groups its outputs", *_multi_apply_cases()),
    record("round_robin", "Deals requests out to workers", *_round_robin_cases(), exact=_dealt),
    record("dtype_from_string", "The dtype with a name", *_dtype_cases()),
    record(
        "compute_grad_accum_to_match_global_bs",
        "The accumulation steps that make a global batch",
        *_accumulation_cases(),
    ),
]
