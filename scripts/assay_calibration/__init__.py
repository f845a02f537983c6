"""Trials of the gate on real runs, some with faults planted in the running code."""

from pathlib import Path

SCRIPTS = Path(__file__).resolve().parents[1]
SITE = SCRIPTS.parent / "build/site"
PROGRAM = SITE / "torch_assay/bin/assay"
