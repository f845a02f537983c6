"""Calls the assay program."""

import os
import subprocess
from pathlib import Path

from . import IS_INSTALLED, ROOT, SITE, Refusal, as_typed

SCRIPT = SITE / "torch_assay/bin/assay" if IS_INSTALLED else ROOT / "scripts/assay"


def python() -> str | Path:
    """The one that the build is for."""
    return os.getenv("ASSAY_PYTHON") or ROOT / ".venv/bin/python"


def assay(*arguments: str | Path) -> int:
    with subprocess.Popen([SCRIPT if IS_INSTALLED else as_typed(SCRIPT), *arguments]) as child:
        try:
            return child.wait()
        finally:
            # On an interrupt, it gets to end its ranks. subprocess.run would kill it outright.
            child.terminate()


def build() -> None:
    if assay("--version") != 0:
        raise Refusal("the set-up or the build failed")
