"""Other people's kernels under each utility's signature, for `--peers`."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from .record import DEVICES, Case, Function, addition_names


@dataclass(frozen=True)
class Peer:
    name: str
    module: str
    adapter: Function
    """Takes the module, then the utility's arguments."""
    devices: Sequence[str] = DEVICES
    fits: Callable[[Case], bool] = lambda case: True
    method: str | None = None
    """Of a utility that is a class."""


def _cross_entropy(name: str, module: Any, logits: Tensor, labels: Tensor) -> Tensor:
    losses = getattr(module, name)(logits.flatten(0, -2), labels.flatten(), reduction="none")
    return -losses.view(labels.shape).to(logits.dtype)


def _linear_cross_entropy(
    name: str, module: Any, hidden: Tensor, weight: Tensor, labels: Tensor
) -> tuple[Tensor]:
    return (-getattr(module, name)(hidden, weight, labels, reduction="none").to(hidden.dtype),)


def _trl(name: str, module: Any, logits: Tensor, *args: Any, **keywords: Any) -> Any:
    found = getattr(module, name)(logits, *args, **keywords)
    if isinstance(found, Tensor):
        return found.to(logits.dtype)
    return tuple(result.to(logits.dtype) for result in found)


def _top_p_warper(module: Any, logits: Tensor, topp: float = 0.9) -> Tensor:
    """It takes logarithms and leaves the renormalising to its caller, so both are timed."""
    rows, warper = logits.flatten(0, -2), module.TopPLogitsWarper(topp)
    warper.top_p = topp / rows.detach().sum(-1, keepdim=True)  # Its own is a share of the total.
    return warper(None, rows.log()).softmax(-1).view_as(logits)


def _top_p_renorm(module: Any, logits: Tensor, topp: float = 0.9) -> Tensor:
    return module.top_p_renorm_probs(logits.flatten(0, -2), topp).to(logits.dtype).view_as(logits)


def _fastsafetensors(module: Any, model: nn.Module, path: str, device: str) -> None:
    files = sorted(map(str, Path(path).glob("*.safetensors")))
    with module.fastsafe_open(files, device=str(device), nogds=True) as stored:
        tensors = {key: stored.get_tensor(key).float() for key in stored.keys()}  # noqa: SIM118
    model.load_state_dict(tensors, assign=True)


def _logprobs_alone(case: Case) -> bool:
    return "log-probs alone" in case.name


_GPU = ["cuda"]
_TRL, _LIGER = "trl.trainer.utils", "liger_kernel.transformers.functional"

PEERS = {
    "entropy_from_logits": [Peer("trl", _TRL, partial(_trl, "entropy_from_logits"))],
    "logprobs_from_logits": [
        Peer("cross_entropy", "torch.nn.functional", partial(_cross_entropy, "cross_entropy")),
        Peer("trl", _TRL, partial(_trl, "selective_log_softmax")),
        Peer("liger", _LIGER, partial(_cross_entropy, "liger_cross_entropy"), _GPU),
        Peer("quack", "quack.cross_entropy", partial(_cross_entropy, "cross_entropy"), _GPU),
    ],
    "token_stats": [Peer("trl", _TRL, partial(_trl, "selective_log_softmax_and_entropy"))],
    "token_stats_from_hidden": [
        Peer(name, module, partial(_linear_cross_entropy, function), _GPU, _logprobs_alone)
        for name, module, function in [
            ("liger", _LIGER, "liger_fused_linear_cross_entropy"),
            ("cut_cross_entropy", "cut_cross_entropy", "linear_cross_entropy"),
        ]
    ],
    "top_p_logits": [
        Peer("TopPLogitsWarper", "transformers", _top_p_warper),
        Peer("flashinfer", "flashinfer.sampling", _top_p_renorm, _GPU),
    ],
    "WeightLoader": [
        Peer(
            "fastsafetensors",
            "fastsafetensors",
            _fastsafetensors,
            fits=lambda case: "Llama" in case.name and case.worlds is None,
            method="load",
        )
    ],
}


def _entered(peer: Peer, case: Case, device: str) -> tuple[object, str]:
    package = peer.module.partition(".")[0]
    if device not in peer.devices:
        return None, "the peer needs a GPU"
    if case.additions:
        return None, f"the peer lacks {addition_names(case.additions)}"
    if find_spec(package) is None:
        return None, f"{package} is not installed; see the `peers` extra"

    # Imported in its first call, so that a package that fails there fails only its own rows.
    def function(*args: Any, **kwargs: Any) -> Any:
        return peer.adapter(importlib.import_module(peer.module), *args, **kwargs)

    return SimpleNamespace(**{peer.method: function}) if peer.method else function, ""


def contenders(utility: str, case: Case, device: str) -> list[tuple[str, object, str]]:
    """Each peer's name, what to call, and why it is skipped if it is."""
    fitting = [peer for peer in PEERS.get(utility, []) if peer.fits(case)]
    return [(peer.name, *_entered(peer, case, device)) for peer in fitting]
