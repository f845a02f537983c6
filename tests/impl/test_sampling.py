"""What the catalog's cases do not reach: random inputs, threads, and Torch's other machinery."""

import inspect
import math
import random

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from assay_reference.exact import sampling as exact
from torch_assay import pad_sequences, top_p_logits

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


both_versions = pytest.mark.usefixtures("version")


def sample(*shape, spread=2.0, dtype=torch.float32, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)
    logits = spread * torch.randn(shape, generator=generator, dtype=torch.float64)
    return logits.softmax(-1).to(device, dtype)


def assert_exact(probabilities, *args):
    limits = torch.finfo(probabilities.dtype)
    ulps = {8: 8, 4: 1.5, 2: 0.51}[probabilities.itemsize]
    result = top_p_logits(probabilities, *args)
    assert result.dtype == probabilities.dtype
    assert_close(
        result.double(),
        exact.top_p_logits(probabilities, *args).value,
        rtol=ulps * limits.eps,
        atol=limits.smallest_normal * limits.eps,
        equal_nan=True,
    )


@both_versions
@pytest.mark.parametrize("dtype", DTYPES)
def test_random_inputs_match_the_exact_version(dtype, device):
    draw = random.Random(0)
    for seed in range(120):
        length = round(2 ** draw.uniform(0, 14))
        rows = draw.choice([(), (3,), (2, 2)])
        spread = draw.choice([0, 1e-6, 0.1, 2, 8, 60])
        values = sample(*rows, length, spread=spread, dtype=dtype, device=device, seed=seed)
        values = values * draw.choice([1, 1, 1, 0, 1e-3, 40])
        values = draw.choice([values, values[..., 1:], values[..., ::2]])
        topp = draw.choice([draw.random(), draw.random(), 1e-12, 1])
        min_topk = draw.choice([1, 1, draw.randint(-length - 1, length + 1)])
        assert_exact(values, topp, draw.choice([0, 0, 1e-3]), min_topk)


@both_versions
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_cut_is_within_the_stated_epsilon(dtype, device):
    values = sample(50_257, dtype=dtype, device=device)
    epsilon = (len(values) + 1) * 2**-52
    mass = math.fsum(values.sort(descending=True).values[:5000].tolist())
    assert top_p_logits(values, mass - epsilon).count_nonzero() == 5000
    assert top_p_logits(values, mass + epsilon).count_nonzero() == 5001


@both_versions
def test_a_sum_beyond_float32_is_normalised(device):
    assert_exact(torch.tensor([3e38, 1e38, 3e38] * 20, device=device), 0.5, 0, 50)


@pytest.mark.parametrize("dtype", DTYPES)
def test_bits_depend_on_neither_threads_nor_batch_nor_layout(dtype):
    values, threads = sample(5, 40_001, dtype=dtype), torch.get_num_threads()
    expected = top_p_logits(values)
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert torch.equal(top_p_logits(values), expected)
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(top_p_logits(values[3]), expected[3])
    assert torch.equal(top_p_logits(values.t().contiguous().t()), expected)


@both_versions
def test_an_error_names_the_bad_value_and_its_place():
    values = sample(2, 3, 50)
    values[1, 0, 7] = -0.25
    with pytest.raises(ValueError, match=r"top_p_logits: .* got -0.25 at \[1, 0, 7\]"):
        top_p_logits(values)
    with pytest.raises(ValueError, match="finite in Half, got 100000"):
        top_p_logits(sample(2, 3, dtype=torch.float16), filter_value=1e5)


def test_differentiates_twice_and_forwards(device):
    values = sample(2, 7, spread=1, dtype=torch.float64, device=device).requires_grad_()

    def filtered(values):
        return top_p_logits(values, 0.7, 0.01)

    assert torch.autograd.gradcheck(filtered, values, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(filtered, values)
    assert_close(
        torch.func.jacrev(filtered)(values), torch.autograd.functional.jacobian(filtered, values)
    )


@pytest.mark.parametrize("shape", [(0, 5), (5, 0)])
def test_empty_input_has_a_gradient(shape):
    values = torch.empty(shape, requires_grad=True)
    assert torch.autograd.grad(top_p_logits(values).sum(), values)[0].shape == shape


def test_autocast_keeps_the_dtype(device):
    values = sample(2, 50, dtype=torch.bfloat16, device=device)
    with torch.autocast(device, torch.bfloat16):
        result = top_p_logits(values)
    assert_close(result, top_p_logits(values), rtol=0, atol=0)


def test_opcheck(device):
    values = sample(2, 3, 9, device=device).requires_grad_()
    torch.library.opcheck(torch.ops.assay.top_p_logits, (values,))
    torch.library.opcheck(torch.ops.assay._top_p, (values, 0.5, 0.01, -4))


def test_compiles_to_one_graph_for_all_shapes(device):
    torch.compiler.reset()
    compiled = torch.compile(
        lambda values: top_p_logits(values, 0.8), backend="aot_eager", fullgraph=True, dynamic=True
    )
    for shape, stance in (((3, 40), "default"), ((5, 77), "fail_on_recompile")):
        values = sample(*shape, device=device).requires_grad_()
        with torch.compiler.set_stance(stance):
            results = [function(values) for function in (compiled, lambda x: top_p_logits(x, 0.8))]
        assert_close(*results)
        assert_close(*(torch.autograd.grad(result.square().sum(), values) for result in results))


def test_padding_takes_any_iterable_and_any_integer():
    assert pad_sequences(iter([[1], [2, 3]]), 0, pad_to=np.int64(3)) == [[1, 0, 0], [2, 3, 0]]
    assert pad_sequences({"a": [1], "b": []}.values(), 9, "left") == [[1], [9]]


def test_padding_shares_the_elements_and_not_the_rows():
    pad, row = object(), [object()]
    padded = pad_sequences([row, []], pad)
    assert padded == [row, [pad]]
    assert padded[0] is not row


def test_padding_has_the_original_signature():
    assert (
        str(inspect.signature(pad_sequences)) == "(seqs, pad_value, padding='right', pad_to=None)"
    )
