"""Turns what the user typed into records and cases."""

import difflib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from assay_catalog.record import Case, Record
from assay_catalog.series import Series
from assay_reference import InputError
from assay_reference.originals import FILE_OF, PINS

from . import catalog, custom, other_checkout
from .candidates.saved import Saved


def no_match(
    what: str, typed: str, known: Iterable[str], advice: str = "see `assay list`"
) -> InputError:
    names = sorted(set(known))
    nearest = [name for name in names if typed.lower() in name.lower()]
    nearest += difflib.get_close_matches(typed.lower(), names, cutoff=0.4)
    hint = ", ".join(list(dict.fromkeys(nearest))[:4])
    advice = f"the nearest: {hint}" if hint else advice
    return InputError(f"no {what} matches '{typed}'; {advice}")


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def records(patterns: Sequence[str]) -> list[Record]:
    """The records that utility names, family names or globs pick, in the catalog's order."""
    names = {record.utility: (record.utility, record.family) for record in catalog.records()}
    chosen = set() if patterns else set(names)
    for pattern in patterns:
        found = {key for key, both in names.items() if any(_matches(n, pattern) for n in both)}
        if not found and not other_checkout.is_used():
            raise no_match("utility or family", pattern, (n for b in names.values() for n in b))
        chosen |= found
    return [record for record in catalog.records() if record.utility in chosen]


def require_selected(utility: str, chosen: Sequence[Record]) -> None:
    if utility not in (utilities := [record.utility for record in chosen]):
        raise no_match("selected utility", utility, utilities)


def cases(
    chosen: Sequence[Record],
    patterns: Sequence[str],
    size: str,
    device: str,
    model: str,
    *,
    shapes: Sequence[str] = (),
    dtypes: Sequence[str] = (),
    inputs: str = "",
    replay: Sequence[str] = (),
) -> list[tuple[Record, Case]]:
    """The cases and workloads of these records whose names or keys match, or those replayed."""
    files = {path: Saved.read(path) for path in replay}
    for saved in files.values():
        require_selected(saved.utility, chosen)
    if utilities := {saved.utility for saved in files.values()}:
        chosen = [record for record in chosen if record.utility in utilities]
    # Utilities that take no shapes keep their workloads. If none takes them, `custom` says why.
    takers = [record for record in chosen if record.custom] or chosen
    customised = {record.utility for record in takers if shapes or dtypes or inputs}

    def workloads(record: Record) -> Sequence[Case]:
        if record.utility in customised:
            return custom.workloads(record, list(shapes), list(dtypes), inputs, size, device)
        return record.workloads(size, device)

    found = [
        (record, case)
        for record in chosen
        for case in (*record.cases, *workloads(record), *(record.on_model(model) if model else ()))
    ]
    if files:
        return list(_replayed(files, found))

    def picks(pattern: str, case: Case) -> bool:
        return _matches(case.name, pattern) or _matches(case.key, pattern)

    for pattern in patterns:
        if not any(picks(pattern, case) for _, case in found) and not other_checkout.is_used():
            raise no_match(
                "case", pattern, (case.name for _, case in found), "see `assay list --json`"
            )
    return [pair for pair in found if not patterns or any(picks(p, pair[1]) for p in patterns)]


def _replayed(
    files: Mapping[str, Saved], known: Sequence[tuple[Record, Case]]
) -> Iterator[tuple[Record, Case]]:
    uses: Counter[tuple[str, str]] = Counter()
    for path, saved in files.items():
        for record, case in known:
            key = record.retired.get(saved.case) or saved.case
            if (record.utility, case.key, case.worlds) == (saved.utility, key, None):
                break
        else:
            raise InputError(
                f"--replay {path} is from the case '{saved.case}', which {saved.utility} does not "
                "have here; give the other options of the run that saved it"
            )
        replayed = saved.as_case(record, _part(case, saved, path))
        uses[record.utility, replayed.key] += 1
        use = uses[record.utility, replayed.key]
        yield record, replace(replayed, name=f"{replayed.name} {use}") if use > 1 else replayed


def _part(case: Case, saved: Saved, path: str) -> Case:
    if not isinstance(case, Series):
        return case
    try:
        return case.part(json.loads(saved.choices))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InputError(
            f"cannot replay {path}: its choices do not fit the case: {error!r}"
        ) from None


def retired(chosen: Sequence[Record]) -> list[str]:
    return [f"{record.utility}/{key}" for record in chosen for key in record.retired]


def dropped(
    theirs: Sequence[tuple[Record, Case]],
    names: Sequence[str],
    patterns: Sequence[str],
    size: str,
    device: str,
) -> list[tuple[Record, Case]]:
    """Of another catalog's workloads, those that the names and patterns pick and this one lacks."""
    ours = {(r.utility, each.key) for r in catalog.records() for each in r.workloads(size, device)}

    def picked(some: Sequence[str], *known: str) -> bool:
        return not some or any(_matches(name, pattern) for name in known for pattern in some)

    return [
        (record, case)
        for record, case in theirs
        if (record.utility, case.key) not in ours
        and picked(names, record.utility, record.family)
        and picked(patterns, case.name, case.key)
    ]


def describe(record: Record) -> dict[str, object]:
    """A record as `assay list` shows it."""
    pin = None if record.reference else PINS.get(FILE_OF.get(record.utility, ""))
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
