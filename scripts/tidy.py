"""Runs clang-tidy on the build's C++ files, or on those that reach a named one.

Files are checked as they are compiled, most in groups. A clean one is checked again only when it,
a project file that it reaches, its flags, the checks or the pinned packages have changed.
"""

import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "assay", "tidy")
TIDY = shutil.which("clang-tidy-22") or "clang-tidy-20"  # Those of debian-packages.txt.
INCLUDE = re.compile(rb'^\s*#\s*include\s*["<]([^">]+)', re.MULTILINE)


def clang_flags(command: str) -> list[str]:
    """GCC's command without its input and output."""
    kept = re.sub(r" -[oc] \S+", "", command)
    return [*shlex.split(kept)[1:], "-Wno-unknown-warning-option"]


def reach(file: Path, folders: list[Path], found: set[Path]) -> set[Path]:
    """The file and the project's headers that it includes, however indirectly."""
    if file not in found:
        found.add(file)
        for name in INCLUDE.findall(file.read_bytes()):
            for folder in (file.parent, *folders):
                if (header := (folder / name.decode()).resolve()).is_file():
                    reach(header, folders, found)
    return found


def check(entry: dict[str, str], settings: bytes) -> bool:
    file, flags = Path(entry["file"]), clang_flags(entry["command"])
    folders = [Path(flag[2:]) for flag in flags if flag.startswith("-I")]
    key = hashlib.sha256(settings + repr((file, flags)).replace(str(ROOT), "").encode())
    nested = [p / ".clang-tidy" for p in file.parents if p.is_relative_to(ROOT) and p != ROOT]
    for source in sorted(reach(file, folders, set()) | set(filter(Path.exists, nested))):
        key.update(source.read_bytes())
    clean = CACHE / key.hexdigest()
    if clean.exists():
        return True
    run = subprocess.run([TIDY, "--quiet", file, "--", *flags], capture_output=True, text=True)
    print(f"clang-tidy {file.relative_to(ROOT)}", flush=True)
    if run.returncode != 0:
        print(run.stdout, run.stderr, flush=True)
        return False
    clean.touch()
    return True


def main() -> int:
    named = {Path(name).resolve() for name in sys.argv[1:]}
    entries = {
        file: entry
        for entry in json.loads((ROOT / "build/compile_commands.json").read_bytes())
        if (file := Path(entry["file"])).suffix == ".cpp"
        and (file.parent == ROOT / "build/groups" or not file.is_relative_to(ROOT / "build"))
        and (not named or named & reach(file, [ROOT, ROOT / "build/include"], set()))
    }
    settings = subprocess.check_output([TIDY, "--version"])
    settings += (ROOT / ".clang-tidy").read_bytes()
    settings += b"".join(
        re.findall(rb"^torch==.*", (ROOT / "requirements.lock").read_bytes(), re.M)
    )
    CACHE.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda entry: check(entry, settings), entries.values()))
    print(f"clang-tidy: {sum(results)} of {len(results)} files are clean")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
