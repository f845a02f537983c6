"""Real logits, from a Hugging Face causal model reading ordinary text."""

import functools

import torch
from torch import Tensor

from assay_reference import InputError

_TEXTS = (
    "The ferry left the harbour at six, an hour before the fog lifted. Most of the passengers "
    "stayed inside with their coffee, but a few stood at the rail and watched the town grow small "
    "behind them. By the time they reached the island the sun was out, the market had opened, and "
    "the first bus of the day was already waiting at the end of the pier.",
    "To make the soup, chop two onions and cook them slowly in butter until they are soft. Add "
    "500 grams of carrots, a litre of stock and a little salt, and let it simmer for 25 minutes. "
    "Blend it until it is smooth. If it seems too thick, add some water; if it tastes flat, a "
    "spoonful of lemon juice will help. It keeps for three days in the fridge.",
)


@functools.cache
def real_logits(name: str) -> tuple[Tensor, Tensor]:
    """Float32 logits of shape (texts, tokens, vocabulary), and the tokens that were read."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        encoded = transformers.AutoTokenizer.from_pretrained(name)(list(_TEXTS))["input_ids"]
        length = min(getattr(model.config, "max_position_embeddings", 1 << 20), *map(len, encoded))
        if length < 2:
            raise ValueError("its tokenizer turns the text into fewer than two tokens")
        tokens = torch.tensor([ids[:length] for ids in encoded])
        with torch.no_grad():
            return model(tokens).logits, tokens
    except Exception as error:
        raise InputError(f"--model {name}: cannot run it as a causal model: {error}") from None
