"""The in-place backward pass and token_stats_from_hidden, where the catalog cannot look."""

import math
import random

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import linear
from torch.testing import assert_close

from torch_assay import entropy_from_logits, token_stats, token_stats_from_hidden

both_versions = pytest.mark.usefixtures("version")


def projection(device, shape=(2, 3, 5), vocabulary=600, dtype=torch.float64):
    torch.manual_seed(0)
    sizes = shape, (vocabulary, shape[-1]), (vocabulary,)
    leaves = [torch.randn(size, dtype=dtype).to(device).requires_grad_() for size in sizes]
    return *leaves, torch.randint(vocabulary, shape[:-1]).to(device)


def fused(hidden, weight, bias, labels, **keywords):
    return token_stats_from_hidden(hidden, weight, labels, bias=bias, **keywords)


def unfused(hidden, weight, bias, labels, **keywords):
    return token_stats(linear(hidden, weight, bias), labels, **keywords)


def with_gradients(function, *inputs, **keywords):
    logprobs, entropy = function(*inputs, **keywords)
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    return logprobs, entropy, *torch.autograd.grad(logprobs.sum() - entropy.sum() / 2, leaves)


@both_versions
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_in_place_the_gradient_has_the_same_bits_and_the_logits_memory(device, dtype):
    torch.manual_seed(0)
    logits = torch.randn(2, 3, 70_001).to(device, dtype).requires_grad_()
    labels = torch.tensor([[0, 70_000, -100], [32_768, 5, 40_000]], device=device)
    usual = with_gradients(token_stats, logits, labels, ignore_index=-100)
    found = with_gradients(token_stats, logits, labels, ignore_index=-100, inplace_backward=True)
    assert_close(found, usual, rtol=0, atol=0)
    assert found[2].data_ptr() == logits.data_ptr()


def test_overwritten_logits_are_refused_by_whatever_else_saved_them(device):
    logits = torch.randn(2, 9, device=device, requires_grad=True) * 2
    squares = logits.square().sum()
    entropy_from_logits(logits, inplace_backward=True).sum().backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        squares.backward()


def test_so_is_an_overwritten_dtensor(tmp_path):
    from torch.distributed.tensor import Shard, distribute_tensor

    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        mesh = dist.init_device_mesh("cpu", (1,))
        logits = distribute_tensor(torch.randn(2, 9), mesh, [Shard(1)]).requires_grad_() * 2
        loss = logits.square().sum() + entropy_from_logits(logits, inplace_backward=True).sum()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    finally:
        dist.destroy_process_group()


def test_nothing_is_overwritten_where_autograd_could_not_tell():
    def gradient(leaf, **keywords):
        logits = leaf * 2
        loss = logits.square().sum() + entropy_from_logits(logits, **keywords).sum()
        return torch.autograd.grad(loss, leaf)

    leaf = torch.randn(2, 9, requires_grad=True)
    with torch.autograd.graph.save_on_cpu():
        assert_close(gradient(leaf, inplace_backward=True), gradient(leaf))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_view_and_compiled_code_keep_their_logits(device, compiled):
    def step(logits, **keywords):
        return entropy_from_logits(logits if compiled else logits[:, :-1], **keywords).sum()

    logits = torch.randn(2, 3, 9, device=device, requires_grad=True)
    before = logits.detach().clone()
    run = torch.compile(step, fullgraph=True, backend="aot_eager") if compiled else step
    found = torch.autograd.grad(run(logits, inplace_backward=True), logits)
    assert_close(logits, before, rtol=0, atol=0)
    assert_close(found, torch.autograd.grad(step(logits), logits))


@both_versions
@pytest.mark.parametrize("frozen", [(), (0,), (1, 2), (0, 1)])
@pytest.mark.parametrize("shape", [(2, 3, 5), (0, 5), (5,)])
def test_from_hidden_equals_the_unfused_call(device, frozen, shape):
    inputs = projection(device, shape)
    for index in frozen:
        inputs[index].requires_grad_(False)
    assert_close(
        with_gradients(fused, *inputs, temperature=0.7),
        with_gradients(unfused, *inputs, temperature=0.7),
    )


@both_versions
@pytest.mark.parametrize(
    ("columns", "value"),
    [(slice(0, 512), -math.inf), (slice(None), -math.inf), (300, math.nan), (300, math.inf)],
)
def test_parts_that_are_masked_or_invalid(device, columns, value):
    hidden, weight, bias, labels = projection(device)
    bias.detach()[columns] = value
    found, wanted = (with_gradients(f, hidden, weight, bias, labels) for f in (fused, unfused))
    assert_close(found, wanted, equal_nan=True)


