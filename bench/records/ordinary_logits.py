"""What is ordinary for logits, their labels, and the keywords that go with them."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from assay_catalog import Floats, Labels, Mask, Number, OneOf, Size, series
from assay_catalog.arguments import Argument
from assay_catalog.description import Description
from assay_catalog.record import Case, Function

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
OPTIONS: dict[str, Argument] = {
    "temperature": Floats(
        "...",
        through=lambda t: (2 * t.tanh()).exp2(),
        dtype=torch.float32,
        gradient=False,
        optional=True,
    ),
    "logit_scale": Number(0.0625, 4, optional=True),
    "softcap": Number(8.0, 50, usual=(30.0,), optional=True),
    "mask": Mask("...", weights=True, optional=True),
}


def with_options(description: Description) -> list[Case]:
    """Cases of their own, so that a candidate that lacks these is still tried on all the rest."""
    wider = replace(
        description,
        arguments={**description.arguments, **OPTIONS},
        additions=("dtype", "ignore_index", *OPTIONS),
    )
    return series.cases(wider, ", with options", share=1 / 16, additions=[*OPTIONS][1:])


def half_masked(labels: Tensor) -> Tensor:
    """The first half of the rows, as a prompt is."""
    return (torch.arange(labels.numel(), device=labels.device) * 2 >= labels.numel()).view_as(
        labels
    )


def both_upstreams(upstreams: Function, value: Any, first: int = 0) -> Tensor:
    """Those of the log-probs and the entropy, stacked. `value` starts with the `first`."""
    given = {first + i: each for i, each in enumerate(upstreams(value)) if each is not None}
    zeros = torch.zeros_like(next(iter(given.values())))
    return torch.stack([given.get(0, zeros), given.get(1, zeros)])
