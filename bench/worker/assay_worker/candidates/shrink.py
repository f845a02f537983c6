"""Looks for a smaller and plainer input on which a candidate fails in the same way.

The search is a function of its trials' outcomes alone, so that a new process can resume it after
a trial has crashed.
"""

import contextlib
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from difflib import SequenceMatcher
from typing import NamedTuple

import torch
from torch import Tensor

from assay_catalog.record import Call, Case, Record
from assay_catalog.series import Series

from .saved import Saved, Stored, named_leaves

Tensors = Mapping[str, Stored]
Axis = dict[str, int]
"""Dimensions that must stay equal: for each tensor that has one, its index."""

_VARIANTS = 3
_MOST_TENSORS = 12
_PLAINER: tuple[Callable[[Tensor], Tensor], ...] = (
    torch.zeros_like,
    torch.ones_like,
    lambda values: torch.where(values.isfinite(), torch.zeros_like(values), values),
    lambda values: values.round() if values.is_floating_point() else values,
)


class Found(NamedTuple):
    note: str
    """The input that was saved, or why none was."""
    saved: bool = False
    alone: bool = True
    """Whether the case failed with no other before it."""


class _OutOfTime(Exception):
    pass


def _axes(tensors: Tensors) -> list[Axis]:
    """Each shape is lined up with the first where they match longest, and latest among equals."""
    shapes = {name: list(stored.variants[0].shape) for name, stored in tensors.items()}
    first = next(iter(shapes.values()))
    axes: list[Axis] = [{} for _ in first]
    for name, shape in shapes.items():
        match = SequenceMatcher(None, first, shape).find_longest_match()
        run = first[match.a : match.a + match.size]
        start = max(at for at in range(len(shape) + 1) if shape[at : at + match.size] == run)
        for dim in range(len(shape)):
            if start <= dim < start + match.size:
                axes[match.a + dim - start][name] = dim
            else:
                axes.append({name: dim})
    return axes


def _length(tensors: Tensors, axis: Axis) -> int:
    name, dim = next(iter(axis.items()))
    return tensors[name].variants[0].shape[dim]


def _mapped(stored: Stored, change: Callable[[Tensor], Tensor]) -> Stored:
    return replace(stored, variants=tuple(map(change, stored.variants)))


def _narrowed(tensors: Tensors, axis: Axis, start: int, length: int) -> Tensors:
    """Integers in a tensor without the axis, such as labels, are taken to index it."""
    whole = _length(tensors, axis)
    indexed = list(axis) == list(tensors)[:1]

    def relabelled(labels: Tensor) -> Tensor:
        inside = (labels >= 0) & (labels < whole)
        return torch.where(inside, (labels - start).clamp(0, length - 1), labels)

    def narrowed(name: str, stored: Stored) -> Stored:
        if name in axis:
            return _mapped(stored, lambda values: values.narrow(axis[name], start, length))
        is_index = indexed and stored.variants[0].dtype in (torch.int32, torch.int64)
        return _mapped(stored, relabelled) if is_index else stored

    return {name: narrowed(name, stored) for name, stored in tensors.items()}


class _Search:
    def __init__(self, tensors: Tensors, fails: Callable[[Tensors], bool], cuts: bool) -> None:
        self.best, self._fails, self._axes = tensors, fails, _axes(tensors) if cuts else []

    def run(self) -> None:
        self._try({name: replace(s, variants=s.variants[:1]) for name, s in self.best.items()})
        self._plain_layouts()
        self._shorten()
        for name in self.best:
            any(self._try({**self.best, name: _mapped(self.best[name], f)}) for f in _PLAINER)
        self._shorten()
        self._plain_layouts()

    def _try(self, tensors: Tensors) -> bool:
        if failed := self._fails(tensors):
            self.best = tensors
        return failed

    def _plain_layouts(self) -> None:
        for name in self.best:
            if self.best[name].offset:
                self._try({**self.best, name: replace(self.best[name], offset=0)})
            if self.best[name].strides:
                self._try({**self.best, name: replace(self.best[name], strides=None)})

    def _shorten(self) -> None:
        """Cuts from either end of each axis, in ever smaller steps."""
        for axis in self._axes:
            step = _length(self.best, axis) - 1
            while step > 0:
                left = _length(self.best, axis) - step
                if left < 1 or not any(
                    self._try(_narrowed(self.best, axis, start, left)) for start in (0, step)
                ):
                    step = (step + 1) // 2 if step > 1 else 0


