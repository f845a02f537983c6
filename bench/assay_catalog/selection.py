"""Turns what the user typed into records, cases and contenders."""

import difflib
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from assay_reference import InputError
from assay_reference.originals import FILE_OF, PINS

from .record import Case, Function, Record


def _catalog() -> Sequence[Record]:
    """ASSAY_CATALOG names another module with `RECORDS`. The harness's own tests use it."""
    return importlib.import_module(os.environ.get("ASSAY_CATALOG", "assay_catalog")).RECORDS


def _no_match(what: str, typed: str, known: Iterable[str]) -> InputError:
    names = sorted(set(known))
    nearest = [name for name in names if typed.lower() in name.lower()]
    nearest += difflib.get_close_matches(typed.lower(), names, cutoff=0.4)
    hint = ", ".join(list(dict.fromkeys(nearest))[:4])
    advice = f"the nearest: {hint}" if hint else "see `assay list`"
    return InputError(f"no {what} matches '{typed}'; {advice}")


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def records(patterns: Sequence[str]) -> list[Record]:
    """The records that utility names, family names or globs pick, in the catalog's order."""
    names = {record.utility: (record.utility, record.family) for record in _catalog()}
    chosen = set() if patterns else set(names)
    for pattern in patterns:
        found = {key for key, both in names.items() if any(_matches(n, pattern) for n in both)}
        if not found:
            raise _no_match("utility or family", pattern, (n for b in names.values() for n in b))
        chosen |= found
    return [record for record in _catalog() if record.utility in chosen]


def cases(
    chosen: Sequence[Record], patterns: Sequence[str], size: str, device: str, model: str
) -> list[tuple[Record, Case]]:
    """The cases and workloads of these records whose names or keys match."""
    found = [
        (record, case)
        for record in chosen
        for case in (
            *record.cases,
            *record.workloads(size, device),
            *(record.on_model(model) if model else ()),
        )
    ]

    def picks(pattern: str, case: Case) -> bool:
        return _matches(case.name, pattern) or _matches(case.key, pattern)

    for pattern in patterns:
        if not any(picks(pattern, case) for _, case in found):
            raise _no_match("case", pattern, (case.name for _, case in found))
    return [pair for pair in found if not patterns or any(picks(p, pair[1]) for p in patterns)]


def describe(record: Record) -> dict[str, object]:
    """A record as `assay list` shows it."""
    pin = PINS.get(FILE_OF.get(record.utility, ""))
    divergences = (case.divergence.reason for case in record.cases if case.divergence)
    return {
        "utility": record.utility,
        "family": record.family,
        "summary": record.summary,
        "origin": pin and {key: pin[key] for key in ("repository", "path", "commit", "licence")},
        "cases": [case.key for case in record.cases],
        "additions": sorted({keyword for case in record.cases for keyword in case.additions}),
        "divergences": list(dict.fromkeys(divergences)),
        "bound": record.bound._asdict(),
    }


def candidate(option: str, chosen: Sequence[Record]) -> tuple[str, str, Function]:
    """The utility, contender name and function of `--candidate UTILITY=FILE.py:FUNCTION`."""
    utility, _, target = option.partition("=")
    file, _, name = target.rpartition(":")
    if not (file.endswith(".py") and name):
        raise InputError(f"--candidate needs UTILITY=FILE.py:FUNCTION, but got '{option}'")
    if utility not in (utilities := [record.utility for record in chosen]):
        raise _no_match("selected utility", utility, utilities)
    path = Path(file)
    spec = importlib.util.spec_from_file_location(f"assay_candidate_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.absolute().parent))
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot load {file}: {type(error).__name__}: {error}") from None
    if not callable(function := getattr(module, name, None)):
        raise _no_match(f"function in {file}", name, vars(module))
    return utility, f"candidate:{path.name}:{name}", function


def lacks(function: Function, keywords: Sequence[str]) -> list[str]:
    """Those of the keywords that the function does not take."""
    if not keywords:
        return []
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return []
    return [keyword for keyword in keywords if keyword not in parameters]
