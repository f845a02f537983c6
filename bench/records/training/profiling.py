"""Records for the helpers that log how long a part of a step takes."""

import inspect
import sys
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from assay_catalog.context import Context
from assay_catalog.record import ANY_WORLD, Call, Case, Divergence, Function, returns

from .cases import draws, given, outcome, record
from .hosts import lacks_wandb, offline_run, real_trainer

_TRACKERS = ("wandb", "swanlab")
_KEY = "profiling/Time taken: {}.{}"
_NAP = 0.002

# `profile(utility, trainer, name, body)` runs the body under one of the two utilities.
Profile = Callable[[Function, Any, str, Callable[[], object]], object]


def _in_block(context: Function, trainer: Any, name: str, body: Callable[[], object]) -> object:
    with context(trainer=trainer, name=name):
        return body()


def _in_method(decorator: Function, trainer: Any, name: str, body: Callable[[], object]) -> object:
    def method(self: object) -> object:
        return body()

    method.__name__ = name
    return decorator(func=method)(trainer)


def _nap() -> str:
    time.sleep(_NAP)
    return "done"


@contextmanager
def _holding(names: MutableMapping[str, Any], name: str, value: object) -> Iterator[None]:
    """Sets one entry for a while, or with `...` removes it."""

    def put(value: object) -> None:
        names.pop(name, None)
        if value is not ...:
            names[name] = value

    before = names.get(name, ...)
    put(value)
    try:
        yield
    finally:
        put(before)


@contextmanager
def _installed(utility: Function, name: str, package: object) -> Iterator[None]:
    """As if this package, or with None no such package, had been installed from the start."""
    imported = getattr(inspect.unwrap(utility), "__globals__", {})
    with _holding(sys.modules, name, package), _holding(imported, name, package or ...):
        yield


@contextmanager
def _stand_ins(
    utility: Function, running: object = True, old: bool = False
) -> Iterator[list[object]]:
    """Yields what is logged: the tracker, the key, and whether the time is that of a nap.

    swanlab acts as 0.10 does. An `old` one has no `has_run`, and its `get_run` may give None.
    """
    logged: list[object] = []
    run, start = object() if running else None, time.perf_counter()

    def tracker(name: str, **members: object) -> SimpleNamespace:
        def log(metrics: dict[str, float]) -> None:
            [(key, seconds)] = metrics.items()
            logged.append([name, key, _NAP <= seconds <= time.perf_counter() - start])

        return SimpleNamespace(log=log, **members)

    def get_run() -> object:
        if run is None and not old:
            raise RuntimeError
        return run

    swanlab = tracker("swanlab", get_run=get_run)
    if not old:
        swanlab.has_run = lambda: run is not None
    with ExitStack() as stack:
        stack.enter_context(_installed(utility, "wandb", tracker("wandb", run=run)))
        stack.enter_context(_installed(utility, "swanlab", swanlab))
        yield logged


class _StandIn:
    def __init__(self, *report_to: str, main: object = True) -> None:
        self.args = SimpleNamespace(report_to=list(report_to))
        self.accelerator = SimpleNamespace(is_main_process=main)


def _entry(tracker: str, name: str = "step", owner: str = "_StandIn") -> list[object]:
    return [tracker, _KEY.format(owner, name), True]


# A warning comes once a process, so it may have come in an earlier case.
_warned_of: set[str] = set()


