"""One architecture, loaded both ways in each mode."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from assay_reference.exact import loading as exact
from torch_assay import ModelLoader, WeightLoader, token_stats_from_model

from .small import small_models

F32, BF16 = torch.float32, torch.bfloat16
TOKENS = torch.tensor([[3, 11, 4, 12, 5, 9]])
FROM_MODEL = "token_stats_from_model"
MODES = {
    # The dtype of the file, the one given to ModelLoader, and the one given to load.
    "float32": (F32, None, F32),
    "dtype=bfloat16": (F32, BF16, BF16),
    "dtype=bfloat16, built in float32": (F32, F32, BF16),
    "from a bfloat16 file": (BF16, None, F32),
}


def logits(model: Any) -> Tensor:
    more = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    torch.manual_seed(0)
    with torch.no_grad():
        return model(input_ids=TOKENS, use_cache=False, **more).logits


def logits_if_any(model: Any) -> Tensor | None:
    """Some need an image or a sound, and some do not run at the sizes that they were given."""
    with contextlib.suppress(Exception):
        return logits(model)
    return None


@dataclass
class Reference:
    """What from_pretrained gave, noted before it ran: a forward pass may cast a tensor."""

    model: Any
    states: dict[str, Tensor]
    logits: Tensor | None

    @classmethod
    def load(cls, model_cls: Any, folder: Path, dtype: torch.dtype) -> "Reference":
        model = model_cls.from_pretrained(folder, dtype=dtype)
        # Tensors in a mapped file may be misaligned, which changes a product's last bits.
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()
        states = {name: state.detach() for name, state in exact.states(model).items()}
        return cls(model, states, logits_if_any(model))


def differences(model: Any, expected: Reference) -> Iterator[str]:
    ours, theirs = exact.states(model), expected.states
    yield from ours.keys() ^ theirs.keys()
    for name in sorted(ours.keys() & theirs.keys()):
        if not exact.same_bits(ours[name].detach(), theirs[name]):
            yield f"{name} ({ours[name].dtype}, for {theirs[name].dtype})"
    if exact.ties(model) != exact.ties(expected.model):
        yield "ties"
    if model.can_generate() and model.generation_config != expected.model.generation_config:
        yield "generation config"
    if expected.logits is not None and not exact.same_bits(logits(model.eval()), expected.logits):
        yield "logits"


def _best_model(name: str) -> Any:
    """The first that runs, or else the first."""
    first = None
    try:
        for model in small_models(name):
            if logits_if_any(model) is not None:
                return model
            first = first or model
    except Exception:
        if first is None:
            raise
    return first


def _verdict(folder: Path, mode: str, expected: Reference) -> str:
    _, built, loaded = MODES[mode]
    try:
        loader = ModelLoader(SimpleNamespace(model_name_or_path=str(folder)), "meta", dtype=built)
        loader.hf_config = type(expected.model.config).from_pretrained(folder)
        model, path = loader.create_model(type(expected.model))
        WeightLoader.load(model, path, "cpu", dtype=loaded)
    except Exception as error:
        return f"refused: {type(error).__name__}: {error}"
    try:
        wrong = list(differences(model, expected))
    except Exception as error:
        wrong = [f"the forward pass raises {error!r}"]
    return f"differs: {len(wrong)}, {', '.join(wrong[:4])}" if wrong else "same"


def _token_stats_verdict(model: Any) -> str:
    """Against the model's own logits, which a larger head spreads enough to reach a soft cap."""
    if (head := model.get_output_embeddings()) is not None and hasattr(head, "weight"):
        head.weight = torch.nn.Parameter(head.weight.detach() * 100)
    logp = logits(model)[:, :-1].double().log_softmax(-1)
    expected = logp.gather(-1, TOKENS[:, 1:, None])[..., 0], torch.special.entr(logp.exp()).sum(-1)
    torch.manual_seed(0)
    try:
        with torch.no_grad():
            found = token_stats_from_model(model, TOKENS)
    except Exception as error:
        return f"refused: {type(error).__name__}: {error}"
    pairs = zip(found, expected, strict=True)
    is_same = all(got.double().allclose(wanted, rtol=1e-4, atol=1e-4) for got, wanted in pairs)
    return "same" if is_same else f"differs: {found}"


def compare(name: str, scratch: Path) -> dict[str, Any]:
    """A verdict for each mode. Raises if transformers itself cannot build, save or load it."""
    source = _best_model(name)
    if hasattr(source, "generation_config"):
        source.generation_config.eos_token_id = [2, 7]
    for dtype in (F32, BF16):
        source.to(dtype).save_pretrained(scratch / str(dtype))

    verdicts, references = {}, {}
    for mode, (stored, _, loaded) in MODES.items():
        folder = scratch / str(stored)
        if (stored, loaded) not in references:
            references[stored, loaded] = Reference.load(type(source), folder, loaded)
        verdicts[mode] = _verdict(folder, mode, references[stored, loaded])
    plain = references[F32, F32]
    if plain.logits is not None and name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
        verdicts[FROM_MODEL] = _token_stats_verdict(plain.model)
    return {"verdicts": verdicts, "ran": plain.logits is not None}
