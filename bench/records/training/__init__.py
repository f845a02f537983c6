"""Records for the helpers of a training script."""

from . import checkpoints, process, profiling, trainer, values

RECORDS = [
    record for part in (values, process, checkpoints, trainer, profiling) for record in part.RECORDS
]
