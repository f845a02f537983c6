"""Prints a Markdown table of docs/results.md or of the README from reports."""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

Row = dict[str, Any]
MIB = 2**20


class Report:
    def __init__(self, path: Path) -> None:
        report = json.loads(path.read_text(encoding="utf-8-sig"))
        self.checks: dict[str, Row] = {row["id"]: row for row in report["checks"]}
        self.measurements: dict[str, Row] = {row["id"]: row for row in report["measurements"]}

    def seconds(self, row: Row, contender: str) -> float | None:
        """The time of `contender` on the workload of `row`, if it was timed."""
        found = self.measurements.get(row["id"].removesuffix(row["contender"]) + contender)
        return fmean(found["seconds"]) if found else None

    def over_tuned(self, row: Row, contender: str) -> float | None:
        theirs, ours = self.seconds(row, contender), self.seconds(row, "tuned")
        return theirs / ours if theirs and ours else None


def workload(row: Row) -> str:
    ranks = f"{row['ranks']} ranks" if row["ranks"] > 1 else None
    return ", ".join(filter(None, (row["case"], row["dtype"], ranks)))


def is_peer(row: Row) -> bool:
    return row["contender"] == "compiled" or row["contender"].startswith("peer:")


def times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.{2 if ratio < 10 else 1}f}x"


def fastest_peer(report: Report, row: Row) -> list[str]:
    """The fastest that was right, and its time over assay's."""
    ratios = [
        (ratio, check["contender"].removeprefix("peer:"))
        for check in report.checks.values()
        if is_peer(check)
        and check["status"] in ("pass", "diverges")
        and check["id"].removesuffix(check["contender"]) == row["id"].removesuffix("tuned")
        and (ratio := report.over_tuned(row, check["contender"]))
    ]
    if not ratios:
        return ["", ""]
    ratio, name = min(ratios)
    return [name, f"**{times(ratio)}**" if ratio < 1 else times(ratio)]


def speed(reports: list[Report]) -> Iterator[list[str]]:
    yield [
        "workload",
        "ms",
        "speed-up",
        "of floor",
        "MiB",
        "error",
        "fastest right peer",
        "its time",
    ]
    for report in reports:
        for row in report.measurements.values():
            if row["contender"] != "tuned":
                continue
            seconds, error = fmean(row["seconds"]), report.checks[row["id"]]["max_error"]
            yield [
                f"`{row['utility']}` {workload(row)}",
                f"{seconds * 1e3:,.{2 if seconds < 0.1 else 0}f}",
                times(report.over_tuned(row, "original")),
                times(seconds / row["floor_seconds"] if row["floor_seconds"] else None),
                f"{max(row['peak_bytes'] - row['output_bytes'], 0) / MIB:.2f}",
                "" if error is None else f"{error:.1g}",
                *fastest_peer(report, row),
            ]


def headline(reports: list[Report]) -> Iterator[list[str]]:
    """Each utility's first row."""
    first: dict[str, list[str]] = {}
    for row in speed(reports):
        first.setdefault(row[0].split()[0], row)
    for row in first.values():
        yield [row[0], *row[2:4], *row[6:]]


def standing(entries: list[tuple[Report, Row]]) -> list[str]:
    """How one peer did at one utility, from each of its checks."""
    ran = [(report, check) for report, check in entries if check["status"] != "skipped"]
    if not ran:
        return ["0", "", "", f"never run: {entries[0][1]['reason']}"]
    ratios = sorted(
        (ratio, workload(check))
        for report, check in ran
        if (ratio := report.over_tuned(check, check["contender"]))
    )
    wrong = sum(
        check["status"] != "pass" and check["id"] not in report.measurements
        for report, check in ran
    )
    span = dict.fromkeys(times(ratio) for ratio, _ in ratios[:1] + ratios[-1:])
    losses = [f"{name} ({times(ratio)})" for ratio, name in ratios if ratio < 1]
    return [str(len(ratios)), str(wrong), " to ".join(span), "; ".join(losses)]


def peers(reports: list[Report]) -> Iterator[list[str]]:
    yield ["utility", "peer", "timed", "wrong", "its time over assay's", "assay is slower on"]
    entries = defaultdict(list)
    for report in reports:
        for check in report.checks.values():
            if is_peer(check):
                entries[check["utility"], check["contender"]].append((report, check))
    for (utility, contender), found in sorted(entries.items()):
        yield [f"`{utility}`", contender.removeprefix("peer:"), *standing(found)]


def markdown(rows: Iterable[list[str]]) -> str:
    head, *body = (
        "| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows
    )
    return "\n".join([head, "|---" * (head.count("|") - 1) + "|", *body])


TABLES = {"headline": headline, "speed": speed, "peers": peers}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("reports", type=Path, nargs="+")
    options = parser.parse_args()
    print(markdown(TABLES[options.table]([Report(path) for path in options.reports])))
