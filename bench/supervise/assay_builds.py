"""What a paired run is against: checks a folder, builds or exports a commit, or keeps a copy.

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


def _git(folder: Path, *arguments: str) -> str:
    git = subprocess.run(["git", *arguments], cwd=folder, capture_output=True)
    return os.fsdecode(git.stdout).strip() if git.returncode == 0 else ""


def _find_commit(checkout: Path, revision: str) -> str:
    words = ("rev-parse", "--verify", "--quiet", "--end-of-options", revision + "^{commit}")
    if not (commit := _git(checkout, *words)):
        raise Unusable(f"{checkout} has no commit '{revision}'; a shallow clone must fetch it")
    return commit


def _assays_checkout() -> Path:
    """The one that this file is from, or for an installed package, the repository around it."""
    source = Path(__file__).resolve().parents[2]
    return source if (source / "bench/supervise").is_dir() else _repository(Path.cwd())


def _repository(folder: Path) -> Path:
    return Path(_git(folder, "rev-parse", "--show-toplevel") or folder)


def _cache(name: str) -> Path:
    folder = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "assay", name).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _unpack(checkout: Path, commit: str, target: Path) -> None:
    target.mkdir()
    _run("git", "archive", "--output", target / ".tar", commit, cwd=checkout)
    _run("tar", "xf", ".tar", cwd=target)
    (target / ".tar").unlink()


def export(checkout: Path, revision: str) -> Path:
    """The files of a commit of the user's own repository."""
    commit = _find_commit(checkout, revision)
    if not (target := _cache("checkouts") / commit).exists():
        with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as staging:
            _unpack(checkout, commit, files := Path(staging, "files"))
            (files / ".assay-commit").write_text(f"{commit[:12]}\n")
            if not target.exists():
                files.rename(target)
    return target


def old_side(folder: Path | None, revision: str, catalog: str, has_candidates: bool) -> list[Path]:
    """A build of the library, or the user's older checkout and the one that it stands for."""
    if folder:
        is_users = (catalog or has_candidates) and not (folder / "torch_assay").exists()
    else:
        is_assays = (_assays_checkout() / "bench/supervise").is_dir()
        is_users = bool(catalog) or (has_candidates and not is_assays)
    if not is_users:
        return [check(folder) if folder else build(revision)]
    checkout = _repository(
        Path(catalog).absolute().parent if catalog.endswith(".py") else Path.cwd()
    )
    if folder and not folder.is_dir():
        raise Unusable(f"there is no folder {folder}")
    return [folder.absolute() if folder else export(checkout, revision), checkout]


def build(revision: str) -> Path:
    checkout, cache = _assays_checkout(), _cache("builds")
    commit = _find_commit(checkout, revision)
    versions = (sysconfig.get_config_var("SOABI"), importlib.metadata.version("torch"))
    target = cache / "-".join([commit[:12], *versions])
    with (cache / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if target.exists():
            return check(target)
        print(f"assay: building {commit[:12]} into {target}", file=sys.stderr)
        source = cache / ".source"
        shutil.rmtree(source, ignore_errors=True)
        _unpack(checkout, commit, source)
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
    task.add_argument("--answer", type=Path, help="a file that gets what `old_side` returns")
    task.add_argument("--keep", type=Path, help="a new folder for this build, which is of --commit")
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--folder", type=Path)
    which.add_argument("--commit")
    parser.add_argument("--catalog", default="", help="the user's own")
    parser.add_argument("--candidates", action="store_true", help="the run has some")
    options = parser.parse_args()
    try:
        if options.keep:
            keep(Path(__file__).parent, options.keep, options.commit)
            return 0
        folders = old_side(options.folder, options.commit, options.catalog, options.candidates)
    except (Unusable, OSError) as error:
        print(f"assay: {error}", file=sys.stderr)
        return 2
    options.answer.write_bytes(b"\0".join(map(bytes, folders)))
    return 0


if __name__ == "__main__":
    sys.exit(main())
