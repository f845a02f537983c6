"""Takes the user's code from an older checkout, for the old side of a paired run."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

from assay_reference import InputError

# The user's checkout, and the older one.
_roots: list[Path] = []


def translated(name: str) -> Path:
    """The path that stands for this one."""
    path = Path(name).absolute()
    if not _roots or path.is_relative_to(_roots[1]):
        return path
    real = path.resolve()
    return _roots[1] / real.relative_to(_roots[0]) if real.is_relative_to(_roots[0]) else path


def _is_environment(path: str) -> bool:
    """An environment may lie within the checkout, and so may assay."""
    homes = {sys.prefix, sys.base_prefix, str(Path(__file__).parents[1])} - {
        "/",
        "/usr",
        "/usr/local",
    }
    return any(Path(path).is_relative_to(home) for home in homes)


def use(checkout: str, older: str) -> None:
    """Call it before any of the user's code is imported."""
    _roots[:] = Path(checkout).resolve(), Path(older).resolve()
    sys.path[:] = [each if _is_environment(each) else str(translated(each)) for each in sys.path]
    if not (here := translated(os.getcwd())).is_dir():
        raise InputError(f"it has no folder {here}")
    os.chdir(here)


def is_used() -> bool:
    return bool(_roots)


def lacks(target: str) -> bool:
    """Whether a candidate's file is newer than that checkout."""
    file = target.partition(":")[0]
    return is_used() and file.endswith((".py", ".cpp", ".cu")) and not translated(file).exists()


def refuse_newer_code(files: Iterable[str]) -> None:
    """Both sides would run the same code, and any slowdown would pass."""
    for file in files if _roots else ():
        if not _is_environment(file) and translated(file) != Path(file):
            raise InputError(
                f"it imported {file}, which belongs to the new side; an editable install that "
                "bypasses sys.path does that, so import it by a path in the catalog"
            )
