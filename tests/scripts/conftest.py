import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def checkout(tmp_path):
    """The scripts in a checkout that has no build, no .venv, and a space in its path."""
    folder = tmp_path / "a checkout"
    for part in ("scripts", "reference/assay_reference"):
        shutil.copytree(ROOT / part, folder / part)
    return folder
