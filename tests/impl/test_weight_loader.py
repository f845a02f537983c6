"""What the catalog cannot show of WeightLoader: messages, logging, progress, and training after."""

import inspect
import json
import logging.handlers
import os
import resource
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from torch_assay import CheckpointError, WeightLoader

FLOAT8 = torch.ones(4, 4).to(torch.float8_e4m3fn)
OWN_HEAD = {"head.weight": torch.ones(7, 4)}


class Tied(nn.Module):
    """Only its config declares the tie. On two ranks it has uneven and empty shards."""

    def __init__(self):
        super().__init__()
        self.config = SimpleNamespace(tie_word_embeddings=True)
        self.embed = nn.Embedding(7, 4, padding_idx=5)
        self.mix = nn.Linear(4, 4)
        self.gain = nn.Linear(4, 1)
        self.head = nn.Linear(4, 7, bias=False)

    def get_input_embeddings(self):
        return self.embed

    def get_output_embeddings(self):
        return self.head

    def forward(self, tokens):
        hidden = self.mix(self.embed(tokens))
        return self.head(hidden * self.gain(hidden))


def empty():
    with torch.device("meta"):
        return Tied()


def tie(model):
    model.head.weight = model.embed.weight
    return model


def stored(**changes):
    torch.manual_seed(0)
    tensors = {**Tied().state_dict(), "head.weight": None, **changes}
    return {key: tensor for key, tensor in tensors.items() if tensor is not None}


@pytest.fixture
def write(tmp_path):
    def write(tensors, name="model.safetensors"):
        save_file(tensors, tmp_path / name)
        return tmp_path

    return write


def test_signatures_can_be_inspected_and_the_class_extended(write):
    assert str(inspect.signature(WeightLoader.load)) == (
        "(model, weights_path, device=None, *, dtype=torch.float32, strict=False, progress=None)"
    )
    assert str(inspect.signature(WeightLoader._init_parameter)) == "(model, name)"

    class Mine(WeightLoader):
        pass

    assert Mine().load(empty(), write(stored())) is None


def test_missing_and_unexpected_keys_are_logged_or_under_strict_refused(write, caplog):
    folder, model = write(stored(**{"mix.bias": None, "extra": torch.ones(1)})), empty()
    with pytest.raises(ValueError, match=r"missing keys: mix\.bias; unexpected keys: extra"):
        WeightLoader.load(model, folder, "cpu", strict=True)
    assert all(parameter.is_meta for parameter in model.parameters())
    assert model.head.weight is not model.embed.weight

    WeightLoader.load(model, folder, "cpu")
    missing, unexpected = caplog.records
    assert (missing.name, missing.levelname) == ("torch_assay.loading", "WARNING")
    assert "missing keys: mix.bias" in missing.message
    assert "unexpected keys: extra" in unexpected.message
    assert torch.equal(model.mix.weight, stored()["mix.weight"])


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"other": torch.ones(1)}, "no key that matches.*needs embed.weight.*has other"),
        (
            stored(**{"mix.bias": torch.ones(3), "gain.bias": torch.ones(2)}),
            r"(?s)'mix.bias' has shape \(4,\) in the model and \(3,\).*'gain.bias'",
        ),
        (stored(**{"mix.bias": torch.ones(4, dtype=torch.complex64)}), "'mix.bias' is Complex"),
        (stored(**{"mix.weight": torch.ones(4, 4).char()}), "'mix.weight' is Char.*dequantise"),
        (
            stored(**{"mix.weight": FLOAT8, "mix.weight_scale_inv": torch.ones(1)}),
            "'mix.weight' is Float8.*'mix.weight_scale_inv'.*dequantise",
        ),
    ],
)
def test_a_refusal_says_why_and_leaves_the_model_alone(write, tensors, message):
    model = Tied().bfloat16()
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    with pytest.raises(ValueError, match=message):
        WeightLoader.load(model, write(tensors), "cpu")
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_files_with_no_index_must_be_unambiguous_and_complete(write):
    folder = write(stored(), "a-00001-of-00002.safetensors")
    with pytest.raises(FileNotFoundError, match="needs 2 shards"):
        WeightLoader.load(empty(), folder, "cpu")
    write(stored(), "a-00002-of-00002.safetensors")
    with pytest.raises(ValueError, match="is in both"):
        WeightLoader.load(empty(), folder, "cpu")