@both_versions
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_hidden_states_gradient_is_rounded_once(device, dtype):
    hidden, weight, _, labels = projection(device, (16, 32), 8192)
    # Halves, so that both calls have the very same logits.
    hidden, weight = ((x.detach().round() / 2).to(dtype) for x in (hidden, weight))
    logits = linear(hidden, weight).requires_grad_()
    (of_logits,) = torch.autograd.grad(token_stats(logits, labels)[1].sum(), logits)
    entropy = token_stats_from_hidden(hidden.requires_grad_(), weight, labels)[1]
    (found,) = torch.autograd.grad(entropy.sum(), hidden)
    right = (of_logits.double() @ weight.double()).to(dtype)
    # A sum that lies on a tie may fall either way. With a rounding for each part, half differ.
    assert (found != right).double().mean() < 0.02


def test_on_a_cpu_a_wide_head_with_few_rows_keeps_its_digits():
    torch.manual_seed(0)
    hidden, weight = torch.rand(6, 1), torch.rand(8, 1) / 4096
    labels = torch.arange(6)
    found, _ = token_stats_from_hidden(hidden.repeat(1, 8192), weight.repeat(1, 8192), labels)
    expected, _ = token_stats(hidden.double() @ weight.double().T * 8192, labels)
    assert_close(found.double(), expected, rtol=0, atol=16 * torch.finfo(torch.float32).eps)


def logprobs_and_slopes(function, hidden, weight, bias, labels, **keywords):
    logprobs, _ = function(hidden, weight.detach(), bias.detach(), labels, **keywords)
    upstream = torch.arange(labels.numel(), device=labels.device).view(labels.shape) - 2.5
    return logprobs, torch.autograd.grad(logprobs, hidden, upstream.to(logprobs))[0]


