"""Builds assay with this machine's Python and Torch, and runs the steps until time is up."""

import argparse
import os
import sys
import tempfile
import traceback
from pathlib import Path

from assay_offline import BAD_INPUT, ROOT, Refusal, folder, manifest
from assay_offline.archive import Archive
from assay_offline.processes import Clock
from assay_offline.qualification import Qualification
from assay_offline.steps import PARTS, select
from assay_offline.summary import Summary
from assay_offline.workspace import default_folder

BUNDLE = ROOT.parent
MOST_MINUTES = 1440
TOOL_VARIABLES = [
    "ASSAY_PYTHON",
    "CC",
    "CXX",
    "CUDACXX",
    "CUDA_HOME",
    "CXXFLAGS",
    "CUDAFLAGS",
    "LDFLAGS",
]
STEPS = """steps: 1 verifies, 2 times at full size, 3 runs on many ranks, 4 runs the GPU's tests
{}

exit codes: 0 passed, 1 failed, 2 bad usage or something is missing, 3 not finished"""


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="qualify",
        description=__doc__,
        epilog=STEPS.format("\n".join(f"  {part.number:<5}{part.title}" for part in PARTS)),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--out", type=folder, required=True, metavar="FOLDER", help="where the archive goes")
    add("--minutes", type=float, default=30, metavar="N", help="with the build (default: 30)")
    add("--steps", nargs="+", action="extend", help="such as 1,3 or 2.4-4 (default: all)")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="default: auto")
    add(
        "--work", type=folder, metavar="DIR", help="for the build (default: ~/.cache/assay/qualify)"
    )
    options = parser.parse_args()
    if not 0 < options.minutes <= MOST_MINUTES:
        parser.error(
            f"--minutes needs over 0 and up to {MOST_MINUTES}, but got {options.minutes:g}"
        )
    return options


def repeated(options: argparse.Namespace) -> list[str]:
    """The command, for any working directory, less its --steps."""
    given = os.environ | {"ASSAY_PYTHON": sys.executable}
    settings = [f"{name}={given[name]}" for name in TOOL_VARIABLES if os.getenv(name)]
    words = ["env", *settings] if settings else []
    words += [str(BUNDLE / "qualify"), "--out", str(options.out.absolute())]
    words += ["--minutes", f"{options.minutes:g}"]
    if options.device != "auto":
        words += ["--device", options.device]
    if options.work:
        words += ["--work", str(options.work.absolute())]
    return words


def qualify(options: argparse.Namespace) -> int:
    clock = Clock(60 * options.minutes)
    parts = select(" ".join(options.steps)) if options.steps else PARTS
    work = options.work or default_folder()
    # Their files would be taken for the bundle's, or be removed as no longer the bundle's.
    for option, path in [("--out", options.out), ("--work", work)]:
        for own in (base / name for base in (BUNDLE, work) for name in manifest.FOLDERS):
            if path.resolve().is_relative_to(own.resolve()):
                raise Refusal(f"{option} cannot be inside {own}")
    if options.out.resolve().is_relative_to(work.resolve()):
        raise Refusal(f"--out cannot be inside {work}, which is for the build alone")
    commit, edited = manifest.read(BUNDLE)
    if edited:
        commit = commit.removesuffix("-dirty") + "-dirty"
    summary = Summary(commit, parts, options.device, repeated(options))
    with tempfile.TemporaryDirectory(prefix="qualify-", ignore_cleanup_errors=True) as scratch:
        archive = Archive(options.out)
        qualification = Qualification(BUNDLE, summary, clock, archive, Path(scratch))
        text = qualification.run(work)
    print(f"\n{text}\nThe reports and logs are in {archive.path}")
    return 128 + clock.signal if clock.signal else summary.exit_code()


def main() -> int:
    try:
        return qualify(parse())
    except (Refusal, OSError) as error:
        print(f"qualify: {error}", file=sys.stderr)
    except Exception:  # Python would exit 1, which means a failed check.
        traceback.print_exc()
    return BAD_INPUT


if __name__ == "__main__":
    sys.exit(main())
