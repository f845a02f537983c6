"""Rewards normalised within their groups, from the rewards of all ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import Exact, accumulator_for


def _of_all_ranks(mine: Tensor, accelerator: Any) -> list[Tensor]:
    if accelerator is None or not accelerator.use_distributed:
        return [mine.cpu().flatten()]
    found: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(found, mine.cpu().flatten())
    return found


def group_advantages(
    rewards: Tensor,
    groups: int | Tensor,
    *,
    eps: float = 1e-4,
    correction: float = 1,
    scale: bool = True,
    accelerator: Any = None,
) -> Exact:
    batches = _of_all_ranks(rewards.double(), accelerator)
    values = torch.cat(batches)
    if isinstance(groups, Tensor):
        ids = torch.cat(_of_all_ranks(groups, accelerator))
    else:
        ids = torch.arange(len(values)) // groups
    found = values.new_zeros(2, len(values))
    for members in ids.argsort().split(ids.unique(return_counts=True)[1].tolist()):
        own = values[members]
        if len(own) == 0 or own.min() == own.max():
            continue
        spread = own.std(correction=correction) + eps if scale else 1
        advantages = (own - own.mean()) / spread
        # An error in the mean also reaches the spread.
        terms = (
            own.abs().max() / spread * (1 + advantages.abs() if scale else own.new_ones(len(own)))
        )
        found[:, members] = torch.stack([advantages, terms])
    mine = found.split([len(each) for each in batches], 1)[dist.get_rank() if batches[1:] else 0]
    value, terms = (row.reshape(rewards.shape).to(rewards.device) for row in mine)
    dtype = rewards.dtype if rewards.is_floating_point() else torch.get_default_dtype()
    return Exact(value, dtype, terms, accumulator_for(dtype))
