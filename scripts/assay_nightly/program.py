"""Calls the assay program."""

import os
import subprocess
from pathlib import Path

from . import ROOT, Refusal, as_typed

SCRIPT = ROOT / "scripts/assay"


def python() -> str | Path:
    """The one that the build is for."""
    return os.getenv("ASSAY_PYTHON") or ROOT / ".venv/bin/python"


def assay(*arguments: str | Path) -> int:
    with subprocess.Popen([as_typed(SCRIPT), *arguments]) as child:
        try:
            return child.wait()
        finally:
            # On an interrupt, it gets to end its ranks. subprocess.run would kill it outright.
            child.terminate()


def build() -> None:
    if assay("--version") != 0:
        raise Refusal("the set-up or the build failed")
