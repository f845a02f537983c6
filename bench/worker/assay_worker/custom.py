"""Workloads from `--shape`, `--dtype` and `--inputs`."""

import itertools
import math
import os
import re
from collections.abc import Sequence

import torch

from assay_catalog.given import Given, read
from assay_catalog.record import FLOATS, Case, Record, Shape, dtype_name, shape_name
from assay_reference import InputError

MOST_SHAPES = 64
MOST_DIMENSIONS = 8
BYTES_PER_ELEMENT = 64
"""About what verifying takes: three sets of inputs, each with its result in float64."""

_DTYPES = {
    name: dtype
    for dtype, *aliases in (
        (torch.float64, "fp64", "f64", "double"),
        (torch.float32, "fp32", "f32", "float"),
        (torch.bfloat16, "bf16"),
        (torch.float16, "fp16", "f16", "half"),
    )
    for name in (dtype_name(dtype), *aliases)
}


def workloads(
    record: Record, shapes: list[str], dtypes: list[str], inputs: str, size: str, device: str
) -> list[Case]:
    """What replaces the record's own workloads. Nothing is allocated for a shape until it runs."""
    if not (shapes or dtypes or inputs):
        return []
    sweep, types = _sweep(shapes), _dtypes(dtypes)
    if shapes and inputs:
        raise InputError("--shape and --inputs exclude each other: the file gives the shapes")
    if (custom := record.custom) is None:
        raise InputError(
            f"{record.utility} takes no --shape, --dtype or --inputs: its work is not one tensor's"
        )
    most = _memory(device) // BYTES_PER_ELEMENT
    if inputs:
        if custom.given is None:
            raise InputError(f"{record.utility} takes a model, which --inputs cannot hold")
        contents, found = read(inputs, most), list[Case]()
        casts: Sequence[torch.dtype | None] = types
        for cast in casts or [None]:
            given = Given(contents, record.utility, cast)
            found += custom.given(given)
            given.refuse_extras()
        return found
    if not shapes:
        return [case for dtype in types for case in custom.retyped(size, device, dtype)]
    for shape in sweep:
        if len(shape) not in custom.dimensions:
            raise InputError(
                f"--shape {shape_name(shape)}: {record.utility} needs {custom.meaning}"
            )
        if (elements := custom.elements(shape)) > most:
            raise InputError(
                f"--shape {shape_name(shape)} has {elements:,} elements, but at "
                f"{BYTES_PER_ELEMENT} bytes each the {device}'s memory can verify {most:,}"
            )
    pairs = itertools.product(sweep, types or [custom.dtype])
    return [case for shape, dtype in pairs for case in custom.shaped(shape, dtype)]


def _sweep(texts: Sequence[str]) -> list[Shape]:
    """`1,8x32000,151936` is every combination: 1x32000, 1x151936, 8x32000 and 8x151936."""
    grids = [_grid(text) for text in texts]
    if (count := sum(math.prod(map(len, grid)) for grid in grids)) > MOST_SHAPES:
        raise InputError(f"--shape asks for {count:,} shapes, and a run takes {MOST_SHAPES}")
    return list(dict.fromkeys(shape for grid in grids for shape in itertools.product(*grid)))


def _grid(text: str) -> list[list[int]]:
    grid = [[size.strip() for size in sizes.split(",")] for sizes in text.lower().split("x")]
    if not all(re.fullmatch("[1-9][0-9]{0,17}", size) for sizes in grid for size in sizes):
        raise InputError(
            "--shape needs positive sizes joined by x, such as 64x32000 or 1,8x32000, "
            f"but got '{text[:80]}'"
        )
    if len(grid) > MOST_DIMENSIONS:
        raise InputError(f"--shape has {len(grid)} dimensions, and may have {MOST_DIMENSIONS}")
    return [[int(size) for size in sizes] for sizes in grid]


def _dtypes(texts: Sequence[str]) -> list[torch.dtype]:
    found = []
    for typed in (name for text in texts for name in text.split(",")):
        if (dtype := _DTYPES.get(typed.strip().lower().removeprefix("torch."))) is None:
            known = ", ".join(map(dtype_name, FLOATS))
            raise InputError(f"--dtype needs one of {known}, but got '{typed[:80]}'")
        found.append(dtype)
    return list(dict.fromkeys(found))


def _memory(device: str) -> int:
    if device == "cuda":
        return torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
