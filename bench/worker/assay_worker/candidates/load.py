"""Turns the target of `--candidate`, and each `--import`, into something to call."""

import functools
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from assay_catalog.record import Function, Record
from assay_reference import InputError

from .. import other_checkout, settings, user_code
from ..selection import no_match
from . import tampering
from .compiler import compiled
from .support import Candidate, declared_in_source

_COMPILED = (".cpp", ".cu")
_OPERATOR = "torch.ops."


def _split(target: str) -> tuple[str, str]:
    """The file or module, and the function, whose name in C++ may have colons of its own."""
    for suffix in _COMPILED:
        place, found, name = target.rpartition(f"{suffix}:")
        if found and "/" not in name:
            return place + suffix, name
    place, _, name = target.rpartition(":")
    return place, name


def build(target: str, imports: Sequence[str], device: str) -> dict[str, Path]:
    """The library of each source file that needs compiling. None of the user's code runs yet."""
    sources = dict([*((name, "") for name in imports), _split(target)])
    return {
        source: compiled(other_checkout.translated(source), function, device)
        for source, function in sources.items()
        if source.endswith(_COMPILED)
    }


def _import(name: str, libraries: Mapping[str, Path]) -> Any:
    if name in libraries or name.endswith(".so"):
        return torch.ops.load_library(str(libraries.get(name) or other_checkout.translated(name)))
    return user_code.load(name)


def _operator(target: str) -> Function:
    namespace, *names = target.removeprefix(_OPERATOR).split(".")
    if len(names) not in (1, 2):
        raise InputError(f"an operator is torch.ops.NAMESPACE.OP, but got '{target}'")
    operators = getattr(torch.ops, namespace)
    if not hasattr(operators, names[0]):
        sys.path.insert(0, os.getcwd())
        if importlib.util.find_spec(namespace):
            importlib.import_module(namespace)
    try:
        return functools.reduce(getattr, names, operators)
    except AttributeError:
        raise InputError(
            f"{target} is not registered; name what registers it with --import"
        ) from None


def _by_position(operator: Any, record: Record) -> Function:
    """C++ has no keywords. The function gets as many of the utility's parameters as it has."""
    whole, utility = inspect.signature(record.function()), record.utility
    count = len(operator._schema.arguments)
    if count > len(whole.parameters):
        raise InputError(f"the function has {count} parameters, but {utility} has only {whole}")
    taken, left = (
        list(whole.parameters.values())[part] for part in (slice(count), slice(count, None))
    )

    def function(*args: Any, **kwargs: Any) -> Any:
        given = whole.bind(*args, **kwargs).arguments
        for name, default in ((parameter.name, parameter.default) for parameter in left):
            value = given.get(name, default)
            if type(value) is not type(default) or value != default:
                raise TypeError(f"the function has no parameter for {name}")
        return operator(*(given.get(parameter.name, parameter.default) for parameter in taken))

    function.__signature__ = whole.replace(parameters=taken)  # type: ignore[attr-defined]
    return function


def _find(record: Record, target: str, libraries: Mapping[str, Path]) -> Candidate:
    place, name = _split(target)
    function: Any
    if not place:
        function = _operator(target)
    elif place in libraries:
        _import(place, libraries)
        function = _by_position(torch.ops.assay_candidate.function.default, record)
        return Candidate(record, function, declared_in_source(other_checkout.translated(place)))
    else:
        function = module = _import(place, libraries)
        for part in name.split("."):
            function = getattr(function, part, None)
        if not callable(function):
            known = [key for key, value in vars(module).items() if callable(value)]
            raise no_match(f"function in {place}", name, known, advice="it has none like that")
    return Candidate(record, function, getattr(function, "supports", {}))


def load(
    record: Record, target: str, imports: Sequence[str], libraries: Mapping[str, Path]
) -> Candidate:
    """Runs the user's code. An exception is bad input, and ending the process is a failure."""
    before, loading, known = settings.current(), target, set(user_code.files())
    tampering.watch()
    try:
        for loading in imports:
            _import(loading, libraries)
        loading = target
        candidate = _find(record, target, libraries)
    except InputError:
        raise
    except SystemExit as ending:
        if isinstance(ending.code, str):
            print(ending.code, file=sys.stderr, flush=True)
        os._exit(ending.code if isinstance(ending.code, int) else int(ending.code is not None))
    except MemoryError:
        raise
    except Exception as error:
        raise InputError(f"cannot load {loading}: {user_code.explain(error)}") from None
    settings.undo_import(target, before)
    other_checkout.refuse_newer_code(user_code.files())
    named = [_split(target)[0], *imports]
    modules = [getattr(sys.modules.get(name), "__file__", None) or name for name in named]
    imported = filter(user_code.is_users, set(user_code.files()) - known)
    candidate.digest = user_code.digest([*map(other_checkout.translated, modules), *imported])
    return candidate
