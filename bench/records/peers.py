"""Which of other people's kernels `--peers` enters in a workload."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch

from assay_catalog.record import DEVICES, Case, Function, addition_names, call

from . import peer_adapters as adapters


@dataclass(frozen=True)
class Peer:
    name: str
    module: str
    adapter: Function
    """Takes the module, then the utility's arguments."""
    devices: Sequence[str] = DEVICES
    _: KW_ONLY
    fits: Callable[[Case, str], bool] = lambda case, device: True
    """Whether it has a row in a workload on a device."""
    obstacle: Callable[[Case, str], str | None] = lambda case, device: None
    """Why that row is skipped, if it is."""
    additions: Sequence[str] = ()
    """assay's keywords that it takes too."""
    needs: Sequence[str] = ()
    """Packages that it imports, besides its own."""
    method: str | None = None
    """Of a utility that is a class."""


_GPU, _IN_PLACE = ["cuda"], ["inplace_backward"]
_LIGER = "liger_kernel.transformers.functional"
_LIGER_SCALED = "liger_kernel.ops.fused_linear_scaled_cross_entropy"


def _differentiates(case: Case) -> bool:
    return case.drive is not call


def _forward_only(case: Case, device: str) -> str | None:
    return "the peer has no backward pass" if _differentiates(case) else None


def _only_in_place(case: Case, device: str) -> str | None:
    if _differentiates(case) and "inplace_backward" not in case.additions:
        return "the peer writes its gradient over the logits, so it runs only 'in place'"
    return None


def _on_hopper(case: Case, device: str) -> bool:
    return device == "cuda" and torch.cuda.get_device_capability() == (9, 0)


def _lacks_cutlass(case: Case, device: str) -> str | None:
    if _on_hopper(case, device) and find_spec("cutlass") is None:
        return "on Hopper the peer needs nvidia-cutlass-dsl, which is not installed"
    return None


def _trl(name: str, kernel: Function) -> list[Peer]:
    """On a GPU its functions only call its kernel, whose module imports far less than theirs."""
    return [
        Peer(
            "trl",
            adapters.TRL_UTILS,
            partial(adapters.trl, name),
            fits=lambda case, device: device != "cuda",
            needs=adapters.TRL_UTILS_NEEDS,
        ),
        Peer("trl", "trl.kernels", kernel, fits=lambda case, device: device == "cuda"),
    ]


def _from_hidden(entropy: bool) -> list[Peer]:
    """Those for the workload with entropy, or for the one without."""

    def fits(case: Case, device: str) -> bool:
        return ("log-probs alone" not in case.name) == entropy

    peer = partial(Peer, fits=fits)
    scaled = partial(adapters.liger_scaled, entropy=entropy)
    either = [
        peer("trl", "trl.kernels", partial(adapters.trl_chunked, entropy=entropy)),
        peer("liger_scaled", _LIGER_SCALED, scaled, obstacle=_lacks_cutlass),
        Peer(
            "liger_scaled_fallback",
            _LIGER_SCALED,
            partial(adapters.liger_scaled_fallback, entropy=entropy),
            fits=lambda case, device: fits(case, device) and _on_hopper(case, device),
        ),
    ]
    without_entropy = [
        peer(name, module, partial(adapters.linear_cross_entropy, function), _GPU)
        for name, module, function in [
            ("liger", _LIGER, "liger_fused_linear_cross_entropy"),
            ("cut_cross_entropy", "cut_cross_entropy", "linear_cross_entropy"),
        ]
    ]
    return either if entropy else either + without_entropy


PEERS = {
    "entropy_from_logits": _trl("entropy_from_logits", adapters.trl_kernel_entropy),
    "logprobs_from_logits": [
        Peer("cross_entropy", "torch.nn.functional", adapters.cross_entropy),
        *_trl("selective_log_softmax", adapters.trl_kernel_logprobs),
        Peer(
            "liger",
            _LIGER,
            adapters.liger_cross_entropy,
            _GPU,
            obstacle=_only_in_place,
            additions=_IN_PLACE,
        ),
        Peer("quack", "quack.cross_entropy", adapters.cross_entropy, _GPU, additions=_IN_PLACE),
    ],
    "token_stats": _trl("selective_log_softmax_and_entropy", adapters.trl_kernel),
    "token_stats_from_hidden": [*_from_hidden(entropy=True), *_from_hidden(entropy=False)],
    "top_p_logits": [
        Peer("TopPLogitsWarper", "transformers", adapters.top_p_warper),
        Peer(
            "flashinfer", "flashinfer.sampling", adapters.top_p_renorm, _GPU, obstacle=_forward_only
        ),
    ],
    "WeightLoader": [
        Peer(
            "fastsafetensors",
            "fastsafetensors",
            adapters.fastsafetensors,
            fits=lambda case, device: "Llama" in case.name and case.worlds is None,
            method="load",
        )
    ],
}


def _entered(peer: Peer, case: Case, device: str) -> tuple[object, str]:
    if device not in peer.devices:
        return None, "the peer needs a GPU"
    if lacking := [keyword for keyword in case.additions if keyword not in peer.additions]:
        return None, f"the peer lacks {addition_names(lacking)}"
    if obstacle := peer.obstacle(case, device):
        return None, obstacle
    for package in (peer.module.partition(".")[0], *peer.needs):
        if find_spec(package) is None:
            return None, f"{package} is not installed; see the `peers` and `gpu-peers` extras"

    # Imported in its first call, so that a package that fails there fails only its own rows.
    def function(*args: Any, **kwargs: Any) -> Any:
        return peer.adapter(importlib.import_module(peer.module), *args, **kwargs)

    return SimpleNamespace(**{peer.method: function}) if peer.method else function, ""


def contenders(utility: str, case: Case, device: str) -> list[tuple[str, object, str]]:
    """Each peer's name, what to call, and why it is skipped if it is."""
    fitting = [peer for peer in PEERS.get(utility, []) if peer.fits(case, device)]
    return [(peer.name, *_entered(peer, case, device)) for peer in fitting]
