"""One utility's goldens at one world size: STEM.json, and STEM.safetensors for the numbers."""

import glob
import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

import torch_assay
from assay_catalog.record import Record
from assay_reference import InputError
from assay_reference.originals import PINS

from . import catalog
from .machine import package_versions

_SCHEMA = "assay.golden/1"
_MOST_BYTES = 64 << 20
_OWN = (Path(torch_assay.__file__).parent / "golden").resolve()

Leaf = tuple[str, str, bool, Tensor | None]
"""Its path, its form, whether it is a sample, and its values."""
Goldens = Mapping[str, tuple[str, Sequence[Leaf]]]
"""By the case's key: the digest of the inputs, and the result."""


def _text(document: Mapping[str, Any], **style: Any) -> bytes:
    return json.dumps(document, sort_keys=True, ensure_ascii=False, **style).encode()


def _digest(document: Mapping[str, Any]) -> str:
    """Of the content and not of the text, so line endings and the order of keys do not matter."""
    content = {key: value for key, value in document.items() if key != "sha256"}
    return hashlib.sha256(_text(content, separators=(",", ":"))).hexdigest()


def _fingerprints(record: Record) -> dict[str, str]:
    """Those of the file that the utility comes from, or of all files for an addition."""
    files = [] if record.reference else [pin["definitions"] for pin in PINS.values()]
    own = [file for file in files if record.utility in file]
    return {name: mark for file in own[:1] or files for name, mark in file.items()}


def _bytes(file: Path) -> bytes:
    if file.stat().st_size > _MOST_BYTES:
        raise ValueError(f"{file} is larger than {_MOST_BYTES >> 20} MiB")
    return file.read_bytes()


def _read(stem: str, record: Record) -> tuple[dict[str, Any], dict[str, Tensor]]:
    index, numbers = Path(f"{stem}.json"), Path(f"{stem}.safetensors")
    try:
        document = json.loads(_bytes(index))
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise ValueError(f"{index}: not valid JSON: {error}") from None
    altered = "was altered: its content does not match its digest"
    if not isinstance(document, dict) or document.get("schema") != _SCHEMA:
        raise ValueError(f"{index} is not in the format {_SCHEMA}")
    if document.get("sha256") != _digest(document):
        raise ValueError(f"{index} {altered}")
    if document["file"] != Path(stem).name:
        raise ValueError(f'{index} holds the goldens of "{document["file"]}"')
    if document["provenance"]["fingerprints"] != _fingerprints(record):
        raise ValueError(f"{index} was recorded from other originals")
    stored = _bytes(numbers)
    if document["tensors_sha256"] != hashlib.sha256(stored).hexdigest():
        raise ValueError(f"{numbers} {altered}")
    return document["cases"], safetensors.torch.load(stored)


def folder(given: str) -> Path:
    """Where `record` writes."""
    return (
        Path(given) if given else catalog.file().parent / "golden" if catalog.is_users() else _OWN
    )


def read(given: str, name: str, record: Record, rank: int, required: bool) -> Goldens | None:
    """None for a user's operator that was never recorded."""
    stem = folder(given) / name
    if catalog.is_users() and not given and not any(stem.parent.glob(f"{glob.escape(name)}.*")):
        if not record.reference and (_OWN / f"{name}.json").exists():
            stem = _OWN / name  # The catalog has taken one of assay's records.
        elif not required:
            return None
    try:
        cases, tensors = _read(str(stem), record)
    except (OSError, ValueError) as error:
        option = f"--catalog {catalog.file()}" if record.reference else "--originals DIR"
        cause = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) else error
        raise InputError(
            f"a golden is missing or damaged: {cause}; "
            f"restore it, or run `assay record {record.utility} {option}`"
        ) from None

    def leaf(key: str, line: Mapping[str, Any]) -> Leaf:
        values = tensors.get(f"{key}|{rank}|{line['path']}")
        return line["path"], line["form"], line.get("sampled", False), values

    return {
        key: (ranks[rank]["inputs"], [leaf(key, line) for line in ranks[rank]["result"]])
        for key, ranks in cases.items()
    }


def write(stem: str, record: Record, by_rank: Sequence[Goldens]) -> None:
    cases: dict[str, list[object]] = {}
    tensors: dict[str, Tensor] = {}
    for rank, goldens in enumerate(by_rank):
        for key, (inputs, leaves) in goldens.items():
            result = [
                {"path": path, "form": form, **({"sampled": True} if sampled else {})}
                for path, form, sampled, _ in leaves
            ]
            cases.setdefault(key, []).append({"inputs": inputs, "result": result})
            tensors |= {f"{key}|{rank}|{path}": v for path, _, _, v in leaves if v is not None}
    numbers = safetensors.torch.save(tensors)
    document = {
        "schema": _SCHEMA,
        "file": Path(stem).name,
        "provenance": {"fingerprints": _fingerprints(record), "packages": package_versions()},
        "cases": cases,
        "tensors_sha256": hashlib.sha256(numbers).hexdigest(),
    }
    Path(f"{stem}.safetensors").write_bytes(numbers)
    Path(f"{stem}.json").write_bytes(
        _text(document | {"sha256": _digest(document)}, indent=1) + b"\n"
    )
