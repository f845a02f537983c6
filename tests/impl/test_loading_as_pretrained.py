"""A loaded model is the one that from_pretrained gives, with get_peft_model after it."""

import copy
import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM

from assay_reference.exact import loading as exact
from torch_assay import CheckpointError, ModelLoader, WeightLoader

ROOT = Path(__file__).parents[2]
F32, BF16 = torch.float32, torch.bfloat16
TOKENS = torch.tensor([[3, 1, 4, 1, 5]])
SIZES = {"vocab_size": 15, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
LLAMA = {"intermediate_size": 12, "num_key_value_heads": 2}
EXPERTS = {"n_routed_experts": 8, "moe_intermediate_size": 4, "first_k_dense_replace": 0}
CONFIGS = {
    "llama": ("llama", LLAMA),
    "tied": ("llama", {**LLAMA, "tie_word_embeddings": True}),
    "gptj": ("gptj", {"rotary_dim": 4}),
    "deepseek": ("deepseek_v3", {**LLAMA, **EXPERTS, "q_lora_rank": 4, "kv_lora_rank": 4}),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    for name, (kind, options) in CONFIGS.items():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES, **options))
        for key, tensor in model.state_dict().items():
            is_router = key.endswith("e_score_correction_bias")
            tensor.copy_(5 + torch.arange(8) / 500 if is_router else torch.randn_like(tensor) / 2)
        model.generation_config.eos_token_id = [2, 11]
        model.save_pretrained(root / name)
        model.to(BF16).save_pretrained(root / f"{name} in bfloat16")
    return root


def on_meta(folder, model_cls=None, **keywords):
    arguments = SimpleNamespace(model_name_or_path=str(folder))
    return ModelLoader(arguments, "meta", **keywords).create_model(model_cls)[0]


def built(folder):
    return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))


def pretrained(folder, dtype=F32):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def edited(source, folder, change):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    change(tensors := load_file(source / "model.safetensors"))
    save_file(tensors, folder / "model.safetensors")
    return folder


def states(model):
    found = exact.states(model).items()
    return {name: t.full_tensor() if hasattr(t, "full_tensor") else t for name, t in found}


def assert_same(model, expected, random=()):
    """Tensors with one of `random` in their names need only the right dtype and spread."""
    ours, theirs = states(model), states(expected)
    for name in [name for name in theirs if any(part in name for part in random)]:
        own, other = ours.pop(name), theirs.pop(name)
        assert own.dtype == other.dtype and own.any() == other.any(), name
        assert other.norm() / 4 <= own.norm() <= other.norm() * 4, name
    assert_close(ours, theirs, rtol=0, atol=0)
    assert exact.ties(model) == exact.ties(expected)


@pytest.mark.parametrize("make", [on_meta, built, lambda folder: built(folder).half()])
def test_what_transformers_keeps_in_float32_is_not_narrowed(saved, make):
    WeightLoader.load(model := make(saved / "deepseek"), saved / "deepseek", "cpu", dtype=BF16)
    assert_same(model, pretrained(saved / "deepseek", BF16))
    assert model.model.layers[0].mlp.gate.e_score_correction_bias.unique().numel() == 8
    assert model.config.dtype == BF16


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_a_rotary_table_is_not_left_as_16_bits_computed_it(saved, dtype):
    folder = saved / "gptj in bfloat16"
    model = on_meta(folder, transformers.GPTJForCausalLM)
    WeightLoader.load(model, folder, "cpu", dtype=dtype)
    assert_same(model, pretrained(folder, dtype))


def test_derived_buffers_follow_the_config_and_not_the_file_or_their_memory(saved, tmp_path):
    stale = {"model.rotary_emb.inv_freq": torch.ones(2)}
    folder = edited(saved / "llama", tmp_path, lambda tensors: tensors.update(stale))
    model = on_meta(folder)
    model.model.rotary_emb.original_inv_freq.fill_(7)  # As to_empty may leave it.
    WeightLoader.load(model, folder, "cpu", strict=True)
    assert_same(model, pretrained(saved / "llama"))


def test_a_model_that_is_wholly_on_meta_gets_its_buffers(saved):
    with torch.device("meta"):
        model = built(saved / "llama")
    WeightLoader.load(model, saved / "llama", "cpu")
    assert_same(model, pretrained(saved / "llama"))


