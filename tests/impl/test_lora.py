"""The operator, and what the patches do beyond the catalog's cases."""

import copy
import gc
import inspect
import math
import weakref

import pytest
import torch
from accelerate.hooks import attach_align_device_hook
from lora_models import DORA, LAYERS, adapted, assert_same, attributes, merged, state
from peft import LoHaConfig, LoraConfig, get_peft_model
from torch import nn
from torch.testing import assert_close

from torch_assay import patch_lora_merge, patch_lora_unmerge

merge_ = torch.ops.assay.lora_merge_
pytestmark = pytest.mark.filterwarnings(
    "ignore:fan_in_fan_out", "ignore:Already", "ignore:All adapters"
)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.T,
        lambda x: x[1:, 3:-1],
        lambda x: x[::2, ::3],
        lambda x: x[:1].T,
        lambda x: x[:, :1],
        lambda x: x[:0],
    ],
)
def test_operator_updates_a_view_and_nothing_else(view, dtype, version, device):
    whole = torch.randn(400, 350, device=device).to(dtype)
    right = whole.to(torch.float64, copy=True)
    rows, columns = view(whole).shape
    b, a, factor = (torch.randn(s, device=device) for s in [(rows, 5), (5, columns), (rows,)])
    view(right).mul_(factor[:, None]).add_(b.double() @ a.double(), alpha=0.3)
    with torch.autocast(device):
        merge_(view(whole), b, a, 0.3, factor)
    slack = 1e-14 if dtype == torch.float64 else 4e-6
    assert_close(whole.double(), right, rtol=torch.finfo(dtype).eps / 2, atol=slack)


def test_the_error_does_not_grow_with_the_rank(version, device):
    draws = torch.Generator().manual_seed(0)
    b, a = (
        torch.rand(shape, generator=draws).add(4).to(device) for shape in [(200, 1500), (1500, 200)]
    )
    weight = b.new_zeros(200, 200)
    merge_(weight, b, a, 1.0)
    assert_close(weight.double(), b.double() @ a.double(), atol=0, rtol=5 * 2**-23)


def test_operator_is_registered_properly():
    arguments = torch.randn(4, 6), torch.randn(4, 2), torch.randn(2, 6), 0.5, torch.randn(4)
    torch.library.opcheck(merge_.default, arguments, test_utils=("test_schema", "test_faketensor"))


def test_operator_refuses_bad_arguments():
    weight, b, a = torch.zeros(4, 6), torch.ones(4, 2), torch.ones(2, 6)
    for arguments, error, message in [
        ((weight, a, b, 1), ValueError, r"got \[4, 6\], \[2, 6\] and \[4, 2\]"),
        ((weight, b, a, 1, torch.ones(6)), ValueError, "each of 4 outputs"),
        ((weight.int(), b, a, 1), TypeError, "floating-point"),
        ((weight[:1].expand(4, 6), b, a, 1), RuntimeError, "lie apart"),
        ((weight, b, weight[:2], 1), RuntimeError, "memory location"),
        ((nn.Parameter(weight), b, a, 1), RuntimeError, "no derivative"),
    ]:
        with pytest.raises(error, match=message):
            merge_(*arguments)
    assert not weight.any()


@pytest.mark.parametrize("one_by_one", [False, True])
@pytest.mark.parametrize("kind", LAYERS)
def test_merged_model_computes_what_the_unmerged_did(kind, one_by_one, version):
    layer, inputs = LAYERS[kind]
    model, x = adapted(layer(), configs=(DORA, {}, DORA)), inputs()
    right, before = model(x), state(model)
    with patch_lora_merge(model):
        for names in (["a0"], ["a1"], ["a2"]) if one_by_one else (None,):
            model.merge_adapter(names, safe_merge=True)
    assert_close(model(x), right)
    with patch_lora_unmerge(model):
        model.unmerge_adapter()
    assert_close(state(model), before)


@pytest.mark.parametrize("layer", [lambda: nn.Linear(700, 400), lambda: nn.Embedding(700, 400)])
def test_dora_norms_span_the_parts_of_a_large_weight(layer):
    model = adapted(layer(), configs=(DORA,))
    alone = copy.deepcopy(model)
    alone.merge_adapter()
    with patch_lora_merge(model):
        model.merge_adapter()
    assert_close(state(model), state(alone))


def test_peft_can_unmerge_what_was_merged_here_and_the_reverse():
    model = adapted(configs=(DORA, {}))
    before = state(model)
    with patch_lora_merge(model):
        model.merge_adapter()
    model.unmerge_adapter()
    model.merge_adapter()
    with patch_lora_unmerge(model):
        model.unmerge_adapter()
    assert_close(state(model), before)


