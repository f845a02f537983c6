"""A default merge and unmerge restores every bit, and keeps little to do so."""

import copy
import io
import itertools
import math
import pickle
import random
import signal
import sys

import pytest
import torch
import torch.distributed as dist
from lora_models import BY_PEFT, DORA, LAYERS, adapted, assert_same, attributes, merged, state
from peft import AdaLoraConfig, LoraConfig, get_peft_model
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

from torch_assay import enable_tuned_kernels, patch_lora_merge, patch_lora_unmerge

pytestmark = pytest.mark.filterwarnings(
    "ignore:fan_in_fan_out", "ignore:Already", "error:patch_lora_unmerge"
)
DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


def merge(model, *names, **keywords):
    with patch_lora_merge(model, **keywords):
        model.merge_adapter(list(names) or None)


def unmerge(model, **keywords):
    with patch_lora_unmerge(model, **keywords):
        model.unmerge_adapter()


def bits(model):
    return [p.detach().cpu().contiguous().view(torch.uint8).clone() for p in model.parameters()]


def kept_bytes(model):
    def size(value):
        if isinstance(value, torch.Tensor):
            return value.untyped_storage().nbytes()
        items = value.values() if isinstance(value, dict) else value
        return sum(map(size, items)) if isinstance(value, dict | list | tuple) else 0

    return sum(size(getattr(module, "_caches", {})) for module in model.modules())


@pytest.mark.usefixtures("version")
def test_any_merge_is_undone_to_the_bit_and_equals_the_plain_one(device):
    draw = random.Random(0)
    for _ in range(60):
        sizes = [draw.choice([1, 5, 32, 33, 100, 257, 4100]), draw.choice([1, 6, 7, 50])]
        layer = draw.choice([nn.Linear, nn.Embedding])(*draw.sample(sizes, 2))
        configs = draw.choice([({},), ({}, {}), (DORA,), ({}, DORA)])
        model = adapted(layer, configs=configs).to(device, draw.choice(DTYPES))
        if DORA not in configs:
            special = draw.choice([-0.0, math.inf, math.nan, 1e-40])
            layer.weight.data.view(-1)[draw.randrange(layer.weight.numel())] = special
        before, names, plain = bits(model), attributes(model), copy.deepcopy(model)
        for each in draw.choice([[()], [(name,) for name in model.peft_config]]):
            merge(model, *each)
            merge(plain, *each, exact=False)
        assert_same(model, state(plain))
        unmerge(model, exact=True) if draw.random() < 0.5 else model.unmerge_adapter()
        assert_close(bits(model), before)
        assert attributes(model) == names


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("configs", [({}, BY_PEFT), (BY_PEFT, {}), ({}, {})])
def test_fused_merges_and_pefts_own_may_follow_each_other(kind, configs):
    if BY_PEFT in configs and kind != "Linear":
        configs = ({}, DORA)
    model = adapted(LAYERS[kind][0](), configs=configs).bfloat16()
    before = state(model)
    merge(model, "a0")
    merge(model, "a1")
    unmerge(model)
    assert_same(model, before)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("config", [{}, DORA])
def test_a_small_adapter_costs_under_a_quarter_of_its_weight(dtype, config):
    torch.manual_seed(0)
    layer = nn.Linear(512, 256).to(dtype)
    model = get_peft_model(nn.Sequential(layer), LoraConfig(r=16, target_modules=["0"], **config))
    model.base_model.model[0].lora_B["default"].weight.data.normal_(0, 0.02)
    merge(model)
    assert layer.weight.nbytes / 100 < kept_bytes(model) < layer.weight.nbytes / 4
    unmerge(model)
    assert kept_bytes(model) == 0


@pytest.mark.parametrize("config", [{"lora_bias": True}, DORA, BY_PEFT])
def test_a_nan_in_an_adapter_leaves_no_trace(config, version):
    model = adapted(configs=(config,)).bfloat16()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data[0] = math.nan
    before = state(model)
    merge(model)
    assert model.base_model.model[0].weight.isnan().any()
    unmerge(model)
    assert_same(model, before)


@pytest.mark.parametrize("where", [merge, unmerge])
def test_exact_false_only_subtracts(where):
    model = adapted(nn.Linear(64, 64)).bfloat16()
    layer, twin = model.base_model.model[0], copy.deepcopy(model)
    a, b, weight = layer.lora_A["a0"].weight, layer.lora_B["a0"].weight, layer.weight.data.clone()
    for sign in (1, -1):
        torch.ops.assay.lora_merge_(weight, b, a, sign * layer.scaling["a0"])
    for step in (merge, unmerge):
        step(model, exact=False if step is where else None)
    assert torch.equal(layer.weight, weight)
    assert not torch.equal(layer.weight, twin.base_model.model[0].weight)
    assert kept_bytes(model) == 0


CHANGES = {
    "one weight": lambda layer: layer.base_layer.weight.data[5, 3].add_(1),
    "every sign": lambda layer: layer.base_layer.weight.data.neg_(),
    "two rows swapped": lambda layer: layer.weight.data.copy_(layer.weight.data.roll(1, 0)),
    "the dtype": lambda layer: layer.double(),
}


