"""Verifies the distributed cases at more world sizes, and adds the checks to the night's report.

A row's id holds its world size, so the gate, the renderers and `accept` see just one report.
"""

import argparse
from pathlib import Path
from typing import Any

from . import CANNOT_JUDGE, FAILED, PASSED, VERDICTS
from .history import read_json, write_json
from .program import assay

Report = dict[str, Any]

# Two ranks are the fewest that communicate, and four the fewest that make a 2 x 2 mesh.
WORLDS = (2, 4)


def _case_key(row: dict[str, Any]) -> str:
    return "/".join(filter(None, (row["case"], row["dtype"])))


def _cases_on_ranks(report: Report) -> list[dict[str, Any]]:
    """Without the workloads that were timed: several ranks of those may not fit on one GPU."""
    timed = {(row["utility"], _case_key(row)) for row in report["measurements"] if row["backend"]}
    return [
        row
        for row in report["checks"]
        if row["backend"] and (row["utility"], _case_key(row)) not in timed
    ]


def _verify_arguments(run_arguments: list[str], rows: list[dict[str, Any]]) -> list[str]:
    """Those of `assay run`, but with nothing about timing, and for the cases of these rows."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for option in (
        "--ranks",
        "--processes",
        "--seed",
        "--rounds",
        "--budget",
        "--case",
        "--policy",
        "--against",
        "--against-commit",
    ):
        parser.add_argument(option)
    parser.add_argument("--candidate", action="append", default=[])
    dropped, kept = parser.parse_known_args(run_arguments)
    # A candidate with no case to run would be refused.
    utilities = {row["utility"] for row in rows}
    kept += [f"--candidate={c}" for c in dropped.candidate if c.partition("=")[0] in utilities]
    return kept + [f"--case={key}" for key in dict.fromkeys(map(_case_key, rows))]


def _breakdown(report: Report, ranks: int, code: int) -> dict[str, Any]:
    """A failed check, in the form that the harness gives ranks that could not start."""
    case, device = f"verify on {ranks} ranks", report["environment"]["device"]
    return {
        "id": f"assay/{case}/{device}/tuned",
        "utility": "assay",
        "case": case,
        "dtype": None,
        "contender": "tuned",
        "device": device,
        "ranks": ranks,
        "backend": None,
        "status": "fail",
        "reason": f"`assay verify` ended with {code} and left no report; the log has the cause",
        "max_error": None,
    }


def _add_checks(report: Report, checks: list[dict[str, Any]]) -> None:
    """A failure that belongs to no case has one id in every world, and the first is kept."""
    known = {row["id"]: row for row in report["checks"]}
    for row in checks:
        is_news = row["status"] == "fail" and known.get(row["id"], {}).get("status") != "fail"
        if row["backend"] or is_news:
            known[row["id"]] = row
    report["checks"] = list(known.values())


def verify_other_worlds(path: Path, run_arguments: list[str], code: int) -> tuple[list[int], int]:
    """Extends the report of a run that ended with `code`. Returns the worlds, and the new code."""
    report = read_json(path)
    environment, rows = report["environment"], _cases_on_ranks(report)
    seed = [f"--seed={environment['seed']}"] if "seed" in environment else []
    arguments, part = _verify_arguments(run_arguments, rows), path.with_name("world.json")
    worlds, codes = [], {code}
    for ranks in WORLDS:
        if not rows or ranks == environment["ranks"] or environment.get("deadline_passed"):
            continue
        worlds.append(ranks)
        ending = assay(
            "verify", "--out", part, "--ranks", str(ranks), "--share-gpu", *seed, *arguments
        )
        if ending in VERDICTS and part.exists():
            found = read_json(part)
            _add_checks(report, found["checks"])
            if found["environment"].get("deadline_passed"):
                environment["deadline_passed"] = True
            codes.add(ending)
        else:
            _add_checks(report, [_breakdown(report, ranks, ending)])
            codes.add(FAILED)
        part.unlink(missing_ok=True)
    if not worlds:
        return [], code
    write_json(path, report)
    if FAILED in codes:
        return worlds, FAILED
    judged = PASSED in codes and not environment.get("deadline_passed")
    return worlds, PASSED if judged else CANNOT_JUDGE
