"""What a bundle holds, and which commit it is from."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

from . import Refusal

MANIFEST = "bundle.json"
FOLDERS = ("source", "libraries", "wheels", "originals")
ENTRIES = (*FOLDERS, "qualify", MANIFEST)
_SCHEMA = "assay.bundle/1"


def files(bundle: Path) -> Iterator[Path]:
    """The files of its folders, relative to it."""
    for name in FOLDERS:
        for path in sorted((bundle / name).rglob("*")):
            relative = path.relative_to(bundle)
            if path.is_file() and "__pycache__" not in relative.parts:
                yield relative


def _digest(bundle: Path) -> str:
    digest = hashlib.sha256()
    for path in files(bundle):
        digest.update(bytes(path) + b"\0" + hashlib.sha256((bundle / path).read_bytes()).digest())
    return digest.hexdigest()


def write(bundle: Path, commit: str, libraries: dict[str, str]) -> None:
    content = {"schema": _SCHEMA, "commit": commit, "libraries": libraries}
    text = json.dumps(content | {"sha256": _digest(bundle)}, indent=1)
    (bundle / MANIFEST).write_text(text + "\n")


def read(bundle: Path) -> tuple[str, bool]:
    """The commit, and whether a file has changed since the bundle was made."""
    try:
        content = json.loads((bundle / MANIFEST).read_bytes())
    except (OSError, ValueError):
        content = None
    match content:
        case {"schema": schema, "commit": str(commit), "sha256": digest} if schema == _SCHEMA:
            return commit, digest != _digest(bundle)
    raise Refusal(f"{bundle} is not a bundle: its {MANIFEST} is missing or damaged")
