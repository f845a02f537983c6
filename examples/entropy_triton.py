"""A candidate in Triton, forward only. With TRITON_INTERPRET=1 it also runs, slowly, on the CPU.

assay run entropy_from_logits --candidate entropy_from_logits=examples/entropy_triton.py:entropy
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _entropy_of_row(
    logits: tl.tensor, out: tl.tensor, vocabulary: tl.constexpr, block: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    first = logits + row * vocabulary

    tops = tl.full([block], -float("inf"), tl.float32)
    for start in range(0, vocabulary, block):
        at = start + tl.arange(0, block)
        x = tl.load(first + at, at < vocabulary, -float("inf")).to(tl.float32)
        tops = tl.maximum(tops, x)
    top = tl.max(tops)

    masses = tl.zeros([block], tl.float32)
    moments = tl.zeros([block], tl.float32)
    for start in range(0, vocabulary, block):
        at = start + tl.arange(0, block)
        x = tl.load(first + at, at < vocabulary, -float("inf")).to(tl.float32) - top
        weight = tl.exp(x)
        masses += weight
        moments += tl.where(weight == 0, 0.0, weight * x)  # 0 * -inf would be NaN.
    mass = tl.sum(masses)
    tl.store(out + row, tl.log(mass) - tl.sum(moments) / mass)


def entropy(logits: Tensor, chunk_size: int = 1) -> Tensor:
    out = logits.new_empty(logits.shape[:-1], dtype=torch.float32)
    if out.numel() > 0:
        _entropy_of_row[(out.numel(),)](logits, out, logits.shape[-1], 4096)
    return out.to(logits.dtype)


entropy.supports = {
    "devices": ["cpu", "cuda"] if triton.knobs.runtime.interpret else ["cuda"],
    "dtypes": ["float32", "bfloat16", "float16"],
    "layouts": ["contiguous"],
    "gradients": False,
}
