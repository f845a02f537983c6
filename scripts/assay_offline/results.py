"""What a part found, read from assay's report or from the tests' JUnit files."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any
from xml.etree import ElementTree

from . import NOT_FINISHED, PASSED
from .processes import Ending

_OURS = ("tuned", "aten")


@dataclass
class Result:
    note: str = ""
    passed: int = 0
    skipped: int = 0
    failures: list[str] = field(default_factory=list)
    finished: bool = True
    seconds: float = 0

    @property
    def state(self) -> str:
        if self.failures:
            return "FAILED"
        if not self.finished:
            return "cut"
        return "passed" if self.passed else "skipped"


def _speeds(measurements: Sequence[dict[str, Any]]) -> list[str]:
    """How many times faster `tuned` is, from its worst workload to its best."""
    workloads: dict[str, dict[str, float]] = defaultdict(dict)
    for row in measurements:
        if not row.get("shared_gpu"):
            work = row["id"].removesuffix(row["contender"])
            workloads[work][row["contender"]] = fmean(row["seconds"])
    ratios: dict[str, list[float]] = {"original": [], "best peer": []}
    for times in workloads.values():
        rivals = {
            "original": [time for name, time in times.items() if name == "original"],
            "best peer": [t for name, t in times.items() if name.startswith(("peer:", "compiled"))],
        }
        for rival, theirs in rivals.items():
            if theirs and "tuned" in times:
                ratios[rival].append(min(theirs) / times["tuned"])
    return [f"{min(x):.3g}-{max(x):.3g}x {rival}" for rival, x in ratios.items() if x]


def of_report(report: dict[str, Any], ending: Ending, device: str, ranks: int) -> Result:
    ours = [check for check in report["checks"] if check["contender"] in _OURS]
    # Passes on another device, or in a lone process, say nothing about this part.
    backend = "nccl" if device == "cuda" else "gloo"
    counts = Counter(
        check["status"]
        for check in ours
        if check["device"] == device and (ranks == 1 or check["backend"] == backend)
    )
    result = Result(
        passed=counts["pass"] + counts["diverges"],
        skipped=counts["skipped"],
        failures=[f"{c['id']}: {c['reason']}" for c in ours if c["status"] == "fail"],
        finished=not (ending.stopped or report["environment"].get("deadline_passed")),
    )
    if not (ending.stopped or result.failures or ending.code in (PASSED, NOT_FINISHED)):
        result.failures.append(f"assay: {ending}")
    if device == "cuda" and report["environment"].get("cuda_kernels") is False:
        result.failures.append("the build has no CUDA kernels")

    notes = _speeds(report["measurements"])
    failing = {check["contender"] for check in report["checks"] if check["status"] == "fail"}
    if others := sorted(failing - set(_OURS)):
        notes.append(f"failures in {' '.join(others).replace('peer:', '')}")
    result.note = ", ".join(notes)
    return result


def of_tests(runs: Sequence[tuple[Path, Ending]]) -> Result:
    """Each run is a JUnit file, and how the program that was to write it ended."""
    result = Result(finished=not any(ending.stopped for _, ending in runs))
    for file, ending in runs:
        try:
            cases = list(ElementTree.parse(file).iter("testcase"))
        except (OSError, ElementTree.ParseError):
            cases = []
        failures = []
        for case in cases:
            faults = case.findall("failure") + case.findall("error")
            if faults:
                name = f"{case.get('classname')}.{case.get('name')}"
                failures.append(f"{name}: {faults[0].get('message', '')}")
            elif case.find("skipped") is not None or case.get("status") == "notrun":
                result.skipped += 1
            elif case.get("name"):  # pytest leaves a nameless one where it was interrupted.
                result.passed += 1
        # A sanitizer's finding shows in the exit code alone.
        if not ending.stopped and not failures and (ending.code != PASSED or not cases):
            failures.append(f"{file.stem}: {ending if ending.code else 'no test ran'}; see its log")
        result.failures += failures
    return result
