"""Shorthand that the family's records share."""

from collections.abc import Callable
from typing import Any

from assay_catalog.context import Context
from assay_catalog.record import Call, Case, Function, Record

SEEDS = range(4)


def given(*args: Any, **kwargs: Any) -> Callable[[Context], Call]:
    return lambda context: Call(*args, **kwargs)


def draws(context: Context, rows: int, *limits: int) -> list[tuple[int, ...]]:
    """Rows of one integer below each limit, the same on every rank."""
    columns = [context.integers([rows], limit, shared=True).tolist() for limit in limits]
    return list(zip(*columns, strict=True))


def outcome(function: Function, *args: Any, **kwargs: Any) -> object:
    """The result, or the name of the exception."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return type(error).__name__


def each(utility: Function, rows: list[tuple[Any, ...]]) -> list[str]:
    """The outcome for each row of arguments, as text, which keeps a golden short."""
    return [repr(outcome(utility, *row)) for row in rows]


def record(utility: str, summary: str, *cases: Case, exact: Function | None = None) -> Record:
    return Record(utility=utility, family="training", summary=summary, cases=cases, exact=exact)
