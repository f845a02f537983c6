"""Writes what Torch knows of this machine to a file. It runs apart, since a driver can hang."""

import json
import sys
from pathlib import Path

import torch

if __name__ == "__main__":
    gpus = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    facts = {
        "version": str(torch.__version__),
        "file": torch.__file__,
        "cuda": torch.version.cuda,
        "gpus": [gpu.name for gpu in gpus],
        "architectures": sorted({f"{gpu.major}{gpu.minor}" for gpu in gpus}),
    }
    Path(sys.argv[1]).write_text(json.dumps(facts))
