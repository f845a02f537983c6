"""Records for the helpers that act on the process: its garbage collector and its output."""

import gc
import io
import itertools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any
from unittest import mock

from assay_catalog.context import Context
from assay_catalog.record import ANY_WORLD, Call, Case, Function, returns

from .cases import SEEDS, draws, given, outcome, record


def _switch(on: object) -> None:
    (gc.enable if on else gc.disable)()


@contextmanager
def _collector(on: bool) -> Iterator[None]:
    before = gc.isenabled()
    _switch(on)
    try:
        yield
    finally:
        _switch(before)


def _block(gc_context: Function, before: bool, fails: bool, **keywords: Any) -> list[object]:
    """The block flips the collector itself, which must not outlast it either."""
    seen: list[object] = []

    def block() -> None:
        with gc_context(**keywords) as value:
            seen.extend([value, gc.isenabled()])
            _switch(not before)
            if fails:
                raise KeyError

    with _collector(before):
        ended = outcome(block)
        return [*seen, ended, gc.isenabled()]


def _block_result(before: bool, fails: bool, enable: object = False) -> list[object]:
    return [None, bool(enable), "KeyError" if fails else None, before]


def _decorated(gc_context: Function) -> list[object]:
    @gc_context()
    def step(depth: int) -> bool:
        return step(depth - 1) if depth else gc.isenabled()

    with _collector(True):
        return [step.__name__, step(0), step(2), gc.isenabled()]


def _entered_later(gc_context: Function) -> list[bool]:
    with _collector(True):
        manager = gc_context()
        made = gc.isenabled()
        gc.disable()
        with manager:
            pass
        return [made, gc.isenabled()]


def _nested(gc_context: Function, flags: list[int]) -> list[bool]:
    seen: list[bool] = []
    with _collector(True), ExitStack() as stack:
        for flag in flags:
            stack.callback(lambda: seen.append(gc.isenabled()))
            stack.enter_context(gc_context(flag))
            seen.append(gc.isenabled())
    return seen


def _gc_cases() -> Iterator[Case]:
    for before, enable, fails in itertools.product((True, False), repeat=3):
        name = f"from {before} to {enable}" + ", raising" * fails
        yield Case(name, given(before, fails, enable=enable), drive=_block, exact=_block_result)
    yield Case("off by default", given(True, False), drive=_block, exact=_block_result)
    yield Case(
        "a decorator", given(), drive=_decorated, exact=returns(["step", False, False, True])
    )
    yield Case("entered later", given(), drive=_entered_later, exact=returns([True, False]))
    yield Case(
        "random nesting",
        lambda context: Call(context.integers([16], 3).tolist()),
        drive=_nested,
        exact=lambda flags: [bool(flag) for flag in [*flags, *flags[-2::-1], True]],
    )


def _printed(printer: Function, *args: Any, **kwargs: Any) -> list[object]:
    with redirect_stdout(io.StringIO()) as output:
        return [printer(*args, **kwargs), output.getvalue()]


@contextmanager
def _launched(rank: object, world: object) -> Iterator[None]:
    with mock.patch.dict(os.environ):
        for name, value in (("RANK", rank), ("WORLD_SIZE", world)):
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = str(value)
        yield


def _printed_as(printer: Function, rank: object, world: object, *args: Any, **kwargs: Any) -> Any:
    with _launched(rank, world):
        return _printed(printer, *args, **kwargs)


def _printed_to_file(printer: Function) -> list[object]:
    file = io.StringIO()
    return [*_printed_as(printer, 0, 2, "a", file=file, flush=True), file.getvalue()]


def _random_line(context: Context) -> Call:
    [(rank, world, separator, words)] = draws(context, 1, 2, 4, 3, 4)
    return Call(rank, world + 1, *draws(context, words, 100), sep=(None, "", ", ")[separator])


def _print_cases(every_rank: bool) -> Iterator[Case]:
    def case(name: str, right: str, *args: Any, **kwargs: Any) -> Case:
        return Case(name, given(*args, **kwargs), drive=_printed_as, exact=returns([None, right]))

    def line(rank: int, world: int) -> list[object]:
        lead = f"[dist-{rank}-of-{world}] " * (world > 1)
        return [None, f"{lead}loss\n" * (every_rank or rank == 0)]

    yield case("no launcher", "a 1\n", None, None, "a", 1)
    yield case("no arguments", "\n", None, None)
    yield case("a world of one", "a\n", 3, 1, "a")
    yield case("rank 0", "[dist-0-of-8]|a|\udcff.", 0, 8, "a", "\udcff", sep="|", end=".")
    yield case("another rank", "[dist-5-of-8] a\n" * every_rank, " 05", 8, "a")
    yield Case(
        "to a file", given(), drive=_printed_to_file, exact=returns([None, "", "[dist-0-of-2] a\n"])
    )
    yield Case("a rank that is no number", given("", 2), drive=_printed_as, raises=ValueError)
    yield Case("an unknown keyword", given(0, 2, colour=1), drive=_printed_as, raises=TypeError)
    yield Case(
        "under the launcher",
        lambda context: Call(context.rank, context.world),
        drive=lambda printer, rank, world: _printed(printer, "loss"),
        exact=line,
        worlds=ANY_WORLD,
    )
    for seed in SEEDS:
        yield Case(f"random {seed}", _random_line, drive=_printed_as)


RECORDS = [
    record("gc_context", "Switches the garbage collector for a block", *_gc_cases()),
    record("rprint", "Prints, led by the rank", *_print_cases(every_rank=True)),
    record("mprint", "Prints on rank 0", *_print_cases(every_rank=False)),
]
