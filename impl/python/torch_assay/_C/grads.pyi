from collections.abc import Iterable

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

def kai_zhang_clip_grad(
    model: nn.Module,
    max_norm: float,
    *,
    pipeline_stage: int = 0,
    per_rank: nn.Module | Tensor | Iterable[nn.Module | Tensor] | None = None,
    per_rank_group: ProcessGroup | DeviceMesh | None = None,
    tied: dict[str, Tensor] | None = None,
) -> float: ...