def _tensors_of(leaves: list[dict[str, object]]) -> Tensors:
    found = [{k: v for k, v in each.items() if isinstance(v, Tensor)} for each in leaves]
    forms = [{name: (t.shape, t.dtype) for name, t in each.items()} for each in found]
    alike = [each for each, form in zip(found, forms, strict=True) if form == forms[0]]
    return {
        name: Stored(
            tuple(each[name].detach().cpu() for each in alike),
            None if tensor.is_contiguous() else tensor.stride(),
            int(tensor.storage_offset()),
        )
        for name, tensor in found[0].items()
    }


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_meta


def _simplest(series: Series, case: Case, fails: Callable[[Case], bool]) -> Case:
    """Tries the plainest choice for each aspect of a described input, and smaller sizes."""
    with contextlib.suppress(_OutOfTime):
        for aspect in sorted(json.loads(case.choices), key=lambda name: "size" not in name):
            case = next(filter(fails, series.simpler(case, aspect)), case)
    return case


def shrink(
    record: Record,
    listed: Case,
    choices: str,
    build: Callable[[Case, int], Call],
    kind_of: Callable[[Case], bytes | None],
    path: str,
) -> Found:
    """`kind_of` runs a trial: how the candidate failed, empty if it passed, None if time is up."""

    def kind(case: Case) -> bytes:
        if (found := kind_of(case)) is None:
            raise _OutOfTime
        return found

    series = listed if isinstance(listed, Series) else None
    if series and not choices:
        return Found("no input had been passed yet")
    case = series.part(json.loads(choices)) if series else listed
    if not (wanted := kind(case)):
        return Found("the case fails only after other calls", alone=False)
    if series:
        case = _simplest(series, case, lambda other: kind(other) == wanted)

    def saved(tensors: Tensors) -> Saved:
        return Saved(record.utility, listed.key, tensors, case.choices)

    def by_choices(otherwise: str) -> Found:
        if series:
            saved({}).write(path, case.about)
        return Found(case.about if series else otherwise, saved=bool(series))

    template = build(case, 0)
    leaves = named_leaves(record, case, template)
    passed = [leaf for leaf in leaves.values() if isinstance(leaf, Tensor)]
    if template.held or not passed or not all(map(_is_plain, passed)):
        return by_choices("the case's input is not plain tensors")
    if len(passed) > _MOST_TENSORS:
        return by_choices("the case is a long series of inputs")

    def kind_with(tensors: Tensors) -> bytes:
        return kind(saved(tensors).as_case(record, case, template))

    variants = range(1, _VARIANTS if case.repeated else 1)
    whole = _tensors_of([leaves, *(named_leaves(record, case, build(case, v)) for v in variants)])
    cuts = not series or series.has_free_sizes
    search = _Search(whole, lambda tensors: kind_with(tensors) == wanted, cuts)
    with contextlib.suppress(_OutOfTime):
        if not (wanted := kind_with(whole)):
            return by_choices("a copy of the input does not fail")
        search.run()

    shown = (bool, int, float, str, torch.dtype)
    described = ", ".join(
        f"{name} = {search.best.get(name, leaf)}"
        for name, leaf in leaves.items()
        if name in search.best or isinstance(leaf, shown)
    )
    saved(search.best).write(path, described)
    return Found(described, saved=True)
