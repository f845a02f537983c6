"""token_stats_from_model, against a model's own logits. The loading sweep tries all kinds."""

import peft
import pytest
import torch
from causal_models import from_logits, lora, tiny, with_gradients
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from torch_assay import token_stats_from_model

IDS = torch.tensor([[0, 0, 4, 1, 5, 9], [2, 6, 5, 3, 5, 66]])
MODELS = {
    "tied": lambda: tiny("qwen2", tie_word_embeddings=True),
    "a soft cap": lambda: tiny("gemma2", final_logit_softcapping=1.5),
    "a scale": lambda: tiny("cohere", logit_scale=0.25),
    "LoRA on a capped head": lambda: tiny("gemma2", lora("lm_head"), final_logit_softcapping=1.5),
    "LoRA with a bias": lambda: tiny("phi", lora("lm_head", lora_bias=True)),
    "DoRA on the head": lambda: tiny("phi", lora("lm_head", use_dora=True)),
    "a saved head": lambda: tiny("llama", lora(modules_to_save=["lm_head"])),
    "a prompt": lambda: tiny(
        "llama", peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_results_and_gradients_are_those_of_the_logits(name):
    model, keywords = MODELS[name](), {"attention_mask": (IDS != 0).long()}
    before = [set(vars(module)) for module in model.modules()]
    found = with_gradients(token_stats_from_model, model, IDS, **keywords)
    assert [set(vars(module)) for module in model.modules()] == before
    assert_close(found, with_gradients(from_logits, model, IDS, **keywords), rtol=1e-4, atol=1e-5)


def test_it_follows_the_state_of_adapters_and_autocast():
    model = tiny("llama", lora("lm_head"))
    with model.disable_adapter():
        assert_close(token_stats_from_model(model, IDS), from_logits(model, IDS))
    with torch.autocast("cpu"):
        assert_close(token_stats_from_model(model, IDS), from_logits(model, IDS), rtol=0, atol=0.05)
    model.merge_adapter()
    assert_close(token_stats_from_model(model, IDS), from_logits(model, IDS))


def test_a_compiled_model_is_not_compiled_again_for_each_call():
    model, graphs, counts = tiny("gemma2", final_logit_softcapping=1.5), [], []
    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    for _ in range(3):
        assert_close(token_stats_from_model(compiled, IDS), from_logits(model, IDS))
        counts.append(len(graphs))
    assert counts[1] == counts[2] > 0


def test_nothing_has_the_size_of_the_logits():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    model, ids = tiny("llama", vocab_size=9001), IDS.repeat(9, 1)
    with Watch():
        with_gradients(token_stats_from_model, model, ids)
    assert max(sizes) < ids.numel() * 9001 / 4


@pytest.mark.parametrize(
    "change",
    [
        torch.relu,
        lambda x: x.clamp(max=1),
        lambda x: x.tanh() + torch.ones(67),
        lambda x: x * torch.rand(6, 1),
    ],
)
def test_a_model_that_does_more_to_its_logits_is_refused(change):
    model = tiny("llama")
    model.lm_head.register_forward_hook(lambda module, args, logits: change(logits))
    with pytest.raises(NotImplementedError, match="pass its logits to token_stats"):
        token_stats_from_model(model, IDS)
    assert model(IDS).logits.shape == (2, 6, 67)


@pytest.mark.parametrize("keywords", [{"labels": IDS}, {"logit_scale": 0.1}, {"softcap": 2.0}])
def test_keywords_that_the_model_would_swallow_are_refused(keywords):
    with pytest.raises(TypeError, match=f"takes no {next(iter(keywords))}"):
        token_stats_from_model(tiny("llama"), IDS, **keywords)


def test_logits_that_are_cut_short_are_refused():
    with pytest.raises(NotImplementedError, match="logits of shape"):
        token_stats_from_model(tiny("llama"), IDS, logits_to_keep=2)


def test_an_ignored_token_has_a_log_prob_of_zero():
    logprobs, _ = token_stats_from_model(tiny("llama"), IDS, ignore_index=5)
    assert torch.equal(logprobs == 0, IDS[:, 1:] == 5)
