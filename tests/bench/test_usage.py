"""Bad usage exits 2 with its cause, and an interrupt leaves nothing behind."""

import json
import os
import pty
import signal
import subprocess
import time
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["verify", "entropy_from_logit"], "the nearest: entropy_from_logits"),
        (["verify", "token_stats", "zzz*"], "no utility or family matches 'zzz*'"),
        (["verify", "token_stats", "--case=bacth"], "the nearest: batch"),
        (["verify", "--originals=/"], "/ is not a folder of originals"),
        (["verify", "--device=cuda"], "--device cuda needs a GPU"),
        (["verify", "--backend=nccl"], "--backend nccl needs a GPU"),
        (["verify", "token_stats", "--model=/"], "--model /: cannot run it as a causal model"),
        (["verify", "--candidate=token_stats=/none.py:f"], "cannot read /none.py: No such file"),
        (["verify", "--candidate=token_stats=mine.py"], "--candidate needs UTILITY=FILE:FUNCTION"),
        (["verify", "--candidate=whiten=m:f", "--candidate=whiten=m:f"], "is given twice"),
        (["verify", "--import=my_ops"], "there is no --candidate"),
        (["verify", "--memory-cap=8"], "give a unit"),
        (["run", "--out", "/no/folder/r.json"], "cannot write /no/folder/r.json: No such file"),
        (["run", "--size=huge"], "--size"),
        (["record"], "record needs the originals"),
        (["rnu"], "rnu"),
    ],
)
def test_bad_usage_exits_2_with_the_cause(assay, arguments, cause):
    run = assay(*arguments, CUDA_VISIBLE_DEVICES="")
    assert (run.code, run.report, run.out) == (2, None, "")
    assert cause in run.err


def test_list_gives_the_selected_utilities_as_json(assay):
    listed = json.loads(assay("list", "--json", "*_from_logits").out)
    assert [row["utility"] for row in listed] == ["entropy_from_logits", "logprobs_from_logits"]


@pytest.mark.parametrize("interrupt", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_keeps_the_old_report_and_ends_the_worker(
    assay, candidates, tmp_path, interrupt
):
    out, marker, scratch = tmp_path / "report.json", tmp_path / "pid", tmp_path / "tmp"
    out.write_text("old")
    scratch.mkdir()
    terminal, screen = pty.openpty()
    options = candidates("entropy_from_logits", "candidates/kernels.py", ["hangs"])
    process = subprocess.Popen(
        [assay.program, "run", "entropy_from_logits", "--out", out, *options],
        env=assay.environment(HANGING=marker, TMPDIR=scratch),
        stderr=screen,
    )
    while process.poll() is None and not (marker.exists() and marker.read_text()):
        time.sleep(0.05)
    process.send_signal(interrupt)

    assert process.wait(60) == 128 + interrupt
    assert b"] entropy_from_logits/batch" in os.read(terminal, 1 << 16), "no progress was shown"
    assert out.read_text() == "old"
    assert set(tmp_path.iterdir()) == {out, marker, scratch}
    assert list(scratch.glob("assay-*")) == []
    assert not Path("/proc", marker.read_text()).exists()


def test_a_process_that_the_shell_started_is_left_alone(assay):
    piped = f'exec "{assay.program}" list token_stats > >(cat)'
    run = subprocess.run(["bash", "-c", piped], capture_output=True, text=True)
    assert run.returncode == 0
    assert "token_stats" in run.stdout
