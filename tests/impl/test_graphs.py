"""Operators can be captured in a CUDA graph, and its replay reads the inputs' new values."""

from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import torch_assay as ta

OPS = torch.ops.assay
IGNORED = -100


class Draw:
    """Seeded inputs. Rows of a `length` of 40,001 are cut into slices, and of 301 are not."""

    def __init__(self, seed, length, dtype):
        self.generator = torch.Generator().manual_seed(seed)
        self.length, self.dtype = length, dtype

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.dtype)

    def rows(self):
        return self.normal(2, 3, self.length)

    def labels(self):
        labels = torch.randint(self.length, (2, 3), generator=self.generator)
        return labels.masked_fill(self.normal(2, 3) > 1, IGNORED)


def with_gradients(function, **keywords):
    def step(*inputs):
        # Copies, since a backward pass may overwrite them. Made here, autograd's nodes also belong
        # to the capturing stream.
        inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
        results = function(*inputs, **keywords)
        results = results if isinstance(results, tuple) else (results,)
        loss = sum(result.float().square().sum() for result in results)
        grads = torch.autograd.grad(loss, [x for x in inputs if x.requires_grad])
        return [result.detach() for result in results], grads

    return step


def from_hidden(hidden, weight, bias, labels):
    return ta.token_stats_from_hidden(hidden, weight, labels, bias=bias, ignore_index=IGNORED)


def with_options(logits, labels):
    temperature = 1 + labels.abs() / logits.shape[-1]
    return ta.token_stats(logits, labels, temperature=temperature, softcap=3, mask=labels >= 0)


def statistics(xs, mask):
    alone = SimpleNamespace(device=xs.device, use_distributed=False)
    # By default the results go to the CPU, which no graph can hold.
    return ta.get_global_statistics(alone, xs, mask, device=xs.device)


def scale(*tensors):
    copies = [tensor.clone() for tensor in tensors]
    OPS.scale_([copies[0], copies[1][..., ::2]], 0.3)
    return copies


def merge(weight, b, a, factor):
    weight = weight.clone()
    OPS.lora_merge_(weight, b, a, 0.5, factor)
    return weight


def logits(draw):
    return [draw.rows()]


def labelled(draw):
    return [draw.rows(), draw.labels()]


def masked(draw):
    return [draw.rows(), draw.rows() > 0]


def gradients(draw):
    return [draw.rows(), draw.rows().float()]


# Each operator's step, and what makes its inputs.
CASES = {
    "entropy_from_logits": (with_gradients(ta.entropy_from_logits), logits),
    "logprobs_from_logits": (
        with_gradients(ta.logprobs_from_logits, ignore_index=IGNORED),
        labelled,
    ),
    "get_category_distribution_entropy": (
        with_gradients(lambda x: ta.get_category_distribution_entropy(2, x)),
        logits,
    ),
    "token_stats": (with_gradients(ta.token_stats, ignore_index=IGNORED), labelled),
    "token_stats in place": (
        with_gradients(ta.token_stats, ignore_index=IGNORED, inplace_backward=True),
        labelled,
    ),
    "token_stats with options": (with_gradients(with_options), labelled),
    "token_stats_from_hidden": (
        with_gradients(from_hidden),
        lambda d: [d.normal(2, 3, 16), d.normal(d.length, 16), d.normal(d.length), d.labels()],
    ),
    "top_p_logits": (
        with_gradients(ta.top_p_logits, topp=0.7),
        lambda d: [d.rows().softmax(-1)],
    ),
    "whiten": (ta.whiten, masked),
    "group_advantages": (lambda rewards: ta.group_advantages(rewards, 3), logits),
    "get_global_statistics": (statistics, masked),
    "sum_of_squares": (lambda a, b: OPS.sum_of_squares([a, b[..., ::2]], [1, 0.5]), gradients),
    "scale_": (scale, gradients),
    "lora_merge_": (
        merge,
        lambda d: [d.normal(40, d.length), d.normal(40, 4), d.normal(4, d.length), d.normal(40)],
    ),
}


def test_every_public_operator_has_a_case():
    names = [name.partition("::") for name in torch._C._dispatch_get_all_op_names()]
    public = {name for space, _, name in names if space == "assay" and not name.startswith("_")}
    assert public and public <= set(CASES)


@pytest.mark.gpu
@pytest.mark.usefixtures("version")
@pytest.mark.parametrize(("length", "dtype"), [(301, torch.float32), (40_001, torch.bfloat16)])
@pytest.mark.parametrize("name", CASES)
def test_a_replay_on_new_values_gives_the_bits_of_an_eager_call(name, length, dtype):
    step, make_inputs = CASES[name]

    def inputs(seed):
        return [tensor.cuda() for tensor in make_inputs(Draw(seed, length, dtype))]

    static, graph, stream = inputs(0), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(*static)  # cuBLAS sets itself up on first use, which cannot be captured.
    with torch.cuda.graph(graph, stream=stream):
        replayed = step(*static)

    for seed in (1, 2):
        fresh = inputs(seed)
        for old, new in zip(static, fresh, strict=True):
            old.copy_(new)
        graph.replay()
        assert_close(replayed, step(*fresh), rtol=0, atol=0)
