"""The folder of past runs. docs/nightly.md shows its layout.

Every change is one rename, so the history is whole wherever the nightly is stopped.
"""

import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from . import Refusal

_RUN_FORMAT = "%Y%m%d-%H%M%S"
_RUN_GLOB = "[0-9]" * 8 + "-" + "[0-9]" * 6


def default_folder(catalog: str | None = None) -> Path:
    """Many repositories have a catalog of one name, so its place counts too."""
    state, name = os.getenv("XDG_STATE_HOME") or Path.home() / ".local/state", "nightly"
    if catalog:
        name += "-" + hashlib.sha256(bytes(Path(catalog).resolve())).hexdigest()[:12]
    return Path(os.getenv("ASSAY_HISTORY") or Path(state, "assay", name))


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise Refusal(f"{path} is damaged: {error}") from None


def write_json(path: Path, value: object) -> None:
    staged = path.with_suffix(".new")
    with staged.open("w") as file:
        print(json.dumps(value, indent=1), file=file, flush=True)
        os.fsync(file)
    staged.replace(path)


class Series:
    """The runs on one kind of hardware, and which of them were accepted."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._accepted = folder / "accepted.json"

    def runs(self) -> list[Path]:
        """From the oldest."""
        return sorted(self.folder.glob(_RUN_GLOB))

    def baseline(self) -> Path | None:
        acceptances = self._acceptances()
        return self.folder / acceptances[-1]["run"] if acceptances else None

    def baseline_commit(self) -> str | None:
        return self._acceptances()[-1].get("commit")

    def build_of(self, run: Path) -> Path:
        return self.folder / "builds" / run.name

    def accept(self, run: Path, details: dict[str, object]) -> None:
        write_json(self._accepted, [*self._acceptances(), {"run": run.name, **details}])

    def _acceptances(self) -> list[dict[str, Any]]:
        return read_json(self._accepted) if self._accepted.exists() else []


class History:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.latest = self.folder / "latest"

    def series(self, hardware: str) -> Series:
        return Series(self.folder / hardware)

    def hardware_with_baselines(self) -> list[str]:
        return sorted(path.parent.name for path in self.folder.glob("*/accepted.json"))

    def runs(self) -> list[Path]:
        """On any hardware, from the oldest."""
        return sorted(self.folder.glob(f"[!.]*/{_RUN_GLOB}"), key=lambda run: run.name)

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / ".lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Refusal(f"another nightly is using {self.folder}") from None
            yield

    @contextmanager
    def new_run(self) -> Iterator[Path]:
        """An empty folder, named for the run. It is thrown away unless it is given to `keep`."""
        # If this run breaks down, CI must not publish the last one's verdict as tonight's.
        self.latest.unlink(missing_ok=True)
        unfinished = self.folder / ".unfinished"
        shutil.rmtree(unfinished, ignore_errors=True)
        run = unfinished / self._next_name()
        run.mkdir(parents=True)
        try:
            yield run
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)

    def keep(self, run: Path, series: Series) -> None:
        series.folder.mkdir(exist_ok=True)
        kept = run.rename(series.folder / run.name)
        self.latest.symlink_to(kept.relative_to(self.folder))

    def _next_name(self) -> str:
        """The time in UTC, but always after the last run's, whatever the clock has done."""
        moment = datetime.now(UTC).replace(tzinfo=None)
        if runs := self.runs():
            last = datetime.strptime(runs[-1].name, _RUN_FORMAT)
            moment = max(moment, last + timedelta(seconds=1))
        return moment.strftime(_RUN_FORMAT)
