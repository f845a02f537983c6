"""Two operators of your own. docs/operators.md explains how to check, time and gate them."""

import torch
import torch.distributed as dist

from assay_catalog import Floats, Number, operator


def rmsnorm(x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6) -> torch.Tensor:
    """Each row over its root mean square, times a weight"""
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def rmsnorm_kernel(x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6) -> torch.Tensor:
    wide = x.float()
    scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (wide * scale * weight.float()).to(x.dtype)


def row_parallel_linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """A linear layer whose inputs are split over the ranks"""
    return x @ weight.T


def row_parallel_kernel(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    mine = x.float() @ weight.float().T
    # Autograd does not see this sum, so each rank's part gets the result's gradient, as it should.
    dist.all_reduce(mine.detach())
    return mine.to(x.dtype)


RECORDS = [
    operator(
        rmsnorm,
        {"x": Floats("... width"), "weight": Floats("width", mean=1), "eps": Number(1e-8, 1e-3)},
        kernel=rmsnorm_kernel,
        timed=[(128, 4096)],
    ),
    operator(
        row_parallel_linear,
        {"x": Floats("... inputs"), "weight": Floats("outputs inputs", std=0.05)},
        kernel=row_parallel_kernel,
        sharded={"x": "inputs", "weight": "inputs"},
        timed=[(128, 1024, 512)],
    ),
]
