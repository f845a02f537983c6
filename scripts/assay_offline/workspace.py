"""The copy of a bundle that is built. It lasts when the bundle is moved, replaced or read-only."""

import fcntl
import filecmp
import json
import os
import shutil
import sys
import zipfile
from pathlib import Path

from . import Refusal, manifest
from .machine import Machine
from .processes import Clock, Command, Ending, run

_LOCK = "qualify.lock"


def default_folder() -> Path:
    return Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "assay/qualify")


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.folder = folder = folder.resolve()
        self.source = folder / "source"
        self.build = self.source / "build"  # Where the tests look for it.
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()) and not (folder / _LOCK).exists():
            raise Refusal(f"{folder} holds other files: give --work a new or empty folder")
        self._lock = (folder / _LOCK).open("w")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Refusal(f"another qualify is using {folder}: give --work another") from None

    def packages(self, name: str) -> Path:
        """Where the wheels of `peers` or of `tests` are unpacked."""
        return self.folder / "packages" / name

    def update(self, bundle: Path) -> None:
        """Writes only the files that differ, so that only those are compiled again."""
        wanted = set(manifest.files(bundle))
        for file in set(manifest.files(self.folder)) - wanted:
            if self.build not in (self.folder / file).parents:
                (self.folder / file).unlink()
        for file in wanted:
            ours, theirs = self.folder / file, bundle / file
            if not ours.exists() or not filecmp.cmp(ours, theirs, shallow=False):
                ours.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(theirs, ours)
            ours.chmod(theirs.stat().st_mode | 0o200)
        shutil.rmtree(self.folder / "packages", ignore_errors=True)
        for wheel in self.folder.glob("wheels/*/*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(self.packages(wheel.parent.name))

    def configure(self, machine: Machine, tests: bool, clock: Clock, log: Path) -> Ending:
        programs = machine.programs
        options = {
            "CMAKE_MAKE_PROGRAM": programs["ninja"],
            "CMAKE_C_COMPILER": programs["cc"],
            "CMAKE_CXX_COMPILER": programs["c++"],
            "ASSAY_LIBRARIES": self.folder / "libraries",
            "ASSAY_CUDA": bool(machine.architectures),
            "Python_EXECUTABLE": sys.executable,
        }
        if machine.architectures:
            options |= {
                "CMAKE_CUDA_COMPILER": programs["nvcc"],
                "CMAKE_CUDA_HOST_COMPILER": programs["c++"],
                "CMAKE_CUDA_ARCHITECTURES": ";".join(f"{a}-real" for a in machine.architectures),
            }
        # CMake keeps what it first found, so other tools need a new build.
        versions = [machine.versions.get(name) for name in ("cmake", "c++", "nvcc")]
        flags = [os.getenv(name) for name in ("CXXFLAGS", "CUDAFLAGS", "LDFLAGS")]
        tools = json.dumps([options, versions, flags, sys.version], default=str)
        stamp = self.build / "qualify-tools.json"
        if self.build.exists() and not (stamp.exists() and stamp.read_text() == tools):
            shutil.rmtree(self.build)
        self.build.mkdir(exist_ok=True)
        stamp.write_text(tools)

        defined = (
            f"-D{name}={value}" for name, value in (options | {"ASSAY_TESTS": tests}).items()
        )
        words = [programs["cmake"], "--preset=default", *defined]
        return run([Command(words, log, machine.environment, self.source)], clock)[0]

    def make(self, machine: Machine, target: str, clock: Clock, log: Path) -> Ending:
        # A file that includes Torch takes up to 2 GB to compile, so there is one job a core.
        jobs = os.getenv("CMAKE_BUILD_PARALLEL_LEVEL") or len(os.sched_getaffinity(0))
        # It goes on after an error, so that one visit to the machine shows them all.
        words = [machine.programs["ninja"], f"-j{jobs}", "-k0", target]
        return run([Command(words, log, machine.environment, self.build)], clock)[0]