def test_a_quantised_checkpoint_is_refused_and_a_partial_one_loads(saved, tmp_path):
    def pack(tensors):
        for key in [key for key in tensors if ".experts." in key]:
            tensors[key.replace(".weight", ".qweight")] = tensors.pop(key).int()

    model = on_meta(saved / "deepseek")
    with pytest.raises(CheckpointError, match=r"experts\.gate_up_proj' is missing.*qweight"):
        WeightLoader.load(model, edited(saved / "deepseek", tmp_path, pack), "cpu")
    model.config.quantization_config = {"quant_method": "bitnet"}
    with pytest.raises(CheckpointError, match=r"quantised.*config\.quantization_config"):
        WeightLoader.load(model, saved / "deepseek", "cpu")

    model = on_meta(saved / "llama", transformers.LlamaForSequenceClassification)
    WeightLoader.load(model, saved / "llama", "cpu")
    assert_same(model.model, pretrained(saved / "llama").model)


def test_the_generation_config_is_the_stored_one_with_the_users_edits(saved):
    folder = saved / "llama"
    model, plain = on_meta(folder), built(folder)
    assert model.generation_config == pretrained(folder).generation_config
    model.generation_config.eos_token_id = 2
    plain.generation_config.max_new_tokens = 9
    for each in (model, plain):
        WeightLoader.load(each, str(folder), "cpu")
    assert model.generation_config.eos_token_id == 2
    assert plain.generation_config.eos_token_id == [2, 11]
    assert plain.generation_config.max_new_tokens == 9


def test_a_stage_with_only_the_head_of_a_tie_takes_the_stored_embeddings(saved):
    model = on_meta(saved / "tied")
    model.model.embed_tokens = None
    WeightLoader.load(model, saved / "tied", "cpu", strict=True)
    assert torch.equal(model.lm_head.weight, pretrained(saved / "tied").lm_head.weight)


def test_the_files_that_a_config_class_adds_are_read(saved, tmp_path, monkeypatch):
    def move_head(tensors):
        save_file({"lm_head.weight": tensors.pop("lm_head.weight")}, tmp_path / "head.safetensors")

    folder = edited(saved / "llama", tmp_path, move_head)
    monkeypatch.setattr(transformers.LlamaConfig, "extra_files", ["head.safetensors"], False)
    WeightLoader.load(model := on_meta(folder), folder, "cpu", strict=True)
    assert_same(model, pretrained(saved / "llama"))


def test_a_hub_name_loads_from_the_hubs_cache(saved, tmp_path, monkeypatch):
    from huggingface_hub import constants

    repository, commit = tmp_path / "models--someone--small", "0" * 40
    expected = pretrained(saved / "llama")
    expected.save_pretrained(repository / "snapshots" / commit, max_shard_size="1KB")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    loader = ModelLoader(SimpleNamespace(model_name_or_path="someone/small"), "meta")
    model, path = loader.create_model()
    with pytest.raises(FileNotFoundError, match="not a folder"):
        WeightLoader.load(model, "someone/else", "cpu")
    WeightLoader.load(model, path, "cpu", strict=True)
    assert_same(model, expected)
    assert model.generation_config.eos_token_id == [2, 11]


def test_an_older_transformers_than_the_stated_one_is_refused(saved, monkeypatch):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    (lowest,) = (need.split(">=")[1] for need in extras["models"] if "transformers" in need)
    model = on_meta(saved / "llama")
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.5.0")
    for call in (lambda: on_meta(saved / "llama"), lambda: WeightLoader.load(model, None, "cpu")):
        with pytest.raises(ImportError, match=f"needs transformers {lowest} or newer, got 5.5.0"):
            call()


def lora(**options):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "down_proj"], **options})


