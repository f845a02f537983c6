"""Moves a baseline. Nothing else does, so slow drift adds up against a fixed run."""

import getpass
import os
from datetime import UTC, datetime
from pathlib import Path

from . import FAILED, PASSED, Refusal
from .history import History, Series, read_json


def _find(history: History, name: str) -> Path:
    if name == "latest" and history.latest.exists():
        return history.latest.resolve()
    runs = history.runs()
    for run in runs:
        if run.name == name:
            return run
    problem = "the last nightly did not finish" if name == "latest" else f"there is no run {name}"
    raise Refusal(f"{problem}; the newest runs are {', '.join(run.name for run in runs[-5:])}")


def _user() -> str:
    try:
        return os.getenv("GITHUB_ACTOR") or getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"uid {os.getuid()}"


def accept(history: History, name: str) -> None:
    if not history.runs():
        raise Refusal(f"there are no runs in {history.folder}")
    with history.locked():
        run = _find(history, name)
        record = read_json(run / "run.json")
        # Not the gate's verdict: that also fails a slower run, and a policy may waive a check.
        if record["run_exit_code"] != PASSED:
            why = "has a failed check" if record["run_exit_code"] == FAILED else "judged nothing"
            raise Refusal(f"run {run.name} {why}, so it cannot be a baseline")
        series = Series(run.parent)
        before = series.baseline()
        details = {
            "commit": read_json(run / "report.json")["environment"].get("commit"),
            "outcome": record["outcome"],
            "accepted": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
            "by": _user(),
        }
        series.accept(run, details)
    replaced = f", in place of {before.name}" if before else ""
    print(f"Run {run.name} ({record['outcome']}) is the baseline for {run.parent.name}{replaced}.")
