"""LoRA merging. A merged layer must compute what its unmerged forward pass does."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from . import Exact, accumulator_for, products


def layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


def adapters(layer: Any) -> list[str]:
    return [n for n in layer.active_adapters if n in layer.lora_A or n in layer.lora_embedding_A]


def in_group(name: str, group: Sequence[str] | None) -> bool:
    """Whether some entry has all the dotted parts of the name, one after another."""
    parts = name.split(".")
    entries = [entry.split(".") for entry in group or [name]]
    return any(e[i : i + len(parts)] == parts for e in entries for i in range(len(e)))


def _wide(tensor: Tensor) -> Tensor:
    return tensor.detach().double()


def _outputs_last(layer: Any) -> bool:
    return bool(layer.lora_embedding_A) or getattr(layer, "fan_in_fan_out", False)


def _matrix(layer: Any) -> Tensor:
    """The base weight, as outputs by inputs."""
    weight = _wide(layer.base_layer.weight)
    return weight.T if _outputs_last(layer) else weight.flatten(1)


def _product(layer: Any, name: str) -> tuple[Tensor, Tensor]:
    """An adapter's scaled product, and the size of its terms."""
    if name in layer.lora_embedding_A:
        b, a = layer.lora_embedding_B[name], layer.lora_embedding_A[name]
    else:
        b, a = layer.lora_B[name].weight, layer.lora_A[name].weight
    b, a = _wide(b).flatten(1) * layer.scaling[name], _wide(a).flatten(1)
    return products.product(b, a, layer.base_layer.weight.dtype), b.abs() @ a.abs()


def _magnitude(layer: Any, name: str) -> Tensor:
    return _wide(layer.lora_magnitude_vector[name].weight).reshape(-1, 1)


def _parameters(
    layer: Any, matrix: Tensor, terms: Tensor, names: Sequence[str], sign: int
) -> dict[str, Exact]:
    weight = layer.base_layer.weight
    dtype, accumulator = weight.dtype, accumulator_for(weight.dtype)
    matrix, terms = (
        t.T if _outputs_last(layer) else t.reshape(weight.shape) for t in (matrix, terms)
    )
    result = {"weight": Exact(matrix, dtype, terms, accumulator)}
    if getattr(layer.base_layer, "bias", None) is not None:
        parts = [_wide(layer.base_layer.bias)]
        parts += [
            sign * layer.scaling[n] * _wide(layer.lora_B[n].bias)
            for n in names
            if layer.lora_bias[n]
        ]
        stacked = torch.stack(parts)
        result["bias"] = Exact(stacked.sum(0), dtype, stacked.abs().sum(0), accumulator)
    return result


def merged(layer: Any, names: Sequence[str]) -> dict[str, Exact]:
    """The base layer's parameters once these adapters are merged."""
    base = _matrix(layer)
    matrix, terms = base, base.abs() * bool(names)
    for name in names:
        product, size = _product(layer, name)
        matrix, terms = matrix + product, terms + size
        if layer.use_dora[name]:
            factor = _magnitude(layer, name) / (base + product).norm(dim=1, keepdim=True)
            matrix, terms = matrix * factor, terms * factor.abs()
    return _parameters(layer, matrix, terms, names, 1)


def unmerged(layer: Any, names: Sequence[str], norms: dict[str, Tensor]) -> dict[str, Exact]:
    """The base layer's parameters once these adapters, merged with these norms, are taken out."""
    matrix = _matrix(layer)
    terms = matrix.abs()
    for name in reversed(names):
        if layer.use_dora[name]:
            factor = _magnitude(layer, name) / _wide(norms[name]).reshape(-1, 1)
            matrix, terms = matrix / factor, terms / factor.abs()
        product, size = _product(layer, name)
        matrix, terms = matrix - product, terms + size
    return _parameters(layer, matrix, terms, names, -1)
