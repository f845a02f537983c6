"""The calibration's bookkeeping, and its planted faults. The trials themselves are too long."""

import json
import subprocess
from collections import Counter
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.fixture
def trials(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    from assay_calibration import trials

    return trials


def test_trials_of_one_kind_share_no_baseline(trials):
    planned = trials.schedule({"same": 40, "slow": 20, "copy": 0, "neighbour": 7})
    assert Counter(trial.kind for trial in planned) == {"same": 40, "slow": 20, "neighbour": 7}
    assert len({(trial.kind, trial.baseline) for trial in planned}) == 67
    assert len({trial.name for trial in planned}) == 67


@pytest.mark.parametrize(
    ("kind", "blamed", "topic", "result"),
    [
        ("slow", "a/tuned", "time", "caught"),
        ("slow", "a/aten", "time", "false alarm"),
        ("slow", "b/tuned", "time", "false alarm"),
        ("copy", "a/tuned", "time", "false alarm"),
        ("copy", "a/tuned", "memory", "caught"),
        ("neighbour", "a/tuned", "time", "false alarm"),
    ],
)
def test_a_catch_names_the_planted_kernel_and_fault(trials, kind, blamed, topic, result):
    utility, contender = blamed.split("/")
    verdict = {
        "outcome": "failed",
        "rows": [{"id": blamed, "utility": utility, "contender": contender}],
        "findings": [{"id": blamed, "topic": topic, "outcome": "failed"}],
    }
    assert trials.result(kind, "a", verdict) == result


def test_a_planted_copy_is_caught_in_tuned_alone(tmp_path):
    counts = ["--same=0", "--slow=0", "--copy=1", "--neighbour=0"]
    run = ["entropy_from_logits", "--device=cpu", "--case=*x151936", "--rounds=1"]
    command = [SCRIPTS / "calibrate", *counts, tmp_path, *run]
    found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert found["totals"]["copy"] == {"caught": 1}
    grown = [text for text in found["trials"][0]["findings"] if "peak memory" in text]
    assert grown
    assert all("/tuned: " in text for text in grown)
