"""Runs one part of a step."""

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from . import FAILED, results
from .machine import Machine
from .processes import Clock, Command, run
from .results import Result
from .steps import Part
from .workspace import Workspace


def last_words(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 4096))
        return " ".join(file.read().decode(errors="replace").strip().splitlines()[1:][-2:])


def why_skipped(part: Part, machine: Machine) -> str | None:
    """With no GPU the tests still start and skip themselves, which shows that they load."""
    if machine.device == "cpu" and part.kind == "sanitizer":
        return "it needs a GPU"
    if not machine.architectures and part.kind == "device_tests":
        return "it needs a GPU and nvcc"
    return None


@dataclass(frozen=True)
class Runner:
    machine: Machine
    workspace: Workspace
    clock: Clock
    commit: str
    originals: bool
    reports: Path
    logs: Path

    def run(self, part: Part) -> Result:
        if part.kind == "assay":
            return self._assay(part)
        return self._pytest(part) if part.kind == "pytest" else self._device_tests(part)

    def _environment(self, *python_path: Path) -> dict[str, str]:
        environment = dict(self.machine.environment)
        path = filter(None, [*map(str, python_path), environment.get("PYTHONPATH")])
        environment["PYTHONPATH"] = os.pathsep.join(path)
        if self.originals:
            # Relative, since reports repeat it and may be published.
            environment["ASSAY_ORIGINALS"] = "../originals"
        return environment

    def _assay(self, part: Part) -> Result:
        out, log = self.reports / f"{part.stem}.json", self.logs / f"{part.stem}.log"
        words: list[str | Path] = [self.workspace.build / "site/torch_assay/bin/assay"]
        words += [*part.arguments, f"--device={self.machine.device}", f"--out={out}"]
        words += [f"--deadline={max(1, int(self.clock.left()))}"]
        if self.machine.device == "cuda" and part.ranks > len(self.machine.gpus):
            words.append("--share-gpu")
        peers = [self.workspace.packages("peers")] * ("--peers" in part.arguments)
        source = self.workspace.source
        command = Command(words, log, self._environment(*peers), source, keeps_deadline=True)
        (ending,) = run([command], self.clock)

        if not out.exists():
            if ending.stopped:
                return Result("it was stopped before it wrote a report", finished=False)
            return Result(failures=[f"no report; {ending}: {last_words(log)}"])
        report = json.loads(out.read_bytes())
        # assay asks git, and a bundle is no checkout.
        report["environment"]["commit"] = self.commit
        out.write_text(json.dumps(report, indent=1) + "\n")
        result = results.of_report(report, ending, self.machine.device, part.ranks)
        if "--share-gpu" in words:
            result.note = ", ".join(filter(None, ["ranks share a GPU", result.note]))
        return result

    def _pytest(self, part: Part) -> Result:
        out, log = self.reports / f"{part.stem}.xml", self.logs / f"{part.stem}.log"
        words = [sys.executable, "-m", "pytest", "-v", "-m", "gpu", f"--junitxml={out}"]
        words += ["--continue-on-collection-errors", *part.arguments]
        workspace = self.workspace
        environment = self._environment(workspace.build / "site", workspace.packages("tests"))
        environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # The machine's plugins are not ours.
        (ending,) = run([Command(words, log, environment, workspace.source)], self.clock)
        return results.of_tests([(out, ending)])

    def _device_tests(self, part: Part) -> Result:
        programs = sorted(self.workspace.build.glob("tests/cuda/*_device_test"))
        if not programs:
            return Result(failures=["the build made no tests/cuda/*_device_test"])
        wrapper = []
        if part.kind == "sanitizer":
            sanitizer = self.machine.programs["compute-sanitizer"]
            wrapper = [sanitizer, *part.arguments, f"--error-exitcode={FAILED}"]
        files, commands = [], []
        for program in programs:
            name = f"{part.stem}-{program.name}"
            files.append(self.reports / f"{name}.xml")
            words = [*wrapper, str(program), f"--gtest_output=xml:{files[-1]}"]
            log = self.logs / f"{name}.log"
            commands.append(Command(words, log, self._environment(), self.workspace.source))
        return results.of_tests(list(zip(files, run(commands, self.clock), strict=True)))
