"""Which cases a candidate takes: those that fit its signature, and what it declares."""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from assay_catalog.record import (
    DEVICES,
    Call,
    Case,
    Function,
    Record,
    Support,
    addition_names,
    dtype_name,
)
from assay_catalog.series import Series
from assay_catalog.strides import LAYOUTS
from assay_reference import InputError

_LAYOUTS = tuple(LAYOUTS)
_DTYPES = sorted({dtype_name(d) for d in vars(torch).values() if isinstance(d, torch.dtype)})
_CHOICES = {"devices": DEVICES, "dtypes": _DTYPES, "layouts": _LAYOUTS}


def declared_in_source(path: Path) -> dict[str, object]:
    """From a line such as `// supports: dtypes=float32,bfloat16 gradients=false`."""
    declared: dict[str, object] = {"devices": ["cuda"]} if path.suffix == ".cu" else {}
    lines = re.findall(r"^\s*// *supports:(.*)", path.read_text(errors="replace"), re.MULTILINE)
    for word in " ".join(lines).split():
        key, _, values = word.partition("=")
        declared[key] = {"true": True, "false": False}.get(values, values.split(","))
    return declared


def _names(key: str, values: Any) -> list[str]:
    many = isinstance(values, Iterable) and not isinstance(values, str)
    names = [str(value).removeprefix("torch.") for value in (values if many else [values])]
    for name in names or [""]:
        if name not in _CHOICES[key]:
            usual = "float32, bfloat16 and so on" if key == "dtypes" else ", ".join(_CHOICES[key])
            raise InputError(f"a candidate's supported {key} are among {usual}, but got '{name}'")
    return names


def _lacks(function: Any, keywords: Sequence[str]) -> list[str]:
    if isinstance(function, torch._ops.OpOverloadPacket):
        overloads = [getattr(function, name) for name in function.overloads()]
        return min((_lacks(overload, keywords) for overload in overloads), key=len)
    if isinstance(function, torch._ops.OpOverload):
        names = [argument.name for argument in function._schema.arguments]
        return [keyword for keyword in keywords if keyword not in names]
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # A function of an extension module, which does not tell.
        return list(keywords)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return []
    return [keyword for keyword in keywords if keyword not in parameters]


def _tensors(*values: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _layout(tensor: Tensor) -> str:
    if tensor.layout != torch.strided:
        return "strided"
    return (
        "contiguous" if tensor.is_contiguous() else "rows" if tensor.stride(-1) == 1 else "strided"
    )


class _Seen(BaseException):
    """Leaves a case's `drive` at its first call of the utility."""


class Candidate:
    def __init__(self, record: Record, function: Function, supports: object) -> None:
        keys = [*_CHOICES, "gradients"]
        if not isinstance(supports, Mapping) or not set(supports) <= set(keys):
            raise InputError(
                f"a candidate's `supports` is a dict with keys among {', '.join(keys)}, "
                f"but got {supports!r}"
            )
        self._gradients = supports.get("gradients", True)
        if not isinstance(self._gradients, bool):
            raise InputError(f"a candidate's `gradients` is true or false, not {self._gradients!r}")
        self._declared = {key: _names(key, supports[key]) for key in _CHOICES if key in supports}
        self._record, self._function = record, function
        self.entered = record.enter(function)
        self.digest = ""
        self.support = Support(
            self._declared.get("dtypes", ()),
            max(self._declared.get("layouts", _LAYOUTS), key=_LAYOUTS.index),
            self._gradients,
            partial(_lacks, function),
        )

    def obstacle(self, case: Case, device: str, build: Callable[[], Call]) -> str:
        """Why it does not run the case, or nothing. `build` makes the case's arguments."""
        if case.additions and (lacking := _lacks(self._function, case.additions)):
            return f"the candidate lacks {addition_names(lacking)}"
        found = self._refused("devices", device)
        if not found and isinstance(case, Series):  # Its inputs are fitted to the candidate.
            return ""
        if not found and case.dtype:
            found = self._refused("dtypes", dtype_name(case.dtype))
        if not found and (not self._gradients or self._declared.keys() - {"devices"}):
            # A case that cannot be built is for the verifier to report.
            with contextlib.suppress(Exception):
                found = self._refused_in(case, build())
        return f"the candidate does not support {found}" if found else ""

    def _refused(self, key: str, name: str) -> str:
        return "" if name in self._declared.get(key, [name]) else name

    def _refused_in(self, case: Case, call: Call) -> str:
        tensors = _tensors(call.args, call.kwargs, call.held)
        if tensors and (found := self._refused("dtypes", dtype_name(tensors[0].dtype))):
            return found
        widest = _LAYOUTS.index(self.support.layout)
        if any(_LAYOUTS.index(_layout(tensor)) > widest for tensor in tensors):
            return "tensors that are not contiguous" if widest == 0 else "a strided last dimension"
        return "gradients" if not self._gradients and self._differentiates(case, call) else ""

    def _differentiates(self, case: Case, call: Call) -> bool:
        passed: list[Tensor] = []

        def spy(*args: Any, **kwargs: Any) -> None:
            passed.extend(_tensors(args, kwargs))
            raise _Seen

        with contextlib.suppress(_Seen):
            case.drive(self._record.enter(spy), *call.args, **call.kwargs)
        return any(tensor.requires_grad for tensor in passed)