@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize(
    ("layer", "configs"),
    [
        (lambda: nn.Linear(9, 7), (DORA, {"lora_bias": True})),
        (lambda: nn.Linear(9, 7), ({"init_lora_weights": "mica"}, DORA)),
        (lambda: nn.MultiheadAttention(8, 2), ({},)),
    ],
)
def test_exact_restores_every_bit_and_leaves_nothing(layer, configs, patched):
    model = adapted(layer(), configs=configs).bfloat16()
    before, names = state(model), attributes(model)
    with patch_lora_merge(model, exact=patched or None):
        model.merge_adapter()
    assert merged(model) == [True]
    if patched:
        with patch_lora_unmerge(model, exact=True):
            model.unmerge_adapter()
    else:
        model.unmerge_adapter()
    assert_same(model, before)
    assert attributes(model) == names


def test_exact_survives_a_later_merge_by_peft():
    model = adapted(configs=({"init_lora_weights": "mica"}, DORA)).bfloat16()
    before = state(model)
    for name, exact in [("a0", True), ("a1", False)]:
        with patch_lora_merge(model, exact=exact):
            model.merge_adapter([name])
    model.unmerge_adapter()
    assert_same(model, before)


def test_copies_are_dropped_once_the_layer_was_unmerged_without_them():
    model = adapted(nn.Linear(9, 7))
    layer = model.base_model.model[0]
    with patch_lora_merge(model, exact=True):
        model.merge_adapter()
        type(layer).unmerge(layer)
        layer.base_layer.weight.data.zero_()
        model.merge_adapter()
        model.unmerge_adapter()
    assert not layer.base_layer.weight.any()


def test_exact_is_refused_after_a_merge_that_was_not():
    model = adapted(configs=({}, {}))
    with patch_lora_merge(model, ["base_model.model.0"], exact=True):
        model.merge_adapter(["a0"])
    with patch_lora_merge(model, ["base_model.model.1"], exact=False):
        model.merge_adapter(["a0"])
    before = state(model)
    with patch_lora_merge(model, exact=True), pytest.raises(ValueError, match="not exact"):
        model.merge_adapter(["a1"])
    with patch_lora_unmerge(model, exact=True), pytest.raises(ValueError, match="merged without"):
        model.unmerge_adapter()
    assert_same(model, before)


@pytest.mark.parametrize("value", [math.nan, 1e9])
@pytest.mark.parametrize("method", ["merge_adapter", "merge_and_unload"])
def test_failed_safe_merge_changes_nothing(method, value, version):
    model = adapted(nn.Linear(9, 7).half(), nn.Linear(7, 5).half())
    model.base_model.model[1].lora_B["a0"].weight.data[3, 1] = value
    before, names = state(model), attributes(model)
    with patch_lora_merge(model, exact=True), pytest.raises(ValueError, match=r"model\.1.*NaNs"):
        getattr(model, method)(safe_merge=True)
    assert_same(model, before)
    assert attributes(model) == names


def test_a_tied_layer_is_refused_only_when_it_would_be_merged():
    layers = nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, 7)
    layers[2].weight.data = layers[1].weight.data
    model = adapted(*layers)
    with patch_lora_merge(model), pytest.raises(ValueError, match="shares it with"):
        model.base_model.model[2].merge()
    with patch_lora_merge(model, ["base_model.model.0.weight"]):
        model.merge_adapter()
    assert merged(model) == [True, False, False]


def test_dora_after_a_biased_adapter_is_refused():
    model = adapted(configs=({"lora_bias": True}, DORA))
    with patch_lora_merge(model), pytest.raises(ValueError, match="lora_bias"):
        model.merge_adapter()
    assert merged(model) == [False, False]


def test_merge_and_unload_keeps_the_outputs():
    model, x = adapted(), torch.randn(3, 9)
    right = model(x)
    with patch_lora_merge(model):
        plain = model.merge_and_unload()
    assert type(plain[0]) is nn.Linear
    assert_close(plain(x), right)


def test_base_weights_that_accelerate_offloaded_are_merged():
    model, x = adapted(), torch.randn(3, 9)
    right = model(x)
    base = model.base_model.model[0].base_layer
    attach_align_device_hook(base, "cpu", offload=True, weights_map=state(base))
    with patch_lora_merge(model):
        model.merge_adapter()
    assert merged(model) == [True, True]
    assert_close(model(x), right)


