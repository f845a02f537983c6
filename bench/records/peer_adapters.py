"""Other people's kernels under each utility's signature. Each adapter takes its module first."""

import sys
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .cuts import AllTies

TRL_UTILS = "trl.trainer.utils"
TRL_UTILS_NEEDS = ("datasets", "pandas")
_TRL_CHUNK_SIZE = 32_768  # What its trainers pass.
_FLASHINFER_RADIX_VOCABULARY = 2048


def _logprobs(losses: Tensor, labels: Tensor, dtype: torch.dtype) -> Tensor:
    return -losses.view(labels.shape).to(dtype)


def cross_entropy(module: Any, logits: Tensor, labels: Tensor, **keywords: Any) -> Tensor:
    """Torch's or quack's."""
    rows, targets = logits.flatten(0, -2), labels.flatten()
    losses = module.cross_entropy(rows, targets, reduction="none", **keywords)
    return _logprobs(losses, labels, logits.dtype)


def liger_cross_entropy(
    module: Any, logits: Tensor, labels: Tensor, inplace_backward: bool = False
) -> Tensor:
    rows, targets = logits.flatten(0, -2), labels.flatten()
    losses = module.liger_cross_entropy(rows, targets, reduction="none", in_place=inplace_backward)
    return _logprobs(losses, labels, logits.dtype)


def trl(name: str, module: Any, logits: Tensor, *args: Any, **keywords: Any) -> Any:
    found = getattr(module, name)(logits, *args, **keywords)
    if isinstance(found, Tensor):
        return found.to(logits.dtype)
    return tuple(result.to(logits.dtype) for result in found)


def trl_kernel(module: Any, logits: Tensor, labels: Tensor, **keywords: Any) -> tuple[Tensor, ...]:
    """What TRL's three functions call on a GPU. It takes up to three dimensions."""
    batch = max(0, logits.dim() - 3)
    found = module.selective_log_softmax_and_entropy(
        logits.flatten(0, batch), labels.flatten(0, batch), **keywords
    )
    return tuple(result.view(labels.shape).to(logits.dtype) for result in found)


def trl_kernel_logprobs(module: Any, logits: Tensor, labels: Tensor) -> Tensor:
    return trl_kernel(module, logits, labels)[0]


def trl_kernel_entropy(module: Any, logits: Tensor, chunk_size: int = 1) -> Tensor:
    return trl_kernel(module, logits, logits.new_zeros(logits.shape[:-1], dtype=torch.long))[1]


def _stand_in_for_trl_utils() -> None:
    """The backward pass imports one function from there, which acts only under DeepSpeed."""
    if TRL_UTILS not in sys.modules and not all(map(find_spec, TRL_UTILS_NEEDS)):
        sys.modules[TRL_UTILS] = ModuleType(TRL_UTILS)
        vars(sys.modules[TRL_UTILS])["maybe_gather_lm_head_ctx"] = lambda *_: nullcontext()


def trl_chunked(
    module: Any, hidden: Tensor, weight: Tensor, labels: Tensor, *, entropy: bool
) -> tuple[Tensor, ...]:
    _stand_in_for_trl_utils()
    bias, temperature, softcap, scale, outputs = None, 1.0, None, 1.0, ("entropy",) * entropy
    found = module.ChunkedLogProbFunction.apply(
        hidden, weight, bias, labels, temperature, _TRL_CHUNK_SIZE, softcap, scale, outputs
    )
    return tuple(result.to(hidden.dtype) for result in found[: 1 + entropy])


def _token_stats(found: Any, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """From losses, or from losses and entropies."""
    losses, *entropy = (found,) if isinstance(found, Tensor) else found
    return tuple(result.to(dtype) for result in (-losses, *entropy))


def linear_cross_entropy(
    name: str, module: Any, hidden: Tensor, weight: Tensor, labels: Tensor
) -> tuple[Tensor, ...]:
    losses = getattr(module, name)(hidden, weight, labels, reduction="none")
    return _token_stats(losses, hidden.dtype)


def liger_scaled(
    module: Any, hidden: Tensor, weight: Tensor, labels: Tensor, *, entropy: bool
) -> tuple[Tensor, ...]:
    function = module.LigerFusedLinearScaledCrossEntropyFunction
    found = function.apply(hidden, weight, labels, return_entropy=entropy)
    return _token_stats(found, hidden.dtype)


def liger_scaled_fallback(
    module: Any, hidden: Tensor, weight: Tensor, labels: Tensor, *, entropy: bool
) -> tuple[Tensor, ...]:
    """What `liger_scaled` runs on devices for which it has no kernel."""
    function, temperature, ignore_index = module._FusedLinearPPOFallbackFunction, 1.0, -100
    found = function.apply(hidden, weight, labels, temperature, ignore_index, entropy)
    return _token_stats(found, hidden.dtype)


def top_p_warper(module: Any, logits: Tensor, topp: float = 0.9) -> Tensor | AllTies:
    """It takes logarithms and leaves the renormalising to its caller, so both are timed."""
    rows, warper = logits.flatten(0, -2), module.TopPLogitsWarper(topp)
    warper.top_p = topp / rows.detach().sum(-1, keepdim=True)  # Its own is a share of the total.
    found = warper(None, rows.log()).softmax(-1).view_as(logits)
    return found if found.requires_grad else AllTies(found)


def top_p_renorm(module: Any, logits: Tensor, topp: float = 0.9) -> AllTies:
    """Its `top_p` is a share of the row's sum, but in its kernel for short rows a mass."""
    rows = logits.flatten(0, -2)
    is_share = rows.shape[-1] >= _FLASHINFER_RADIX_VOCABULARY
    top_p = topp / rows.sum(-1, dtype=torch.float32) if is_share else topp
    return AllTies(module.top_p_renorm_probs(rows, top_p).to(logits.dtype).view_as(logits))


def fastsafetensors(module: Any, model: nn.Module, path: str, device: str) -> None:
    files = sorted(map(str, Path(path).glob("*.safetensors")))
    numbered = torch.empty(0, device=device).device  # It cannot select a GPU that has no index.
    with module.fastsafe_open(files, device=str(numbered), nogds=True) as stored:
        tensors = {key: stored.get_tensor(key).float() for key in stored.keys()}  # noqa: SIM118
    model.load_state_dict(tensors, assign=True)
