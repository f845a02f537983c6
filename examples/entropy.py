"""A candidate in plain Torch. Autograd gives its gradients.

assay run entropy_from_logits --candidate entropy_from_logits=examples/entropy.py:entropy
"""

import torch
from torch import Tensor


def entropy(logits: Tensor, chunk_size: int = 1) -> Tensor:
    wide = torch.promote_types(logits.dtype, torch.float32)
    logp = logits.log_softmax(-1, dtype=wide)
    if wide == torch.float64:  # On AVX2, log_softmax rounds too much in a long row.
        logp = logp - logp.logsumexp(-1, keepdim=True)
    # A masked token has probability 0, and 0 * -inf would be NaN.
    finite = logp.masked_fill(logp.isneginf(), 0)
    return -(logp.exp() * finite).sum(-1).to(logits.dtype)
