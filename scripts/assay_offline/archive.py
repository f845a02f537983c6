"""The one file that a qualification leaves."""

import io
import itertools
import os
import tarfile
import time
from pathlib import Path

# Of a longer log the middle is left out, so that the archive is small enough to fetch.
_LOG_END_BYTES = 128 << 10


def _clipped(log: Path) -> bytes:
    left_out = log.stat().st_size - 2 * _LOG_END_BYTES
    with log.open("rb") as file:
        if left_out <= 0:
            return file.read()
        head = file.read(_LOG_END_BYTES)
        file.seek(left_out, os.SEEK_CUR)
        return head + b"\n[%d bytes left out]\n" % left_out + file.read(_LOG_END_BYTES)


class Archive:
    def __init__(self, folder: Path) -> None:
        """Takes a name that no other archive in `folder` has."""
        folder.mkdir(parents=True, exist_ok=True)
        stamp = time.strftime("qualify-%Y%m%d-%H%M%S", time.gmtime())
        for attempt in itertools.count(1):
            self._name = stamp if attempt == 1 else f"{stamp}_{attempt}"
            self.path = folder / f"{self._name}.tar.gz"
            try:
                return self.path.touch(exist_ok=False)
            except FileExistsError:
                continue

    def write(self, files: Path) -> None:
        """Replaces what it holds in one move, so that it is whole whenever the machine is lost."""
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=6) as tar:
            for file in sorted(path for path in files.rglob("*") if path.is_file()):
                content = _clipped(file) if file.suffix == ".log" else file.read_bytes()
                member = tarfile.TarInfo(f"{self._name}/{file.relative_to(files)}")
                member.size, member.mtime = len(content), int(file.stat().st_mtime)
                tar.addfile(member, io.BytesIO(content))
        partial = self.path.with_name(f".{self._name}.partial")
        try:
            partial.write_bytes(packed.getvalue())
            partial.replace(self.path)
        finally:
            partial.unlink(missing_ok=True)
