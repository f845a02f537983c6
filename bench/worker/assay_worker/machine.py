"""What a report says of the machine, the packages and the build."""

import hashlib
import importlib.metadata
import importlib.util
import platform
import shutil
import subprocess
from pathlib import Path

import torch

import torch_assay

_PACKAGE = Path(torch_assay.__file__).parent


def package_versions() -> dict[str, str]:
    names = ("torch", "transformers", "accelerate", "peft", "safetensors")
    found = {n: importlib.metadata.version(n) for n in names if importlib.util.find_spec(n)}
    return {"python": platform.python_version(), **found}


def _processor() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(": ")[2]
    return platform.machine()


def _commit() -> str | None:
    """A kept build has it in a file, and one in a checkout links to its goldens."""
    if (kept := _PACKAGE / "commit.txt").exists():
        return kept.read_text().strip() or None
    checkout = (_PACKAGE / "golden").resolve().parent
    if not (checkout / ".git").exists() or not shutil.which("git"):
        return None
    command = ["git", "describe", "--always", "--dirty", "--exclude=*", "--abbrev=12"]
    git = subprocess.run(command, cwd=checkout, capture_output=True, text=True)
    return git.stdout.strip() or None


def _build() -> str:
    digest = hashlib.sha256()
    for pattern in ("*.py", "*.so", "lib/*.so"):
        for file in sorted(_PACKAGE.glob(pattern)):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def describe(grouped: bool) -> dict[str, object]:
    return {
        "commit": _commit(),
        "build": _build(),
        "cpu": _processor(),
        "instruction_set": torch_assay.cpu_instruction_set(),
        "threads_per_rank" if grouped else "threads": torch.get_num_threads(),
        "cuda_kernels": torch_assay.built_with_cuda(),
        "packages": package_versions(),
    }
