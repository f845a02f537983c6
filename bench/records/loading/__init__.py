"""The records for making empty models, and for loading checkpoints into them."""

from assay_catalog.record import Bound, Record, Tolerance
from assay_reference.stand_ins import without_pinning

from . import (
    files,
    keys,
    meta_states,
    methods,
    model_loader,
    pretrained,
    random_init,
    refusals,
    sharded,
    workloads,
)
from .job import F32

RECORDS = [
    *meta_states.RECORDS,
    model_loader.RECORD,
    Record(
        utility="WeightLoader",
        family="loading",
        summary="Loads a checkpoint into a model, sharded or not",
        cases=[
            # These come first, because a hang makes `record` start the utility again.
            *refusals.cases(),
            *files.cases(),
            *keys.cases(),
            *methods.cases(),
            *random_init.cases(),
            *sharded.cases(),
            *pretrained.cases(),
        ],
        # Weights are compared bit for bit. These are for the logits and gradients of a loaded
        # model, whose sums tensor parallelism reorders.
        bound=Bound(terms=64),
        tolerances={F32: Tolerance(2e-5, 2e-5)},
        workloads=workloads.workloads,
        on_model=pretrained.on_model,
        bind_original=lambda originals: without_pinning(originals.WeightLoader),
    ),
]
