"""What a loaded model must hold. Loading does no arithmetic, so the right values are exact."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor


def states(model: nn.Module) -> dict[str, Tensor]:
    """Every parameter and buffer, under each of its names."""
    return {
        **dict(model.named_parameters(remove_duplicate=False)),
        **dict(model.named_buffers(remove_duplicate=False)),
    }


def local(tensor: Tensor) -> Tensor:
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()


def shard_like(whole: Tensor, state: Tensor) -> Tensor:
    """The part of `whole` that this rank holds, if it is laid out as `state` is."""
    if not isinstance(state, DTensor):
        return whole
    return local(distribute_tensor(whole, state.device_mesh, state.placements, src_data_rank=None))


def same_bits(a: Tensor, b: Tensor) -> bool:
    if a.is_meta or b.is_meta or (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    integer = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[a.element_size()]
    return torch.equal(a.view(integer), b.to(a.device).view(integer))


def wrong_states(
    model: nn.Module, right: Mapping[str, Tensor], device: str, dtype: torch.dtype = torch.float32
) -> list[str]:
    """The names in `right` whose local shard differs in one bit, or is on another device."""
    found = states(model)

    def is_right(state: Tensor, whole: Tensor) -> bool:
        shard = shard_like(whole.detach(), state)
        shard = shard.to(dtype) if shard.is_floating_point() else shard
        if shard.numel() == local(state).numel() == 0 and state.shape == whole.shape:
            shard = shard.view(local(state).shape)  # FSDP2 gives an empty shard no rows at all.
        return local(state).device.type == device and same_bits(local(state), shard)

    return [name for name in right if name not in found or not is_right(found[name], right[name])]


def ties(model: nn.Module) -> list[str]:
    names: dict[int, list[str]] = {}
    for name, state in states(model).items():
        names.setdefault(id(state), []).append(name)
    return sorted(" = ".join(sorted(group)) for group in names.values() if len(group) > 1)


def structure(model: nn.Module) -> dict[str, list[str]]:
    """All that loading must leave as it was."""
    found, saved = states(model), model.state_dict()
    layouts = {str(state.placements) for state in found.values() if isinstance(state, DTensor)}
    return {
        "tied": ties(model),
        "frozen": [name for name, p in model.named_parameters() if not p.requires_grad],
        "not saved": [name for name in found if name not in saved],
        "placements": sorted(layouts),
    }
