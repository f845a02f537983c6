from typing import Any

from torch import Tensor

def dtensor_stats(
    logits: Tensor, labels: Tensor | None, **keywords: Any
) -> tuple[Tensor, Tensor]: ...
def dtensor_head_stats(
    hidden: Tensor, weight: Tensor, labels: Tensor, **keywords: Any
) -> tuple[Tensor, Tensor]: ...
