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

from . import PLAIN_TERMS, Exact, plain_share

_TORCHS_GUARD = 1e-6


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


def _longest(model: nn.Module) -> int:
    return max((grad.numel() for grad in gradients(model).values()), default=0)


def _rounded(value: Tensor, dtype: torch.dtype | None, count: int, more: float = 0) -> Exact:
    """A running sum of `count` squares rounds as often."""
    return Exact(value, dtype, value.abs(), torch.float64, 1 + count**0.5 / PLAIN_TERMS + more)


def norm_alone(model: nn.Module, max_norm: float) -> Exact:
    return _rounded(torch.tensor(grad_norm(model), dtype=torch.float64), None, _longest(model))


def clip_grad(
    model: nn.Module, max_norm: float, pick: Callable[[Tensor], Tensor] = local_values
) -> dict[str, object]:
    """The norm, and the picked values of each gradient after clipping."""
    norm, count = norm_alone(model, max_norm), _longest(model)
    total, found = norm.value.item(), gradients(model)
    # Torch's own adds this to the norm that it divides by, and so may others.
    share = max((plain_share(grad.dtype) for grad in found.values()), default=1)
    guarded = _TORCHS_GUARD / max(total, max_norm, 1e-300) / share

    def clipped(values: Tensor) -> Tensor | Exact:
        if total > max_norm:
            return _rounded(values.double() * (max_norm / total), values.dtype, count, guarded)
        if (total + _TORCHS_GUARD) * (1 + share * norm.growth) > max_norm:
            return _rounded(values.to(torch.float64, copy=True), values.dtype, count, guarded)
        return values.clone()

    return {"norm": norm, "grads": {name: clipped(pick(grad)) for name, grad in found.items()}}
