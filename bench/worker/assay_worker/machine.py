"""What a report says of the machine, the packages and the build."""

import hashlib
import importlib.metadata
import importlib.util
import platform
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

import torch

import torch_assay

from . import catalog, user_code

_PACKAGE = Path(torch_assay.__file__).parent
_CHECKOUT = (_PACKAGE / "golden").resolve().parent


def package_versions() -> dict[str, str]:
    names = ("torch", "transformers", "accelerate", "peft", "safetensors")
    found = {n: importlib.metadata.version(n) for n in names if importlib.util.find_spec(n)}
    return {"python": platform.python_version(), **found}


def _processor() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(": ")[2]
    return platform.machine()


def _git(folder: Path, *arguments: str) -> str | None:
    if not shutil.which("git"):
        return None
    git = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, errors="replace")
    return git.stdout.strip() or None


def _described(folder: Path) -> str | None:
    return _git(folder, "describe", "--always", "--dirty", "--exclude=*", "--abbrev=12")


def _commit() -> str | None:
    """A kept build has it in a file, and one in a checkout links to its goldens."""
    if (kept := _PACKAGE / "commit.txt").exists():
        return kept.read_text().strip() or None
    return _described(_CHECKOUT) if (_CHECKOUT / ".git").exists() else None


def _user_commit(targets: Sequence[str]) -> str | None:
    """Of the repository with the catalog, or else the first candidate, unless it is assay's."""
    if not catalog.is_users() and not targets:
        return None
    file = catalog.file() if catalog.is_users() else Path(targets[0].partition(":")[0])
    is_own = file.is_file() and user_code.is_users(str(file.absolute()))
    folder = file.absolute().parent if is_own else Path.cwd()
    for exported in (each / ".assay-commit" for each in (folder, *folder.parents)):
        if exported.is_file():
            return exported.read_text().strip()
    is_assays = _git(folder, "rev-parse", "--show-toplevel") == str(_CHECKOUT)
    return None if is_assays else _described(folder)


def _build() -> str:
    digest = hashlib.sha256()
    for pattern in ("*.py", "*.so", "lib/*.so"):
        for file in sorted(_PACKAGE.glob(pattern)):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def describe(grouped: bool, targets: Sequence[str]) -> dict[str, object]:
    return {
        "commit": _commit(),
        "user_commit": _user_commit(targets),
        "build": _build(),
        "cpu": _processor(),
        "instruction_set": torch_assay.cpu_instruction_set(),
        "threads_per_rank" if grouped else "threads": torch.get_num_threads(),
        "cuda_kernels": torch_assay.built_with_cuda(),
        "packages": package_versions(),
    }