def _shared_cases(profile: Profile) -> Iterator[Case]:
    def logs(
        utility: Function,
        *report_to: str,
        running: object = True,
        main: object = True,
        old: bool = False,
    ) -> list[object]:
        with _stand_ins(utility, running, old) as logged:
            return [profile(utility, _StandIn(*report_to, main=main), "step", _nap), *logged]

    def fails(utility: Function, error: type[Exception]) -> list[object]:
        def body() -> None:
            raise error

        with _stand_ins(utility) as logged:
            return [outcome(profile, utility, _StandIn(*_TRACKERS), "step", body), *logged]

    def random_logs(utility: Function, rows: list[tuple[int, ...]]) -> list[str]:
        names = (*_TRACKERS, "tensorboard")
        return [
            repr(logs(utility, names[a], names[b], running=running, main=main, old=True))
            for a, b, running, main in rows
        ]

    def absent(utility: Function, missing: str) -> list[object]:
        with _stand_ins(utility) as logged, _installed(utility, missing, None):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                ended = [profile(utility, _StandIn(*_TRACKERS), "step", _nap) for _ in range(2)]
            count = sum(missing in str(warning.message) for warning in caught)
            if count:
                _warned_of.add(missing)
            return [missing in _warned_of and count <= 1, *ended, *logged]

    def on_ranks(utility: Function, folder: Path, rank: int, empty: Tensor) -> list[object]:
        with real_trainer(folder, empty.device.type) as trainer, _stand_ins(utility) as logged:
            trainer.args.report_to = ["wandb"]
            return [profile(utility, trainer, "step", _nap), *logged]

    def offline(utility: Function, folder: Path) -> list[object]:
        run, name = offline_run(folder), uuid.uuid4().hex
        with real_trainer(folder) as trainer:
            trainer.args.report_to = ["wandb"]
            ended = profile(utility, trainer, name, _nap)
        return [ended, run.summary[_KEY.format("Trainer", name)] >= _NAP]

    def place(context: Context) -> Call:
        # An empty tensor carries the device, whose name would make the inputs differ on a GPU.
        return Call(context.folder("trainers"), context.rank, context.normal([0]))

    def case(name: str, inputs: Callable[[Context], Call], *right: object, **fields: Any) -> Case:
        fields = {"drive": logs, "exact": returns(list(right)), **fields}
        return Case(f"{name}, with stand-in trackers", inputs, **fields)

    yield case("both", given(*_TRACKERS), "done", *map(_entry, _TRACKERS))
    yield case("neither", given("tensorboard"), "done")
    yield case("no run, an old swanlab", given(*_TRACKERS, running=False, old=True), "done")
    yield case(
        "no run",
        given(*_TRACKERS, running=False),
        "done",
        divergence=Divergence("the original raises where swanlab 0.10 has no run"),
    )
    yield case("another process", given(*_TRACKERS, main=False), "done")
    for error in (KeyError, StopIteration):
        yield case(
            f"a body that raises {error.__name__}", given(error), error.__name__, drive=fails
        )
    yield case(
        "random",
        lambda context: Call(draws(context, 12, 3, 3, 4, 4)),
        drive=random_logs,
        exact=None,
    )
    for missing, other in (_TRACKERS, _TRACKERS[::-1]):
        yield case(
            f"{missing} is absent",
            given(missing),
            *(True, "done", "done", _entry(other), _entry(other)),
            drive=absent,
            divergence=Divergence("the original raises NameError, where a warning is enough"),
        )
    yield case(
        "a Trainer on ranks",
        place,
        drive=on_ranks,
        exact=lambda _, rank, empty: ["done", *[_entry("wandb", owner="Trainer")] * (rank == 0)],
        worlds=ANY_WORLD,
    )
    yield Case(
        "a Trainer and wandb, offline",
        lambda context: Call(context.folder("wandb")),
        drive=offline,
        exact=returns(["done", True]),
        needs=lacks_wandb,
    )


def _as_decorator(context: Function) -> list[object]:
    with _stand_ins(context) as logged:
        nap = context(_StandIn("wandb"), "step")(_nap)
        return [nap(), nap(), *logged]


def _nested(context: Function) -> list[object]:
    trainer = _StandIn("wandb")
    with _stand_ins(context) as logged, context(trainer, "outer"), context(trainer, 7) as value:
        _nap()
    return [value, *logged]


def _as_method(decorator: Function) -> list[object]:
    class Base(_StandIn):
        @decorator
        def step(self, batch: int, *, scale: int = 2) -> int:
            """One step."""
            _nap()
            return batch * scale

    class Derived(Base):
        pass

    trainer = Derived("wandb")
    with _stand_ins(decorator) as logged:
        return [
            [trainer.step(1), trainer.step(batch=1, scale=3), Base.step(self=trainer, batch=2)],
            [outcome(Base.step), outcome(trainer.step, 1, self=trainer)],
            [trainer.step.__name__, trainer.step.__doc__, trainer.step.__self__ is trainer],
            [list(inspect.signature(step).parameters) for step in (Base.step, trainer.step)],
            *logged,
        ]


_AS_METHOD = [
    [2, 3, 4],
    ["TypeError", "TypeError"],
    ["step", "One step.", True],
    [["self", "batch", "scale"], ["batch", "scale"]],
    *[_entry("wandb", owner="Derived")] * 3,
]

RECORDS = [
    record(
        "patch_profiling_context",
        "Logs how long a block takes",
        *_shared_cases(_in_block),
        Case(
            "a decorator, with stand-in trackers",
            given(),
            drive=_as_decorator,
            exact=returns(["done", "done", _entry("wandb"), _entry("wandb")]),
        ),
        Case(
            "nested, with stand-in trackers",
            given(),
            drive=_nested,
            exact=returns([None, _entry("wandb", "7"), _entry("wandb", "outer")]),
        ),
    ),
    record(
        "patch_profiling_decorator",
        "Logs how long a method takes",
        *_shared_cases(_in_method),
        Case(
            "a method, with stand-in trackers", given(), drive=_as_method, exact=returns(_AS_METHOD)
        ),
    ),
]
