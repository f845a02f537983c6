"""The gradient norm, from whole gradients in float64."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from . import Exact


def gradients(model: nn.Module) -> dict[str, Tensor]:
    named = model.named_parameters()
    return {name: p.grad for name, p in named if p.requires_grad and p.grad is not None}


def local_values(grad: Tensor) -> Tensor:
    """What this rank holds of a gradient, as a plain dense tensor."""
    return (grad.to_local() if isinstance(grad, DTensor) else grad).detach().to_dense()


def _gathered(grad: Tensor) -> Tensor | None:
    """None on a rank outside the gradient's mesh. Partial terms are widened before their sum."""
    local = local_values(grad).double()
    if not isinstance(grad, DTensor):
        return local
    if grad.device_mesh.get_coordinate() is None:
        return None
    wide = DTensor.from_local(
        local, grad.device_mesh, grad.placements, shape=grad.shape, stride=grad.stride()
    )
    # Torch warns that gathering over two mesh dimensions is slow, which does not matter here.
    with mock.patch.object(logging.getLogger("torch.distributed.tensor._redistribute"), "warning"):
        return wide.full_tensor()


def grad_norm(model: nn.Module) -> float:
    """Each gradient counts once. Those of one name are copies, whose mean square counts."""
    mine = {
        name: whole.square().sum().item()
        for name, grad in gradients(model).items()
        if (whole := _gathered(grad)) is not None
    }
    ranks = [mine]
    if dist.is_initialized():
        ranks *= dist.get_world_size()
        dist.all_gather_object(ranks, mine)
    copies = defaultdict(list)
    for rank in ranks:
        for name, squares in rank.items():
            copies[name].append(squares)
    return math.sqrt(math.fsum(sum(squares) / len(squares) for squares in copies.values()))


def _rounded(value: Tensor, dtype: torch.dtype | None) -> Exact:
    return Exact(value, dtype, value.abs(), torch.float64)


def as_result(norm: float) -> Exact:
    return _rounded(torch.tensor(norm, dtype=torch.float64), None)


def clip_grad(
    model: nn.Module, max_norm: float, pick: Callable[[Tensor], Tensor] = local_values
) -> dict[str, object]:
    """The norm, and the picked values of each gradient after clipping."""
    norm = grad_norm(model)

    def clipped(values: Tensor) -> Tensor | Exact:
        if norm > max_norm:
            return _rounded(values.double() * (max_norm / norm), values.dtype)
        return values.clone()

    grads = {name: clipped(pick(grad)) for name, grad in gradients(model).items()}
    return {"norm": as_result(norm), "grads": grads}
