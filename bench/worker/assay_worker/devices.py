"""Choosing a rank's device, and meeting the other ranks."""

import os
import shutil
import subprocess
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from assay_reference import InputError

# The supervisor decides when a rank has hung, so Torch's own timeouts must not come first.
_LONG_WAIT = timedelta(days=2)


def choose(asked: str, backend: str) -> str:
    """The type of device: Torch's accelerator if it may be used, and otherwise the CPU."""
    found = None if asked == "cpu" else torch.accelerator.current_accelerator()
    kind = found.type if found and torch.accelerator.device_count() > 0 else "cpu"
    if kind == "cuda":
        return kind
    if asked == "cuda" or backend == "nccl":
        why = "Torch finds none (see nvidia-smi and CUDA_VISIBLE_DEVICES)"
        why = "this Torch was built without CUDA" if torch.version.cuda is None else why
        option = "--device cuda" if asked == "cuda" else "--backend nccl"
        raise InputError(
            f"{option} needs a GPU, but {'--device is cpu' if asked == 'cpu' else why}"
        )
    if kind == "rehearsal":
        return kind
    # Otherwise an Accelerator would take a GPU, or ignore the other CPU ranks.
    os.environ["ACCELERATE_USE_CPU"] = "true"
    return "cpu"


def take(kind: str, backend: str, rank: int, ranks: int, may_share: bool) -> tuple[int, bool]:
    """Makes this rank's GPU the current one. Gives its index, and whether ranks share GPUs."""
    count = torch.accelerator.device_count()
    here = int(os.getenv("LOCAL_WORLD_SIZE", ranks))
    if here > count and not may_share:
        raise InputError(
            f"{here} ranks need a GPU each, but this machine has {count}; "
            "pass --share-gpu, or --device cpu"
        )
    if here > count and backend == "nccl":
        # NCCL refuses two ranks on one GPU of one host, so each rank poses as a host of its own.
        os.environ.update(NCCL_HOSTID=f"assay-rank-{rank}", NCCL_NET="Socket", NCCL_NVLS_ENABLE="0")
        os.environ.update(NCCL_IB_DISABLE="1", NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1")
    index = int(os.getenv("LOCAL_RANK", 0)) % count
    if "LOCAL_RANK" in os.environ:
        # accelerate, transformers and FSDP all take this variable for the index of the rank's GPU.
        os.environ["LOCAL_RANK"] = str(index)
    torch.accelerator.set_device_index(index)
    torch.accelerator.set_stream(torch.Stream(torch.device(kind, index)))
    return index, here > count


def gpu_state(device: torch.device) -> str | None:
    if device.type != "cuda" or not shutil.which("nvidia-smi"):
        return None
    gpu = f"--id=GPU-{torch.cuda.get_device_properties(device).uuid}"
    query = "--query-gpu=clocks.sm,clocks.mem,temperature.gpu,clocks_throttle_reasons.active"
    command = ["nvidia-smi", "--format=csv", gpu, query]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def meet(file: str) -> tuple[dist.Store, int, int]:
    """The store, this rank and the world size. Ranks meet in a file, unless torchrun made them."""
    if file:
        rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        store: dist.Store = dist.FileStore(file, world)
        store.set_timeout(_LONG_WAIT)
    else:
        store, rank, world = next(dist.rendezvous("env://", timeout=_LONG_WAIT))
    prefix = f"assay{os.getenv('TORCHELASTIC_RESTART_COUNT', '')}"
    return dist.PrefixStore(prefix, store), rank, world


def form_groups(backend: str, store: dist.Store, rank: int, world: int) -> Any:
    """Makes the default group, which the cases use, and returns one for the harness alone."""
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=_LONG_WAIT)
    return dist.new_group(backend="gloo", timeout=_LONG_WAIT)
