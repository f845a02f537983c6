"""A disk or a memory that runs out ends in exit code 2, and costs no more than it must."""

import json
import resource
import signal
import subprocess
from pathlib import Path

import pytest

REPORT = Path(__file__).parents[2] / "reports/hidden.report.json"


def limited(assay, limit, most, *arguments):
    def set_limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)  # So that a write fails, as on a full disk.
        resource.setrlimit(limit, (most, most))

    environment = assay.environment(PYTHONDONTWRITEBYTECODE=1)
    command = [assay.program, *arguments]
    return subprocess.run(
        command, env=environment, preexec_fn=set_limit, capture_output=True, text=True, timeout=300
    )


@pytest.mark.parametrize(
    "arguments", [["verify", "round_robin"], ["gate", REPORT, "--no-baseline"]], ids=["run", "gate"]
)
def test_the_table_is_shown_though_the_disk_is_full(assay, tmp_path, arguments):
    out = tmp_path / "out.json"
    out.write_text("old")
    run = limited(assay, resource.RLIMIT_FSIZE, 64, *arguments, "--out", out)
    assert run.returncode == 2
    assert f"cannot write {out}" in run.stderr
    assert "pass" in run.stdout.lower()
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_output_that_is_lost_is_no_pass(assay):
    with open("/dev/full", "w") as full:
        run = subprocess.run([assay.program, "gate", REPORT, "--no-baseline"], stdout=full)
    assert run.returncode == 2


@pytest.mark.parametrize(
    ("entry", "count", "cap", "cause"),
    [
        ("[]", 20_000_000, 1024, "too many values"),
        ("0", 30_000_000, 1024, "too many values"),
        ("0", 2_000_000, 1024, "over 1000000 entries"),
        ("[]", 5_000_000, 192, "out of memory"),
    ],
)
def test_a_report_of_tiny_entries_is_refused_under_a_cap(assay, tmp_path, entry, count, cap, cause):
    report = tmp_path / "report.json"
    empty = json.dumps({"schema": "assay.report/1", "environment": {}, "measurements": []})
    report.write_text(f'{empty[:-1]}, "checks": [{f"{entry}," * count}{entry}]}}')
    run = limited(assay, resource.RLIMIT_AS, cap << 20, "gate", report, "--no-baseline")
    report.unlink()
    assert run.returncode == 2
    assert cause in run.stderr
