"""Records for the utilities that read or rearrange a tree of modules."""

from . import attributes, modes, redirection, sharing, summaries

RECORDS = [
    record
    for part in (attributes, modes, sharing, redirection, summaries)
    for record in part.RECORDS
]
