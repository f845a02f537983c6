"""The gradient norm in one process, and the C++ example on two. The catalog has the layouts."""

import math
import random
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from torch_assay import kai_zhang_clip_grad

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
EXAMPLE = Path(__file__).parents[2] / "build/examples/sharded_norm"


def model_with(*grads):
    model = nn.ParameterList(torch.empty_like(grad) for grad in grads)
    for parameter, grad in zip(model, grads, strict=True):
        parameter.grad = grad
    return model


def random_grad(draw, device):
    dtype = draw.choice(DTYPES)
    shape = [draw.choice([0, 1, 2, 7, 64, 301]) for _ in range(2)]
    exponent = draw.randint(-20, 12) if dtype == torch.float16 else draw.randint(-130, 120)
    generator = torch.Generator().manual_seed(draw.getrandbits(32))
    grad = torch.randn(shape, generator=generator, dtype=torch.float64) * 2.0**exponent
    view = draw.choice([lambda x: x, torch.t, lambda x: x[1:], lambda x: x[:, ::2]])
    return view(grad.to(device, dtype))


@pytest.mark.usefixtures("version")
def test_any_gradients_are_clipped_as_in_float64(device):
    draw = random.Random(0)
    for _ in range(100):
        grads = [random_grad(draw, device) for _ in range(draw.randint(0, 4))]
        before = [grad.to(torch.float64, copy=True) for grad in grads]
        right = math.sqrt(math.fsum(grad.square().sum().item() for grad in before))
        max_norm = right * draw.choice([1e-3, 0.7, 2])
        norm = kai_zhang_clip_grad(model_with(*grads), max_norm)
        assert math.isclose(norm, right, rel_tol=1e-13)
        factor = max_norm / norm if norm > max_norm else 1
        for grad, old in zip(grads, before, strict=True):
            wide = (old * factor).to(torch.promote_types(grad.dtype, torch.float32))
            assert torch.equal(grad, wide.to(grad.dtype))


def test_the_thread_count_does_not_change_the_bits():
    values = torch.randn(3, 1000, 1001, generator=torch.Generator().manual_seed(0))
    model, norms = model_with(values[0], values[1].bfloat16(), values[2, :, ::2]), set()
    before = torch.get_num_threads()
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            norms.add(kai_zhang_clip_grad(model, math.inf))
    finally:
        torch.set_num_threads(before)
    assert len(norms) == 1


@pytest.mark.usefixtures("version")
def test_a_gradient_that_two_parameters_share_is_scaled_once(device):
    grad = torch.ones(2, device=device)
    assert kai_zhang_clip_grad(model_with(grad, grad), 1) == 2
    assert grad.tolist() == [0.5, 0.5]


def test_repeated_sparse_indices_are_summed_without_overflow(device):
    with torch.sparse.check_sparse_tensor_invariants():
        grad = torch.sparse_coo_tensor([[1, 1]], [6e4, 6e4], [2], dtype=torch.half, device=device)
    assert kai_zhang_clip_grad(model_with(grad), 3) == 12e4
    assert grad.dtype == torch.float16
    assert grad.to_dense().tolist() == [0, 3]


def test_complex_gradients_count_both_parts(device):
    grad = torch.tensor([3 + 4j], device=device).conj()
    assert kai_zhang_clip_grad(model_with(grad), 2.5) == 5
    assert grad.item() == 1.5 - 2j


def test_an_expanded_gradient_is_refused_before_any_is_scaled():
    first = torch.ones(5)
    with pytest.raises(RuntimeError, match="do not share memory"):
        kai_zhang_clip_grad(model_with(first, torch.ones(1).expand(4)), 1)
    assert first.tolist() == [1] * 5


def test_an_overridden_parameters_method_is_obeyed():
    class FirstOnly(nn.Sequential):
        def parameters(self, recurse=True):
            return self[0].parameters()

    model = FirstOnly(model_with(torch.tensor([3.0])), model_with(torch.tensor([4.0])))
    assert kai_zhang_clip_grad(model, 10) == 3


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this Torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_a_scripted_model_is_read_as_any_other():
    model = torch.jit.script(nn.Sequential(nn.Linear(1, 1, bias=False)))
    next(model.parameters()).grad = torch.tensor([[3.0]])
    assert kai_zhang_clip_grad(model, 10) == 3


def test_per_rank_refuses_what_is_no_parameter():
    with pytest.raises(TypeError, match="parameters or modules, got str"):
        kai_zhang_clip_grad(model_with(torch.ones(1)), 1, per_rank=["0"])


def test_the_operators_match_their_schemas_and_fake_kernels(device):
    tensors = [torch.ones(3, device=device), torch.ones(2, 2, device=device).bfloat16()]
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(torch.ops.assay.sum_of_squares, (tensors, [1, 0.5]), test_utils=checks)
    torch.library.opcheck(torch.ops.assay.scale_, (tensors, 0.5), test_utils=checks)
    assert_close(torch.ops.assay.sum_of_squares(tensors, [1, 0.5]).item(), 5.0)


def test_the_operators_refuse_what_they_cannot_read():
    with pytest.raises(ValueError, match="a weight for each"):
        torch.ops.assay.sum_of_squares([torch.ones(1)], [])
    with pytest.raises(TypeError, match="floating-point"):
        torch.ops.assay.scale_([torch.ones(1, dtype=torch.long)], 2)


@pytest.mark.skipif(not EXAMPLE.exists(), reason="the example needs Gloo's headers to build")
def test_the_example_runs_on_two_ranks(tmp_path):
    commands = [[EXAMPLE, str(rank), "2", tmp_path / "store"] for rank in range(2)]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        outputs = [rank.communicate(timeout=120)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    # The rewards are 0, 1 and 0, 1, 2, and the gradients are [3, 4] and four sixes.
    for output, shard in zip(outputs, (1.5, 2), strict=True):
        assert f"mean 0.8, variance 0.56, count 5, norm 13, clipped shard {shard}\n" in output


def test_a_tie_of_something_that_is_no_parameter_is_refused():
    layer = torch.nn.Linear(2, 2)
    with pytest.raises(ValueError, match="'words' is none of them"):
        kai_zhang_clip_grad(layer, 1.0, tied={"words": layer.weight.data})
