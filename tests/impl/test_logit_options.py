"""The soft cap, the scale, masks and each row's temperature. The catalog checks their accuracy."""

import math

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

from torch_assay import token_stats, token_stats_from_hidden

pytestmark = pytest.mark.usefixtures("version")
same = lambda *pair: assert_close(*pair, rtol=0, atol=0)  # noqa: E731


def plain(logits, labels, temperature=1.0, logit_scale=1.0, softcap=None, mask=None):
    scaled = logits * logit_scale
    scaled = scaled if softcap is None else softcap * (scaled / softcap).tanh()
    logp = (scaled / torch.as_tensor(temperature, device=logits.device)[..., None]).log_softmax(-1)
    stats = logp.gather(-1, labels[..., None])[..., 0], -(logp.exp() * logp).sum(-1)
    return tuple(each if mask is None else each * mask for each in stats)


def problem(device, vocabulary=300):
    torch.manual_seed(0)
    hidden, weight = (torch.randn(*s, dtype=torch.float64) for s in ((2, 5, 8), (vocabulary, 8)))
    labels, mask = torch.randint(vocabulary, (2, 5)), torch.tensor([0, 0, 1, 1, 0])
    options = {"temperature": torch.tensor([[0.5], [2.0]], device=device), "mask": mask.to(device)}
    options |= {"softcap": 3.0, "logit_scale": 0.5}
    return hidden.to(device), weight.to(device), labels.to(device), options


def unfused(function):
    return lambda hidden, weight, labels, **more: function(hidden @ weight.T, labels, **more)


def with_gradients(function, *leaves, labels, **more):
    leaves = [each.detach().requires_grad_() for each in leaves]
    logprobs, entropy = function(*leaves, labels, **more)
    return logprobs, entropy, *torch.autograd.grad((logprobs - entropy / 2).sum(), leaves)


BOTH = pytest.mark.parametrize("function", [unfused(token_stats), token_stats_from_hidden])


@BOTH
@pytest.mark.parametrize("compiled", [False, True])
def test_all_options_together_follow_their_definition(device, function, compiled):
    *leaves, labels, options = problem(device)
    torch.compiler.reset()
    function = (
        torch.compile(function, backend="aot_eager", fullgraph=True) if compiled else function
    )
    expected = with_gradients(unfused(plain), *leaves, labels=labels, **options)
    assert_close(with_gradients(function, *leaves, labels=labels, **options), expected)


@pytest.mark.parametrize("from_hidden", [False, True])
@pytest.mark.parametrize("keeps_any", [True, False])
def test_what_lies_under_a_mask_has_no_effect(device, from_hidden, keeps_any):
    hidden, weight, labels, options = problem(device)
    function = token_stats_from_hidden if from_hidden else token_stats
    leaves = [hidden, weight] if from_hidden else [hidden @ weight.T]
    masked = (options["mask"].mul_(keeps_any) == 0).expand_as(labels)
    expected = with_gradients(function, *leaves, labels=labels, **options)
    leaves[0][masked] = math.nan
    options["temperature"] = options["temperature"].masked_fill(masked, -1)
    found = with_gradients(function, *leaves, labels=labels.masked_fill(masked, -100), **options)
    same(found, expected)
    assert not any(each[masked].any() for each in found[:3])


def test_second_derivatives_torch_func_and_the_pass_in_place_take_the_options(device):
    hidden, weight, labels, options = problem(device, 7)
    logits = (hidden @ weight.T).requires_grad_()
    assert torch.autograd.gradgradcheck(
        lambda x: token_stats(x, labels, **options), logits, fast_mode=True
    )
    *_, gradient = with_gradients(plain, logits, labels=labels, **options)
    loss = lambda x: torch.sub(*token_stats(x, labels, **options), alpha=0.5).sum()  # noqa: E731
    assert_close(torch.func.grad(loss)(logits), gradient)
    in_place = with_gradients(token_stats, logits, labels=labels, inplace_backward=True, **options)
    assert_close(in_place[2], gradient)


@BOTH
@pytest.mark.parametrize(("kind", "most"), [(float, 2), (torch.tensor, 1)])
def test_a_changing_temperature_is_compiled_once_more_at_most(function, kind, most):
    *arguments, _ = problem("cpu")
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(
        lambda t: function(*arguments, temperature=t), backend=counter, fullgraph=True
    )
    for value in (0.7, 0.8, 1.0, 0.9, 2.0):
        assert_close(compiled(kind(value)), function(*arguments, temperature=kind(value)))
    assert counter.frame_count <= most


