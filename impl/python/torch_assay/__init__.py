"""Training utilities in C++ and CUDA, under the names of their Python originals."""

import torch  # noqa: F401  (the extension needs Torch's libraries loaded)

from ._C import built_with_cuda, cpu_instruction_set, enable_tuned_kernels, tuned_kernels_enabled

__all__ = [
    "built_with_cuda",
    "cpu_instruction_set",
    "enable_tuned_kernels",
    "tuned_kernels_enabled",
]
