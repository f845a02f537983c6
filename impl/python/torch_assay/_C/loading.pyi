from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import _GeneratorContextManager
from os import PathLike
from typing import Any, TypeVar

import torch
from torch import nn

_Module = TypeVar("_Module", bound=nn.Module)

def init_empty_weights() -> _GeneratorContextManager[None]: ...
def reset_hf_initialized_flag(module: nn.Module) -> None: ...
def _find_submodule(module: nn.Module, name: str) -> tuple[nn.Module, str]: ...
def materialize_meta_states(
    module: _Module, device: torch.device | str | int | None = None
) -> _Module: ...
def _shard_ranges(
    shape: Sequence[int], axes: Sequence[Sequence[int]], element_size: int, /
) -> tuple[list[int], list[tuple[int, int]]]: ...

class ModelLoader:
    model_args: Any
    init_device: str
    model_path: str
    trust_remote_code: bool
    train_from_scratch: bool
    hf_config: Any
    dtype: torch.dtype | None
    cp_size: int | None
    def __init__(
        self,
        model_args: Any,
        init_device: str = "cpu",
        *,
        dtype: torch.dtype | None = None,
        cp_size: int | None = None,
    ) -> None: ...
    def load_config(self) -> Any: ...
    def create_model(self, model_cls: Any = None) -> tuple[nn.Module, str | None]: ...
    def _create_on_cpu(self, model_cls: Any = None) -> tuple[nn.Module, None]: ...
    def _create_on_meta(self, model_cls: Any = None) -> tuple[nn.Module, str | None]: ...

class CheckpointError(ValueError): ...

class WeightLoader:
    @staticmethod
    def load(
        model: nn.Module,
        weights_path: str | PathLike[str] | None,
        device: torch.device | str | int | None = None,
        *,
        dtype: torch.dtype = ...,
        strict: bool = False,
        progress: bool | Callable[[int, int], object] | None = None,
    ) -> None: ...
    @staticmethod
    def _init_random(model: nn.Module, device: torch.device | str) -> None: ...
    @staticmethod
    def _load_pretrained(
        model: nn.Module, weights_path: str | PathLike[str], device: torch.device | str
    ) -> None: ...
    @staticmethod
    def _get_state_dict_files(weights_path: str | PathLike[str]) -> list[str]: ...
    @staticmethod
    def _iterate_state_dict(
        filepath: str | PathLike[str],
    ) -> Iterator[tuple[str, torch.Tensor]]: ...
    @staticmethod
    def _dispatch_parameter(model: nn.Module, name: str, tensor: torch.Tensor) -> None: ...
    @staticmethod
    def _dispatch_buffer(
        model: nn.Module,
        name: str,
        buffer: torch.Tensor,
        dtensor_factory: Callable[..., torch.Tensor] | None,
    ) -> None: ...
    @staticmethod
    def _init_parameter(model: nn.Module, name: str) -> None: ...
    @staticmethod
    def _post_process(
        model: nn.Module,
        buffer_dict: Mapping[str, torch.Tensor],
        parameter_names_left: Iterable[str],
        dtensor_factory: Callable[..., torch.Tensor] | None,
    ) -> None: ...
