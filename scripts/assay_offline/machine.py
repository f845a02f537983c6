"""Finds what this machine has, and everything that it lacks for the chosen steps."""

import json
import os
import re
import shutil
import socket
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from .processes import Clock, Command, run
from .steps import Part

# Each is a module's name, and also its package's.
_HARNESS = ["numpy", "safetensors", "transformers", "accelerate", "peft"]
_ORIGINALS = ["six"]
_TESTS = ["pytest", "hypothesis"]

_CPP = "#include <ranges>\n#include <span>\nint main() { return std::span<int>().size(); }\n"
_CUDA = "#include <span>\n__global__ void kernel() {}\n"
# With no GPU the kernels are only compiled, as they would be for an H100.
_REHEARSED_ARCHITECTURE = "90"


class OutOfTime(Exception):
    """The time ran out, or a signal came, before the machine was known."""


@dataclass
class Torch:
    version: str
    file: str
    cuda: str | None
    gpus: list[str]
    architectures: list[str]


@dataclass
class Machine:
    device: str = ""
    torch: Torch | None = None
    programs: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    architectures: list[str] = field(default_factory=list)
    """What the CUDA kernels are compiled for. Empty if they are not."""
    environment: dict[str, str] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def gpus(self) -> list[str]:
        return self.torch.gpus if self.torch and self.device == "cuda" else []


def _environment() -> dict[str, str]:
    cuda = Path(os.getenv("CUDA_HOME") or "/usr/local/cuda")
    # pip puts cmake and ninja beside Python, whose environment may not be activated.
    path = [os.getenv("PATH", os.defpath), str(Path(sys.executable).parent), str(cuda / "bin")]
    # All ranks are on this machine, whose name may resolve to nothing.
    defaults = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_DEBUG": "WARN"}
    settings = {
        "PATH": os.pathsep.join(path),
        "ASSAY_PYTHON": sys.executable,
        "HF_HUB_OFFLINE": "1",
        "PYTHONUNBUFFERED": "1",
    }
    # The caller's own settings for assay would change what the report is of.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("ASSAY_")}
    return defaults | inherited | settings


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def _absent(modules: Sequence[str]) -> list[str]:
    return [name for name in modules if find_spec(name) is None]