@pytest.mark.parametrize(
    ("change", "config"), [*((change, {}) for change in CHANGES), ("one weight", BY_PEFT)]
)
def test_what_changed_while_merged_is_not_patched_from_stale_data(change, config, version):
    model = adapted(nn.Linear(64, 64), configs=(config,))
    merge(model)
    CHANGES[change](model.base_model.model[0])
    plain, changed = copy.deepcopy(model), state(model)
    with pytest.raises(ValueError, match="changed since"):
        unmerge(model, exact=True)
    assert_same(model, changed)
    with pytest.warns(UserWarning, match="changed while it was merged"):
        unmerge(model)
    unmerge(plain, exact=False)
    assert_same(model, state(plain))
    assert kept_bytes(model) == 0


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.lora_A["a0"].weight.data[1, 2].add_(1),
        lambda layer: layer.lora_B["a0"].weight.data.fill_(math.nan),
        lambda layer: layer.set_scale("a0", 0),
    ],
)
def test_an_adapter_that_changed_while_merged_is_refused_before_any_layer_is_unmerged(change):
    model = adapted()
    merge(model)
    change(model.base_model.model[1])
    changed = state(model)
    with pytest.raises(ValueError, match=r"adapters have changed since.*exact=False"):
        unmerge(model)
    assert_same(model, changed)
    unmerge(model, exact=False)
    assert merged(model) == [False, False]


@pytest.mark.parametrize("config", [{}, {"lora_bias": True}, DORA, BY_PEFT])
def test_a_base_that_was_loaded_again_while_merged_stays_as_loaded(config):
    model = adapted(configs=(config,)).bfloat16()
    before = state(model)
    merge(model)
    model.load_state_dict(before)
    unmerge(model)
    assert_same(model, before)


@pytest.fixture
def mesh(tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield dist.init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def test_a_layer_that_was_sharded_while_merged_is_refused_even_if_gathered(mesh):
    model = adapted(nn.Linear(9, 7))
    layer = model.base_model.model[0]
    with patch_lora_merge(model):
        layer.merge()
    fully_shard(model, mesh=mesh).unshard()
    with pytest.raises(ValueError, match="sharded since"):
        layer.unmerge()
    assert layer.merged


@pytest.mark.parametrize("hook", ["register_forward_pre_hook", "register_full_backward_pre_hook"])
@pytest.mark.parametrize("is_merged", [False, True])
def test_a_change_within_a_pass_of_fsdp_is_refused(mesh, hook, is_merged):
    model = fully_shard(adapted(nn.Linear(9, 7)), mesh=mesh)
    layer = model.base_model.model[0]
    if is_merged:
        merge(model, exact=False)
    getattr(layer, hook)(lambda *_: layer.unmerge() if is_merged else layer.merge())
    with patch_lora_merge(model), pytest.raises(ValueError, match="before or after the pass"):
        model(torch.ones(2, 9, requires_grad=True)).sum().backward()
    assert layer.merged == is_merged


def test_an_unmerge_outside_any_patch_is_refused_within_a_pass_too(mesh):
    model = fully_shard(adapted(nn.Linear(9, 7)).bfloat16(), mesh=mesh)
    merge(model, exact=True)
    model.base_model.model[0].register_forward_pre_hook(lambda layer, _: layer.unmerge())
    with pytest.raises(ValueError, match="before or after the pass"):
        model(torch.ones(2, 9, dtype=torch.bfloat16))
    assert merged(model) == [True]


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2)

    def forward(self, x):
        return self.attention(x, x, x)[0]


def attending():
    return get_peft_model(
        Attending(), LoraConfig(target_modules=["attention"], init_lora_weights=False)
    )


def test_attention_still_merges_within_its_own_pass_under_fsdp(mesh):
    model, x = attending(), torch.randn(3, 8)
    with torch.no_grad():
        expected = copy.deepcopy(model)(x)
        with patch_lora_merge(fully_shard(model, mesh=mesh)):
            assert_close(model(x), expected)


@pytest.mark.parametrize("hooked", ["", "base_layer"])
@pytest.mark.parametrize("target", ["", "base_layer.out_proj"])
def test_a_hook_cannot_merge_attention_within_a_pass_of_fsdp(mesh, hooked, target):
    model = fully_shard(attending(), mesh=mesh)
    layer = model.base_model.model.attention
    part = layer.get_submodule(target)
    layer.get_submodule(hooked).register_forward_pre_hook(lambda *_: part.merge())
    with patch_lora_merge(model), pytest.raises(ValueError, match="before or after the pass"):
        model(torch.randn(3, 8))
    assert not part.merged


def test_no_adapter_is_merged_twice_or_dropped():
    model = adapted()
    with pytest.raises(ValueError, match="twice"):
        merge(model, "a0", "a0")
    with patch_lora_merge(model, ["base_model.model.0"]), pytest.raises(ValueError, match="drop"):
        model.merge_and_unload()
    assert merged(model) == [False, False]


