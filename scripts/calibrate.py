"""Runs assay many times, with and without planted faults, and counts the gate's verdicts."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from assay_calibration.trials import KINDS, judge, measure, result, schedule, totals

COUNTS = {"same": 40, "slow": 20, "copy": 5, "neighbour": 10}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/calibrate",
        usage="scripts/calibrate [OPTIONS] FOLDER UTILITY [NAME...] [OPTIONS OF assay run]",
        description=__doc__,
        allow_abbrev=False,
    )
    for kind in KINDS:
        parser.add_argument(
            f"--{kind}", type=int, default=COUNTS[kind], metavar="N", help="%(default)s trials"
        )
    parser.add_argument("folder", type=Path, help="for the reports; those already there are kept")
    parser.add_argument("utility", help="the kernel in which faults are planted")
    options, others = parser.parse_known_args()
    options.others = others
    counts = [getattr(options, kind) for kind in KINDS]
    if min(counts) < 0 or max(counts) == 0:
        parser.error("the numbers of trials must be 0 or more, and not all 0")
    return options


def calibrate(options: argparse.Namespace) -> dict[str, Any]:
    arguments = [options.utility, *options.others]
    options.folder.mkdir(parents=True, exist_ok=True)
    trials = []
    for trial in schedule({kind: getattr(options, kind) for kind in KINDS}):
        baseline = options.folder / f"same-{trial.baseline}.json"
        report = options.folder / f"{trial.name}.json"
        measure(baseline, arguments, "same", options.utility)
        measure(report, arguments, trial.kind, options.utility)
        verdict = judge(report, baseline)
        found = result(trial.kind, options.utility, verdict)
        print(f"{trial.name}: {found}", file=sys.stderr)
        reasons = [f"{finding['id']}: {finding['reason']}" for finding in verdict["findings"]]
        trials.append({"kind": trial.kind, "result": found, "findings": reasons})
    return {
        "arguments": arguments,
        "environment": json.loads(report.read_text())["environment"],
        "totals": totals(trials),
        "trials": trials,
    }


if __name__ == "__main__":
    try:
        print(json.dumps(calibrate(parse()), indent=1))
    except (RuntimeError, OSError) as error:
        print(f"calibrate: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