@both_versions
@pytest.mark.parametrize("seed", range(12))
def test_a_frozen_head_gives_the_unfused_gradient(device, seed):
    draw = random.Random(seed)
    hidden, weight, bias, labels = projection(device, (2, 3, 5), draw.choice([1, 255, 1500]))
    shifts = [0, torch.linspace(-900, 900, len(bias), device=device), 1e4]
    bias.detach().add_(draw.choice(shifts))[: draw.choice([0, len(bias) // 2])] = -math.inf
    labels[0, 0], labels[1, 2] = len(bias) - 1, -100
    hidden.detach()[1, 2] = math.nan
    mask = torch.tensor([[1, 0, 1], [1, 1, 1]], device=device)
    each = 0.2 + torch.rand(2, 3).to(device)
    options = {"mask": mask, "softcap": 3.0, "logit_scale": 0.3, "temperature": each}
    keywords = {name: value for name, value in options.items() if draw.random() < 0.5}
    found, wanted = (
        logprobs_and_slopes(f, hidden, weight, bias, labels, ignore_index=-100, **keywords)
        for f in (fused, unfused)
    )
    assert_close(found, wanted, rtol=1e-10, atol=1e-10)


@both_versions
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_frozen_head_keeps_the_digits_of_a_sure_label_and_the_bits_of_no_grad(device, dtype):
    hidden, weight, bias, labels = projection(device, (4, 8), 1000)
    labels.fill_(700)
    bias.detach()[700] = 22
    inputs = [(x.detach() / 4).round().div(2).requires_grad_() for x in (hidden, weight)]
    inputs.append(bias.detach().round())
    narrow = [x.detach().to(dtype).requires_grad_() for x in inputs]

    def slopes(function, hidden, weight, bias, dtype):
        logprobs, _ = function(hidden, weight.detach(), bias.detach(), labels, dtype=dtype)
        return logprobs, torch.autograd.grad(logprobs.sum() * 2**16, hidden)[0].double()

    logprobs, found = slopes(fused, *narrow, torch.float32)
    _, right = slopes(unfused, *inputs, torch.float64)
    assert (found - right).norm() < 8 * torch.finfo(dtype).eps * right.norm()
    with torch.no_grad():
        assert torch.equal(fused(*narrow, labels, dtype=torch.float32)[0], logprobs)


def test_a_frozen_head_makes_no_logits_in_the_backward_pass_and_compiles():
    inputs = projection("cpu")
    logprobs, _ = fused(inputs[0], inputs[1].detach(), None, inputs[3])
    with torch.profiler.profile() as profile:
        logprobs.sum().backward()
    assert not [event for event in profile.events() if "mm" in event.name]
    compiled = torch.compile(
        lambda *args: (fused(*args)[0], None), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    assert_close(logprobs_and_slopes(compiled, *inputs), logprobs_and_slopes(unfused, *inputs))


def test_from_hidden_follows_autocast(device):
    inputs = projection(device, dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        found, wanted = with_gradients(fused, *inputs), with_gradients(unfused, *inputs)
    assert [tensor.dtype for tensor in found] == [tensor.dtype for tensor in wanted]
    assert_close(found, wanted, rtol=2**-6, atol=2**-5)


def test_from_hidden_passes_torchs_own_checks(device):
    hidden, weight, bias, labels = projection(device, (2, 2, 3), 260)
    assert torch.autograd.gradcheck(fused, (hidden, weight, bias, labels), fast_mode=True)
    operator = torch.ops.assay.token_stats_from_hidden
    torch.library.opcheck(operator, (hidden, weight, labels), {"bias": bias, "ignore_index": 1})
    compiled = torch.compile(fused, fullgraph=True, dynamic=True, backend="aot_eager")
    inputs = hidden[:, :-1], weight, bias, labels[:, 1:]
    assert_close(with_gradients(compiled, *inputs), with_gradients(unfused, *inputs))


def test_from_hidden_names_what_does_not_fit():
    hidden, weight, bias, labels = projection("cpu")
    for inputs, cause in [
        ((hidden, weight.T, None, labels), r"weight of shape \[5, 5\]"),
        ((hidden, weight.float(), None, labels), "weight of shape .* in Double"),
        ((hidden, weight, bias[1:], labels), r"bias of shape \[600\]"),
        ((hidden, weight, None, labels[:, 1:]), r"labels of shape \[2, 3\]"),
        ((hidden, weight, None, labels.float()), "int64 or int32"),
        ((hidden, weight, None, labels * 0 - 100), "pass ignore_index=-100"),
    ]:
        with pytest.raises(RuntimeError, match=cause):
            fused(*inputs)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(fused(hidden, weight, bias, labels)[0].sum(), hidden, create_graph=True)


def negative_bit(tensor):
    return torch._neg_view(-tensor)


@both_versions
@pytest.mark.parametrize(
    "pieces",
    [lambda x: [negative_bit(x)], lambda x: x.chunk(2), lambda x: [x[:1], x[1:]], torch.unbind],
    ids=["the negative bit", "chunk", "slices", "unbind"],
)
def test_logits_that_cannot_take_their_gradient_get_the_usual_pass(device, pieces):
    def gradient(**keywords):
        loss = sum(entropy_from_logits(piece, **keywords).sum() for piece in pieces(leaf * 2))
        return torch.autograd.grad(loss, leaf)

    torch.manual_seed(0)
    leaf = torch.randn(4, 3, 9).to(device).requires_grad_()
    assert_close(gradient(inplace_backward=True), gradient(), rtol=0, atol=0)


@both_versions
@pytest.mark.parametrize(
    "lazy", [negative_bit, lambda x: torch._efficientzerotensor(x.shape, device=x.device)]
)
def test_in_place_an_upstream_gradient_may_be_lazy(device, lazy):
    def gradient(**keywords):
        return torch.autograd.grad(entropy_from_logits(leaf * 2, **keywords), leaf, lazy(upstream))

    torch.manual_seed(0)
    leaf, upstream = torch.randn(3, 9).to(device).requires_grad_(), torch.randn(3).to(device)
    assert_close(gradient(inplace_backward=True), gradient(), rtol=0, atol=0)


@pytest.mark.parametrize("pieces", [lambda x: [negative_bit(x)], lambda x: x.chunk(2)])
def test_shards_that_cannot_take_their_gradient_get_it_too(tmp_path, pieces):
    from torch.distributed.tensor import DTensor, Shard

    def results(entropy):
        found = torch.cat([entropy(piece) for piece in pieces(leaf * 2)])
        return found, torch.autograd.grad(found.sum(), leaf)

    def sharded(piece):
        logits = DTensor.from_local(piece, mesh, [Shard(1)])
        return entropy_from_logits(logits, inplace_backward=True).to_local()

    torch.manual_seed(0)
    leaf = torch.randn(4, 9, requires_grad=True)
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        mesh = dist.init_device_mesh("cpu", (1,))
        assert_close(results(sharded), results(entropy_from_logits))
    finally:
        dist.destroy_process_group()
