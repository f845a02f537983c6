"""Which rows of a clean run get which fault."""

import itertools
import random
from collections import defaultdict
from typing import Any

from assay_records import RECORDS

Row = dict[str, Any]

SLOWDOWNS = {"slow": 0.15, "slight": 0.08}
SLIGHT_THRESHOLD_PERCENT = 4

_FAMILIES = {record.utility: record.family for record in RECORDS}
# Their inputs are tensors.
_TENSOR_FAMILIES = ("logits", "sampling", "stats")


def name_of(row: Row) -> str:
    return "/".join(filter(None, (row[key] for key in ("utility", "case", "dtype", "contender"))))


def is_tensor_kernel(row: Row) -> bool:
    return row["contender"] == "tuned" and _FAMILIES[row["utility"]] in _TENSOR_FAMILIES


def _from_all_families(rows: list[Row], count: int, draw: random.Random) -> list[Row]:
    families = defaultdict(list)
    for row in draw.sample(rows, len(rows)):
        families[_FAMILIES[row["utility"]]].append(row)
    in_turns = itertools.chain.from_iterable(itertools.zip_longest(*families.values()))
    return [row for row in in_turns if row][:count]


def choose(kind: str, rows: list[Row], seed: int) -> dict[str, str]:
    """`rows` are those that a clean run paired."""
    kernels, draw = list(filter(is_tensor_kernel, rows)), random.Random(seed)
    if kind == "slow":
        return dict.fromkeys(map(name_of, _from_all_families(rows, 30, draw)), kind)
    if kind == "slight":
        return dict.fromkeys(map(name_of, _from_all_families(kernels, 10, draw)), kind)
    copies = dict.fromkeys(map(name_of, kernels), "copy")
    return copies | {name_of(row): "collective" for row in rows if row["backend"]}