TARGETS = {"target_modules": ["q_proj"]}
PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 4}
ADAPTERS = {
    "LoRA": (lora(), ["lora_A"]),
    "gaussian": (lora(init_lora_weights="gaussian"), ["lora_A"]),
    "no identity": (lora(init_lora_weights=False), ["lora_A", "lora_B"]),
    "a saved head": (lora(modules_to_save=["lm_head", "norm"]), ["lora_A"]),
    "DoRA": (lora(use_dora=True), ["lora_A"]),
    "DoRA on embeddings": (lora(use_dora=True, target_modules=["embed_tokens"]), ["embedding_B"]),
    "AdaLoRA": (peft.AdaLoraConfig(total_step=9, **TARGETS), ["lora_A", "lora_B"]),
    "IA3": (peft.IA3Config(feedforward_modules=[], **TARGETS), []),
    "LoHa": (peft.LoHaConfig(**TARGETS), ["hada_"]),
    "LoKr": (peft.LoKrConfig(**TARGETS), ["lokr_w2"]),
    "a prompt": (peft.PromptTuningConfig(**PROMPT), ["prompt_encoder"]),
    "a prefix": (peft.PrefixTuningConfig(**PROMPT), ["prompt_encoder"]),
    "P-tuning": (peft.PromptEncoderConfig(encoder_hidden_size=8, **PROMPT), ["prompt_encoder"]),
}


def adapted(model, config):
    torch.manual_seed(0)
    return peft.get_peft_model(model, copy.deepcopy(config))


@pytest.mark.parametrize(("name", "dtype"), [("llama", F32), ("tied", BF16)])
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_adapters_are_as_if_added_after_the_load(saved, caplog, adapter, name, dtype):
    config, random = ADAPTERS[adapter]
    expected = adapted(pretrained(saved / name, dtype), config)
    model = adapted(on_meta(saved / name, dtype=dtype), config)
    WeightLoader.load(model, saved / name, "cpu", dtype=dtype, strict=True)
    assert_same(model, expected, random)
    assert exact.structure(model) == exact.structure(expected)
    assert not [record for record in caplog.records if record.name == "torch_assay.loading"]


def test_injected_adapters_load_and_a_real_loss_is_still_seen(saved, tmp_path):
    config = lora(use_dora=True, modules_to_save=["lm_head"])
    model = peft.inject_adapter_in_model(config, built(saved / "llama"))
    WeightLoader.load(model, saved / "llama", "cpu", strict=True)
    assert_close(model(TOKENS).logits, pretrained(saved / "llama")(TOKENS).logits)

    folder = edited(saved / "llama", tmp_path, lambda tensors: tensors.pop("lm_head.weight"))
    with pytest.raises(CheckpointError, match=r"missing keys: lm_head\.weight$"):
        WeightLoader.load(model, folder, "cpu", strict=True)
    WeightLoader.load(model, folder, "cpu")
    head = model.lm_head
    assert torch.equal(head.original_module.weight, head.modules_to_save["default"].weight)


def test_stored_adapters_are_loaded_and_must_be_whole(saved, tmp_path):
    config = lora(use_dora=True, init_lora_weights=False, modules_to_save=["lm_head"])
    expected = adapted(pretrained(saved / "llama"), config)
    expected.lm_head.modules_to_save["default"].weight.data += 1
    save_file(tensors := expected.state_dict(), tmp_path / "model.safetensors")
    model = adapted(on_meta(saved / "llama"), config)
    WeightLoader.load(model, tmp_path, "cpu", strict=True)
    assert_same(model, expected)
    save_file(
        {k: v for k, v in tensors.items() if "lora_B" not in k}, tmp_path / "model.safetensors"
    )
    with pytest.raises(CheckpointError, match=r"missing keys: .*lora_B"):
        WeightLoader.load(model, tmp_path, "cpu", strict=True)


def as_it_is(model):
    return model


def with_new_parameters(model):
    """As sharding or unpickling gives them: the same values, and no count of writes."""
    for module in model.modules():
        for name, old in module.named_parameters(recurse=False):
            setattr(module, name, torch.nn.Parameter(old.data.clone(), old.requires_grad))
    return model


MOVES = [as_it_is, copy.deepcopy, with_new_parameters]


@pytest.mark.parametrize(
    "adapter", ["LoRA", "gaussian", "DoRA on embeddings", "AdaLoRA", "IA3", "LoHa", "LoKr"]
)
@pytest.mark.parametrize(("fused", "moved"), [(True, as_it_is), *[(False, move) for move in MOVES]])
def test_a_trained_adapter_is_not_started_afresh(saved, adapter, fused, moved):
    model = adapted(built(saved / "llama"), ADAPTERS[adapter][0])
    for _ in range(2):
        WeightLoader.load(model, saved / "llama", "cpu")
    model(TOKENS, labels=TOKENS).loss.backward()
    torch.optim.Adam(model.parameters(), fused=fused).step()
    model.zero_grad()
    model = moved(model)
    trained = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="would lose the trained values"):
        WeightLoader.load(model, saved / "llama", "cpu")
    assert_close(model.state_dict(), trained, rtol=0, atol=0)


