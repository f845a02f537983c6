"""The record for log-probs and entropy from a whole model."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from assay_catalog.context import Context
from assay_catalog.record import Bound, Call, Case, Record
from assay_reference.exact import logits as exact

from .loading import models
from .logits import two_originals

_SIZES = {"vocab_size": 601, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0}
_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "a plain head": ("llama", {}),
    "a soft cap": ("gemma2", {"final_logit_softcapping": 2.0, "head_dim": 8}),
    "a scale": ("granite", {"logits_scaling": 4.0}),
    "a bias": ("phi", {}),
}


def _inputs(kind: str, settings: dict[str, Any], context: Context) -> Call:
    transformers = models.transformers()
    config = transformers.AutoConfig.for_model(kind, **_SIZES, **_HEADS, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for parameter in model.to(context.device).eval().requires_grad_(False).parameters():
        parameter.copy_(context.normal(parameter.shape, std=0.5))
    tokens = context.integers((2, 7), config.vocab_size)
    return Call(model, tokens, temperature=0.7).holding(
        lambda: [p.data for p in model.parameters()]
    )


def _exact(model: Any, tokens: Tensor, **keywords: Any) -> Any:
    logits = copy.deepcopy(model).double()(input_ids=tokens).logits[:, :-1]
    found = exact.token_stats(logits, tokens[:, 1:], dtype=torch.float32, **keywords)
    return tuple(replace(each, accumulator=torch.float32) for each in found)


def _through_logits(originals: Any) -> Any:
    stats = two_originals(originals)
    return lambda model, ids, **more: stats(model(input_ids=ids).logits[:, :-1], ids[:, 1:], **more)


RECORDS = [
    Record(
        utility="token_stats_from_model",
        family="logits",
        summary="Each next token's log-prob and entropy from a model, without the full logits",
        cases=[
            Case(name, partial(_inputs, *model), torch.float32, golden=False, original=False)
            for name, model in _MODELS.items()
        ],
        exact=_exact,
        # The model's own float32 arithmetic sets it.
        bound=Bound(terms=64),
        kernels=True,
        bind_original=_through_logits,
    )
]
