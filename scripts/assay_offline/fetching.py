"""Gathers what a bundle needs from others, through this machine's apt and pip."""

import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from . import Refusal

# Sources, since a cluster's glibc and libstdc++ may be older than ours. For each of Debian's source
# packages, the files that cmake/Libraries.cmake builds it from.
LIBRARIES = {
    "benchmark": ["include/**/*.h", "src/*.h", "src/*.cc"],
    "cli11": ["include/**/*.hpp"],
    "fmtlib": ["include/**/*.h"],
    "googletest": ["google*/include/**/*.h", "google*/src/*"],
    "highway": ["hwy/*.h", "hwy/*.cc", "hwy/ops/*.h"],
    "nlohmann-json3": ["include/**/*.hpp"],
    "pugixml": ["src/*"],
}
_NOTICES = ["LICENSE*", "debian/copyright"]
_PROGRAMS = ["*_test.cc", "benchmark_main.cc"]


def output_of(*command: str | Path, cwd: Path, text: str = "") -> str:
    try:
        done = subprocess.run(command, cwd=cwd, input=text, capture_output=True, text=True)
    except FileNotFoundError:
        raise Refusal(f"{command[0]} is missing; a bundle is made on Debian") from None
    if done.returncode != 0:
        raise Refusal(f"{' '.join(map(str, command[:4]))} ... failed:\n{done.stderr.strip()}")
    return done.stdout


def copy(files: Iterable[Path], origin: Path, destination: Path) -> None:
    """Links are followed, so that a bundle has none."""
    for file in files:
        target = destination / file.relative_to(origin)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, target)


def _apt_for_sources(scratch: Path) -> list[str]:
    """apt-get on this machine's mirrors, with lists of its own: that needs no root."""
    (scratch / "lists/partial").mkdir(parents=True)
    (scratch / "parts").mkdir()
    apt = Path("/etc/apt")
    for file in [*apt.glob("sources.list"), *apt.glob("sources.list.d/*")]:
        text = re.sub(r"(?m)^deb-src\s.*", "", file.read_text())
        text = re.sub(r"(?m)^deb(?=\s)", "deb-src", text)
        text = re.sub(r"(?m)^Types:.*", "Types: deb-src", text)
        name = "main.list" if file.parent == apt else f"part-{file.name}"
        (scratch / "parts" / name).write_text(text)
    options = {
        "Dir::Etc::SourceList": "/dev/null",
        "Dir::Etc::SourceParts": scratch / "parts",
        "Dir::State::Lists": scratch / "lists",
        "Dir::Cache": scratch,
    }
    return ["-qq", *(f"-o{name}={value}" for name, value in options.items())]


def libraries(destination: Path, scratch: Path) -> dict[str, str]:
    """Returns their versions."""
    options = _apt_for_sources(scratch)
    output_of("apt-get", "update", *options, cwd=scratch)
    output_of("apt-get", "source", "--only-source", *LIBRARIES, *options, cwd=scratch)
    versions = {}
    for name, patterns in LIBRARIES.items():
        (changelog,) = scratch.glob(f"{name}-*/debian/changelog")
        versions[name] = changelog.read_text().split(maxsplit=2)[1].strip("()")
        unpacked = changelog.parents[1]
        for pattern in patterns + _NOTICES:
            found = [file for file in unpacked.glob(pattern) if file.is_file()]
            if not found:
                raise Refusal(f"{name} {versions[name]} has no {pattern}")
            wanted = [file for file in found if not any(map(file.match, _PROGRAMS))]
            copy(wanted, unpacked, destination / name)
    return versions


def boost(destination: Path, source: Path) -> str:
    """Copies only the installed headers that `source` uses, and returns their version."""
    includes = {
        line
        for pattern in ("*.h", "*.cpp", "*.cuh", "*.cu")
        for file in source.rglob(pattern)
        for line in re.findall(r"(?m)^#include <boost/.*>", file.read_text())
    }
    installed = Path("/usr/include")
    program = "".join(f"{line}\n" for line in sorted(includes))
    rule = output_of("g++", "-std=c++20", "-DNDEBUG", "-M", "-xc++", "-", cwd=source, text=program)
    used = [Path(word) for word in rule.split() if word.startswith(f"{installed}/boost/")]
    # These are chosen by the compiler and the platform, which differ on the other machine.
    used += (installed / "boost/config").rglob("*.hpp")
    copy(used, installed, destination)

    owner = output_of("dpkg-query", "--search", installed / "boost/version.hpp", cwd=source)
    package = owner.partition(":")[0]
    shutil.copy(f"/usr/share/doc/{package}/copyright", destination)
    return output_of("dpkg-query", "--show", "--showformat=${Version}", package, cwd=source)


def wheels(destination: Path, requirements: Path) -> None:
    """Only wheels of pure Python, which any Python that assay supports can import."""
    options = ["--no-deps", "--only-binary=:all:", "--platform=any", "--python-version=3.11"]
    options += ["--require-hashes", f"--requirement={requirements}", f"--dest={destination}"]
    output_of(sys.executable, "-m", "pip", "download", *options, cwd=requirements.parent)