@BOTH
@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        *(
            ({"temperature": torch.tensor([1, 1, t, 1, 1])}, ValueError, r"at \[")
            for t in (0, -1, math.inf, math.nan)
        ),
        ({"temperature": torch.ones(1, requires_grad=True)}, NotImplementedError, "no gradient"),
        ({"mask": torch.ones(2)}, RuntimeError, "a mask on cpu that broadcasts"),
        ({"softcap": torch.ones((), requires_grad=True)}, NotImplementedError, "no gradient"),
        ({"softcap": 0.0}, ValueError, "softcap must be positive"),
        ({"logit_scale": math.nan}, ValueError, "logit_scale must be positive"),
    ],
)
def test_bad_options_are_refused(function, options, error, cause):
    with pytest.raises(error, match=cause):
        function(*problem("cpu")[:3], **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("options", [{}, {"softcap": 5.0}])
def test_a_rows_bits_do_not_depend_on_its_batch(device, dtype, options):
    torch.manual_seed(0)
    logits, labels = torch.randn(67, 70_001, device=device), torch.arange(67, device=device)
    whole = with_gradients(token_stats, logits, labels=labels, dtype=dtype, **options)
    for rows in (slice(3, 4), slice(60, 67)):
        part = with_gradients(
            token_stats, logits[rows], labels=labels[rows], dtype=dtype, **options
        )
        same(part, [each[rows] for each in whole])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("shift", [None, 0.3])
def test_a_soft_caps_slope_magnifies_no_rounding_of_the_logits(device, dtype, frozen, shift):
    # Column 0 takes the probability and has no weights, so the gradient is the label's slope alone.
    hidden = torch.linspace(24, 36, 97).to(device, dtype)[:, None]
    weight = torch.tensor([[0], [-1.154]]).to(device, dtype)
    bias = shift and torch.tensor([0, shift]).to(device, dtype)
    labels, options = hidden.new_ones(97, dtype=torch.long), {"softcap": 32.2, "logit_scale": 3.64}

    def gradient(function, leaf):
        return torch.autograd.grad(function(leaf.requires_grad_())[0].sum(), leaf)[0].double()

    logits = lambda x: x @ weight.double().T + (bias.double() if shift else 0)  # noqa: E731
    expected = gradient(lambda x: plain(logits(x), labels, **options), hidden.double())
    weight.requires_grad_(not frozen)
    found = gradient(
        lambda x: token_stats_from_hidden(x, weight, labels, bias=bias, **options), hidden
    )
    assert_close(found, expected, rtol=torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(("rows", "width"), [(50, 4096), (2, 100_000)])
def test_a_labels_slope_shows_no_error_of_terms_that_cancel(device, dtype, frozen, rows, width):
    torch.manual_seed(0)
    terms, scales = torch.randn(rows, width, dtype=dtype) * 30, torch.randn(width, dtype=dtype)
    rest = torch.linspace(-9, -4, rows, dtype=dtype)[:, None]
    # So the label's logit is `rest` - 1, and the other 299 are 0.
    hidden, weight = (
        torch.cat([rest, terms, -terms], 1),
        torch.zeros(300, 2 * width + 1, dtype=dtype),
    )
    weight[-1], bias = torch.cat([scales.new_ones(1), scales, scales]), weight.new_zeros(300)
    bias[-1] = -1
    hidden, weight, bias = (each.to(device) for each in (hidden, weight, bias))
    labels, options = torch.full([rows], 299, device=device), {"softcap": 8.0}
    logprobs, _ = token_stats_from_hidden(
        hidden.requires_grad_(), weight.requires_grad_(not frozen), labels, bias=bias, **options
    )
    logits = torch.nn.functional.pad(rest.double() - 1, (299, 0)).to(device).requires_grad_()
    (expected,) = torch.autograd.grad(plain(logits, labels, **options)[0].sum(), logits)
    (found,) = torch.autograd.grad(logprobs.sum(), hidden)
    assert_close(found[:, 0].double(), expected[:, -1], rtol=0, atol=4 * torch.finfo(dtype).eps)


def test_on_a_cpu_small_capped_gradients_are_summed_before_they_meet_float16():
    torch.manual_seed(0)
    hidden, weight = torch.randn(4, 64).half(), torch.randn(32_000, 64).half()
    weight[:, 0], hidden[:, 0] = 10, 15
    options = {"labels": torch.arange(4), "softcap": 30.0}
    expected = with_gradients(unfused(plain), hidden.double(), weight.double(), **options)[2]
    found = with_gradients(token_stats_from_hidden, hidden, weight, **options)[2]
    assert_close(found.double(), expected, rtol=0, atol=expected.abs().max().item() / 512)


def test_a_capped_peak_keeps_the_digits_of_its_log_prob(device):
    logits = torch.tensor([[-90.0, 17.3, -math.inf]], device=device)
    logprob, _ = token_stats(logits, torch.tensor([1], device=device), softcap=30.0)
    capped = 30 * (logits[0].double() / 30).tanh()
    assert logprob.item() == pytest.approx(
        -(capped[[0, 2]] - capped[1]).exp().sum().item(), rel=1e-4, abs=0
    )
