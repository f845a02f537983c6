"""Which runs are made, and what the gate says of them."""

import json
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SCRIPTS = Path(__file__).resolve().parents[1]
PROGRAM = SCRIPTS.parent / "build/site/torch_assay/bin/assay"

# The topic of the finding that must name the planted kernel.
FAULTS = {"slow": "time", "copy": "memory"}
KINDS = ("same", *FAULTS, "neighbour")


@dataclass(frozen=True)
class Trial:
    """One run, judged against a clean run made shortly before it."""

    kind: str
    number: int
    baseline: int

    @property
    def name(self) -> str:
        """A clean run is the next one's baseline."""
        return f"same-{self.baseline + 1}" if self.kind == "same" else f"{self.kind}-{self.number}"


def schedule(counts: dict[str, int]) -> list[Trial]:
    """Spreads each kind evenly in time. Trials of one kind have different baselines."""
    baselines = max(counts.values())
    trials = [Trial(kind, i, i * baselines // n) for kind, n in counts.items() for i in range(n)]
    return sorted(trials, key=lambda trial: (trial.baseline, trial.kind == "same"))


@contextmanager
def _busy_neighbour() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            os.sched_setaffinity(neighbour.pid, {max(os.sched_getaffinity(0))})
            yield
        finally:
            neighbour.kill()


def measure(report: Path, arguments: Sequence[str], kind: str, utility: str) -> None:
    """Makes the report, unless an earlier calibration left it."""
    if report.exists():
        return
    environment = dict(os.environ)
    if kind in FAULTS:
        environment |= {
            "ASSAY_CATALOG": "assay_calibration.planted",
            "ASSAY_PLANT": f"{kind}:{utility}",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(SCRIPTS), os.getenv("PYTHONPATH")])),
        }
    with _busy_neighbour() if kind == "neighbour" else nullcontext():
        command = [str(PROGRAM), "run", *arguments, "--out", str(report)]
        run = subprocess.run(command, env=environment, capture_output=True, text=True)
    if run.returncode != 0:
        report.unlink(missing_ok=True)
        raise RuntimeError(f"`assay run` exited {run.returncode}:\n{run.stdout}{run.stderr}")


def judge(report: Path, baseline: Path) -> dict[str, Any]:
    out = report.with_suffix(".verdict.json")
    command: list[str | Path] = [PROGRAM, "gate", report, "--baseline", baseline, "--out", out]
    run = subprocess.run(command, capture_output=True, text=True)
    if run.returncode not in (0, 1, 3):
        raise RuntimeError(f"`assay gate` exited {run.returncode}:\n{run.stderr}")
    return json.loads(out.read_text())


def result(kind: str, utility: str, verdict: dict[str, Any]) -> str:
    """A failure is a catch only if it names the planted kernel, for the planted reason."""
    if verdict["outcome"] != "failed":
        return verdict["outcome"]
    ours = {
        r["id"] for r in verdict["rows"] if (r["utility"], r["contender"]) == (utility, "tuned")
    }
    failures = [finding for finding in verdict["findings"] if finding["outcome"] == "failed"]
    named = any(f["id"] in ours and f["topic"] == FAULTS.get(kind) for f in failures)
    return "caught" if named else "false alarm"


def totals(trials: list[dict[str, Any]]) -> dict[str, Counter[str]]:
    return {kind: Counter(t["result"] for t in trials if t["kind"] == kind) for kind in KINDS}
