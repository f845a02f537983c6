"""Makes a folder whose `qualify` builds and checks assay on a machine with no network."""

import argparse
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from fetch_originals import PINS, is_complete

from assay_offline import BAD_INPUT, PASSED, ROOT, Refusal, fetching, folder, manifest

MOST_MIB = 45
SCRATCH = ".bundle-in-the-making-"
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def git(*arguments: str) -> str:
    return fetching.output_of("git", *arguments, cwd=ROOT)


def require_replaceable(bundle: Path) -> None:
    names = {path.name for path in bundle.iterdir() if not path.name.startswith(SCRATCH)}
    if others := sorted(names - set(manifest.ENTRIES)):
        raise Refusal(f"{bundle} holds {others[0]}, which is no part of a bundle")
    if names and manifest.read(bundle)[1]:
        raise Refusal(f"{bundle} has been edited since it was made; remove it, or name another")


def mebibytes(bundle: Path) -> float:
    """As `du` counts on blocks of 4 KiB."""
    return sum(-(-path.stat().st_size // 4096) for path in bundle.rglob("*")) / 256


def fill(bundle: Path, originals: Path | None, scratch: Path) -> None:
    commit = git("describe", "--always", "--dirty", "--exclude=*", "--abbrev=12").strip()
    tracked = git("ls-files", "-z", ":!reports/*.report.json").split("\0")
    source = bundle / "source"
    fetching.copy((ROOT / name for name in tracked if (ROOT / name).is_file()), ROOT, source)
    shutil.copy(source / "scripts/assay_offline/qualify", bundle)
    if originals:
        fetching.copy((originals / name for name in PINS), originals, bundle / "originals")

    versions = fetching.libraries(bundle / "libraries", scratch)
    versions["boost"] = fetching.boost(bundle / "libraries/boost", source)
    for name in ("peers", "tests"):
        fetching.wheels(bundle / "wheels" / name, source / f"scripts/assay_offline/{name}.lock")
    manifest.write(bundle, commit, versions)
    if (size := mebibytes(bundle)) >= MOST_MIB:
        raise Refusal(f"the bundle would take {size:.1f} MiB, and must stay under {MOST_MIB}")


def make(bundle: Path, originals: Path | None) -> None:
    """The folder changes only once all of the new bundle is there."""
    existed = bundle.exists()
    bundle.mkdir(parents=True, exist_ok=True)
    try:
        require_replaceable(bundle)
        with tempfile.TemporaryDirectory(prefix=SCRATCH, dir=bundle.resolve()) as name:
            scratch = Path(name)
            fill(scratch / "new", originals, scratch / "apt")
            signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
            for entry in manifest.ENTRIES:
                if (bundle / entry).exists():
                    (bundle / entry).rename(scratch / entry)
                if (scratch / "new" / entry).exists():
                    (scratch / "new" / entry).rename(bundle / entry)
    finally:
        if not existed and not any(bundle.iterdir()):
            bundle.rmdir()


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/bundle", description=__doc__)
    parser.add_argument("bundle", type=folder, metavar="DIR", help="new, empty, or an older bundle")
    parser.add_argument(
        "--originals",
        type=folder,
        default=os.getenv("ASSAY_ORIGINALS") or None,
        metavar="DIR",
        help="the five original files, to run and time them too (default: ASSAY_ORIGINALS)",
    )
    options = parser.parse_args()
    for number in SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # As it is under nohup.
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        if options.originals and not is_complete(options.originals):
            raise Refusal(
                f"{options.originals} does not hold the five originals; see scripts/fetch-originals"
            )
        untracked = git("ls-files", "--others", "--exclude-standard", "--directory").splitlines()
        make(options.bundle, options.originals)
    except (Refusal, OSError) as error:
        print(f"bundle: {error}\nNothing was changed.", file=sys.stderr)
        return BAD_INPUT

    commit, _ = manifest.read(options.bundle)
    print(f"{options.bundle} has commit {commit}, in {mebibytes(options.bundle):.1f} MiB.")
    if left_out := [name for name in untracked if ROOT / name != options.bundle.resolve()]:
        print(f"Left out, because git does not track them: {', '.join(left_out)}")
    if not options.originals:
        print("It has no originals, so they will not be timed; --originals DIR adds them.")
    print("Copy it to the other machine, and run its qualify --out FOLDER --minutes N.")
    return PASSED


if __name__ == "__main__":
    sys.exit(main())
