"""The training example, on a tiny GPT-2 and two ranks."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

EXAMPLE = Path(__file__).parents[2] / "examples/ppo.py"


def test_the_originals_train_as_assay_does(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    if "ASSAY_ORIGINALS" not in os.environ:
        pytest.skip("ASSAY_ORIGINALS is not set")
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=501, n_embd=32, n_layer=1, n_head=2, initializer_range=0.3)
    GPT2LMHeadModel(config).save_pretrained(tmp_path)

    def train(name, *options):
        launch = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--nproc-per-node=2",
        ]
        command = [*launch, EXAMPLE, "--model", tmp_path, "--steps=3", "--out", tmp_path / name]
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
        subprocess.run([*command, *options], env=environment, check=True, timeout=300)
        steps = [
            step for rank in json.loads((tmp_path / name).read_text()) for step in rank["steps"]
        ]
        return [step[key] for key in ("loss", "norm") for step in steps]

    ours = train("ours.json")
    following = ["--originals", os.environ["ASSAY_ORIGINALS"], "--follow", tmp_path / "ours.json"]
    assert train("theirs.json", *following) == pytest.approx(ours, rel=1e-3, abs=1e-5)
    assert min(ours[6:]) > 0.1, "clipping never happened"
