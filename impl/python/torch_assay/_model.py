"""Log-probs and entropy from a causal model's own forward pass, with its head left out."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ._deferred import Deferred, refuse
from ._logits import token_stats_from_hidden

__all__ = ["token_stats_from_model"]


@contextmanager
def _replaced(module: nn.Module, name: str, method: Callable[..., Any]) -> Iterator[None]:
    before = vars(module).get(name)
    vars(module)[name] = method
    try:
        yield
    finally:
        if before is None:
            del vars(module)[name]
        else:
            vars(module)[name] = before


def _owner_and_head(model: nn.Module) -> tuple[nn.Module, nn.Module]:
    # By class, because PEFT's and FSDP1's wrappers pass on what is asked of an instance.
    owners = (each for each in model.modules() if hasattr(type(each), "get_output_embeddings"))
    owner: Any = next(owners, None)
    head = None if owner is None else owner.get_output_embeddings()
    if head is None:
        refuse("found no head with get_output_embeddings()")
    if owner.config.is_encoder_decoder:
        refuse("the model has an encoder and a decoder")
    return owner, head


def _is_resharded_early(owner: nn.Module, linear: nn.Module) -> bool:
    """Whether FSDP frees the layer's weight before the model has finished with its logits."""
    path = next(name for name, module in owner.named_modules() if module is linear).split(".")
    modules = (owner.get_submodule(".".join(path[: depth + 1])) for depth in range(len(path)))
    return any(hasattr(type(m), "reshard") or hasattr(type(m), "fsdp_modules") for m in modules)


def _deferring(linear: nn.Linear, hidden: Tensor, copies: bool = False) -> Any:
    weight: Tensor = linear.weight
    bias: Tensor | None = linear.bias
    if hidden.dim() != 3:  # DoRA finds its adapter's product this way.
        return nn.functional.linear(hidden, weight, bias)
    if {type(hidden), type(weight)} - {Tensor, nn.Parameter}:
        refuse(f"the head multiplies a {type(hidden).__name__} by a {type(weight).__name__}")
    dtype = weight.dtype
    if torch.is_autocast_enabled(hidden.device.type) and dtype != torch.float64:
        hidden = hidden.to(narrow := torch.get_autocast_dtype(hidden.device.type))
        weight, dtype = weight.to(narrow), torch.float32
    if copies:
        weight = weight.clone() if weight is linear.weight else weight
        bias = None if bias is None else bias.clone()
    return Deferred(((hidden, weight),), bias, dtype)


def _deferring_a_copy(linear: nn.Linear, hidden: Tensor) -> Any:
    return _deferring(linear, hidden, copies=True)


def _defer_head(owner: nn.Module, head: nn.Module, patches: ExitStack) -> None:
    linears = [each for each in head.modules() if isinstance(each, nn.Linear)]
    for linear in linears:
        if linear.out_features != linears[0].out_features:
            continue
        name = "_old_forward" if "_old_forward" in vars(linear) else "forward"  # Accelerate's.
        if getattr(getattr(linear, name), "__func__", None) is not nn.Linear.forward:
            refuse(f"the head, a {type(linear).__name__}, has a forward of its own")
        # A method, since torch.compile would start again for each new closure.
        forward = _deferring_a_copy if _is_resharded_early(owner, linear) else _deferring
        patches.enter_context(_replaced(linear, name, MethodType(forward, linear)))


def _virtual_tokens(model: nn.Module) -> int:
    """Those that PEFT's prompt learning may put before the input."""
    configs = (m.active_peft_config for m in model.modules() if "prompt_encoder" in m._modules)
    return getattr(next(configs, None), "num_virtual_tokens", 0)


def token_stats_from_model(
    model: nn.Module,
    input_ids: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    mask: Tensor | None = None,
    ignore_index: int | None = None,
    dtype: torch.dtype | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    """Each next token's log-prob and entropy, as `[batch, length - 1]`, without the full logits.

    The head's bias, adapters, scale and cap are those that the model applies. One that does more
    to its logits is refused. The first keywords are `token_stats`', and the others the model's.
    """
    if input_ids.dim() != 2 or input_ids.shape[1] == 0:
        raise ValueError(
            f"token_stats_from_model: needs ids of shape [batch, length], got {[*input_ids.shape]}"
        )
    # A model would swallow these.
    for name in ("labels", "logit_scale", "softcap", "bias", "inplace_backward"):
        if kwargs.get(name) is not None:
            raise TypeError(
                f"token_stats_from_model: takes no {name}=; the model and its ids decide"
            )
    owner, head = _owner_and_head(model)
    forward, length = owner.forward, input_ids.shape[1]

    # Within the model's own call, so that the hooks of DDP and FSDP see these as its results.
    def finishing(*args: Any, **more: Any) -> tuple[Tensor, Tensor]:
        output = forward(*args, **more)
        logits = output[0] if isinstance(output, tuple) else output.logits
        if not isinstance(logits, Deferred):
            refuse("the model's logits do not come from a Linear in its head")
        extra = logits.shape[1] - length
        if logits.shape[0] != len(input_ids) or (extra and extra != _virtual_tokens(model)):
            refuse(
                f"the model gives logits of shape {[*logits.shape]} for {[*input_ids.shape]} ids"
            )
        hidden, weight, bias = logits.linear()
        with torch.autocast(hidden.device.type, enabled=False):
            return token_stats_from_hidden(
                hidden[:, extra:-1],
                weight,
                input_ids[:, 1:].to(hidden.device),
                bias=bias,
                temperature=temperature,
                logit_scale=logits.scale * (logits.cap or 1),
                softcap=logits.cap,
                mask=None if mask is None else mask.to(hidden.device),
                ignore_index=ignore_index,
                dtype=dtype or logits.dtype,
            )

    with ExitStack() as patches:
        _defer_head(owner, head, patches)
        patches.enter_context(_replaced(owner, "forward", finishing))
        stats = model(input_ids=input_ids, **{"use_cache": False} | kwargs)
    if not isinstance(stats, tuple) or len(stats) != 2:
        refuse(f"{type(model).__name__} does not return what the model inside it does")
    return stats
