"""Times `assay gate` on two large made-up reports, and prints the result as JSON."""

import argparse
import json
import random
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from assay_calibration import PROGRAM

MILLISECONDS = {"tuned": 1, "aten": 3, "original": 5}
REPEATS = 5


def made_up(rows: int, rounds: int, processes: int, seed: int) -> dict[str, Any]:
    """A report with every list that an unpaired run records."""
    noise = random.Random(seed)

    def near(value: float) -> list[float]:
        return [value * noise.lognormvariate(0, 0.01) for _ in range(rounds)]

    checks, measurements = [], []
    for number in range(rows):
        case, turn = divmod(number, len(MILLISECONDS))
        contender = list(MILLISECONDS)[turn]
        row = {
            "id": f"whiten/{case}/float32/cpu/{contender}",
            "utility": "whiten",
            "case": str(case),
            "dtype": "float32",
            "contender": contender,
            "device": "cpu",
            "ranks": 1,
        }
        checks.append({**row, "status": "pass", "max_error": 1e-7, "bound_used": 0.1})
        measurements.append(
            {
                **row,
                "seconds": near(MILLISECONDS[contender] / 1000),
                "floor_seconds": 5e-4,
                "floor_rounds": near(5e-4),
                "counts": {"collectives": 0, "large_allocations": 1, "bytes_read": 0},
                "process": [i * processes // rounds for i in range(rounds)],
                "peak_bytes": 4096,
            }
        )
    return {
        "schema": "assay.report/1",
        "environment": {},
        "checks": checks,
        "measurements": measurements,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--processes", type=int, default=4)
    size = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as folder:
        old, new, out = (Path(folder, name) for name in ("old.json", "new.json", "verdict.json"))
        for seed, path in enumerate((old, new)):
            path.write_text(json.dumps(made_up(**size, seed=seed)))
        command: list[str | Path] = [PROGRAM, "gate", new, "--baseline", old, "--out", out]
        seconds = []
        for _ in range(REPEATS):
            start = time.perf_counter()
            subprocess.run(command, stdout=subprocess.DEVNULL)
            seconds.append(round(time.perf_counter() - start, 2))
        verdicts = Counter(row["verdict"] for row in json.loads(out.read_text())["rows"])
    print(json.dumps({**size, "verdicts": verdicts, "seconds": sorted(seconds)}))


if __name__ == "__main__":
    main()
