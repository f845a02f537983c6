import torch
from accelerate import Accelerator
from torch import Tensor

def get_global_statistics(
    accelerator: Accelerator,
    xs: Tensor,
    mask: Tensor | None = None,
    device: torch.device | str | int = "cpu",
) -> tuple[Tensor, Tensor, Tensor]: ...
def whiten_on_ranks(
    xs: Tensor, mask: Tensor | None, shift_mean: bool, accelerator: Accelerator
) -> Tensor: ...
def advantages_on_ranks(
    rewards: Tensor,
    ids: Tensor | None,
    size: int,
    eps: float,
    correction: float,
    scale: bool,
    accelerator: Accelerator,
    /,
) -> Tensor: ...
def reduce_mean(tensor: Tensor) -> Tensor: ...

class RunningMoments:
    mean: Tensor | float
    std: Tensor | float
    var: Tensor | float
    count: Tensor | float
    accelerator: Accelerator
    def __init__(self, accelerator: Accelerator) -> None: ...
    def update(self, xs: Tensor) -> tuple[float, float]: ...
