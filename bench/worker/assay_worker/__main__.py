"""Starts a worker. The supervisor runs this file, with the worker's `malloc` preloaded."""

import ctypes
import os
import sys
from pathlib import Path

if __name__ == "__main__":
    # The supervisor put one entry first in each. Programs that a worker starts must not get them.
    for name in ("LD_PRELOAD", "LD_LIBRARY_PATH"):
        if rest := os.environ.pop(name, "").partition(":")[2]:
            os.environ[name] = rest
    site = Path(__file__).parents[1]
    sys.path.insert(0, str(site))
    ctypes.PyDLL(str(site / "torch_assay/bin/libassay_worker.so")).assay_worker_main()
