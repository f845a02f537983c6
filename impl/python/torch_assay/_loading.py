"""Creating empty models, and loading checkpoints into sharded ones."""

from ._C.loading import (
    CheckpointError,
    ModelLoader,
    WeightLoader,
    _find_submodule,
    init_empty_weights,
    materialize_meta_states,
    reset_hf_initialized_flag,
)

__all__ = [
    "CheckpointError",
    "ModelLoader",
    "WeightLoader",
    "_find_submodule",
    "init_empty_weights",
    "materialize_meta_states",
    "reset_hf_initialized_flag",
]
