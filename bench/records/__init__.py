"""The catalog of assay itself: one record for each utility, in a module for each family."""

from . import (
    accelerator,
    advantages,
    from_model,
    grads,
    hidden,
    loading,
    logits,
    lora,
    modules,
    ppo,
    sampling,
    stats,
    training,
)

_FAMILIES = (
    logits,
    hidden,
    from_model,
    sampling,
    stats,
    advantages,
    grads,
    lora,
    loading,
    modules,
    accelerator,
    training,
    ppo,
)

RECORDS = [record for family in _FAMILIES for record in family.RECORDS]
