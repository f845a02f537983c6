"""`torch.compile` of an original, at its best."""

import sys
from typing import Any

import torch
from torch import Tensor

from assay_catalog.record import Function


class Unchunked:
    """The originals, with entropy in one chunk: a loop over 256 rows takes minutes to compile."""

    def __init__(self, originals: Any) -> None:
        self._originals = originals

    def __getattr__(self, name: str) -> Any:
        original = getattr(self._originals, name)

        def entropy(logits: Tensor, chunk_size: int = 1) -> Tensor:
            return original(logits, len(logits))

        return entropy if name == "entropy_from_logits" else original


def compile_each_shape(original: Function) -> Function:
    from torch._dynamo import config

    # Past these limits, the rest of a sweep would run uncompiled.
    config.recompile_limit = config.accumulated_recompile_limit = sys.maxsize
    return torch.compile(original, dynamic=False)
