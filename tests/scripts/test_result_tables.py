import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NAMES = ["kernels", "updates", "hidden", "loading", "ppo"]
PUBLISHED = [ROOT / f"reports/{name}.report.json" for name in NAMES]


def table(name, reports):
    command = [sys.executable, ROOT / "scripts/result_tables.py", name, *reports]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize(
    ("name", "page"),
    [("speed", "docs/results.md"), ("peers", "docs/results.md"), ("headline", "README.md")],
)
def test_the_docs_show_the_published_reports(name, page):
    assert f"\n\n{table(name, PUBLISHED)}\n" in (ROOT / page).read_text()


def test_the_reports_are_those_of_the_tables_from_one_commit_and_compact():
    assert sorted(ROOT.glob("reports/*.report.json")) == sorted(PUBLISHED)
    facts = [json.loads(file.read_text())["environment"] for file in PUBLISHED]
    ((commit, method),) = {(each["commit"], each["method"]) for each in facts}
    assert (commit.endswith("-dirty"), method) == (False, 2)
    assert commit in (ROOT / "docs/results.md").read_text()
    assert all(file.read_text().count("\n") == 1 for file in PUBLISHED)


@pytest.fixture
def report(tmp_path):
    checks, measurements = [], []
    for case, contender, status, seconds in [
        ("few", "tuned", "pass", 0.002),
        ("few", "original", "diverges", 0.030),
        ("few", "peer:rival", "pass", 0.001),
        ("many", "tuned", "pass", 0.004),
        ("many", "peer:rival", "pass", 0.012),
        ("many", "peer:sloppy", "fail", None),
        ("many", "peer:absent", "skipped", None),
    ]:
        row = {"id": f"job/{case}/{contender}", "utility": "job", "case": case}
        row |= {"contender": contender, "dtype": "float32", "ranks": 1}
        checks.append(row | {"status": status, "reason": "needs a GPU", "max_error": 2e-7})
        if seconds:
            row |= {"seconds": [seconds / 2, seconds / 2, seconds * 2], "floor_seconds": 0.001}
            measurements.append(row | {"peak_bytes": 3 << 20, "output_bytes": 1 << 20})
    path = tmp_path / "report.json"
    path.write_text(json.dumps({"checks": checks, "measurements": measurements}))
    return path


def test_speed_compares_means_and_marks_a_loss_to_the_fastest_right_peer(report):
    assert table("speed", [report]).splitlines()[2:] == [
        "| `job` few, float32 | 2.00 | 15.0x | 2.00x | 2.00 | 2e-07 | rival | **0.50x** |",
        "| `job` many, float32 | 4.00 |  | 4.00x | 2.00 | 2e-07 | rival | 3.00x |",
    ]


def test_losses_and_peers_that_were_wrong_or_never_ran_are_shown(report):
    assert table("peers", [report]).splitlines()[2:] == [
        "| `job` | absent | 0 |  |  | never run: needs a GPU |",
        "| `job` | rival | 2 | 0 | 0.50x to 3.00x | few, float32 (0.50x) |",
        "| `job` | sloppy | 0 | 1 |  |  |",
    ]
