"""The catalog of this run: assay's own, or that of `--catalog`."""

import functools
import importlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from assay_catalog.record import Record
from assay_reference import InputError

from . import other_checkout, settings, user_code

OWN = "assay_records"

_name = OWN


def choose(name: str) -> None:
    global _name
    _name = name or OWN


def is_users() -> bool:
    return _name != OWN


@functools.cache
def _module(name: str) -> ModuleType:
    if name == OWN:
        return importlib.import_module(name)
    if not name.endswith(".py") and not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"--catalog needs FILE.py or a module's name, but got '{name}'")
    before = settings.current()
    try:
        module = user_code.load(name)
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot load the catalog {name}: {user_code.explain(error)}") from None
    settings.undo_import(name, before)
    other_checkout.refuse_newer_code(user_code.files())
    found = getattr(module, "RECORDS", None)
    if (
        not isinstance(found, list | tuple)
        or not found
        or not all(isinstance(each, Record) for each in found)
    ):
        raise InputError(
            f"the catalog {name} must set RECORDS to a list of what operator() returns, "
            f"but it is {'one, not in a list' if isinstance(found, Record) else repr(found):.200}"
        )
    if twice := [name for name, n in Counter(each.utility for each in found).items() if n > 1]:
        raise InputError(f"the catalog {name} has two records of {twice[0]}; pass name= to one")
    return module


def records() -> Sequence[Record]:
    return _module(_name).RECORDS


def file() -> Path:
    return Path(_module(_name).__file__ or "")
