"""The real Trainer and the real wandb, kept from disturbing the other cases of a process."""

import atexit
import functools
import importlib.util
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn


@contextmanager
def fresh_accelerate() -> Iterator[None]:
    """Hides accelerate's state, which is the whole process's, and which a Trainer would reset."""
    from accelerate.state import AcceleratorState, GradientState, PartialState

    with ExitStack() as stack:
        for state in (AcceleratorState, GradientState, PartialState):
            stack.enter_context(mock.patch.dict(state._shared_state, clear=True))
        stack.enter_context(mock.patch.dict(os.environ))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        yield


@contextmanager
def real_trainer(
    folder: Path, device: str = "cpu", model: nn.Module | None = None
) -> Iterator[Any]:
    from transformers import Trainer, TrainingArguments

    with fresh_accelerate():
        arguments = TrainingArguments(str(folder), report_to="none", use_cpu=device == "cpu")
        yield Trainer(nn.Linear(1, 1) if model is None else model, arguments)


def lacks_wandb() -> str | None:
    return None if importlib.util.find_spec("wandb") else "wandb is not installed"


@functools.cache
def offline_run(folder: Path) -> Any:
    """The process's one wandb run. It sends nothing, writes only in `folder`, and ends at exit."""
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
    for kind in ("", "CACHE_", "CONFIG_", "DATA_", "ARTIFACT_"):
        os.environ[f"WANDB_{kind}DIR"] = str(folder)
    wandb = importlib.import_module("wandb")
    settings = wandb.Settings(
        console="off",
        disable_git=True,
        x_disable_meta=True,
        x_disable_stats=True,
        x_disable_machine_info=True,
    )
    run = wandb.init(mode="offline", dir=str(folder), settings=settings)
    atexit.register(run.finish)
    return run
