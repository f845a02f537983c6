"""One qualification: look at the machine, build, run the parts, and keep the archive up to date."""

import re
import shutil
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

from . import PASSED, Refusal, manifest
from .archive import Archive
from .machine import OutOfTime, survey
from .parts import Runner, last_words, why_skipped
from .processes import Clock
from .results import Result
from .summary import Summary, part_line
from .workspace import Workspace


def _say(text: str) -> None:
    with suppress(OSError):  # The terminal may be gone, and the archive is still wanted.
        print(text, file=sys.stderr, flush=True)


def _first_error(log: Path) -> str:
    found = re.search(r".*(error:|error \w+:|CMake Error.*\n).*", log.read_text(errors="replace"))
    return " ".join((found[0] if found else last_words(log)).split())[:300]


class Qualification:
    def __init__(
        self, bundle: Path, summary: Summary, clock: Clock, archive: Archive, scratch: Path
    ) -> None:
        self.bundle, self.summary, self.clock = bundle, summary, clock
        self.archive, self.scratch = archive, scratch
        self.files = scratch / "archive"
        self.reports, self.logs = self.files / "reports", self.files / "logs"
        self.reports.mkdir(parents=True)
        self.logs.mkdir()
        shutil.copyfile(bundle / manifest.MANIFEST, self.files / manifest.MANIFEST)

    def run(self, work: Path) -> str:
        """Returns the summary."""
        self._save()
        try:
            self._work(work)
        except OutOfTime:
            pass
        except (Refusal, OSError) as error:
            self.summary.errors.append(str(error))
        except Exception as error:
            (self.logs / "qualify.log").write_text(traceback.format_exc())
            self.summary.errors.append(f"qualify broke: {error!r}; see logs/qualify.log")
        if self.clock.signal:
            self.summary.machine.notes.append("It was interrupted.")
        return self._save()

    def _save(self) -> str:
        text = self.summary.text(self.clock.used())
        (self.files / "summary.txt").write_text(text, errors="surrogateescape")
        self.archive.write(self.files)
        return text

    def _work(self, work: Path) -> None:
        summary, machine, clock = self.summary, self.summary.machine, self.clock
        originals = (self.bundle / "originals").is_dir()
        if not originals:
            machine.notes.append("The bundle has no originals, so only their goldens were used.")
        log = self.logs / "machine.log"
        survey(machine, summary.asked_device, summary.parts, originals, clock, log, self.scratch)
        workspace = Workspace(work)
        if machine.missing:
            return
        _say(f"Nothing is missing to run on {machine.device}. Building in {workspace.folder}")
        workspace.update(self.bundle)
        runner = Runner(
            machine, workspace, clock, summary.commit, originals, self.reports, self.logs
        )

        built: dict[str, bool] = {}
        for part in summary.parts:
            if reason := why_skipped(part, machine):
                summary.results[part.number] = Result(reason)
                continue
            if part.target not in built:
                built[part.target] = self._build(workspace, part.target)
            if built[part.target]:
                self._require_time()
                started = time.monotonic()
                # A part that hangs must not cost all those after it.
                is_limited = part.step != "1" and part != summary.parts[-1]
                with clock.at_most(clock.seconds / 3 if is_limited else clock.seconds):
                    result = summary.results[part.number] = runner.run(part)
                result.seconds = time.monotonic() - started
                _say(part_line(part, result))
                self._save()

    def _require_time(self) -> None:
        if self.clock.left() < self.clock.margin:
            raise OutOfTime

    def _build(self, workspace: Workspace, target: str) -> bool:
        self._require_time()
        machine, log = self.summary.machine, self.logs / f"build-{target}.log"
        started = time.monotonic()
        ending = workspace.configure(machine, target != "assay", self.clock, log)
        if ending.code == PASSED and not ending.stopped:
            ending = workspace.make(machine, target, self.clock, log)
        seconds = time.monotonic() - started
        self.summary.build_seconds += seconds
        if ending.stopped:
            machine.notes.append("The build was cut short. On this machine it goes on from there.")
            raise OutOfTime
        if ending.code == PASSED:
            _say(f"Built {target} in {seconds:.0f} s")
        else:
            self.summary.errors += [f"The build failed; see logs/{log.name}:", _first_error(log)]
        self._save()
        return ending.code == PASSED
