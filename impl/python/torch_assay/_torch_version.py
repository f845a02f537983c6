"""Torch's C++ interface changes with every release, so a build works with one Torch only."""

import importlib.util
import runpy
from pathlib import Path


def torch_folder() -> Path:
    """The folder of the Torch that would be imported. Raises ImportError if it is another one."""
    built_for = Path(__file__).with_name("torch_version.txt").read_text().strip()
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise ImportError(f"torch_assay needs Torch {built_for}, which is not installed")
    folder = Path(spec.origin).parent
    found = runpy.run_path(str(folder / "version.py"))["__version__"]
    if found != built_for:
        raise ImportError(
            f"torch_assay was built for Torch {built_for}, but this environment has {found}. "
            "Install that Torch, or build assay again from its source: "
            "pip install --no-build-isolation --no-cache-dir --force-reinstall --no-deps ."
        )
    return folder


torch_folder()
