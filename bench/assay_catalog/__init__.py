"""The catalog: one record for each utility, in a module for each family."""

from . import accelerator, grads, logits, sampling, stats

RECORDS = [
    record for family in (logits, sampling, stats, grads, accelerator) for record in family.RECORDS
]
