"""The builds of past nights, against which later ones are paired."""

import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from . import SITE
from .history import Series, read_json
from .program import python

# Any of these may yet be accepted. An older one is rebuilt from its commit.
NEWEST_KEPT = 7


def _builds(*arguments: str | Path) -> bool:
    script = SITE / "assay_builds.py"
    return script.exists() and subprocess.run([python(), script, *arguments]).returncode == 0


def users_commit(environment: dict[str, Any]) -> str | None:
    """Where the run is of a catalog in the user's own repository, that is what changes."""
    return environment.get("user_commit") if environment.get("catalog") else None


def keep_build(series: Series, run: Path) -> None:
    environment = read_json(run / "report.json")["environment"]
    if not users_commit(environment):
        _builds("--keep", series.build_of(run), f"--commit={environment.get('commit') or ''}")


def drop_old_builds(series: Series) -> None:
    wanted = {run.name for run in (*series.runs()[-NEWEST_KEPT:], series.baseline()) if run}
    for build in series.folder.glob("builds/*"):
        if build.name not in wanted:
            shutil.rmtree(build)


def against_baseline(series: Series) -> list[str]:
    """Options for its kept build if that runs, or else its commit, unless that had changes."""
    if (baseline := series.baseline()) is None:
        return []
    if users := users_commit(read_json(baseline / "report.json")["environment"]):
        return [] if users.endswith("-dirty") else ["--against-commit", users]
    kept, commit = series.build_of(baseline), series.baseline_commit()
    ways = [f"--folder={kept}"] if kept.exists() else []
    if commit and not commit.endswith("-dirty"):
        ways.append(f"--commit={commit}")
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer")
        is_found = any(_builds(way, "--answer", answer) for way in ways)
        return ["--against", answer.read_text()] if is_found else []
