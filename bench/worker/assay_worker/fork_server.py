"""Forks clean workers from one process that has done the slow imports, and runs no case itself.

bench/supervise/fork_server.h is the other side. Where a fork would be unsound this process ends,
and the supervisor starts every worker as a new program instead.
"""

import atexit
import contextlib
import gc
import importlib
import json
import mmap
import os
import secrets
import socket
import sys
import time
from collections.abc import Mapping

import torch

from . import selection

# Cases import these late, and they take seconds. What one worker needed of them, the next inherits.
_LIBRARIES = ("torch", "accelerate", "transformers", "peft", "safetensors", "numpy", "sympy")

_gaps: list[mmap.mmap] = []


def _import_wanted(wanted: int) -> None:
    for name in os.pread(wanted, 1 << 24, 0).decode().split():
        # Some names are made at run time, and cannot be imported.
        with contextlib.suppress(Exception):
            if name not in sys.modules:
                importlib.import_module(name)
    os.ftruncate(wanted, 0)
    gc.freeze()


def _note_wanted(wanted: int) -> None:
    names = sorted(name for name in list(sys.modules) if name.partition(".")[0] in _LIBRARIES)
    os.pwrite(wanted, " ".join(names).encode(), 0)


def _can_fork() -> bool:
    """A fork has neither a CUDA context nor the threads of its parent, such as OpenMP's."""
    if torch.accelerator.device_count() > 0:
        return False
    # Libraries that are safe to fork, such as OpenBLAS, end their threads when they see one.
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)
    # An ended thread is listed for a moment longer.
    for _ in range(20):
        if len(os.listdir("/proc/self/task")) == 1:
            return True
        time.sleep(0.01)
    return False


def _fork_orphan() -> int:
    """Like `os.fork`, but the child passes to the supervisor, which can then see how it ends."""
    reader, writer = os.pipe()
    with open(reader, "rb") as source, open(writer, "wb", buffering=0) as sink:
        if (middle := os.fork()) != 0:
            sink.close()
            os.waitpid(middle, 0)
            return int(source.readline())
        middle = os.getpid()
        if (child := os.fork()) != 0:
            sink.write(b"%d\n" % child)
            os._exit(0)
    while os.getppid() == middle:
        time.sleep(0.001)
    os.setsid()
    return 0


def _settle(environment: Mapping[str, str | None], rank: int, ranks: int) -> None:
    # What is loaded next lands at a random address, as it would in a new program. Libraries are
    # aligned to 2 MiB, so the gap is wide. It takes addresses, but no memory.
    width = secrets.choice(range(mmap.PAGESIZE, 1 << 30, mmap.PAGESIZE))
    _gaps.append(mmap.mmap(-1, width, mmap.MAP_PRIVATE, prot=0))
    os.environ.update({name: value for name, value in environment.items() if value is not None})
    if threads := environment.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))  # OpenMP read the variable long ago.
    if ranks:
        os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)))


def serve(descriptor: int) -> bool:
    """Returns only in a new worker: whether it is a rank that has peers to meet."""
    wanted = os.memfd_create("wanted modules")
    with socket.socket(fileno=descriptor) as supervisor, supervisor.makefile("rb") as requests:
        for request in map(json.loads, requests):
            children = []
            if request["do"] == "prepare":
                if request["library"]:
                    importlib.import_module("torch_assay")
                    selection.records([])
                _import_wanted(wanted)
                # A plug-in of Torch's may have imported the library, and both sides would get it.
                if ("torch_assay" in sys.modules) != request["library"] or not _can_fork():
                    break
            else:
                for rank in range(request["ranks"] or 1):
                    children.append(_fork_orphan())
                    if children[-1] == 0:
                        _settle(request["environment"], rank, request["ranks"])
                        if rank == 0:
                            atexit.register(_note_wanted, wanted)
                        return request["ranks"] > 0
            supervisor.sendall(json.dumps(children).encode() + b"\n")
    os._exit(0)
