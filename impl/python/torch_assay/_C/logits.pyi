import torch
from torch import Tensor

def dtensor_stats(
    logits: Tensor,
    labels: Tensor | None,
    temperature: float,
    ignore_index: int | None,
    dtype: torch.dtype | None,
    inplace_backward: bool,
    /,
) -> tuple[Tensor, Tensor]: ...
