"""The catalog: one record for each utility, in a module for each family."""

from . import accelerator, grads, loading, logits, sampling, stats

RECORDS = [
    record
    for family in (logits, sampling, stats, grads, loading, accelerator)
    for record in family.RECORDS
]
