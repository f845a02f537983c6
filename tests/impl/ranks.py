"""Runs a script of this folder on four ranks."""

import json
import os
import subprocess
import sys
from pathlib import Path


def on_four_ranks(script, folder):
    """Each rank gets its number and the folder, and writes NUMBER.json there."""
    settings = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, Path(__file__).with_name(script)]
    ranks = [
        subprocess.Popen([*command, str(rank), folder], env=os.environ | settings)
        for rank in range(4)
    ]
    try:
        assert [rank.wait(timeout=600) for rank in ranks] == [0] * 4
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(4)]
