"""Tiny causal models, and what their own logits say."""

import peft
import torch
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = {"vocab_size": 67, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}


def tiny(kind, adapter=None, **settings):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES | HEADS | settings))
    model = model if adapter is None else peft.get_peft_model(model, adapter)
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1 if "magnitude" in name else 0, 0.4)
    return model


def lora(*targets, **settings):
    return peft.LoraConfig(
        r=3, target_modules=["q_proj", *targets], task_type="CAUSAL_LM", **settings
    )


def from_logits(model, ids, **keywords):
    logp = model(input_ids=ids, **keywords).logits[:, -ids.shape[1] : -1].float().log_softmax(-1)
    return logp.gather(-1, ids[:, 1:, None])[..., 0], -(logp.exp() * logp).sum(-1)


def with_gradients(function, model, ids, **keywords):
    model.zero_grad()
    logprobs, entropy = function(model, ids, **keywords)
    (logprobs - entropy / 2).mean().backward()
    grads = [p.grad for p in model.parameters() if p.grad is not None]
    return [
        logprobs,
        entropy,
        *(g.full_tensor() if hasattr(g, "full_tensor") else g for g in grads),
    ]
