"""The user's own tensors and scalars, from the safetensors file of `--inputs`."""

import json
import math
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from assay_reference import InputError

from .context import FLOATS, Context

MOST_TENSORS = 10_000


@dataclass(frozen=True)
class Contents:
    path: str
    tensors: dict[str, Tensor]
    metadata: dict[str, str]


@cache
def read(path: str, most_elements: int) -> Contents:
    """Refuses a file that is too large before it reads any tensor."""
    from torch_assay import WeightLoader

    # Any other suffix would be unpickled.
    if Path(path).suffix != ".safetensors":
        raise InputError(f"--inputs needs a .safetensors file, but got '{path}'")
    if not Path(path).is_file():
        raise InputError(f"--inputs {path}: there is no such file")
    try:
        lazily = WeightLoader._iterate_state_dict(path)
        # The reader has now checked the header, but keeps the metadata and the shapes to itself.
        with open(path, "rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        metadata = header.pop("__metadata__", None) or {}
        elements = sum(math.prod(entry["shape"]) for entry in header.values())
        if len(header) > MOST_TENSORS or elements > most_elements:
            raise InputError(
                f"--inputs {path} has {elements:,} elements in {len(header):,} tensors, but at "
                f"most {most_elements:,} elements in {MOST_TENSORS:,} can be verified here"
            )
        return Contents(path, dict(lazily), metadata)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"--inputs {path} cannot be read: {error}") from None


class Given:
    """Hands a record what it asks for by name, and refuses whatever does not suit it."""

    def __init__(self, contents: Contents, utility: str, dtype: torch.dtype | None) -> None:
        self._contents, self._utility, self._dtype = contents, utility, dtype
        self._asked: dict[str, None] = {}

    @property
    def name(self) -> str:
        return Path(self._contents.path).name

    def unclaimed(self) -> list[str]:
        """The tensors that have not been asked for yet."""
        return [name for name in self._contents.tensors if name not in self._asked]

    def refuse(self, problem: str) -> NoReturn:
        raise InputError(f"--inputs {self._contents.path}: {self._utility} {problem}")

    def refuse_extras(self) -> None:
        if extras := self.unclaimed():
            self.refuse(f"takes {_listed([*self._asked])}, but not {_listed(extras)}")

    def optional(self, name: str) -> Tensor | None:
        self._asked[name] = None
        return self._contents.tensors.get(name)

    def tensor(self, name: str) -> Tensor:
        if (found := self.optional(name)) is None:
            held = _listed([*self._contents.tensors]) or "no tensors"
            self.refuse(f"needs a tensor named '{name}', but the file has {held}")
        if found.numel() == 0:
            self.refuse(f"needs values in '{name}', but its shape is {[*found.shape]}")
        return found

    def floats(self, name: str, dimensions: int = 0) -> Tensor:
        """In the dtype of `--dtype`, if there is one."""
        found = self.tensor(name)
        if found.dtype not in FLOATS:
            self.refuse(f"needs floats of 16 bits or more in '{name}', but got {found.dtype}")
        if found.dim() < dimensions:
            self.refuse(
                f"needs {dimensions} or more dimensions in '{name}', but got {[*found.shape]}"
            )
        return found.to(self._dtype or found.dtype)

    def scalars(self, **kinds: type) -> dict[str, Any]:
        """Those that the file has, as tensors of one element or as metadata."""
        found = {name: self._scalar(name, kind) for name, kind in kinds.items()}
        return {name: value for name, value in found.items() if value is not None}

    def _scalar(self, name: str, kind: type) -> Any:
        tensor, text = self.optional(name), self._contents.metadata.get(name)
        if tensor is not None and text is not None:
            self.refuse(f"got '{name}' twice: as a tensor, and in the metadata")
        if tensor is not None:
            if tensor.numel() != 1:
                self.refuse(f"needs one number in '{name}', but its shape is {[*tensor.shape]}")
            text = str(tensor.item())
        if text is None:
            return None
        try:
            number = float({"true": "1", "false": "0"}.get(text.lower(), text))
            if kind(number) == number:
                return kind(number)
        except (ValueError, OverflowError):
            pass
        self.refuse(f"needs '{name}' to be of type {kind.__name__}, but got {text[:80]}")


def varied(tensor: Tensor, context: Context, *, scaled: bool, shared: bool = False) -> Tensor:
    """A copy: the user's values in variant 0 on rank 0, and others like them anywhere else.

    Each row is rolled. It is also `scaled` for a utility to which order makes no difference.
    """
    turns = context.variant + (0 if shared else 3 * context.rank)
    rolled = tensor.roll(turns, -1) if tensor.dim() else tensor.clone()
    return (rolled.div_(1 + turns / 8) if scaled else rolled).to(context.device)


def _listed(names: list[str]) -> str:
    shown = ", ".join(f"'{name[:80]}'" for name in names[:6])
    return f"{shown} and {len(names) - 6} more" if len(names) > 6 else shown
