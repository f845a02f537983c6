"""Small PEFT models for the LoRA tests."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import variants
from torch import nn
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

DORA = {"use_dora": True}
BY_PEFT = {"init_lora_weights": "mica"}
LAYERS = {
    "Linear": (lambda: nn.Linear(9, 7), lambda: torch.randn(4, 9)),
    "Conv1D": (lambda: Conv1D(7, 9), lambda: torch.randn(4, 9)),
    "Embedding": (lambda: nn.Embedding(9, 7), lambda: torch.arange(9)),
    "Conv2d": (lambda: nn.Conv2d(3, 5, 2), lambda: torch.randn(2, 3, 4, 4)),
    "channels last": (
        lambda: nn.Conv2d(3, 5, 2).to(memory_format=torch.channels_last),
        lambda: torch.randn(2, 3, 4, 4),
    ),
}


def adapted(*layers, configs=({},)):
    if BY_PEFT in configs and not hasattr(variants, "MiCALinearVariant"):
        pytest.skip("this PEFT has no MiCA")
    torch.manual_seed(0)
    layers = layers or (nn.Linear(9, 7), nn.Linear(7, 5))
    targets = [str(i) for i in range(len(layers))]
    first, *others = (LoraConfig(r=2, target_modules=targets, **config) for config in configs)
    model = get_peft_model(nn.Sequential(*layers), first, "a0")
    for i, config in enumerate(others, 1):
        model.add_adapter(f"a{i}", config)
    model.base_model.set_adapter(list(model.peft_config))
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1 if "magnitude" in name else 0, 0.2)
    return model.eval()


def state(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def attributes(model):
    return [(set(vars(m)), set(getattr(m, "_caches", ()))) for m in model.modules()]


def merged(model):
    return [layer.merged for layer in model.base_model.model]


def assert_same(model, before):
    assert_close(state(model), before, rtol=0, atol=0, equal_nan=True)