@pytest.mark.parametrize(
    "config",
    [
        lora(init_lora_weights=False),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
)
@pytest.mark.parametrize("moved", MOVES)
def test_an_adapter_that_starts_at_random_keeps_its_training(saved, config, moved):
    model = adapted(pretrained(saved / "llama"), config)
    model(TOKENS, labels=TOKENS).loss.backward()
    torch.optim.Adam(model.parameters()).step()
    model.zero_grad()
    model = moved(model)
    trained = copy.deepcopy(model.state_dict())
    WeightLoader.load(model, saved / "llama", "cpu", strict=True)
    assert_close(model.state_dict(), trained, rtol=0, atol=0)


@pytest.mark.parametrize("moved", MOVES)
def test_a_trained_head_beside_an_adapter_that_is_kept_is_not_overwritten(saved, moved):
    config = lora(init_lora_weights=False, modules_to_save=["lm_head"])
    model = adapted(pretrained(saved / "llama"), config)
    for _ in range(2):
        WeightLoader.load(model := moved(model), saved / "llama", "cpu")
    model(TOKENS, labels=TOKENS).loss.backward()
    torch.optim.Adam(model.parameters()).step()
    model.zero_grad()
    with pytest.raises(ValueError, match=r"would lose the trained values of '.*modules_to_save"):
        WeightLoader.load(moved(model), saved / "llama", "cpu")


@pytest.mark.parametrize("odd", [0, 1e-40, float("nan")])
@pytest.mark.parametrize("starts_at_zero", [False, True])
def test_one_odd_tensor_does_not_make_a_copy_look_untrained(saved, odd, starts_at_zero):
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=starts_at_zero)
    model = adapted(pretrained(saved / "llama"), config)
    model(TOKENS, labels=TOKENS).loss.backward()
    torch.optim.Adam(model.parameters()).step()
    model.zero_grad()
    next(p for name, p in model.named_parameters() if "lora_A" in name).data.fill_(odd)
    with pytest.raises(ValueError, match="would lose the trained values"):
        WeightLoader.load(copy.deepcopy(model), saved / "llama", "cpu")


@pytest.mark.parametrize("form", [str, Path])
def test_a_plain_path_stands_for_the_model_arguments(saved, form):
    model, weights = ModelLoader(form(saved / "llama"), "meta").create_model()
    WeightLoader.load(model, weights, "cpu")
    assert_close(model(TOKENS).logits, pretrained(saved / "llama")(TOKENS).logits)


def test_magnitudes_that_may_be_trained_or_stale_are_refused(saved):
    model = adapted(built(saved / "llama"), lora(init_lora_weights=False, use_dora=True))
    with pytest.raises(ValueError, match="would lose the trained values"):
        WeightLoader.load(model, saved / "llama", "cpu")


@pytest.mark.parametrize(
    "leftover",
    [
        lambda memory: memory.fill_(7),
        lambda memory: memory.view(torch.int32).random_(1, 1000),
        lambda memory: memory.view(torch.uint8).random_(),
        lambda memory: memory.zero_().view(-1)[:1].fill_(0.5),
    ],
    ids=["one value", "integers", "any bytes", "mostly zeros"],
)
def test_what_to_empty_leaves_in_an_adapter_is_not_taken_for_training(saved, leftover):
    model = adapted(on_meta(saved / "llama"), lora()).to_empty(device="cpu")
    for parameter in model.parameters():
        leftover(parameter.data)
    WeightLoader.load(model, saved / "llama", "cpu", strict=True)
    assert_close(model(TOKENS).logits, pretrained(saved / "llama")(TOKENS).logits)