@pytest.mark.parametrize(
    ("keywords", "error"),
    [
        ({"dtype": torch.int8}, TypeError),
        ({"progress": 1}, TypeError),
        ({"device": "meta"}, ValueError),
    ],
)
def test_bad_arguments_are_refused(write, keywords, error):
    with pytest.raises(error, match=f"WeightLoader: .*{next(iter(keywords))}"):
        WeightLoader.load(empty(), write(stored()), **keywords)


def test_8_bit_floats_load_when_no_scale_is_theirs(write):
    tensors = stored(**{"mix.weight": FLOAT8, "gain.weight_scale": torch.ones(1)})
    WeightLoader.load(model := empty(), write(tensors), "cpu")
    assert torch.equal(model.mix.weight, FLOAT8.float())


@pytest.mark.parametrize("elsewhere", [{}, {"mix.bias": torch.ones(4)}])
def test_a_key_that_is_not_where_the_index_says_is_refused(write, elsewhere):
    write({"extra": torch.ones(1), **elsewhere}, "b.safetensors")
    folder = write(stored(**{"mix.bias": None}), "a.safetensors")
    weight_map = dict.fromkeys(stored(), "a.safetensors") | {"extra": "b.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(ValueError, match=r"lists 'mix\.bias' in .*a\.safetensors, which lacks it"):
        WeightLoader.load(empty(), folder, "cpu")


@pytest.mark.parametrize("make", [empty, Tied, lambda: tie(empty()), lambda: tie(Tied())])
def test_a_declared_tie_is_made_unless_its_ends_differ(write, caplog, make):
    same = stored(**{"head.weight": stored()["embed.weight"]})
    WeightLoader.load(model := make(), write(same), "cpu", strict=True)
    assert model.head.weight is model.embed.weight and not caplog.records
    WeightLoader.load(model := make(), write(stored(**OWN_HEAD)), "cpu", strict=True)
    assert "'embed.weight' and 'head.weight' differ" in caplog.text
    assert_close(dict(model.state_dict()), stored(**OWN_HEAD), rtol=0, atol=0)
    assert isinstance(model.head.weight, nn.Parameter) and model.head.weight.requires_grad


def test_a_tie_that_only_the_code_makes_cannot_take_two_values(write):
    model = tie(empty())
    model.config.tie_word_embeddings = False
    with pytest.raises(CheckpointError, match="differ in the checkpoint but are one tensor"):
        WeightLoader.load(model, write(stored(**OWN_HEAD)), "cpu")


def test_t5_keeps_a_head_of_its_own_as_from_pretrained_does(write):
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"vocab_size": 200, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = T5Config(**sizes, tie_word_embeddings=False)
    tensors = {k: v.clone() for k, v in T5ForConditionalGeneration(config).state_dict().items()}
    tensors["lm_head.weight"][30, 3] += 1
    config.save_pretrained(folder := write(tensors))
    expected = T5ForConditionalGeneration.from_pretrained(folder)
    WeightLoader.load(model := T5ForConditionalGeneration(config), folder, "cpu", strict=True)
    assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert model.decoder.embed_tokens.weight is model.shared.weight is not model.lm_head.weight
    assert model.all_tied_weights_keys == expected.all_tied_weights_keys


def small_transformer(kind, **options):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes, **heads, **options))