def test_a_users_own_merge_is_called_and_kept():
    model, calls = adapted(), []
    layer = model.base_model.model[0]
    layer.merge = own = lambda *arguments: calls.append(arguments)
    with patch_lora_merge(model):
        model.merge_adapter()
    assert calls == [(False, None)]
    assert layer.merge is own


def test_scopes_may_end_in_any_order():
    model = adapted()
    names = attributes(model)
    first, second = (patch_lora_merge(model, [f"base_model.model.{i}"]) for i in range(2))
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    model.merge_adapter()
    second.__exit__(None, None, None)
    assert merged(model) == [False, True]
    model.unmerge_adapter()
    assert attributes(model) == names


def test_a_copy_made_inside_merges_itself():
    model = adapted()
    with patch_lora_merge(model):
        twin = copy.deepcopy(model)
        twin.merge_adapter()
    assert (merged(model), merged(twin)) == ([False, False], [True, True])


def test_decorators_can_be_reused_and_keep_no_reference():
    model = adapted()
    merge = patch_lora_merge(model)(model.merge_adapter)
    unmerge = patch_lora_unmerge(model)(model.unmerge_adapter)
    for _ in range(2):
        merge()
        assert merged(model) == [True, True]
        unmerge()
    layer = weakref.ref(model.base_model.model[0])
    del model, merge, unmerge
    gc.collect()
    assert layer() is None


def test_a_misspelt_argument_is_refused():
    model = adapted()
    with patch_lora_merge(model), pytest.raises(TypeError, match="safe_merge"):
        model.base_model.model[0].merge(safe=True)


def test_signatures_are_the_originals_and_a_keyword():
    assert (
        str(inspect.signature(patch_lora_merge)) == "(model, parameter_group=None, *, exact=None)"
    )
    assert str(inspect.signature(patch_lora_unmerge)) == "(model, *, exact=None)"


@pytest.mark.gpu
def test_adapters_offloaded_to_the_cpu_are_brought_back():
    model, x = adapted(configs=(DORA,)).cuda(), torch.randn(3, 9, device="cuda")
    right = model(x)
    for patch, act in [
        (patch_lora_merge, "merge_adapter"),
        (patch_lora_unmerge, "unmerge_adapter"),
    ]:
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.data = parameter.data.cpu()
        with patch(model):
            getattr(model, act)()
        assert_close(model(x), right)


def exact_cycle(model):
    with patch_lora_merge(model, exact=True):
        model.merge_adapter()
    with patch_lora_unmerge(model):
        model.unmerge_adapter()


def test_several_targeted_parameters_of_one_module_are_restored_exactly():
    experts = nn.Module()
    experts.up, experts.down = (nn.Parameter(torch.randn(3, 6, 6)) for _ in range(2))
    config = LoraConfig(
        r=2, target_modules=[], target_parameters=["0.up", "0.down"], init_lora_weights=False
    )
    model = get_peft_model(nn.Sequential(experts), config)
    before = copy.deepcopy(model.state_dict())
    exact_cycle(model)
    assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("order", [1, -1])
def test_an_exact_merge_under_or_over_another_kind_of_adapter_is_refused(order):
    first, second = [kind(r=2, target_modules=["0"]) for kind in (LoraConfig, LoHaConfig)][::order]
    model = get_peft_model(nn.Sequential(nn.Linear(4, 4)), first, "one", mixed=True)
    model.add_adapter("two", second)
    model.set_adapter(["one", "two"])
    with pytest.raises(ValueError, match="another kind of adapter"):
        exact_cycle(model)


def test_a_tied_head_that_was_replaced_by_a_saved_copy_is_no_obstacle():
    layers = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9, bias=False))
    layers[1].weight = layers[0].weight
    config = LoraConfig(r=2, target_modules=["0"], modules_to_save=["1"], init_lora_weights=False)
    model, tokens = get_peft_model(layers, config), torch.arange(9)
    unmerged = model(tokens)
    with patch_lora_merge(model):
        model.merge_adapter()
    assert layers[0].merged
    assert_close(model(tokens), unmerged)


@pytest.mark.usefixtures("version")
@pytest.mark.parametrize("rank", [64, 128, 384])
def test_equal_terms_which_all_round_one_way_stay_within_the_bound(device, rank):
    torch.manual_seed(0)
    b, a = torch.randn(700, 1).to(device), torch.randn(1, 700).to(device)
    weight = torch.zeros(700, 700, device=device)
    merge_(weight, b.expand(-1, rank), a.expand(rank, -1), 1.7)
    error = weight / (b.double() * a * rank * 1.7) - 1
    assert error.abs().max() < 8 * torch.finfo(torch.float32).eps
