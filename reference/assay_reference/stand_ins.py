"""Stand-ins for the few names that the originals import from their host projects."""

import importlib.util
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace

import torch
from torch import nn


def _is_module_wrapper(module: object) -> bool:
    from torch.distributed.fsdp import FullyShardedDataParallel

    wrappers = (nn.DataParallel, nn.parallel.DistributedDataParallel, FullyShardedDataParallel)
    return isinstance(module, wrappers)


class _RankLogger(logging.LoggerAdapter):
    def info_rank0(self, message: str) -> None:
        self.info(message)


_HOSTS: dict[str, dict[str, object]] = {
    "mmcv.parallel": {"is_module_wrapper": _is_module_wrapper},
    "swift.utils": {
        "is_wandb_available": lambda: importlib.util.find_spec("wandb") is not None,
        "is_swanlab_available": lambda: importlib.util.find_spec("swanlab") is not None,
    },
    "mindspeed_llm.fsdp2.utils.logging": {
        "get_logger": lambda name: _RankLogger(logging.getLogger(name))
    },
    "mindspeed_llm.fsdp2.utils.global_vars": {"get_args": lambda: SimpleNamespace(cp_size=1)},
}


@contextmanager
def host_projects() -> Iterator[None]:
    """Makes the stand-ins importable while an original is imported, and for no one else."""
    hidden = {name: sys.modules.get(name) for name in _HOSTS}
    for name, members in _HOSTS.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(members)
    try:
        yield
    finally:
        for name, module in hidden.items():
            if module is None:
                del sys.modules[name]
            else:
                sys.modules[name] = module


@contextmanager
def _no_pinning() -> Iterator[None]:
    torch.Tensor.pin_memory = lambda self: self  # type: ignore[assignment,method-assign,misc]
    try:
        yield
    finally:
        del torch.Tensor.pin_memory  # The real one is inherited.


def without_pinning(loader: type) -> type:
    """The original WeightLoader. It pins memory, which is the identity where there is no GPU."""
    if torch.accelerator.is_available():
        return loader
    methods = ("load", "_load_pretrained", "_dispatch_parameter")
    wrapped = {name: staticmethod(_no_pinning()(getattr(loader, name))) for name in methods}
    return type(loader.__name__, (loader,), wrapped)
