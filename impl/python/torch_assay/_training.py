"""Helpers for a training script."""

from ._C.training import (
    print_rank_0,
    setup_accelerator,
    synchronize_forward_on_stage3,
    synchronize_if_distributed,
    to_cuda,
)

__all__ = [
    "print_rank_0",
    "setup_accelerator",
    "synchronize_forward_on_stage3",
    "synchronize_if_distributed",
    "to_cuda",
]
