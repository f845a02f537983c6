"""Verifies kernels that were written without sight of the harness, and counts the verdicts."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def first_failures(folder: Path, options: list[str]) -> dict[str, str | None]:
    """By kernel. `manifest.json` lists each one's utility, file and name."""
    kernels = json.loads((folder / "manifest.json").read_text())
    command = [str(ROOT / "scripts/assay"), "verify", *{each["utility"] for each in kernels}]
    command += [f"--candidate={k['utility']}={folder / k['file']}:{k['name']}" for k in kernels]
    with tempfile.NamedTemporaryFile(suffix=".json") as out:
        command += ["--max-failures=1", "--no-shrink", f"--out={out.name}", *options]
        if subprocess.run(command, stdout=subprocess.DEVNULL).returncode not in (0, 1):
            sys.exit("blind_trial: assay gave no verdict")
        checks = json.loads(Path(out.name).read_text())["checks"]
    failed = {
        c["contender"]: f"{c['case']}: {c['reason']}" for c in checks if c["status"] == "fail"
    }
    return {k["name"]: failed.get(f"candidate:{k['file']}:{k['name']}") for k in kernels}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options go to assay verify."
    )
    parser.add_argument("folder", type=Path, help="such as tests/bench/fixtures/blind/wrong")
    known, others = parser.parse_known_args()
    found = first_failures(known.folder, others)
    for name, failure in found.items():
        print(f"{name}: {failure or 'passes'}")
    print(f"{sum(map(bool, found.values()))} of {len(found)} fail")
