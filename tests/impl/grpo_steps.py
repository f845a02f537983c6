"""Trains each model of a folder with stock TRL and with the example, and compares every step."""

import os
import sys
from pathlib import Path

import torch
from torch.testing import assert_close
from transformers import TrainerCallback, set_seed

from torch_assay.examples.grpo import make_trainer


class Gradients(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        grads = [p.grad for p in model.parameters() if p.grad is not None]
        assert all(hasattr(g, "full_tensor") for g in grads) == ("RANK" in os.environ)
        self.steps.append([g.full_tensor() if "RANK" in os.environ else g.clone() for g in grads])


def train(folder, stock):
    set_seed(0)
    settings = {"max_steps": 3, "beta": 0.1, "optim": "sgd", "learning_rate": 0.05}
    trainer = make_trainer(
        str(folder), stock, output_dir=str(folder), disable_tqdm=True, **settings
    )
    trainer.add_callback(gradients := Gradients())
    trainer.train()
    logs = [
        [log[key] for key in ("loss", "entropy", "kl")] for log in trainer.state.log_history[:3]
    ]
    return torch.tensor(logs), gradients.steps


for folder in sorted(Path(sys.argv[1]).iterdir()):
    ours, theirs = train(folder, False), train(folder, True)
    assert all(torch.cat([g.flatten() for g in step]).norm() > 1e-3 for step in theirs[1])
    assert_close(ours, theirs, rtol=1e-3, atol=1e-5)
