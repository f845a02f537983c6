"""How a qualification stands: its exit code, and one screen of text."""

import platform
import shlex
from collections import Counter
from dataclasses import dataclass, field
from itertools import zip_longest

from . import BAD_INPUT, FAILED, NOT_FINISHED, PASSED
from .machine import Machine
from .results import Result
from .steps import PARTS, Part, spell

_WIDTH = 120
_MOST_FAILURES = 5
_VERDICTS = {
    PASSED: "PASSED",
    FAILED: "FAILED",
    BAD_INPUT: "COULD NOT RUN",
    NOT_FINISHED: "NOT FINISHED",
}


def _fit(text: str) -> str:
    line = " ".join(text.split("\n")).rstrip()
    return line if len(line) <= _WIDTH else line[: _WIDTH - 3] + "..."


def part_line(part: Part, result: Result | None) -> str:
    start = f"{part.number:<4}{part.title:<27}"
    if result is None:
        return f"{start}not run"
    counts = Counter(passed=result.passed, failed=len(result.failures), skipped=result.skipped)
    counted = ", ".join(f"{count} {name}" for name, count in (+counts).items())
    details = "; ".join(filter(None, [counted, result.note]))
    return _fit(f"{start}{result.state:<8}{result.seconds:4.0f} s  {details}")


@dataclass
class Summary:
    commit: str
    parts: list[Part]
    asked_device: str
    command: list[str]
    """As it was typed, less its --steps."""
    machine: Machine = field(default_factory=Machine)
    results: dict[str, Result] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
    """What kept parts from running, other than time."""
    build_seconds: float = 0

    def remaining(self) -> list[Part]:
        done = {number for number, result in self.results.items() if result.finished}
        return [part for part in self.parts if part.number not in done]

    def exit_code(self) -> int:
        states = {result.state for result in self.results.values()}
        if "FAILED" in states:
            return FAILED
        if self.machine.missing or self.errors:
            return BAD_INPUT
        # Only who asked for the CPU may do without what needs a GPU.
        enough = self.asked_device == "cpu" or (self.machine.gpus and "skipped" not in states)
        return PASSED if enough and "passed" in states and not self.remaining() else NOT_FINISHED

    def _heading(self, seconds: float) -> list[str]:
        machine = self.machine
        gpus = ", ".join(f"{count} x {name}" for name, count in Counter(machine.gpus).items())
        place = f" on {gpus}" if gpus else ""
        if machine.device == "cpu":
            place = " on the CPU, which says nothing about a GPU"
        versions = {
            "Python": platform.python_version(),
            "Torch": machine.torch and machine.torch.version,
        }
        versions |= {name: machine.versions.get(name) for name in ("c++", "nvcc")}
        tools = ", ".join(f"{name} {version}" for name, version in versions.items() if version)
        chosen = "" if self.parts == PARTS else f" (only --steps {spell(self.parts)})"
        return [
            f"{_VERDICTS[self.exit_code()]}{place}{chosen}",
            f"assay {self.commit}, {tools}; {seconds:.0f} s (build {self.build_seconds:.0f} s)",
        ]

    def _failures(self) -> list[str]:
        each = [
            [f"{number}: {f}" for f in result.failures] for number, result in self.results.items()
        ]
        # The first of every part, before the second of any.
        lines = [_fit(line) for row in zip_longest(*each) for line in row if line]
        if (more := len(lines) - _MOST_FAILURES) > 0:
            lines[_MOST_FAILURES:] = [f"The reports have {more} more."]
        return lines

    def text(self, seconds: float) -> str:
        machine = self.machine
        missing = [f"Missing: {thing}" for thing in machine.missing]
        table = [part_line(part, self.results.get(part.number)) for part in self.parts]
        closing = list(machine.notes)
        if machine.device == "cpu" and self.asked_device == "auto":
            closing.append("No GPU was found, so this run cannot pass; --device cpu accepts that.")
        if remaining := spell(self.remaining()):
            command = shlex.join([*self.command, "--steps", remaining])
            closing += [f"Steps {remaining} remain. To go on:", f"  {command}"]
        blocks = [self._heading(seconds), missing or table, self._failures() + self.errors, closing]
        return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"
