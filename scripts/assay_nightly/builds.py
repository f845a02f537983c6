"""The builds of past nights, against which later ones are paired."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from . import ROOT
from .history import Series, read_json
from .program import python

# Any of these may yet be accepted. An older one is rebuilt from its commit.
NEWEST_KEPT = 7


def _builds(*arguments: str | Path) -> bool:
    script = ROOT / "build/site/assay_builds.py"
    return script.exists() and subprocess.run([python(), script, *arguments]).returncode == 0


def keep_build(series: Series, run: Path) -> None:
    commit = read_json(run / "report.json")["environment"].get("commit") or ""
    _builds("--keep", series.build_of(run), f"--commit={commit}")


def drop_old_builds(series: Series) -> None:
    wanted = {run.name for run in (*series.runs()[-NEWEST_KEPT:], series.baseline()) if run}
    for build in series.folder.glob("builds/*"):
        if build.name not in wanted:
            shutil.rmtree(build)


def baseline_build(series: Series) -> str | None:
    """The kept one if it still runs, or else one from its commit, unless that had changes."""
    if (baseline := series.baseline()) is None:
        return None
    kept, commit = series.build_of(baseline), series.baseline_commit()
    ways = [f"--folder={kept}"] if kept.exists() else []
    if commit and not commit.endswith("-dirty"):
        ways.append(f"--commit={commit}")
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer")
        return answer.read_text() if any(_builds(way, "--answer", answer) for way in ways) else None
