"""Builds of the library to run against: checks a folder, builds a commit, or keeps a copy.

It uses the standard library alone, and runs in the Python that the build is for.
"""

import argparse
import fcntl
import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

# The library, and the catalog that says which workloads the build had.
_PACKAGES = ("torch_assay", "assay_records", "assay_catalog", "assay_reference")


class Unusable(Exception):
    pass


def check(folder: Path) -> Path:
    if not (folder / "torch_assay/lib/libassay_core.so").is_file():
        raise Unusable(f"{folder} has no built torch_assay; name build/site or site-packages")
    importing = (
        "import sys; from importlib import machinery, util;"
        "spec = machinery.PathFinder.find_spec('torch_assay', sys.argv[1:]);"
        "sys.modules[spec.name] = module = util.module_from_spec(spec);"
        "spec.loader.exec_module(module)"
    )
    command = [sys.executable, "-c", importing, str(folder.absolute())]
    run = subprocess.run(command, capture_output=True, errors="replace")
    if run.returncode != 0:
        cause = run.stderr.strip().rpartition("\n")[2] or f"it ended with {run.returncode}"
        raise Unusable(f"the torch_assay in {folder} cannot be imported: {cause}")
    return folder.absolute()


def keep(site: Path, target: Path, commit: str) -> None:
    """A copy that appears whole, and has no link into a checkout that will change."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as staging:
        copy, unused = Path(staging, "site"), shutil.ignore_patterns("__pycache__", "golden", "bin")
        for name in _PACKAGES:
            if (site / name).is_dir():
                shutil.copytree(site / name, copy / name, ignore=unused)
        (copy / "torch_assay/commit.txt").write_text(f"{commit}\n")
        copy.rename(target)


def _run(*command: str | Path, cwd: Path) -> None:
    run = subprocess.run(
        command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    )
    if run.returncode != 0:
        raise Unusable("\n".join([f"{command[0]} failed:", *run.stdout.splitlines()[-30:]]))


def _find_commit(revision: str) -> tuple[Path, str]:
    """In the checkout that this file is from, or for an installed package, the one around it."""
    source = Path(__file__).resolve().parents[2]
    checkout = source if (source / "bench/supervise").is_dir() else Path.cwd()
    command = [
        "git",
        "rev-parse",
        "--verify",
        "--quiet",
        "--end-of-options",
        revision + "^{commit}",
    ]
    git = subprocess.run(command, cwd=checkout, capture_output=True, text=True)
    if git.returncode != 0:
        raise Unusable(f"{checkout} has no commit '{revision}'; a shallow clone must fetch it")
    return checkout, git.stdout.strip()


def build(revision: str) -> Path:
    checkout, commit = _find_commit(revision)
    cache = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "assay/builds").absolute()
    versions = (sysconfig.get_config_var("SOABI"), importlib.metadata.version("torch"))
    target = cache / "-".join([commit[:12], *versions])
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if target.exists():
            return check(target)
        print(f"assay: building {commit[:12]} into {target}", file=sys.stderr)
        source = cache / ".source"
        shutil.rmtree(source, ignore_errors=True)
        source.mkdir()
        _run("git", "archive", "--output", source / ".tar", commit, cwd=checkout)
        _run("tar", "xf", ".tar", cwd=source)
        python = f"-DPython_EXECUTABLE={sys.executable}"
        _run("cmake", "--preset", "default", "-DASSAY_TESTS=OFF", python, cwd=source)
        jobs = os.getenv("CMAKE_BUILD_PARALLEL_LEVEL") or str(len(os.sched_getaffinity(0)))
        _run("cmake", "--build", "build", "--parallel", jobs, "--target=assay_python", cwd=source)
        keep(source / "build/site", target, commit[:12])
        shutil.rmtree(source)
    return check(target)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("--answer", type=Path, help="a file that gets the build's folder")
    task.add_argument("--keep", type=Path, help="a new folder for this build, which is of --commit")
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--folder", type=Path)
    which.add_argument("--commit")
    options = parser.parse_args()
    try:
        if options.keep:
            keep(Path(__file__).parent, options.keep, options.commit)
            return 0
        folder = check(options.folder) if options.folder else build(options.commit)
    except (Unusable, OSError) as error:
        print(f"assay: {error}", file=sys.stderr)
        return 2
    options.answer.write_bytes(bytes(folder))
    return 0


if __name__ == "__main__":
    sys.exit(main())
