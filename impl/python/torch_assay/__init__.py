"""Training utilities in C++ and CUDA, under the names of their Python originals."""

import torch  # noqa: F401  (the extension needs Torch's libraries loaded)

from ._C import built_with_cuda, cpu_instruction_set, enable_tuned_kernels, tuned_kernels_enabled
from ._logits import (
    entropy_from_logits,
    get_category_distribution_entropy,
    logprobs_from_logits,
    token_stats,
)

__all__ = [
    "built_with_cuda",
    "cpu_instruction_set",
    "enable_tuned_kernels",
    "entropy_from_logits",
    "get_category_distribution_entropy",
    "logprobs_from_logits",
    "token_stats",
    "tuned_kernels_enabled",
]