def test_a_trained_adapter_on_an_empty_model_is_kept_or_refused(saved, tmp_path):
    expected = adapted(pretrained(saved / "llama"), lora(init_lora_weights=False))
    expected.save_pretrained(tmp_path)
    model = on_meta(saved / "llama")
    with pytest.raises(CheckpointError, match=r"has a PEFT adapter.*PeftModel\.from_pretrained"):
        WeightLoader.load(model, tmp_path, "cpu")
    model = peft.PeftModel.from_pretrained(model, tmp_path, low_cpu_mem_usage=True)
    with pytest.raises(ValueError, match="load the base model first"):  # PEFT moved it to meta.
        WeightLoader.load(model, saved / "llama", "cpu")
    trained = {key: tensor for key, tensor in expected.state_dict().items() if "lora_" in key}
    model.load_state_dict(trained, strict=False, assign=True)
    WeightLoader.load(model, saved / "llama", "cpu", strict=True)
    assert_same(model, expected)


@pytest.mark.parametrize(
    "config",
    [
        lora(init_lora_weights="pissa"),
        lora(trainable_token_indices=[1]),
        peft.VeraConfig(r=2, **TARGETS),
    ],
)
def test_an_adapter_that_cannot_be_initialised_again_is_refused(saved, config):
    model = adapted(built(saved / "llama"), config)
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match="load the base model first, then add the adapter"):
        WeightLoader.load(model, saved / "llama", "cpu")
    assert_same(model, before)


def test_a_merged_adapter_is_refused(saved):
    (model := adapted(built(saved / "llama"), lora())).merge_adapter()
    with pytest.raises(ValueError, match="unmerge first"):
        WeightLoader.load(model, saved / "llama", "cpu")


def test_a_part_of_the_sweep(tmp_path):
    """They have fused, split, transposed and permuted tensors, and ones that stay in float32."""
    names = [f"{name}ForCausalLM" for name in ("GPTJ", "DeepseekV3", "Gemma2", "Mamba", "Inkling2")]
    families = ("T5", "Qwen3VLMoe", "Ernie4_5_VLMoe", "Kimi_K25", "Molmo2")
    names += [f"{name}ForConditionalGeneration" for name in families]
    names = [name for name in names if hasattr(transformers, name)]
    assert len(names) >= 7  # The lowest transformers lacks three.
    command = [sys.executable, ROOT / "scripts/sweep_loading.py", "--out", tmp_path / "out", *names]
    subprocess.run(command, check=True, timeout=600)
    results = [json.loads(line) for line in (tmp_path / "out").read_text().splitlines()]
    assert [set(result["verdicts"].values()) for result in results] == [{"same"}] * len(names)


def test_two_ranks(saved):
    ranks = [subprocess.Popen([sys.executable, __file__, str(rank), saved]) for rank in range(2)]
    try:
        assert [rank.wait(timeout=240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def run_rank(rank, saved):
    from torch.distributed.fsdp import fully_shard
    from transformers.conversion_mapping import register_checkpoint_conversion_mapping
    from transformers.core_model_loading import Chunk, WeightConverter

    def fuse(tensors):
        mlp = "model.layers.0.mlp."
        halves = [tensors.pop(f"{mlp}{half}_proj.weight") for half in ("gate", "up")]
        tensors[mlp + "fused.weight"] = torch.cat(halves)

    config = lora(use_dora=True, modules_to_save=["lm_head"], target_modules=["up_proj"])
    expected = adapted(pretrained(saved / "llama", BF16), config)
    folder = edited(saved / "llama", saved / f"fused {rank}", fuse)
    split = WeightConverter("fused.weight", ["gate_proj.weight", "up_proj.weight"], [Chunk(dim=0)])
    register_checkpoint_conversion_mapping("llama", [split], overwrite=True)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{saved}/store", rank=rank, world_size=2)
    mesh = dist.init_device_mesh("cpu", (2,))

    model = fully_shard(adapted(on_meta(folder), config), mesh=mesh)
    with pytest.raises(ValueError, match=r"lora_.* must be torch\.float32 .*call fully_shard on"):
        WeightLoader.load(model, folder, "cpu", dtype=BF16)
    assert all(parameter.is_meta for parameter in model.parameters())

    model = adapted(on_meta(folder), config)
    fully_shard(model.lm_head, mesh=mesh)
    WeightLoader.load(fully_shard(model, mesh=mesh), folder, "cpu", dtype=BF16, strict=True)
    assert_same(model, expected, ["lora_A"])
    assert_close(model(TOKENS).logits, expected(TOKENS).logits)
    dist.destroy_process_group()


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]))
