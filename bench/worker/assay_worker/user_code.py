"""Imports the user's own files and modules, and says where one went wrong."""

import functools
import hashlib
import importlib
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, TracebackType

from . import other_checkout

_INSTALLED = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))
_HARNESS = tuple(
    str(Path(__file__).parents[1] / name) + os.sep
    for name in ("assay_worker", "assay_catalog", "assay_records", "assay_reference", "torch_assay")
)


def is_users(file: str) -> bool:
    return not file.startswith((*_INSTALLED, *_HARNESS, "<"))


@functools.cache
def _run_file(path: Path) -> ModuleType:
    """As `python FILE` would, it finds the modules beside it."""
    name = path.stem
    sys.path.insert(0, str(path.parent))
    if name in sys.modules and getattr(sys.modules[name], "__file__", None) == str(path):
        return sys.modules[name]
    # Under its own name, a sibling that imports it does not register its operators twice.
    name = f"assay_user_{name}" if name in sys.modules else name
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    # Without one, a library's find_spec of that name would raise.
    module.__spec__ = ModuleSpec(name, None, origin=str(path))
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def load(name: str) -> ModuleType:
    """A file that ends in .py, or a module from the environment or the working directory."""
    # Cached bytecode would hide an edit that was made within a second and kept the size.
    sys.dont_write_bytecode = True
    if name.endswith(".py"):
        return _run_file(other_checkout.translated(name))
    sys.path.insert(0, os.getcwd())
    return importlib.import_module(name)


def last_line(trace: TracebackType | None) -> str:
    """That of the user's own code, as a prefix for a message."""
    own = [frame for frame in traceback.extract_tb(trace) if is_users(frame.filename)]
    return f"{own[-1].filename}:{own[-1].lineno}: " if own else ""


def explain(error: BaseException) -> str:
    """The exception, after the last line of the user's own that led to it."""
    place, message = last_line(error.__traceback__), str(error)
    if isinstance(error, SyntaxError):
        place, message = f"{error.filename}:{error.lineno}: ", error.msg
    return " ".join([f"{place}{type(error).__name__}: {message}", *getattr(error, "__notes__", [])])


def files() -> list[str]:
    """Those of the modules that have been imported."""
    found = (
        vars(each).get("__file__")
        for each in list(sys.modules.values())
        if isinstance(each, ModuleType)
    )
    return [file for file in found if isinstance(file, str) and os.path.isabs(file)]


def digest(paths: Iterable[str | Path]) -> str:
    """The SHA-256 of one file, or of several in the order of their names."""
    found = sorted({Path(path).absolute() for path in paths if os.path.isfile(path)})
    return hashlib.sha256(b"".join(path.read_bytes() for path in found)).hexdigest()
