"""How many ranks a machine gets, and the name under which its runs are compared."""

import json
import os
import platform
import re
import subprocess
from pathlib import Path
from typing import Any

from . import Refusal
from .program import python

# Torch is asked, not nvidia-smi, so that the answer is what the ranks will see.
_LIST_GPUS = """
import json, torch
gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
print(json.dumps([[gpu.name, f"GPU-{gpu.uuid}"] for gpu in gpus]))
"""
_PATIENCE_SECONDS = 600


def _visible_gpus() -> list[list[str]]:
    """The model and UUID of each."""
    try:
        answer = subprocess.check_output([python(), "-c", _LIST_GPUS], timeout=_PATIENCE_SECONDS)
    except subprocess.SubprocessError:
        raise Refusal("Torch failed or hung while listing the GPUs; see nvidia-smi") from None
    return json.loads(answer.splitlines()[-1])


def _require_alike(gpus: list[list[str]]) -> None:
    """A report names only rank 0's GPU, yet times the slowest rank."""
    models: dict[str, list[str]] = {}
    for model, uuid in gpus:
        models.setdefault(model, []).append(uuid)
    if len(models) > 1:
        choices = (f"  {m}: CUDA_VISIBLE_DEVICES={','.join(ids)}" for m, ids in models.items())
        raise Refusal("\n".join(["the GPUs are not alike; run once for each model:", *choices]))


def foresee(device: str, asked: int | None, size: str) -> dict[str, Any]:
    """As much of the coming report's environment as names the hardware."""
    gpus = [] if device == "cpu" else _visible_gpus()
    _require_alike(gpus[:asked])
    # Two ranks are the fewest that communicate, and the goldens go up to four.
    usual = len(gpus) or (4 if len(os.sched_getaffinity(0)) >= 4 else 2)
    cpu = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return {
        "device": "cuda" if gpus else "cpu",
        "gpu": gpus[0][0] if gpus else None,
        "cpu": cpu[1] if cpu else platform.machine(),
        "ranks": usual if asked is None else asked,
        "size": size,
    }


def hardware_name(environment: dict[str, Any]) -> str:
    """A folder's name, such as cuda-nvidia-h100-amd-epyc-9654-ranks-8-full."""
    parts = [environment[key] for key in ("device", "gpu", "cpu") if environment[key]]
    text = " ".join([*parts, f"ranks {environment['ranks']}", environment["size"]])
    return "-".join(re.findall(r"[a-z0-9]+", text.lower()))
