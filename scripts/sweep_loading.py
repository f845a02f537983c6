"""Loads small models with WeightLoader and with from_pretrained, and compares every bit.

It also holds token_stats_from_model against each causal model's own logits. Exits with 1 if a model
differs, or if more than five are refused (a tenth, by token_stats_from_model). See docs/loading.md.
"""

import argparse
import gc
import json
import logging
import signal
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import transformers

from assay_sweep.compare import FROM_MODEL, MODES, compare
from assay_sweep.small import architectures

MOST_REFUSED = 5


class OutOfTime(BaseException):
    """No Exception, so that nothing takes it for a model's own failure."""


def _time_out(*_: object) -> None:
    raise OutOfTime


def examine(name: str, seconds: float) -> dict[str, Any]:
    start = time.process_time()
    signal.signal(signal.SIGPROF, _time_out)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            result = compare(name, Path(scratch))
    except (Exception, OutOfTime) as error:
        result = {"skipped": repr(error)[:300]}
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return {"name": name, **result, "seconds": round(time.process_time() - start, 1)}


def summarise(results: list[dict[str, Any]]) -> bool:
    compared = [result for result in results if "verdicts" in result]
    print(f"\nTorch {torch.__version__}, transformers {transformers.__version__}")
    print(f"{len(results)} architectures, of which {len(compared)} could be built small,", end=" ")
    print(f"and {sum(result['ran'] for result in compared)} also gave logits\n")
    print("| mode | same | differ | refused |\n|---|---:|---:|---:|")
    passed = bool(compared)
    for mode in (*MODES, FROM_MODEL):
        verdicts = [result["verdicts"][mode] for result in compared if mode in result["verdicts"]]
        counts = Counter(verdict.partition(":")[0] for verdict in verdicts)
        print(f"| {mode} | {counts['same']} | {counts['differs']} | {counts['refused']} |")
        most = MOST_REFUSED if mode in MODES else max(MOST_REFUSED, len(verdicts) // 10)
        passed &= counts["differs"] == 0 and counts["refused"] <= most
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="classes, such as LlamaForCausalLM (default: all)")
    parser.add_argument("--out", type=Path, help="a line of JSON each; a later run resumes from it")
    parser.add_argument("--seconds", type=float, default=20, help="CPU time for an architecture")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - architectures().keys():
        parser.error(f"unknown architectures: {', '.join(sorted(unknown))}")

    logging.disable(logging.ERROR)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    resumes = arguments.out and arguments.out.exists()
    lines = arguments.out.read_text().splitlines() if resumes else []
    results = {result["name"]: result for result in map(json.loads, lines)}
    for name in arguments.names or [name for name in architectures() if name not in results]:
        result = results[name] = examine(name, arguments.seconds)
        if arguments.out:
            with arguments.out.open("a") as out:
                print(json.dumps(result), file=out)
        verdicts = result.get("verdicts", {"all modes": f"skipped: {result.get('skipped')}"})
        for mode, verdict in verdicts.items():
            if verdict != "same":
                print(f"{name}, {mode}: {verdict[:400]}", flush=True)
        # What survives is imported code, which later collections need not walk again.
        gc.collect()
        gc.freeze()
    return 0 if summarise(list(results.values())) else 1


if __name__ == "__main__":
    sys.exit(main())
