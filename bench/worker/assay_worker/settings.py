"""Torch's settings for the whole process, which a contender must leave as it found them."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class _Setting(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]


def _precision(backend: Any) -> _Setting:
    return _Setting(
        lambda: backend.fp32_precision, lambda value: setattr(backend, "fp32_precision", value)
    )


def _common_precision() -> str | None:
    """None once a backend has been given a precision of its own."""
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:
        return None


def _set_common_precision(precision: str | None) -> None:
    if precision is not None:
        torch.set_float32_matmul_precision(precision)


def _autocast(device: str) -> _Setting:
    return _Setting(
        lambda: torch.is_autocast_enabled(device),
        lambda value: torch.set_autocast_enabled(device, value),
    )


def _set_default_device(device: torch.device) -> None:
    # Naming the CPU would leave a mode behind that slows every call.
    torch.set_default_device(None if device.type == "cpu" else device)


def _pop_function_modes(count: int) -> None:
    while torch._C._len_torch_function_stack() > count:
        torch.overrides._pop_mode()


def _pop_dispatch_modes(count: int) -> None:
    while torch._C._len_torch_dispatch_stack() > count:
        torch._C._pop_torch_dispatch_stack(None)


_SETTINGS = {
    "thread count": _Setting(torch.get_num_threads, torch.set_num_threads),
    "default dtype": _Setting(torch.get_default_dtype, torch.set_default_dtype),
    "default device": _Setting(torch.get_default_device, _set_default_device),
    "grad mode": _Setting(torch.is_grad_enabled, torch.set_grad_enabled),
    "CPU autocast": _autocast("cpu"),
    "CUDA autocast": _autocast("cuda"),
    # It also sets the next two, so it is restored before them.
    "matmul precision": _Setting(_common_precision, _set_common_precision),
    "CPU matmul precision": _precision(torch.backends.mkldnn.matmul),  # type: ignore[attr-defined]
    "CUDA matmul precision": _precision(torch.backends.cuda.matmul),
    "cuDNN convolution precision": _precision(torch.backends.cudnn.conv),  # type: ignore[attr-defined]
    "number of function modes": _Setting(torch._C._len_torch_function_stack, _pop_function_modes),
    "number of dispatch modes": _Setting(torch._C._len_torch_dispatch_stack, _pop_dispatch_modes),
    "deterministic mode": _Setting(
        torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms
    ),
    "flushing of subnormals": _Setting(
        lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal
    ),
}
_STREAM = {
    "current stream": _Setting(torch.accelerator.current_stream, torch.accelerator.set_stream)
}


def current() -> dict[str, Any]:
    # Asking for the stream would start the device.
    accelerator = torch.accelerator.current_accelerator()
    in_use = accelerator is not None and torch.get_device_module(accelerator).is_initialized()
    settings = _SETTINGS | _STREAM if in_use else _SETTINGS
    return {name: setting.get() for name, setting in settings.items()}


def undo_import(name: str, before: dict[str, Any]) -> None:
    for change in restore(before):
        print(f"loading {name} changed {change}; that is undone", file=sys.stderr, flush=True)


def restore(before: dict[str, Any]) -> list[str]:
    """Puts them back, and describes each that had changed."""
    now = current()
    changes = [
        f"the {name} from {old} to {now[name]}" for name, old in before.items() if now[name] != old
    ]
    for name, old in before.items() if changes else ():
        if (setting := (_SETTINGS | _STREAM)[name]).get() != old:
            setting.set(old)
    return changes
