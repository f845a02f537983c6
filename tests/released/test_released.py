"""Files in the formats of the first release still open. test_nightly.py opens its history."""

import json
import pickle
import subprocess
from pathlib import Path

import pytest

from torch_assay import RunningMoments

HERE = Path(__file__).parent
PROGRAM = HERE.parents[1] / "build/site/torch_assay/bin/assay"
REPORT, POLICY = HERE / "report.json", HERE / "policy.json"


def assay(*arguments):
    return subprocess.run([PROGRAM, *arguments]).returncode


def test_the_report_is_gated_against_itself_under_the_policy(tmp_path):
    out = tmp_path / "verdict.json"
    assert assay("gate", REPORT, "--baseline", REPORT, "--policy", POLICY, "--out", out) in (0, 3)
    assert [row["time_ratio"] for row in json.loads(out.read_text())["rows"]] == [1] * 4


@pytest.mark.parametrize("form", ["html", "markdown", "junit"])
def test_the_report_is_rendered_with_every_row(tmp_path, form):
    assert assay("render", REPORT, "--format", form, "--out", tmp_path / "out") == 0
    rows = json.loads(REPORT.read_text())["measurements"]
    assert all(row["id"] in (tmp_path / "out").read_text() for row in rows)


def test_the_saved_failure_is_replayed():
    assert assay("verify", "--device=cpu", "--replay", HERE / "failure.safetensors") == 0


def test_the_pickled_moments_carry_on():
    moments = pickle.loads((HERE / "running_moments.pickle").read_bytes())
    assert isinstance(moments, RunningMoments)
    assert moments.count > 1 and moments.std > 0
