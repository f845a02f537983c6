"""Makes paired runs, with and without planted faults, and counts the gate's verdicts."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from assay_calibration import SITE
from assay_calibration.trials import KINDS, run_trial


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/calibrate",
        usage="scripts/calibrate [OPTIONS] FOLDER [NAME...] [OPTIONS OF assay run]",
        description=__doc__,
        allow_abbrev=False,
    )
    for kind, count in KINDS.items():
        parser.add_argument(
            f"--{kind}", type=int, default=count, metavar="N", help="%(default)s trials"
        )
    parser.add_argument(
        "--beside",
        default="while :; do :; done",
        metavar="COMMAND",
        help="the busy neighbour, for the shell",
    )
    parser.add_argument("folder", type=Path, help="for the trials; those already there are kept")
    options, others = parser.parse_known_args()
    options.others = others
    if options.clean < 1 or any(getattr(options, kind) < 0 for kind in KINDS):
        parser.error("the numbers of trials must be 0 or more, and --clean 1 or more")
    return options


def calibrate(options: argparse.Namespace) -> dict[str, Any]:
    folder = options.folder
    if not (folder / "build").exists():
        keep = ["--keep", str(folder / "build"), "--commit="]
        subprocess.run([sys.executable, SITE / "assay_builds.py", *keep], check=True)
    # The kinds take turns, so that each meets the machine at several times.
    planned = [(number, kind) for kind in KINDS for number in range(getattr(options, kind))]
    trials = []
    for number, kind in sorted(planned, key=lambda trial: trial[0]):
        result = folder / f"{kind}-{number}.json"
        if not result.exists():
            result.write_text(
                json.dumps(run_trial(folder, kind, number, options.others, options.beside))
            )
        trials.append(json.loads(result.read_text()))
        print(f"{result.stem}: the gate exits {trials[-1]['exit_code']}", file=sys.stderr)
    environment = json.loads((folder / "clean-0.report.json").read_text())["environment"]
    return {"environment": environment | {"against": None}, "trials": trials}


if __name__ == "__main__":
    try:
        print(json.dumps(calibrate(parse()), indent=1))
    except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
        print(f"calibrate: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
