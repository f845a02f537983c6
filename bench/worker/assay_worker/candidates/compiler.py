"""Compiles a .cpp or .cu file into a library, once for each content."""

import fcntl
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch

from assay_reference import InputError

_ENTRY = Path(__file__).with_name("entry.cpp")
_TORCH = Path(torch.__file__).parent
_LINES_SHOWN = 60


def _words(variable: str, default: str = "") -> list[str]:
    try:
        return shlex.split(os.getenv(variable) or default)
    except ValueError as error:
        raise InputError(f"cannot split ${variable} into words: {error}") from None


def _nvcc(source: Path, device: str) -> list[str]:
    home = Path(os.getenv("CUDA_HOME") or "/usr/local/cuda")
    nvcc = shutil.which(home / "bin" / "nvcc") or shutil.which("nvcc")
    if not nvcc:
        raise InputError(f"cannot compile {source}: there is no nvcc in {home}/bin or on PATH")
    if not torch.version.cuda:
        raise InputError(f"cannot compile {source}: this Torch was built without CUDA")
    # Without a GPU it is still compiled, so that its errors show.
    major, minor = torch.cuda.get_device_capability() if device == "cuda" else (8, 0)
    own = ["-x", "cu", f"-arch=sm_{major}{minor}", "--expt-relaxed-constexpr"]
    return [nvcc, *own, "-Xcompiler=-fPIC,-fopenmp"]


def _command(source: Path, function: str, device: str) -> tuple[list[str], list[str]]:
    """The words that compile the source, and those that link it."""
    cuda = source.suffix == ".cu"
    words = _nvcc(source, device) if cuda else [*_words("CXX", "c++"), "-fPIC", "-fopenmp"]
    # A file that was written as an extension module compiles as it is.
    words += ["-std=c++20", "-O3", "-DTORCH_EXTENSION_NAME=assay_extension"]
    for folder in ("include", "include/torch/csrc/api/include"):
        words += ["-isystem", str(_TORCH / folder)]
    words += ["-isystem", sysconfig.get_path("include")]
    words += [f"-DASSAY_FUNCTION={function}"] if function else []
    words += [*_words("NVCCFLAGS" if cuda else "CXXFLAGS"), "-include", str(source.absolute())]
    libraries = ["c10", "torch_cpu", "torch_python", *(["c10_cuda", "torch_cuda"] if cuda else [])]
    link = ["-shared", f"-L{_TORCH / 'lib'}", *(f"-l{name}" for name in libraries)]
    return [*words, str(_ENTRY)], [*link, *_words("LDFLAGS")]


def _run(command: list[str], source: Path) -> bytes:
    try:
        done = subprocess.run(command, capture_output=True)
    except OSError as error:
        raise InputError(f"cannot compile {source}: {command[0]}: {error.strerror}") from None
    if done.returncode != 0:
        lines = done.stderr.decode(errors="replace").splitlines()
        shown = lines[:_LINES_SHOWN] + ["..."] * (len(lines) > _LINES_SHOWN)
        raise InputError("\n".join([f"cannot compile {source}:", *shown]))
    return done.stdout


def compiled(source: Path, function: str, device: str) -> Path:
    """A library of the source. Loading it registers `function`, if one is named, as an operator."""
    if function and not re.fullmatch(r"(::)?\w+(::\w+)*", function):
        raise InputError(f"'{function}' is not the name of a C++ function")
    command, link = _command(source, function, device)
    # What the preprocessor gives covers every header, wherever it is.
    key = hashlib.sha256(_run([*command, "-E"], source) + _run([command[0], "--version"], source))
    key.update(repr((command, link, torch.__version__)).encode())

    cache = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "assay", "candidates")
    library = cache / f"{key.hexdigest()[:32]}.so"
    if library.exists():
        return library
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with library.with_suffix(".lock").open("w") as lock:
            # Ranks and other runs wait here. The system frees the lock however its holder ends.
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                print(f"compiling {source}", file=sys.stderr, flush=True)
                draft = library.with_suffix(f".{os.getpid()}")
                _run([*command, *link, "-o", str(draft)], source)
                draft.replace(library)
    except OSError as error:
        raise InputError(f"cannot write to {cache}: {error.strerror}; set XDG_CACHE_HOME") from None
    return library