def test_a_bias_that_was_trained_while_merged_is_kept():
    model = adapted(nn.Linear(9, 7), configs=(BY_PEFT,))
    layer, before = model.base_model.model[0], state(model)
    merge(model)
    layer.base_layer.bias.data.fill_(2)
    unmerge(model)
    assert_same(model, before | {"base_model.model.0.base_layer.bias": torch.full([7], 2.0)})


def test_either_version_reads_what_the_other_kept():
    model = adapted(nn.Linear(4100, 7)).bfloat16()
    before = state(model)
    try:
        for tuned in (False, True):
            enable_tuned_kernels(tuned)
            merge(model)
            enable_tuned_kernels(not tuned)
            unmerge(model, exact=True)
            assert_close(state(model), before, atol=1e-6, rtol=2**-7)
    finally:
        enable_tuned_kernels(True)


@pytest.mark.parametrize("config", [{}, BY_PEFT])
def test_a_merged_model_pickles_without_assay_and_still_unmerges_exactly(config):
    model = adapted(configs=(config,)).bfloat16()
    before, file = state(model), io.BytesIO()
    merge(model)
    assert b"torch_assay" not in pickle.dumps(model)
    torch.save(model, file)
    file.seek(0)
    loaded = torch.load(file, weights_only=False)
    assert list(loaded.state_dict()) == list(before)
    unmerge(loaded)
    assert_same(loaded, before)


@pytest.mark.parametrize("patch", [patch_lora_merge, patch_lora_unmerge])
def test_a_copy_made_inside_a_patch_is_an_ordinary_model(patch):
    model = adapted()
    with patch(model):
        twin = copy.deepcopy(model)
    assert attributes(twin) == attributes(model)
    assert_same(pickle.loads(pickle.dumps(twin)), state(model))


def test_merge_and_unload_keeps_nothing():
    model = adapted(configs=({}, {}))
    layers = nn.ModuleList(model.base_model.model)
    merge(model, "a0")
    with patch_lora_merge(model):
        model.merge_and_unload()
    assert kept_bytes(layers) == 0


def test_weights_that_are_no_plain_floats_are_left_to_peft():
    class Quantised(nn.Parameter):
        pass

    model = adapted(nn.Linear(9, 7))
    base = model.base_model.model[0].base_layer
    base.weight = Quantised(base.weight.data, requires_grad=False)
    alone = copy.deepcopy(model)
    alone.merge_adapter()
    merge(model)
    assert_same(model, state(alone))
    assert kept_bytes(model) == 0


def ada(*layers):
    config = AdaLoraConfig(target_modules=["0"], total_step=9)
    model = get_peft_model(nn.Sequential(*layers), config)
    for parameter in model.parameters():
        parameter.data.normal_(1, 0.2)
    return model.bfloat16()


def test_adalora_is_restored_and_refused_as_lora_is():
    model = ada(nn.Linear(9, 7))
    before = state(model)
    merge(model)
    unmerge(model, exact=True)
    assert_same(model, before)

    head, embedding = nn.Linear(4, 9, bias=False), nn.Embedding(9, 4)
    head.weight = embedding.weight
    with pytest.raises(ValueError, match="shares it with"):
        merge(ada(head, embedding))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("step", [merge, unmerge])
@pytest.mark.parametrize(
    ("layer", "config"),
    [
        (lambda: nn.Linear(9, 7), {"lora_bias": True}),
        (lambda: nn.Linear(9, 7), DORA),
        (lambda: nn.Linear(9, 7), BY_PEFT),
    ],
)
def test_after_ctrl_c_anywhere_each_layer_is_merged_or_restored_and_says_which(step, layer, config):
    model = adapted(layer(), layer(), configs=(config,)).bfloat16()
    layers, before = model.base_model.model, state(model)
    weights = {False: [each.weight.data.clone() for each in layers]}
    merge(model)
    weights[True] = [each.weight.data.clone() for each in layers]
    unmerge(model)

    def interrupt(*_):
        if next(calls) == chosen:
            signal.raise_signal(signal.SIGINT)

    handler, tracer = signal.signal(signal.SIGINT, signal.default_int_handler), sys.gettrace()
    try:
        for chosen in itertools.count():
            if step is unmerge:
                merge(model)
            calls, patch = (
                itertools.count(),
                patch_lora_merge if step is merge else patch_lora_unmerge,
            )
            with patch(model):
                try:
                    sys.settrace(interrupt)
                    getattr(model, f"{step.__name__}_adapter")()
                except KeyboardInterrupt:
                    pass
                finally:
                    sys.settrace(tracer)
            for i, is_merged in enumerate(merged(model)):
                assert torch.equal(layers[i].weight, weights[is_merged][i])
            unmerge(model)
            assert_same(model, before)
            if next(calls) <= chosen:
                break
    finally:
        signal.signal(signal.SIGINT, handler)
    assert chosen > 5
