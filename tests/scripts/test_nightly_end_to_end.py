"""scripts/nightly with the real program, on a toy catalog."""

import json
import os
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

pytestmark = pytest.mark.alone

HERE = Path(__file__).parent


def test_two_nights_pass_and_a_planted_slowdown_fails_by_name(tmp_path):
    latest = tmp_path / "the history/latest"
    policy = tmp_path / "wide policy.json"
    wide = {"match": "*", "time_percent": 100, "memory_bytes": 64 << 20}
    policy.write_text(json.dumps({"schema": "assay.policy/1", "thresholds": [wide]}))
    environment = {k: v for k, v in os.environ.items() if k != "ASSAY_ORIGINALS"} | {
        "ASSAY_HISTORY": str(latest.parent),
        "PYTHONPATH": os.pathsep.join(
            filter(None, [str(HERE / "fixtures"), os.getenv("PYTHONPATH")])
        ),
    }

    def nightly(*arguments, **variables):
        command = [HERE.parents[1] / "scripts/nightly", *arguments]
        run = subprocess.run(command, env=environment | variables, capture_output=True, text=True)
        print(run.stdout, run.stderr)
        return run

    options = [
        "--catalog=sleep_catalog",
        "--device",
        "cpu",
        "--size",
        "small",
        "--processes=1",
        "--ranks=1",
        "--rounds=5",
        "--policy",
        policy,
    ]
    first = nightly(*options)
    assert first.returncode == 0
    assert "no baseline" in first.stdout
    assert nightly("accept").returncode == 0
    assert nightly(*options).returncode == 0
    assert json.loads((latest / "run.json").read_text())["paired"]

    assert nightly(*options, PLANTED_MS="40").returncode == 1
    verdict = json.loads((latest / "verdict.json").read_text())
    slower = [finding["id"] for finding in verdict["findings"] if finding["topic"] == "time"]
    assert any("planted_kernel" in row for row in slower)
    for page in ("summary.md", "report.html"):
        assert "planted_kernel" in (latest / page).read_text()
    failures = ElementTree.parse(latest / "junit.xml").findall(".//testcase[failure]")
    assert failures
    assert all(b"planted_kernel" in ElementTree.tostring(case) for case in failures)
