"""What is ordinary for logits, their labels, and the keywords that go with them."""

import math
from typing import Any

import torch
from torch import Tensor

from assay_catalog import Floats, Labels, Number, OneOf, Size
from assay_catalog.arguments import Argument
from assay_catalog.record import Function

VOCABULARY = Size(1, 262_208, real=(32_000, 50_257, 128_256, 151_936))
_MASKS = (-math.inf, -1e4, torch.finfo(torch.float32).min)
LOGITS = Floats("... vocabulary", std=2, large=16, offset=100, special=_MASKS)
LABELS = Labels("...", "vocabulary", padding="ignore_index", dtypes=(torch.int64, torch.int32))
KEYWORDS: dict[str, Argument] = {
    "chunk_size": OneOf([1, 2, 7, 1000], optional=True),
    "temperature": Number(0.1, 4, usual=(0.7, 1.0), optional=True),
    "ignore_index": OneOf([-100, 0, -1, 2], optional=True),
    "dtype": OneOf([torch.float32], optional=True),
}


def both_upstreams(upstreams: Function, value: Any, first: int = 0) -> Tensor:
    """Those of the log-probs and the entropy, stacked. `value` starts with the `first`."""
    given = {first + i: each for i, each in enumerate(upstreams(value)) if each is not None}
    zeros = torch.zeros_like(next(iter(given.values())))
    return torch.stack([given.get(0, zeros), given.get(1, zeros)])
