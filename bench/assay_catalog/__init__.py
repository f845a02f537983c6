"""The catalog: one record for each utility, in a module for each family."""

from . import logits

RECORDS = [*logits.RECORDS]
