"""The small models that checkpoints are written from and loaded into."""

import copy
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import nn

from assay_catalog.context import Context

from .checkpoints import written

INITIAL = 0.5
"""What a Toy's own initialisation fills a parameter with."""
VOCABULARY = 37


class Toy(nn.Module):
    """Has what the loader uses of a transformers model. No size divides among 2, 3 or 4 ranks."""

    def __init__(self) -> None:
        super().__init__()
        self.config = SimpleNamespace(tie_word_embeddings=False)
        self.gain = nn.Parameter(torch.ones(1))
        self.embed = nn.Embedding(17, 16)
        self.q_proj = nn.Linear(5, 7)
        self.k_proj = nn.Linear(5, 1)
        self.o_proj = nn.Linear(7, 5)
        self.down_proj = nn.Linear(1, 5, bias=False).requires_grad_(False)
        self.register_buffer("scale", torch.ones(5))
        self.register_buffer("steps", torch.tensor(0))
        self.register_buffer("table", torch.arange(7.0), persistent=False)

    def _init_weights(self, module: nn.Module) -> None:
        for parameter in module.parameters(recurse=False):
            nn.init.constant_(parameter, INITIAL)

    def init_weights(self) -> None:
        self.apply(self._init_weights)


def emptied(model: nn.Module) -> Any:
    """A copy with its parameters on the meta device, and its buffers and ties as they were."""
    empty = {id(p): nn.Parameter(p.to("meta"), p.requires_grad) for p in model.parameters()}
    return copy.deepcopy(model, empty)


def transformers() -> Any:
    """Imported on first use, because that takes seconds."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def small_config(kind: str, tied: bool = False) -> Any:
    """Its heads divide among 1 to 4 ranks, and its vocabulary does not."""
    more: dict[str, int] = {"intermediate_size": 24, "num_key_value_heads": 12}
    if kind == "gpt2":
        more = {}
    elif kind == "mixtral":
        more |= {"num_local_experts": 3, "intermediate_size": 20}
    return transformers().AutoConfig.for_model(
        kind,
        vocab_size=VOCABULARY,
        hidden_size=24,
        num_hidden_layers=1,
        num_attention_heads=12,
        max_position_embeddings=16,
        bos_token_id=0,
        eos_token_id=0,
        tie_word_embeddings=tied,
        use_cache=False,
        **more,
    )


def from_config(config: Any) -> Any:
    causal = transformers().AutoModelForCausalLM
    return causal.from_config(copy.deepcopy(config), dtype=torch.float32).eval()


def empty_from_config(config: Any, tie: bool = True) -> Any:
    """Parameters on the meta device and real buffers, made without the utilities under test."""
    from accelerate import init_empty_weights
    from transformers.initialization import no_init_weights

    with init_empty_weights(include_buffers=False), no_init_weights():
        model = from_config(config)
    if tie:
        model.tie_weights()
    return model


def save_random(
    config: Any,
    draws: Context,
    folder: Path,
    split: bool = False,
    dtype: Any = torch.float32,
    bare: bool = False,
) -> None:
    """A model as `save_pretrained` writes it. A bare one has no head, and no prefix in its keys."""
    model = from_config(config)
    for parameter in model.parameters():
        mean = 1.0 if parameter.dim() == 1 else 0.0
        parameter.data.copy_(draws.normal(parameter.shape, std=0.2, mean=mean, shared=True))
    model = model.base_model if bare else model
    # Under a process group, transformers otherwise writes on rank 0 only, and waits for it.
    with mock.patch("torch.distributed.is_initialized", return_value=False):
        model.to(dtype).save_pretrained(folder, max_shard_size="6KB" if split else "1GB")


def saved(
    context: Context, kind: str, tied: bool = False, split: bool = False, dtype: Any = torch.float32
) -> Path:
    name = f"{kind} {tied} {split} {dtype}"

    def write(folder: Path) -> None:
        draws = replace(context, key=name, variant=0, draws=0)
        # GPT-2 is bare on the Hub.
        save_random(small_config(kind, tied), draws, folder, split, dtype, bare=kind == "gpt2")

    return written(context, name, write)
