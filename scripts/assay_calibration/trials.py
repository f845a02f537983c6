"""One trial: a paired run of this build against a copy of itself, and what the gate says of it."""

import json
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from . import PROGRAM, SCRIPTS, faults

KINDS = {"clean": 7, "slow": 1, "slight": 1, "counts": 1, "neighbour": 3}


@contextmanager
def _busy_neighbour(command: str) -> Iterator[None]:
    with subprocess.Popen(command, shell=True, start_new_session=True) as neighbour:
        try:
            yield
        finally:
            os.killpg(neighbour.pid, signal.SIGKILL)


def _assay(*arguments: str | Path, codes: Sequence[int], **variables: str) -> None:
    command = [PROGRAM, *arguments]
    run = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if run.returncode not in codes:
        raise RuntimeError(
            f"`assay {arguments[0]}` exited {run.returncode}:\n{run.stdout}{run.stderr}"
        )


def _paired_rows(report: Path) -> list[faults.Row]:
    return [row for row in json.loads(report.read_text())["measurements"] if "pairs" in row]


def score(
    planted: dict[str, str], rows: list[faults.Row], verdict: dict[str, Any]
) -> dict[str, Any]:
    """A fault is caught if the gate fails its row, for its reason."""
    fault_of = {row["id"]: planted.get(faults.name_of(row)) for row in rows}
    failures = [each for each in verdict["findings"] if each["outcome"] == "failed"]
    caught = {
        each["id"]
        for each in failures
        if (fault := fault_of.get(each["id"]))
        and each["topic"] == ("time" if fault in faults.SLOWDOWNS else "count")
    }
    doubts = [each for each in verdict["findings"] if each["outcome"] != "failed"]
    return {
        "exit_code": verdict["exit_code"],
        "rows": len(rows),
        "pairs": sum(len(row["pairs"]) for row in rows),
        "planted": len(planted),
        "caught": len(caught),
        "missed": [row for row, fault in fault_of.items() if fault and row not in caught],
        "blamed": [f"{f['id']}: {f['reason']}" for f in failures if not fault_of.get(f["id"])],
        "undecided": [f"{f['id']}: {f['reason']}" for f in doubts],
    }


def run_trial(
    folder: Path, kind: str, number: int, arguments: Sequence[str], beside: str
) -> dict[str, Any]:
    """The first clean trial must have run, since it says which rows there are."""
    report, verdict = (folder / f"{kind}-{number}.{part}.json" for part in ("report", "verdict"))
    planted, variables, policy, catalog = {}, {}, [], []
    if kind not in ("clean", "neighbour"):
        rows = _paired_rows(folder / "clean-0.report.json")
        planted = faults.choose(kind, rows, number)
        catalog = ["--catalog=assay_calibration.planted"]
        variables = {
            "ASSAY_PLANT": json.dumps(planted),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(SCRIPTS), os.getenv("PYTHONPATH")])),
        }
    if kind == "slight":
        limit = {"time_percent": faults.SLIGHT_THRESHOLD_PERCENT}
        rules = [{"match": row["id"], **limit} for row in filter(faults.is_tensor_kernel, rows)]
        policy = ["--policy", str(folder / "slight.policy.json")]
        Path(policy[1]).write_text(json.dumps({"schema": "assay.policy/1", "thresholds": rules}))

    start = time.monotonic()
    with _busy_neighbour(beside) if kind == "neighbour" else nullcontext():
        against = ["--against", str(folder / "build"), *policy, *catalog]
        # A failed check is a result too. As an error, it would be drawn again on resuming.
        _assay("run", *arguments, *against, "--out", report, codes=[0, 1], **variables)
    seconds = round(time.monotonic() - start)
    _assay("gate", report, *policy, "--out", verdict, codes=[0, 1, 3])
    found = score(planted, _paired_rows(report), json.loads(verdict.read_text()))
    commit = json.loads(report.read_text())["environment"]["commit"]
    return {"kind": kind, "commit": commit, "arguments": arguments, "seconds": seconds, **found}
