"""The statistics in one process. The catalog checks them on ranks, and against the originals."""

import copy
import inspect
import math
import pickle
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import torch_assay
from assay_reference.exact import stats as exact
from torch_assay import RunningMoments, get_global_statistics, reduce_mean, whiten

FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


def alone_on(device):
    return SimpleNamespace(device=torch.device(device), use_distributed=False)


ALONE = alone_on("cpu")


@pytest.fixture(params=["tuned", "aten"], scope="module")
def version(request):
    torch_assay.enable_tuned_kernels(request.param == "tuned")
    yield request.param
    torch_assay.enable_tuned_kernels(True)


def sample(*shape, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(shape, generator=generator)
    return values.to(device), (torch.rand(shape, generator=generator) > 0.3).to(device)


def assert_within_bound(found, wanted):
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.value.shape)
    limits = torch.finfo(found.dtype)
    allowed = limits.eps * wanted.value.abs().clamp_min(limits.tiny) + 8 * 2**-52 * wanted.terms
    overflows = found.isinf() & (found == wanted.value.to(found.dtype))
    assert (((found - wanted.value).abs() <= allowed) | overflows).all()


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(
    shape=st.lists(st.sampled_from([0, 1, 2, 3, 17, 33]), max_size=3),
    dtype=st.sampled_from([*FLOATS, torch.int64, torch.int16]),
    mask_dtype=st.sampled_from([torch.bool, torch.int32, torch.int64, *FLOATS]),
    mean=st.sampled_from([0, -3, 1000]),
    shift_mean=st.booleans(),
    data=st.data(),
)
def test_any_layout_agrees_with_the_exact_version(
    version, device, shape, dtype, mask_dtype, mean, shift_mean, data
):
    values, mask = sample(*shape, device=device, seed=data.draw(st.integers(0, 99)))
    order = data.draw(st.permutations(range(len(shape))))
    xs = (values.double() * 4 + mean).to(dtype).permute(order)
    mask = mask.to(mask_dtype).permute(order).contiguous()
    for dim in range(len(shape)):
        if data.draw(st.booleans()):
            mask = mask.narrow(dim, 0, min(1, mask.shape[dim]))

    assert_within_bound(whiten(xs, mask, shift_mean), exact.whiten(xs, mask, shift_mean))
    wanted = exact.get_global_statistics(alone_on(device), xs, mask)
    for pair in zip(get_global_statistics(alone_on(device), xs, mask), wanted, strict=True):
        assert_within_bound(*pair)


def test_whiten_compiles_into_one_graph_for_any_shape(device):
    compiled = torch.compile(whiten, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape in ((4, 9), (5, 30)):
        xs, mask = sample(*shape, device=device)
        assert torch.equal(compiled(xs, mask[0]), whiten(xs, mask[0]))


def test_operators_are_registered_correctly(version, device):
    xs, mask = sample(4, 9, device=device)
    parts = torch.ops.assay._moments(xs, mask).expand(2, 3)
    torch.library.opcheck(torch.ops.assay.whiten, (xs.requires_grad_().t(), mask.t(), False))
    torch.library.opcheck(torch.ops.assay._moments, (xs, None))
    torch.library.opcheck(torch.ops.assay._merge_moments, (parts,))


def test_errors_name_the_utility_and_what_it_got():
    xs, mask = sample(4, 9)
    with pytest.raises(RuntimeError, match=r"^whiten: .* \[4, 9\], got \[9, 4\]"):
        whiten(xs, mask.t())
    with pytest.raises(RuntimeError, match=r"^get_global_statistics: .* got Bool"):
        get_global_statistics(ALONE, mask)
    with pytest.raises(RuntimeError, match=r"^whiten: needs rows of count, mean and variance"):
        torch.ops.assay.whiten(xs, mask, parts=xs.double())


def test_a_distributed_accelerator_without_a_group_is_refused():
    with pytest.raises(RuntimeError, match="process group"):
        whiten(*sample(3), accelerator=SimpleNamespace(device="cpu", use_distributed=True))


@pytest.mark.parametrize(
    ("function", "parameters"),
    [
        (get_global_statistics, "(accelerator, xs, mask=None, device='cpu')"),
        (reduce_mean, "(tensor)"),
        (RunningMoments, "(accelerator)"),
        (RunningMoments(accelerator=ALONE).update, "(xs)"),
    ],
)
def test_signatures_are_the_originals(function, parameters):
    assert str(inspect.signature(function)) == parameters


class Clipped(RunningMoments):
    def __init__(self, accelerator, limit):
        super().__init__(accelerator)
        self.limit = limit

    def update(self, xs):
        return super().update(xs=xs.clamp(-self.limit, self.limit))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("make", [RunningMoments, lambda accelerator: Clipped(accelerator, 1)])
def test_a_restored_stream_continues_with_the_same_bits(duplicate, make, device):
    moments = make(alone_on(device))
    moments.update(sample(50, device=device)[0])
    restored = duplicate(moments)
    for stream in (moments, restored):
        stream.update(sample(70, device=device, seed=1)[0])
    assert type(restored) is type(moments)
    assert vars(restored) == vars(moments)


def test_a_long_stream_moves_the_mean_by_less_than_float32_can_hold():
    moments = RunningMoments(ALONE)
    moments.update(torch.full([1000], 1e6))
    for _ in range(1000):
        moments.update(torch.tensor([1e6 + 1]))
    assert (moments.mean, moments.var, moments.count) == (1e6 + 0.5, 0.25, 2000)


def test_attributes_changed_between_updates_are_used():
    moments = RunningMoments(ALONE)
    moments.update(torch.tensor([1.0, 3.0]))
    moments.mean += 2
    moments.var = 0
    assert moments.update(torch.tensor([6.0, 6.0])) == (6, 0)
    assert_close(
        [moments.mean.item(), moments.std.item()], [5.0, math.sqrt(4 / 3)], rtol=1e-6, atol=0
    )


@pytest.mark.parametrize("weight", [-1, -1e-30, -math.inf, math.nan])
@pytest.mark.parametrize("at", [0, 20_000, 40_002])
def test_a_bad_weight_raises_on_the_cpu_and_gives_nan_elsewhere(version, device, weight, at):
    xs, mask = sample(40_003, device=device)[0], torch.zeros(40_003, device=device)
    mask[at - 1], mask[at] = 1, weight  # With -1 they sum to nothing.
    for call in (whiten, lambda *args: get_global_statistics(alone_on(device), *args)[0]):
        if device == "cpu":
            with pytest.raises(ValueError, match="weights that are not negative"):
                call(xs, mask)
        else:
            assert call(xs, mask).isnan().all()


def test_a_negative_zero_is_a_weight_of_zero(version):
    mean, _, count = get_global_statistics(ALONE, torch.tensor([1.0, 5]), torch.tensor([-0.0, 1]))
    assert (mean, count) == (5, 1)
