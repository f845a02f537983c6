"""Takes the library from another build's folder, for the old side of a paired run."""

import ctypes
import importlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import SimpleNamespace
from typing import Any


def use(folder: str) -> None:
    """Call it before the library is imported. No other package is taken from the folder."""

    def find_spec(name: str, *_: object) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [folder]) if name == "torch_assay" else None

    sys.meta_path.insert(0, SimpleNamespace(find_spec=find_spec))
    # The first of that name serves the whole process, and LD_LIBRARY_PATH could lead to another.
    ctypes.CDLL(str(Path(folder, "torch_assay/lib/libassay_core.so")))


@contextmanager
def _own_modules(folder: str) -> Iterator[None]:
    def take() -> dict[str, Any]:
        packages = ("assay_catalog", "assay_records", "assay_reference")
        names = [name for name in sys.modules if name.partition(".")[0] in packages]
        return {name: sys.modules.pop(name) for name in names}

    ours = take()
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.path.remove(folder)
        take()
        sys.modules.update(ours)


def workloads(folder: str, size: str, device: str) -> Sequence[tuple[Any, Any]]:
    """Those of the build's own catalog, each with its record. A user's catalog is not a build's."""
    from . import catalog  # It imports Torch, which must come after `use`.

    # At first the records were in the package that they are written with.
    packages = [name for name in ("assay_records", "assay_catalog") if Path(folder, name).is_dir()]
    if not packages or catalog.is_users():
        return []
    with _own_modules(folder):
        records = importlib.import_module(packages[0]).RECORDS
        return [(record, each) for record in records for each in record.workloads(size, device)]
