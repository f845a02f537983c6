"""Downloads the originals at their pinned commits, and keeps them only if all five are right."""

import argparse
import ast
import json
import os
import signal
import sys
import tempfile
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.request import urlopen

from assay_reference import InputError
from assay_reference.fingerprint import difference

ROOT = Path(__file__).resolve().parents[1]
# Read here, because assay_reference.originals imports Torch, which may not be installed yet.
PINS = json.loads((ROOT / "reference/assay_reference/pins.json").read_bytes())
MAX_BYTES = 1 << 20


def download(url: str, seconds: int) -> bytes:
    def give_up(*_: object) -> None:
        raise InputError(f"it did not arrive within {seconds} s")

    # A socket's timeout would let a server that trickles bytes go on for ever.
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(seconds)
    try:
        with urlopen(url) as response:
            source: bytes = response.read(MAX_BYTES + 1)
            promised = int(response.headers.get("Content-Length", 0))
    except HTTPError as error:
        raise InputError(f"the server answered {error.code} {error.reason}") from None
    except URLError as error:
        raise InputError(f"cannot connect: {error.reason}") from None
    except (OSError, HTTPException, ValueError) as error:
        raise InputError(f"the download failed: {error!r}") from None
    finally:
        signal.alarm(0)
    if len(source) > MAX_BYTES:
        raise InputError(f"it is over the limit of {MAX_BYTES >> 20} MiB")
    if len(source) < promised:
        raise InputError(f"it is truncated: {len(source)} of {promised} bytes arrived")
    return source


def fault_in(source: bytes, pin: dict[str, Any]) -> str | None:
    """Why this is not the pinned file, if it is not. The source is parsed and never run."""
    if source.lstrip().startswith(b"<"):
        return "it is an HTML page, not Python source; is a proxy or a login in the way?"
    try:
        return difference(ast.parse(source), pin)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        return f"it is not Python source: {error}"


def is_complete(folder: Path) -> bool:
    return all(
        (folder / name).is_file() and not fault_in((folder / name).read_bytes(), pin)
        for name, pin in PINS.items()
    )


def fetch(pin: dict[str, Any], base_url: str, seconds: int) -> bytes:
    url = f"{base_url.rstrip('/')}/{pin['repository']}/{pin['commit']}/{pin['path']}"
    try:
        source = download(url, seconds)
        if fault := fault_in(source, pin):
            raise InputError(fault)
    except InputError as error:
        raise InputError(f"{url}: {error}\nNothing was written.") from None
    return source


def install(sources: dict[str, bytes], folder: Path) -> None:
    """A new folder appears whole. In one that exists, other files are left alone."""
    existed = folder.is_dir()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder if existed else folder.parent) as scratch:
        staged = Path(scratch, "originals")
        staged.mkdir()
        for name, source in sources.items():
            (staged / name).write_bytes(source)
        if existed:
            for name in sources:
                (staged / name).replace(folder / name)
        else:
            staged.rename(folder)


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/fetch-originals", description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=ROOT / "originals", metavar="DIR", help="default: %(default)s"
    )
    parser.add_argument(
        "--base-url",
        default=os.getenv("ASSAY_ORIGINALS_URL") or "https://raw.githubusercontent.com",
        metavar="URL",
        help="serves OWNER/REPOSITORY/COMMIT/PATH (ASSAY_ORIGINALS_URL; default: %(default)s)",
    )
    parser.add_argument(
        "--timeout", type=int, default=60, metavar="SECONDS", help="for each file (default: 60)"
    )
    options = parser.parse_args()
    if not 1 <= options.timeout <= 86400:
        parser.error(f"--timeout needs 1 to 86400 seconds, but got {options.timeout}")
    try:
        if is_complete(options.out):
            print(f"The originals are already in {options.out}")
            return 0
        sources = {
            name: fetch(pin, options.base_url, options.timeout) for name, pin in PINS.items()
        }
        install(sources, options.out)
    except (InputError, OSError) as error:
        print(f"fetch-originals: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    for name, pin in PINS.items():
        print(f"{options.out / name}: {pin['repository']} at {pin['commit']}, {pin['licence']}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
