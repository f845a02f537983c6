"""Turns the target of `--candidate`, and each `--import`, into something to call."""

import functools
import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

import torch_assay
from assay_catalog.record import Function, Record
from assay_reference import InputError

from .. import settings
from ..selection import no_match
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
        source: compiled(Path(source), function, device)
        for source, function in sources.items()
        if source.endswith(_COMPILED)
    }


@functools.cache
def _run_file(path: Path) -> ModuleType:
    """As `python FILE` would, it finds the modules beside it."""
    name = path.stem
    sys.path.insert(0, str(path.parent))
    if name in sys.modules and getattr(sys.modules[name], "__file__", None) == str(path):
        return sys.modules[name]
    # Under its own name, a sibling that imports it does not register its operators twice.
    name = f"assay_candidate_{name}" if name in sys.modules else name
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    # Without one, a library's find_spec of that name would raise.
    module.__spec__ = ModuleSpec(name, None, origin=str(path))
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _import(name: str, libraries: Mapping[str, Path]) -> Any:
    if name in libraries or name.endswith(".so"):
        return torch.ops.load_library(str(libraries.get(name, name)))
    if name.endswith(".py"):
        return _run_file(Path(name).absolute())
    sys.path.insert(0, os.getcwd())
    return importlib.import_module(name)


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


def _by_position(operator: Any, utility: str) -> Function:
    """C++ has no keywords. The function gets as many of the utility's parameters as it has."""
    whole = inspect.signature(getattr(torch_assay, utility))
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
        function = _by_position(torch.ops.assay_candidate.function.default, record.utility)
        return Candidate(record, function, declared_in_source(Path(place)))
    else:
        function = module = _import(place, libraries)
        for part in name.split("."):
            function = getattr(function, part, None)
        if not callable(function):
            known = [key for key, value in vars(module).items() if callable(value)]
            raise no_match(f"function in {place}", name, known, advice="it has none like that")
    return Candidate(record, function, getattr(function, "supports", {}))


def _explain(error: Exception) -> str:
    """The exception, after the last line of the user's own that led to it."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if f.name == "<module>" and "site-packages" not in f.filename]
    place = f"{own[-1].filename}:{own[-1].lineno}: " if own else ""
    return f"{place}{type(error).__name__}: {error}"


def load(
    record: Record, target: str, imports: Sequence[str], libraries: Mapping[str, Path]
) -> Candidate:
    """Runs the user's code. An exception is bad input, and ending the process is a failure."""
    # Cached bytecode would hide an edit that was made within a second and kept the size.
    sys.dont_write_bytecode = True
    before, loading = settings.current(), target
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
        raise InputError(f"cannot load {loading}: {_explain(error)}") from None
    for change in settings.restore(before):
        print(f"loading {target} changed {change}; that is undone", file=sys.stderr, flush=True)
    return candidate
