"""The calibration's bookkeeping, and its planted faults. The trials themselves are too long."""

import json
import os
import subprocess
from collections import Counter
from pathlib import Path

import pytest

pytestmark = pytest.mark.alone

SCRIPTS = Path(__file__).parents[2] / "scripts"
PROGRAM = SCRIPTS.parent / "build/site/torch_assay/bin/assay"


@pytest.fixture
def trials(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    from assay_calibration import trials

    return trials


def row(utility, case="a"):
    named = {"id": f"{utility}/{case}", "utility": utility, "case": case, "contender": "tuned"}
    return named | {"dtype": None, "backend": None, "pairs": []}


def test_slowdowns_reach_a_family_that_has_few_rows(trials):
    rows = [*(row("whiten", str(i)) for i in range(99)), row("WeightLoader")]
    planted = trials.faults.choose("slow", rows, 0)
    assert Counter(name.split("/")[0] for name in planted) == {"whiten": 29, "WeightLoader": 1}


@pytest.mark.parametrize(
    ("fault", "blamed", "topic", "caught", "others"),
    [
        ("slow", "a/a", "time", 1, 0),
        ("slow", "b/a", "time", 0, 1),
        ("copy", "a/a", "time", 0, 0),
        ("copy", "a/a", "count", 1, 0),
    ],
)
def test_a_catch_names_the_planted_row_and_fault(trials, fault, blamed, topic, caught, others):
    finding = {"id": blamed, "topic": topic, "outcome": "failed", "reason": ""}
    verdict = {"exit_code": 1, "findings": [finding]}
    found = trials.score({"a/a/tuned": fault}, [row("a"), row("b")], verdict)
    assert (found["caught"], len(found["blamed"])) == (caught, others)


def test_a_failed_check_counts_against_a_clean_trial(trials, tmp_path):
    (tmp_path / "build").symlink_to(PROGRAM.parents[2])
    (tmp_path / "wrong.py").write_text("def whiten(values, *_, **__): return values * 0")
    options = ["whiten", "--device=cpu", "--case=64x2048", "--rounds=1"]
    options.append(f"--candidate=whiten={tmp_path}/wrong.py:whiten")
    found = trials.run_trial(tmp_path, "clean", 0, options, "")
    assert found["exit_code"] == 1
    assert [line.partition(":")[0] for line in found["blamed"]] == [
        "whiten/64x2048/float32/cpu/candidate"
    ]


@pytest.mark.parametrize("utility", ["whiten", "RunningMoments"])
def test_a_planted_copy_is_in_its_own_row_alone(tmp_path, utility):
    def allocations(planted):
        variables = {"PYTHONPATH": str(SCRIPTS)}
        variables["ASSAY_PLANT"] = json.dumps(planted)
        options = ["--device=cpu", "--case=64x2048", "--rounds=1", "--out", tmp_path / "out"]
        options.append("--catalog=assay_calibration.planted")
        subprocess.run([PROGRAM, "run", utility, *options], env=os.environ | variables, check=True)
        rows = json.loads((tmp_path / "out").read_text())["measurements"]
        return [row["counts"]["large_allocations"] for row in rows[:2]]

    tuned, aten = allocations({})
    assert allocations({f"{utility}/64x2048/float32/tuned": "copy"}) == [tuned + 1, aten]
