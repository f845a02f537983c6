"""Loads the originals, unmodified, from a folder that the user names."""

import ast
import json
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from . import InputError
from .fingerprint import difference
from .stand_ins import host_projects

# For each file: where it comes from, and the fingerprints of the whole and of each definition.
PINS: dict[str, dict[str, Any]] = json.loads(Path(__file__).with_name("pins.json").read_bytes())
FILE_OF = {name: file for file, pin in PINS.items() for name in pin["definitions"]}


def _parse_checked(path: Path) -> ast.Module:
    try:
        tree = ast.parse(path.read_bytes(), path)
    except OSError as error:
        raise InputError(
            f"{path.parent} is not a folder of originals: {path.name}: {error.strerror}"
        ) from None
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{path} is not Python source: {error}") from None
    pin = PINS[path.name]
    if fault := difference(tree, pin):
        raise InputError(
            f"{path} is not the original from {pin['repository']} at {pin['commit']}: {fault}"
        )
    return tree


class Originals:
    """A namespace of all the originals. Each file is checked at once, and imported on first use."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._trees = {file: _parse_checked(self._folder / file) for file in PINS}
        self._modules: dict[str, ModuleType] = {}

    def __getattr__(self, name: str) -> Any:
        if name not in FILE_OF:
            raise AttributeError(name)
        return getattr(self._module(FILE_OF[name]), name)

    def _module(self, file: str) -> ModuleType:
        if file not in self._modules:
            path = self._folder / file
            module = sys.modules[path.stem] = ModuleType(path.stem)
            module.__file__ = str(path)
            module.__spec__ = ModuleSpec(path.stem, None, origin=str(path))
            # The tree that was checked is the one that runs, and the folder is never written to.
            with host_projects():
                exec(compile(self._trees[file], path, "exec"), vars(module))
            self._modules[file] = module
        return self._modules[file]
