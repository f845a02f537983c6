from collections.abc import Iterable
from contextlib import _GeneratorContextManager
from typing import TypeVar

from torch import nn

_Module = TypeVar("_Module", bound=nn.Module)

def patch_lora_merge(
    model: _Module, parameter_group: Iterable[str] | None = None, *, exact: bool | None = None
) -> _GeneratorContextManager[_Module]: ...
def patch_lora_unmerge(
    model: _Module, *, exact: bool | None = None
) -> _GeneratorContextManager[_Module]: ...
