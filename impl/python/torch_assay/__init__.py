"""Training utilities in C++ and CUDA, under the names of their Python originals."""

import torch  # noqa: F401  (the extension needs Torch's libraries loaded)

from . import _torch_version  # noqa: F401  (it must come before the extension)

# isort: split
from . import _grads, _loading, _logits, _lora, _model, _modules, _sampling, _stats, _training
from ._C import built_with_cuda, cpu_instruction_set, enable_tuned_kernels, tuned_kernels_enabled
from ._grads import *  # noqa: F403
from ._loading import *  # noqa: F403
from ._logits import *  # noqa: F403
from ._lora import *  # noqa: F403
from ._model import *  # noqa: F403
from ._modules import *  # noqa: F403
from ._sampling import *  # noqa: F403
from ._stats import *  # noqa: F403
from ._training import *  # noqa: F403

__all__ = [
    "built_with_cuda",
    "cpu_instruction_set",
    "enable_tuned_kernels",
    "tuned_kernels_enabled",
]
__all__ += _grads.__all__
__all__ += _loading.__all__
__all__ += _logits.__all__
__all__ += _lora.__all__
__all__ += _model.__all__
__all__ += _modules.__all__
__all__ += _sampling.__all__
__all__ += _stats.__all__
__all__ += _training.__all__