@pytest.mark.parametrize(
    ("dropped", "message"),
    [
        (".experts.1.w1.", r"gate_up_proj' .* cannot be put together from .*experts\.0\.w1"),
        (".experts.1.", r"down_proj' has shape \(3, 8, 8\) in the model and \(2, 8, 8\)"),
    ],
)
def test_a_missing_expert_is_refused(tmp_path, write, dropped, message):
    model = small_transformer("mixtral", num_local_experts=3)
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    kept = {key: tensor.clone() for key, tensor in tensors.items() if dropped not in key}
    with pytest.raises(ValueError, match=message):
        WeightLoader.load(model, write(kept), "cpu")


def test_a_conversion_that_splits_a_tensor_is_run_or_refused_by_its_shapes(write, monkeypatch):
    from transformers import conversion_mapping
    from transformers.core_model_loading import Chunk, WeightConverter

    model, fused = small_transformer("llama"), torch.randn(16, 8)
    split = WeightConverter("fused.weight", ["gate_proj.weight", "up_proj.weight"], [Chunk(dim=0)])
    monkeypatch.setattr(conversion_mapping, "get_model_conversion_mapping", lambda _: [split])
    key, mlp = "model.layers.0.mlp.fused.weight", model.model.layers[0].mlp
    WeightLoader.load(model, write({key: fused}), "cpu")
    with pytest.raises(CheckpointError, match=r"\(8, 8\) in the model and \(7, 8\).*fused"):
        WeightLoader.load(model, write({key: torch.ones(14, 8)}), "cpu")
    assert torch.equal(torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]), fused)


@pytest.mark.parametrize("key", ["mix.qweight", "mix.weight_blocks", "mix.weight.absmax"])
def test_a_missing_weight_beside_an_unused_key_is_refused(write, key):
    folder, model = write(stored(**{"mix.weight": None, key: torch.ones(2).int()})), empty()
    with pytest.raises(CheckpointError, match=rf"'mix\.weight' is missing.*{key}.*dequantise"):
        WeightLoader.load(model, folder, "cpu")
    assert all(parameter.is_meta for parameter in model.parameters())


def transposing(state, prefix, *_):
    state[prefix + "weight"] = state[prefix + "weight"].T


class Transposing(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *more):
        transposing(state, prefix)
        super()._load_from_state_dict(state, prefix, *more)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.mix._register_load_state_dict_pre_hook(transposing),
        lambda model: model.mix.register_load_state_dict_post_hook(lambda mix, _: mix.weight.t_()),
        lambda model: setattr(model, "mix", Transposing(4, 4)),
    ],
)
def test_code_that_would_change_what_a_module_loads_is_refused(write, change):
    change(model := empty())
    with pytest.raises(ValueError, match=r"'mix' has .*use load_state_dict"):
        WeightLoader.load(model, write(stored()), "cpu", strict=True)


class Counting(nn.Linear):
    def get_extra_state(self):
        return self.count

    def set_extra_state(self, count):
        self.count = count


@pytest.mark.parametrize("count", [{"steps": 3}, torch.tensor(3)])
def test_extra_state_is_set(tmp_path, count):
    saved = nn.Sequential(Counting(2, 2))
    saved[0].count = count
    torch.save(saved.state_dict(), tmp_path / "model.pt")
    WeightLoader.load(model := nn.Sequential(Counting(2, 2)), tmp_path, "cpu", strict=True)
    assert model[0].count == count


def test_a_buffer_that_is_not_saved_keeps_its_values_and_is_never_made_up(write):
    def with_table(device):
        model = empty()
        model.register_buffer("table", torch.ones(3, device=device), persistent=False)
        return model

    WeightLoader.load(model := with_table("cpu"), write(stored(table=torch.zeros(3))), "cpu")
    assert model.table.tolist() == [1, 1, 1]
    for path in (write(stored()), None):
        with pytest.raises(ValueError, match=r"no initialiser: table; .*init_empty_weights"):
            WeightLoader.load(model := with_table("meta"), path, "cpu")
        assert all(parameter.is_meta for parameter in model.parameters())


