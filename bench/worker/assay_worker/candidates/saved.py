"""A failing input, as `--replay` reads it: a case of the catalog, with other tensors put in."""

import inspect
import json
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from assay_catalog import strides
from assay_catalog.context import Context
from assay_catalog.record import Call, Case, Record, call, dtype_name
from assay_reference import InputError

_KEY = "assay.failure/1"
_MOST_ELEMENTS = 1 << 34
_MOST_SHOWN = 8


def named_leaves(record: Record, case: Case, arguments: Call) -> dict[str, Any]:
    """The arguments with their containers flattened, by the names of their parameters."""
    driven = case.drive is not call
    try:
        function = case.drive if driven else record.function()
        parameters = list(inspect.signature(function).parameters.values())[driven:]
    except (AttributeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names = list(case.parameters) or names
    names += [f"args[{index}]" for index in range(len(names), len(arguments.args))]
    return {
        name + pytree.keystr(path): leaf
        for name, value in (*zip(names, arguments.args, strict=False), *arguments.kwargs.items())
        for path, leaf in pytree.tree_leaves_with_path(value)
    }


@dataclass(frozen=True)
class Stored:
    """One tensor argument."""

    variants: tuple[Tensor, ...]
    """Its values, then those that the check for cached results puts at the same address."""
    strides: tuple[int, ...] | None = None
    """None where it is contiguous."""
    offset: int = 0

    def build(self, variant: int, like: Tensor) -> Tensor:
        values = self.variants[variant % len(self.variants)].to(like.device)
        tensor = strides.strided(values, self.strides, self.offset)
        return tensor.detach().requires_grad_(like.requires_grad)

    def __str__(self) -> str:
        values = self.variants[0]
        text = f"{dtype_name(values.dtype)} {list(values.shape)}"
        text += f" with strides {list(self.strides)}" if self.strides else ""
        text += f" at offset {self.offset}" if self.offset else ""
        if 0 < values.numel() <= _MOST_SHOWN:
            text += f" of {' '.join(f'{value:g}' for value in values.flatten().tolist())}"
        return text


@dataclass(frozen=True)
class Saved:
    utility: str
    case: str
    """The key of the case, which gives the other arguments and how the result is observed."""
    tensors: Mapping[str, Stored]
    choices: str = ""
    """Which input of a described case it is. With no tensors, they are all of it."""

    def as_case(self, record: Record, case: Case, template: Call | None = None) -> Case:
        """`template` is the case's own call, where it has been built already."""

        def inputs(context: Context) -> Call:
            nonlocal template
            if not self.tensors:
                return case.inputs(context)
            template = template or case.inputs(context)
            leaves = named_leaves(record, case, template)
            wanted = sorted(name for name, leaf in leaves.items() if isinstance(leaf, Tensor))
            if wanted != sorted(self.tensors):
                raise InputError(
                    f"the saved input has the tensors {sorted(self.tensors)}, "
                    f"but the case '{self.case}' takes {wanted}"
                )
            for name in wanted:
                leaves[name] = self.tensors[name].build(context.variant, leaves[name])
            structure = pytree.tree_structure((template.args, template.kwargs))
            args, kwargs = pytree.tree_unflatten(leaves.values(), structure)
            return Call(*args, **kwargs)

        # Never a workload, and whether the original is wrong on these values is not known.
        plain = Case(**{field.name: getattr(case, field.name) for field in fields(Case)})
        return replace(
            plain,
            name=f"{case.name}, replayed",
            inputs=inputs,
            golden=False,
            divergence=case.divergence and replace(case.divergence, certain=False),
        )

    def write(self, path: str, described: str) -> None:
        from safetensors.torch import save_file

        values = {
            f"{name}@{index}" if index else name: variant.clone(
                memory_format=torch.contiguous_format
            )
            for name, stored in self.tensors.items()
            for index, variant in enumerate(stored.variants)
        }
        layouts = {name: [stored.strides, stored.offset] for name, stored in self.tensors.items()}
        about = {"utility": self.utility, "case": self.case, "call": described, "layouts": layouts}
        about |= {"choices": self.choices} if self.choices else {}
        save_file(values, path, {_KEY: json.dumps(about)})

    @staticmethod
    def read(path: str) -> "Saved":
        from safetensors import SafetensorError, safe_open

        try:
            with safe_open(path, "pt") as file:
                if _KEY not in (file.metadata() or {}):
                    raise ValueError("assay did not save it; your own tensors go in --inputs")
                about = json.loads(file.metadata()[_KEY])
                values = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            layouts = about["layouts"].items()
            tensors = {name: _stored(name, values, *layout) for name, layout in layouts}
            return Saved(
                str(about["utility"]), str(about["case"]), tensors, str(about.get("choices", ""))
            )
        except (OSError, SafetensorError, ValueError) as error:
            raise InputError(f"cannot replay {path}: {error}") from None
        except (KeyError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"cannot replay {path}: its metadata is damaged: {error!r}") from None


def _stored(name: str, values: Mapping[str, Tensor], steps: Any, offset: Any) -> Stored:
    variants = [values[name]]
    while (following := f"{name}@{len(variants)}") in values:
        variants.append(values[following])
    stored = Stored(tuple(variants), None if steps is None else tuple(steps), offset)
    if (
        any(type(number) is not int or number < 0 for number in (*(steps or ()), offset))
        or any((v.shape, v.dtype) != (variants[0].shape, variants[0].dtype) for v in variants)
        or (steps is not None and len(steps) != variants[0].dim())
        or strides.extent(variants[0].shape, steps, offset) > _MOST_ELEMENTS
    ):
        raise ValueError(f"the layout of {name} does not fit its values")
    return stored
