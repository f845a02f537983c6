"""The logits operators, against their definitions in float64."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from torch_assay import (
    entropy_from_logits,
    get_category_distribution_entropy,
    logprobs_from_logits,
    token_stats,
)

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


both_versions = pytest.mark.usefixtures("version")


def sample(*shape, dtype=torch.float32, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)
    logits = 3 * torch.randn(shape, generator=generator, dtype=torch.float64)
    labels = torch.randint(shape[-1], shape[:-1], generator=generator)
    return logits.to(device, dtype), labels.to(device)


def exact_stats(logits, labels, temperature=1.0):
    # log_softmax sums in sequence, and is itself off by 4e-12 over a large vocabulary.
    shifted = (logits.double() - logits.detach().amax(-1, keepdim=True)) / temperature
    logp = shifted - shifted.logsumexp(-1, keepdim=True)
    entropy = -(logp.exp() * logp.clamp_min(-1000)).sum(-1)
    return logp.gather(-1, labels.unsqueeze(-1)).squeeze(-1), entropy


def with_gradient(function, logits, *args, **kwargs):
    logits = logits.detach().requires_grad_()
    logprobs, entropy = function(logits, *args, **kwargs)
    return logprobs, entropy, *torch.autograd.grad(logprobs.sum() - entropy.sum() / 2, logits)


def assert_exact(logits, labels, temperature=1.0):
    """Results and gradient are within one rounding, and the error of accumulating, of exact."""
    actual = with_gradient(token_stats, logits, labels, temperature=temperature)
    exact = with_gradient(exact_stats, logits.double(), labels, temperature)
    atol = 1e-13 if logits.dtype == torch.float64 else 5e-6
    rtol = torch.finfo(logits.dtype).eps / 2 + atol / 10
    for got, wanted in zip(actual, exact, strict=True):
        assert got.dtype == logits.dtype
        assert_close(got.double(), wanted, rtol=rtol, atol=atol)


@both_versions
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(1,), (5,), (2, 3, 50257), (700, 333), (0, 7), (2, 0, 7)])
def test_results_and_gradients_are_rounded_once(device, dtype, shape):
    assert_exact(*sample(*shape, dtype=dtype, device=device), temperature=0.7)


@both_versions
def test_each_function_agrees_with_token_stats(device):
    logits, labels = sample(2, 3, 1500, device=device)

    def apart(x, entropy):
        return logprobs_from_logits(x, labels.int()), entropy(x)

    together = with_gradient(token_stats, logits, labels)
    for entropy in entropy_from_logits, lambda x: get_category_distribution_entropy(2, x):
        assert_close(with_gradient(apart, logits, entropy), together)


@both_versions
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (torch.float64, 1e-12)])
def test_a_wider_dtype_gives_its_accuracy_over_a_large_vocabulary(device, dtype, bound):
    logits, labels = sample(16, 151936, dtype=torch.bfloat16, device=device)
    logits[:8] = -2 * torch.arange(8, device=device).unsqueeze(-1)
    logits[:8, 0] = 0
    stats = token_stats(logits, labels, dtype=dtype)
    for got, wanted in zip(stats, exact_stats(logits, labels), strict=True):
        assert got.dtype == dtype
        assert_close(got.double(), wanted, rtol=0, atol=bound)
    assert entropy_from_logits(logits[0]).item() == 11.9375


@both_versions
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_masks_and_huge_logits_stay_finite(device, dtype):
    low, high = torch.finfo(dtype).min, torch.finfo(dtype).max
    rows = [[0, 0, -math.inf], [1, low, 2], [high, low, high], [low] * 3, [1e4, -1e4, 1e4]]
    logits = torch.tensor(rows, dtype=dtype, device=device)
    assert_exact(logits, torch.zeros(5, dtype=torch.long, device=device))


@both_versions
def test_a_masked_label_has_an_infinite_logprob_and_a_finite_gradient(device):
    assert_exact(torch.tensor([0, 1, -math.inf], device=device), torch.tensor(2, device=device))


@both_versions
@pytest.mark.parametrize("bad", [[0, math.nan], [0, math.inf], [-math.inf, -math.inf]])
def test_a_row_that_is_no_distribution_is_nan_and_spares_the_others(device, bad):
    logits = torch.tensor([bad, [1, 2]], device=device)
    for result in with_gradient(token_stats, logits, torch.tensor([0, 0], device=device)):
        assert result[0].isnan().all() and result[1].isfinite().all()
    if device == "cpu":
        with pytest.raises(ValueError, match=r"at \[0\] are not a distribution"):
            get_category_distribution_entropy(1, logits)


@both_versions
def test_a_peaked_row_keeps_its_relative_accuracy(device):
    logits = torch.tensor([-30.0, 0, -30], device=device)
    logprob, entropy, grad = with_gradient(token_stats, logits, torch.tensor(1, device=device))
    rest = 2 * math.exp(-30)
    assert [logprob.item(), entropy.item(), grad[1].item()] == pytest.approx(
        [-rest, 31 * rest, 16 * rest], rel=1e-5, abs=0
    )


@both_versions
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("peak", [0, 40000])
def test_16_bit_results_are_rounded_once_however_peaked_the_row(device, dtype, peak):
    logits = sample(50257, dtype=dtype, device=device)[0].repeat(24, 1)
    logits[:, peak] = torch.arange(10, 34)
    labels = torch.full((24,), peak, device=device)
    limits = torch.finfo(dtype)
    for got, wanted in zip(token_stats(logits, labels), exact_stats(logits, labels), strict=True):
        assert_close(got.double(), wanted, rtol=0.51 * limits.eps, atol=limits.tiny * limits.eps)


@both_versions
@pytest.mark.parametrize("ignore_index", [-100, 1])
def test_an_ignored_label_gives_zero_and_no_gradient(device, ignore_index):
    logits, _ = sample(3, 9, device=device)
    labels = torch.tensor([0, ignore_index, ignore_index], device=device)
    logprobs, entropy, grad = with_gradient(token_stats, logits, labels, ignore_index=ignore_index)
    assert logprobs[0] < 0 and not logprobs[1:].any()
    assert torch.equal(entropy, entropy_from_logits(logits))
    assert_close(grad[1:], torch.func.grad(lambda x: -entropy_from_logits(x).sum() / 2)(logits)[1:])

    logits[2] = math.nan
    logprobs = logprobs_from_logits(logits.requires_grad_(), labels, ignore_index=ignore_index)
    for create_graph in True, False:
        (grad,) = torch.autograd.grad(logprobs.sum(), logits, create_graph=create_graph)
        assert grad[0].all() and not grad[1:].any() and not logprobs[1:].any()


@both_versions
def test_a_bad_label_is_named_on_the_cpu():
    logits, labels = sample(2, 8, 11)
    labels[0, 7] = -100
    message = r"label -100 at \[0, 7\] is outside a vocabulary of 11; pass ignore_index=-100 to"
    with pytest.raises(RuntimeError, match="logprobs_from_logits: " + message):
        logprobs_from_logits(logits, labels)
    labels[1, 0] = 11
    with pytest.raises(RuntimeError, match=r"token_stats: label 11 at \[1, 0\]"):
        token_stats(logits, labels, ignore_index=-100)


@pytest.mark.gpu
@both_versions
def test_a_bad_label_makes_its_row_nan_on_a_gpu():
    logits, _ = sample(3, 9, device="cuda")
    logprobs, _, grad = with_gradient(token_stats, logits, torch.tensor([-1, 9, 0]).cuda())
    assert logprobs[:2].isnan().all() and grad[:2].isnan().all() and grad[2].isfinite().all()


X, Y = sample(2, 3, 5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: entropy_from_logits(X, 0), RuntimeError, "chunk_size"),
        (lambda: entropy_from_logits(X[0, 0, 0]), RuntimeError, "scalar"),
        (lambda: entropy_from_logits(X.long()), NotImplementedError, "got Long"),
        (lambda: entropy_from_logits(X, dtype=torch.long), TypeError, "dtype must be"),
        (lambda: logprobs_from_logits(X, Y.float()), RuntimeError, "int64 or int32"),
        (lambda: logprobs_from_logits(X, Y[0]), RuntimeError, "one dimension fewer"),
        (lambda: logprobs_from_logits(X[:, :2], Y), RuntimeError, "outnumber"),
        (lambda: logprobs_from_logits(X[..., :0], Y), RuntimeError, "empty vocabulary"),
        (lambda: logprobs_from_logits(X, Y.to("meta")), RuntimeError, "labels on cpu"),
        (lambda: get_category_distribution_entropy(-1, X), RuntimeError, "must be positive"),
        (lambda: get_category_distribution_entropy(4, X), RuntimeError, "does not divide"),
        (lambda: get_category_distribution_entropy(1, X[:0]), RuntimeError, "at least one"),
        (lambda: get_category_distribution_entropy(1, X[0, 0, 0]), IndexError, "scalar"),
        (lambda: token_stats(X, Y, temperature=0), ValueError, "temperature"),
        (lambda: token_stats(X, Y, temperature=math.nan), ValueError, "temperature"),
    ],
)
def test_bad_arguments_are_refused(call, error, message):
    with pytest.raises(error, match=message) as raised:
        call()
    assert raised.type is error


def test_the_originals_leniencies_are_kept():
    assert_close(logprobs_from_logits(X, Y[:1, :2]), logprobs_from_logits(X, Y)[:1, :2])
    assert logprobs_from_logits(X, Y[:0]).shape == (0, 3)
    assert entropy_from_logits(X[..., :0]).tolist() == [[0] * 3] * 2
    assert_close(
        get_category_distribution_entropy(3, X.long()), entropy_from_logits(X.trunc()).view(3, 2)
    )


@both_versions
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, :-1],
        lambda x: x[..., 1::3],
        lambda x: x.transpose(0, 2),
        lambda x: x[:1].expand(4, -1, -1),
        lambda x: x[..., :1].expand(-1, -1, 70),
        lambda x: x.view([2] * 8 + [-1]).permute(*range(7, -1, -1), 8),
    ],
)
def test_views_are_read_correctly(device, view):
    logits = view(sample(4, 4, 2064, device=device)[0])
    assert_exact(logits, sample(*logits.shape, device=device)[1])


def test_a_shifted_view_is_neither_copied_nor_saved_twice():
    logits, labels = sample(2, 9, 50257, dtype=torch.bfloat16)
    view = logits.requires_grad_()[:, :-1]
    saved = []
    with (
        torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None),
        torch.profiler.profile(profile_memory=True, acc_events=True) as profile,
    ):
        token_stats(view, labels[:, 1:])
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 4096
    assert [t.data_ptr() for t in saved if t.numel() > 3 * labels.numel()] == [view.data_ptr()]


def test_offsets_beyond_two_to_the_31_are_indexed(device):
    # Host pages that are never touched cost nothing.
    storage = torch.empty(2**31 + 200, dtype=torch.bfloat16, device=device)
    for shape, strides in ((3, 100), (2**30 + 1, 1)), ((5, 3), (1, 2**30 + 1)):
        logits, labels = sample(*shape, dtype=torch.bfloat16, device=device)
        assert_exact(storage.as_strided(shape, strides).copy_(logits), labels)


def test_more_than_two_to_the_31_elements(device):
    row, _ = sample(2**17, dtype=torch.bfloat16, device=device)
    entropy = entropy_from_logits(row.expand(2**14 + 1, -1), dtype=torch.float32)
    # On a GPU, the number of rows can change the last bits.
    alone = entropy_from_logits(row, dtype=torch.float32)
    assert_close(entropy[0], alone, rtol=0 if device == "cpu" else 1e-6, atol=0)
    assert (entropy == entropy[0]).all()


def test_bits_depend_on_neither_the_thread_count_nor_the_batch():
    logits, labels = sample(70, 40001)
    threads = torch.get_num_threads()
    expected = with_gradient(token_stats, logits, labels)
    try:
        for count, rows in (1, 70), (3, 70), (2, 1), (5, 3):
            torch.set_num_threads(count)
            actual = with_gradient(token_stats, logits[-rows:], labels[-rows:])
            assert_close(actual, [result[-rows:] for result in expected], rtol=0, atol=0)
    finally:
        torch.set_num_threads(threads)


@both_versions
def test_first_second_and_forward_derivatives(device):
    logits, labels = sample(2, 2, 5, dtype=torch.float64, device=device)
    labels[0] = torch.tensor([-100, 1])
    logits[0, :, 0] = -math.inf
    logits.requires_grad_()
    for function in (
        entropy_from_logits,
        lambda x: logprobs_from_logits(x, labels[:, :1], ignore_index=-100),
        lambda x: token_stats(x, labels, temperature=1.3, ignore_index=-100),
    ):
        assert torch.autograd.gradcheck(function, logits, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(function, logits)


def test_create_graph_gives_the_same_gradient(device):
    logits, labels = sample(3, 50, device=device)
    logprobs, entropy = token_stats(logits.requires_grad_(), labels, temperature=2)
    loss = (logprobs * entropy).sum()
    assert_close(
        torch.autograd.grad(loss, logits, create_graph=True), torch.autograd.grad(loss, logits)
    )


def test_autocast_widens_on_a_gpu_only(device):
    logits, labels = sample(2, 9, dtype=torch.bfloat16, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert token_stats(logits, labels)[0].dtype == (
            torch.bfloat16 if device == "cpu" else torch.float32
        )
        assert entropy_from_logits(logits.float()).dtype == torch.float32
        assert entropy_from_logits(logits.double()).dtype == torch.float64
        assert entropy_from_logits(logits, dtype=torch.float16).dtype == torch.float16


def test_inference_mode(device):
    expected = token_stats(*sample(2, 9, device=device))
    with torch.inference_mode():
        assert_close(token_stats(*sample(2, 9, device=device)), expected)


def test_opcheck(device):
    logits, labels = sample(2, 3, 9, device=device)
    logits.requires_grad_()
    ops, opcheck = torch.ops.assay, torch.library.opcheck
    opcheck(ops.entropy_from_logits, (logits,))
    opcheck(ops.logprobs_from_logits, (logits, labels[:, :2]), {"ignore_index": 1})
    opcheck(ops.get_category_distribution_entropy, (3, logits))
    opcheck(ops.token_stats, (logits, labels), {"temperature": 0.5, "dtype": torch.float64})
    opcheck(ops._softmax_stats, (logits, labels, torch.float32, 1.0, None, True, False))


def test_compiles_to_one_graph_for_all_shapes(device):
    def step(logits, labels):
        logits, labels = logits[:, :-1], labels[:, 1:]
        logprobs, entropy = token_stats(logits, labels, temperature=0.7, ignore_index=0)
        entropy = entropy + get_category_distribution_entropy(logits.size(0), logits)
        return logprobs + logprobs_from_logits(logits, labels), entropy + entropy_from_logits(
            logits
        )

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape, stance in ((2, 5, 9), "default"), ((3, 7, 33), "fail_on_recompile"):
        inputs = sample(*shape, device=device)
        with torch.compiler.set_stance(stance):
            assert_close(with_gradient(compiled, *inputs), with_gradient(step, *inputs))


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    rows=st.lists(st.integers(0, 3), max_size=3),
    vocabulary=st.integers(1, 130) | st.integers(1000, 40000),
    start=st.integers(0, 3),
    step=st.integers(1, 2),
    masked=st.floats(0, 1),
    dtype=st.sampled_from(DTYPES),
    temperature=st.floats(0.5, 4),
)
def test_any_shape_alignment_and_mask(rows, vocabulary, start, step, masked, dtype, temperature):
    logits = sample(*rows, start + vocabulary * step, dtype=dtype)[0][..., start::step]
    logits[..., : int(masked * (vocabulary - 1))] = -math.inf
    assert_exact(logits, sample(*logits.shape, seed=1)[1], temperature)


def test_torch_func_ignores_and_refuses_what_autograd_does():
    def gradient(function, logits):
        return torch.func.grad(lambda x: function(x).sum())(logits)

    logits, labels = torch.tensor([[math.nan, 0], [0, 0]]), torch.tensor([-100, 1])
    ignoring = gradient(lambda x: logprobs_from_logits(x, labels, ignore_index=-100), logits)
    assert ignoring.tolist() == [[0, 0], [-0.5, 0.5]]
    with pytest.raises(RuntimeError, match="outside a vocabulary of 2"):
        gradient(lambda x: logprobs_from_logits(x, labels), logits)
    with pytest.raises(ValueError, match="not a distribution"):
        gradient(lambda x: get_category_distribution_entropy(1, x), logits)