def test_a_checkpoint_may_have_more_files_than_the_process_has_descriptors(write):
    tensors = {str(index): torch.full((2,), float(index)) for index in range(300)}
    for key, tensor in tensors.items():
        folder = write({key: tensor}, f"{key}.safetensors")
    model = nn.ParameterList(torch.empty(2, device="meta") for _ in tensors)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 50, limits[1]))
    try:
        WeightLoader.load(model, folder, "cpu", strict=True)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert_close(dict(model.state_dict()), tensors, rtol=0, atol=0)


def test_a_file_that_is_replaced_after_its_header_was_read_is_refused(write):
    folder = write(stored())
    tensors = WeightLoader._iterate_state_dict(folder / "model.safetensors")
    (write(OWN_HEAD, "new") / "new").replace(folder / "model.safetensors")
    with pytest.raises(CheckpointError, match="replaced"):
        next(tensors)


def test_a_folder_whose_name_is_not_utf_8(write, tmp_path, caplog):
    (folder := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    with pytest.raises(FileNotFoundError, match=r"caf\\xe9"):
        WeightLoader.load(empty(), folder, "cpu")
    (write(stored(extra=torch.ones(1))) / "model.safetensors").rename(folder / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"caf\\xe9"):
        WeightLoader.load(empty(), folder, "cpu", strict=True)
    WeightLoader.load(model := empty(), folder, "cpu")
    assert torch.equal(model.mix.weight, stored()["mix.weight"]) and r"caf\xe9" in caplog.text


class Assigning(Tied):
    def _init_weights(self, module):
        if module is self.mix:
            module.weight = nn.Parameter(torch.zeros(4, 4))
            module.bias = nn.Parameter(torch.arange(4.0))
            self.gain.bias = nn.Parameter(torch.zeros(1))
        elif module is self:
            self.embed = nn.Embedding(7, 4)


def test_an_initialiser_that_assigns_sets_only_what_is_missing(write):
    model = Assigning()
    bias = model.mix.bias
    WeightLoader.load(model, write(stored(**{"mix.bias": None})), "cpu")
    expected = stored(**{"mix.bias": torch.arange(4.0), "head.weight": stored()["embed.weight"]})
    assert_close(dict(model.state_dict()), expected, rtol=0, atol=0)
    assert model.mix.bias is bias


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_channels_last_is_kept(write, device):
    tensors = nn.Conv2d(3, 4, 2).state_dict()
    model = nn.Conv2d(3, 4, 2, device=device).to(memory_format=torch.channels_last)
    WeightLoader.load(model, write(tensors), "cpu")
    assert model.weight.is_contiguous(memory_format=torch.channels_last)
    assert_close(model.state_dict(), tensors, rtol=0, atol=0)


def test_progress_is_a_bar_or_a_callback_and_silent_for_a_quick_load(write, capsys):
    folder, calls = write(stored()), []
    WeightLoader.load(empty(), folder, "cpu")
    WeightLoader.load(empty(), folder, "cpu", progress=lambda *counts: calls.append(counts))
    assert calls[-1] == (sum(tensor.nbytes for tensor in stored().values()),) * 2
    assert not capsys.readouterr().err
    WeightLoader.load(empty(), folder, "cpu", progress=True)
    assert "Loading weights: 100%" in capsys.readouterr().err


@pytest.mark.parametrize("make", [empty, Tied, lambda: Tied().bfloat16()])
def test_parameters_keep_their_identity_and_attributes(write, make):
    model = make()
    parameter = model.mix.weight.requires_grad_(False)
    parameter.no_decay = True
    WeightLoader.load(model, write(stored()), "cpu")
    assert model.mix.weight is parameter
    assert parameter.no_decay and not parameter.requires_grad
    assert_close(parameter, stored()["mix.weight"], rtol=0, atol=0)


def test_a_parameter_with_no_initialiser_is_named_in_a_warning(caplog):
    model = nn.ParameterDict(
        {"made": torch.full((2,), 3.0), "scale": torch.empty(2, device="meta")}
    )
    WeightLoader.load(model, None, "cpu")
    assert (model["made"].tolist(), model["scale"].tolist()) == ([3, 3], [1, 1])
    assert "keep their values: made" in caplog.text and "default values: scale" in caplog.text


def test_two_ranks(write):
    folder = write(stored())
    for name, changes in {"own_head": OWN_HEAD, "no_bias": {"gain.bias": None}}.items():
        (folder / name).mkdir()
        write(stored(**changes), f"{name}/model.safetensors")
    (folder / "linear").mkdir()
    write(nn.Linear(5, 4).state_dict(), "linear/model.safetensors")
    ranks = [subprocess.Popen([sys.executable, __file__, str(rank), folder]) for rank in range(2)]
    try:
        assert [rank.wait(timeout=240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def sharded(model=None):
    from torch.distributed.fsdp import fully_shard

    model, mesh = model or empty(), dist.init_device_mesh("cpu", (2,))
    fully_shard(model.mix, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def whole(model):
    return {key: tensor.full_tensor() for key, tensor in model.state_dict().items()}


def check_training_matches_an_unsharded_model(folder):
    plain, model = empty(), sharded()
    for each in (plain, model):
        WeightLoader.load(each, folder, "cpu")
        optimizer = torch.optim.SGD(each.parameters(), lr=0.5, foreach=False)
        for _ in range(3):
            each(torch.arange(7)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_close(whole(model), dict(plain.state_dict()))


def check_random_values_are_rank_0s_unsharded_ones(rank):
    torch.manual_seed(0)
    WeightLoader.load(plain := empty(), None, "cpu")
    torch.manual_seed(rank)
    WeightLoader.load(model := sharded(), None, "cpu")
    assert_close(whole(model), dict(plain.state_dict()), rtol=0, atol=0)
    assert not plain.embed.weight[5].any()


def check_an_initialiser_may_write_through_to_local():
    class Local(Tied):
        def _init_weights(self, module):
            if module is self.mix:
                module.bias.to_local().fill_(3)

    WeightLoader.load(model := sharded(Local()), None, "cpu")
    assert model.mix.bias.to_local().tolist() == [3, 3]


def check_a_failure_on_one_rank_is_raised_on_both(rank, folder):
    with pytest.raises(FileNotFoundError, match=r"absent.*found by rank 1"):
        WeightLoader.load(sharded(), folder / "absent" if rank else folder, "cpu")

    def fail_while_reading(done, total):
        if rank == 1:
            raise OSError("the disk is gone")

    with pytest.raises(OSError, match=r"the disk is gone \(found by rank 1\)"):
        WeightLoader.load(sharded(), folder, "cpu", progress=fail_while_reading)


def check_keys_are_reported_for_all_stages(rank, folder):
    def stage():
        names = ["gain"] if rank else ["embed", "mix"]
        return nn.ModuleDict({name: getattr(empty(), name) for name in names})

    log = logging.handlers.BufferingHandler(100)
    logging.getLogger("torch_assay.loading").addHandler(log)
    WeightLoader.load(stage(), folder, "cpu", strict=True)
    assert not log.buffer
    WeightLoader.load(stage(), folder / "no_bias", "cpu")
    WeightLoader.load(stage(), folder / "own_head", "cpu")
    if rank == 0:
        missing, unexpected = (record.getMessage() for record in log.buffer)
        assert "missing keys: gain.bias." in missing
        assert unexpected.endswith("unexpected keys: head.weight")
    with pytest.raises(ValueError, match=r"strict=True, but has missing keys: gain\.bias \("):
        WeightLoader.load(stage(), folder / "no_bias", "cpu", strict=True)
    with pytest.raises(ValueError, match=r"has 'gain\.bias', but the one that rank 1 sees"):
        WeightLoader.load(sharded(), folder / "no_bias" if rank else folder, "cpu")


def check_a_shared_parameter_cannot_be_untied_under_a_wrapper(folder):
    wrapped = {"FSDP": sharded(tie(empty())), "DDP": DistributedDataParallel(tie(Tied()))}
    for name, model in wrapped.items():
        with pytest.raises(ValueError, match=f"{name} already holds them as one parameter"):
            WeightLoader.load(model, folder / "own_head", "cpu")
    assert all(parameter.is_meta for parameter in wrapped["FSDP"].parameters())


def check_changes_that_would_break_a_wrapper_are_refused(rank, folder):
    ddp, fsdp = DistributedDataParallel(tie(Tied()).double()), sharded()
    WeightLoader.load(fsdp, folder, "cpu", dtype=torch.float64)
    fsdp(torch.arange(7)).sum().backward()
    for model in (ddp, fsdp):
        for path in (folder, None):
            with pytest.raises(ValueError, match=r"load before .*, or pass dtype=torch\.float64"):
                WeightLoader.load(model, path, "cpu")
        WeightLoader.load(model, folder, "cpu", dtype=torch.float64)
        model.zero_grad()
        model(torch.arange(3) + rank).sum().backward()
    assert_close(ddp.module.mix.weight.grad, fsdp.mix.weight.grad.full_tensor())
    with pytest.raises(ValueError, match=r"cannot tie 'head\.weight'.*load before wrapping"):
        WeightLoader.load(DistributedDataParallel(Tied()), folder, "cpu")


def check_a_tie_across_two_shardings_is_refused_unless_frozen(folder):
    from torch.distributed.fsdp import fully_shard

    fully_shard((model := empty()).head, mesh=dist.init_device_mesh("cpu", (2,)))
    with pytest.raises(ValueError, match=r"sharded differently.*shard them alike, or freeze both"):
        WeightLoader.load(model, folder, "cpu")
    WeightLoader.load(model.requires_grad_(False), folder, "cpu")
    assert torch.equal(model.head.weight.full_tensor(), stored()["embed.weight"])


def check_placements_that_only_a_newer_torch_has(folder):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.fsdp._fully_shard import _fsdp_common as fsdp
    from torch.distributed.tensor import Shard

    if torch.__version__ < "2.16":
        return
    mesh = dist.init_device_mesh("cpu", (2,))
    other = fsdp.FSDPMeshInfo(dist.DeviceMesh.from_group(dist.new_group(), "cpu"), shard_mesh_dim=0)
    plain = nn.Linear(5, 4)
    plain.load_state_dict(load_file(folder / "linear/model.safetensors"))
    for place in (
        lambda parameter: Shard(parameter.dim() - 1),  # Three columns, and two.
        lambda parameter: fsdp.ShardPlacementResult(None, other) if parameter.dim() == 1 else None,
    ):
        model = fully_shard(nn.Linear(5, 4, device="meta"), mesh=mesh, shard_placement_fn=place)
        WeightLoader.load(model, folder / "linear", "cpu", strict=True)
        assert_close(model(torch.eye(5)), plain(torch.eye(5)))


def run_rank(rank, folder):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    check_training_matches_an_unsharded_model(folder)
    check_training_matches_an_unsharded_model(folder / "own_head")
    check_random_values_are_rank_0s_unsharded_ones(rank)
    check_an_initialiser_may_write_through_to_local()
    check_a_failure_on_one_rank_is_raised_on_both(rank, folder)
    check_keys_are_reported_for_all_stages(rank, folder)
    check_a_shared_parameter_cannot_be_untied_under_a_wrapper(folder)
    check_changes_that_would_break_a_wrapper_are_refused(rank, folder)
    check_a_tie_across_two_shardings_is_refused_unless_frozen(folder)
    check_placements_that_only_a_newer_torch_has(folder)
    dist.destroy_process_group()


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]))