class _Survey:
    def __init__(self, machine: Machine, clock: Clock, log: Path, scratch: Path) -> None:
        self.machine, self.clock, self.log, self.scratch = machine, clock, log, scratch
        self.lacks = machine.missing.append

    def ask(self, *words: str | Path) -> tuple[bool, str]:
        """Whether the command succeeded, and what it printed."""
        start = self.log.stat().st_size if self.log.exists() else 0
        command = Command(words, self.log, self.machine.environment, self.scratch)
        (ending,) = run([command], self.clock)
        if ending.stopped:
            raise OutOfTime
        printed = self.log.read_bytes()[start:].decode(errors="replace").partition("\n")[2]
        return ending.code == 0, printed.strip() or str(ending)

    def which(self, program: str) -> str | None:
        found = shutil.which(program, path=self.machine.environment["PATH"])
        return found and os.path.abspath(found)

    def program(self, name: str, variable: str = "") -> str | None:
        """The path of a program that starts. Its version is noted."""
        found = self.which(os.getenv(variable) or name)
        works, printed = self.ask(found, "--version") if found else (False, "")
        if not found or not works:
            return None
        version = re.search(r"\d+\.\d+(\.\d+)?", printed)
        self.machine.programs[name] = found
        self.machine.versions[name] = version[0] if version else ""
        return found

    def compile_error(self, file: str, text: str, *command: str) -> str | None:
        (self.scratch / file).write_text(text)
        works, printed = self.ask(*command, "-std=c++20", file, "-o", "trial")
        lines = printed.splitlines()
        return None if works else next((x for x in lines if re.search("error|fatal", x)), lines[0])

    def torch(self) -> None:
        if _absent(["torch"]):
            return self.lacks(
                f"Torch, in {sys.executable}: set ASSAY_PYTHON to a Python that has 2.11 or newer"
            )
        answer = self.scratch / "torch.json"
        works, printed = self.ask(
            sys.executable, "-P", Path(__file__).with_name("probe.py"), answer
        )
        if not works:
            return self.lacks(f"a Torch that starts: {printed.splitlines()[-1]}")
        torch = self.machine.torch = Torch(**json.loads(answer.read_bytes()))
        if _numbers(torch.version) < [2, 11]:
            self.lacks(f"Torch 2.11 or newer; this is {torch.version}: set ASSAY_PYTHON to another")

    def device(self, asked: str) -> None:
        torch = self.machine.torch
        has_gpu = bool(torch and torch.gpus)
        # With a driver installed, a GPU was meant, and its time must not go to a run on the CPU.
        meant = asked == "cuda" or (asked == "auto" and (has_gpu or self.which("nvidia-smi")))
        self.machine.device = "cuda" if meant else "cpu"
        if not meant:
            self.machine.environment["CUDA_VISIBLE_DEVICES"] = ""
        elif torch and not has_gpu:
            cause = "see nvidia-smi and CUDA_VISIBLE_DEVICES" if torch.cuda else "it has no CUDA"
            self.lacks(f"a GPU that Torch finds ({cause}); --device cpu does without")

    def python(self, parts: Sequence[Part], originals: bool) -> None:
        config = sysconfig.get_config_vars()
        advice = f"install python{config['LDVERSION']}-dev, or set ASSAY_PYTHON to another Python"
        if not Path(sysconfig.get_path("include"), "Python.h").exists():
            self.lacks(f"Python.h: {advice}")

        needed = (
            _HARNESS + _ORIGINALS * originals if any(p.target == "assay" for p in parts) else []
        )
        for modules, purpose in [
            (needed, "Python packages"),
            (_TESTS * any(part.kind == "pytest" for part in parts), "for step 4, Python packages"),
        ]:
            if absent := _absent(modules):
                self.lacks(f"{purpose}: pip install {' '.join(absent)}")
        if _absent(["triton"]) and any("--peers" in part.arguments for part in parts):
            self.machine.notes.append("Without triton, the bundled peers cannot run on a GPU.")

    def build_tools(self) -> None:
        if not self.program("cmake") or _numbers(self.machine.versions["cmake"]) < [3, 25]:
            self.lacks("CMake 3.25 or newer: pip install cmake, or put one on PATH")
        if not self.program("ninja"):
            self.lacks("Ninja: pip install ninja, or put it on PATH")
        if not self.program("cc", "CC"):
            self.lacks("a C compiler: install gcc, or set CC")
        if not (compiler := self.program("c++", "CXX")):
            self.lacks("a C++20 compiler: install g++, or set CXX")
        elif error := self.compile_error("trial.cpp", _CPP, compiler):
            self.lacks(f"a C++20 compiler: set CXX to GCC 12 or newer; {compiler} says: {error}")

    def nvcc_fault(self) -> str | None:
        machine, torch = self.machine, self.machine.torch
        if not (nvcc := self.program("nvcc", "CUDACXX")):
            return "nvcc: install the CUDA toolkit, or set CUDA_HOME"
        if not torch or not torch.cuda or "c++" not in machine.programs:
            return None  # Missing already, or not needed.
        if _numbers(machine.versions["nvcc"])[:1] != _numbers(torch.cuda)[:1]:
            return (
                f"nvcc for CUDA {torch.cuda}, as Torch has; {nvcc} is {machine.versions['nvcc']}: "
                "set CUDACXX to another"
            )
        architectures = torch.architectures or [_REHEARSED_ARCHITECTURE]
        options = [f"-gencode=arch=compute_{each},code=sm_{each}" for each in architectures]
        options += ["-c", "-ccbin", machine.programs["c++"]]
        if error := self.compile_error("trial.cu", _CUDA, nvcc, *options):
            return f"an nvcc that suits this GPU and compiler: set CUDACXX or CXX; it says: {error}"
        machine.architectures = architectures
        return None

    def cuda_tools(self, parts: Sequence[Part]) -> None:
        fault = self.nvcc_fault()
        if self.machine.device != "cuda":
            return
        if fault:
            self.lacks(fault)
        if any(p.kind == "sanitizer" for p in parts) and not self.program("compute-sanitizer"):
            self.lacks("for step 4, compute-sanitizer: it is in the CUDA toolkit; set CUDA_HOME")

    def loopback(self) -> None:
        try:
            with socket.create_server(("127.0.0.1", 0)) as server:
                socket.create_connection(server.getsockname(), timeout=2).close()
        except OSError as error:
            self.lacks(f"a loopback interface ({error}): ip link set lo up")


def survey(
    machine: Machine,
    device: str,
    parts: Sequence[Part],
    originals: bool,
    clock: Clock,
    log: Path,
    scratch: Path,
) -> None:
    """Fills in `machine`, which keeps what was found if the time runs out."""
    machine.environment = _environment()
    found = _Survey(machine, clock, log, scratch)
    found.python(parts, originals)
    found.build_tools()
    found.loopback()
    found.torch()
    found.device(device)
    found.cuda_tools(parts)
