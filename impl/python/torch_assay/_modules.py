"""Reading and rearranging trees of modules."""

from ._C.modules import (
    _ForwardRedirection,
    all_frozen,
    clone_params,
    get_param_count_tree,
    get_training_param_info,
    module_eval,
    module_requires_grad,
    rdelattr,
    rgetattr,
    rhasattr,
    rsetattr,
    tie_untrained_submodules,
)

__all__ = [
    "_ForwardRedirection",
    "all_frozen",
    "clone_params",
    "get_param_count_tree",
    "get_training_param_info",
    "module_eval",
    "module_requires_grad",
    "rdelattr",
    "rgetattr",
    "rhasattr",
    "rsetattr",
    "tie_untrained_submodules",
]
