"""The logic of scripts/nightly, against stand-ins for scripts/assay and for Torch."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest
import yaml

FIXTURES = Path(__file__).parent / "fixtures"
ROOT = Path(__file__).parents[2]
RELEASED = ROOT / "tests/released/history"
PROGRAM = ROOT / "build/site/torch_assay/bin/assay"


class Nightly:
    """Keywords set the stand-ins' variables: `gate=1` makes `assay gate` exit 1."""

    def __init__(self, checkout):
        self.checkout, self.home = checkout, checkout.parent
        self.history = self.home / "the history"
        self.latest = self.history / "latest"
        self.log = self.home / "calls"
        stand_in = (FIXTURES / "stand_in_assay.py").read_text()
        (checkout / "scripts/assay").write_text(f"#!/usr/bin/env -S python3 -S\n{stand_in}")
        shutil.copy(FIXTURES / "stand_in_torch.py", self.home / "torch.py")
        self.environment = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": os.getenv("LD_LIBRARY_PATH", ""),
            "HOME": self.home,
            "PYTHONPATH": self.home,
            "ASSAY_PYTHON": sys.executable,
            "ASSAY_HISTORY": self.history,
            "STAND_IN_LOG": self.log,
        }

    def start(self, *arguments, **stand_in):
        self.log.write_text("")
        variables = {f"STAND_IN_{key.upper()}": str(value) for key, value in stand_in.items()}
        return subprocess.Popen(
            [self.checkout / "scripts/nightly", *arguments],
            env=self.environment | variables,
            cwd=self.home,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            # A shell ignores this in a background job, and the nightly would inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def __call__(self, *arguments, **stand_in):
        process = self.start(*arguments, **stand_in)
        self.said = process.communicate(timeout=60)[0]
        print(self.said)
        return process.returncode

    def hang_in(self, command):
        """Returns the nightly, and the process id of the command that it waits for."""
        process = self.start(**{command: "hang"})
        while not self.calls(command):
            assert process.poll() is None
            time.sleep(0.01)
        return process, json.loads(self.log.read_text().splitlines()[-1])[0]

    def calls(self, command):
        calls = map(json.loads, self.log.read_text().split("\n")[:-1])
        return [words for _, called, *words in calls if called == command]

    def option(self, command, name):
        words = self.calls(command)[-1]
        return words[words.index(name) + 1] if name in words else None

    def record(self):
        return json.loads((self.latest / "run.json").read_text())

    def files(self):
        return {path: path.read_bytes() for path in self.history.glob("*-*/**/*.*")}


@pytest.fixture
def nightly(checkout):
    return Nightly(checkout)


@pytest.fixture
def baseline(nightly):
    assert nightly() == 0
    assert nightly("accept") == 0
    return nightly.latest.resolve()


def test_a_first_run_says_that_it_has_no_baseline_and_how_to_accept_it(nightly):
    assert nightly("--history", "else where") == 0
    latest = nightly.home / "else where/latest"
    assert "--no-baseline" in nightly.calls("gate")[0]
    assert "no baseline" in nightly.said
    assert "no baseline" in (latest / "summary.md").read_text()
    files = {"report.json", "verdict.json", "run.json", "report.html", "summary.md", "junit.xml"}
    assert set(os.listdir(latest)) == files
    advice = nightly.said.split("the baseline: ")[1].splitlines()[0]
    assert nightly(*shlex.split(advice)[1:]) == 0


def test_later_runs_cannot_pass_without_a_baseline(nightly):
    assert [nightly(), nightly(gate=1), nightly()] == [0, 1, 3]
    assert "cannot judge" in (nightly.latest / "summary.md").read_text().splitlines()[0]
    assert [nightly("accept"), nightly()] == [0, 0]


def test_the_exit_code_is_the_gates_and_no_run_moves_the_baseline(nightly, baseline):
    for code in (0, 1, 3, 0):
        assert nightly(gate=code) == code
        for command in ("gate", "render"):
            assert nightly.option(command, "--baseline") == str(baseline / "report.json")
        assert nightly.record()["baseline"] == baseline.name


def test_a_slower_run_can_be_accepted_and_that_undone_on_the_record(nightly, baseline):
    nightly.environment["GITHUB_ACTOR"] = "someone"
    assert [nightly(gate=1), nightly("accept")] == [1, 0]
    slower = nightly.record()["run"]
    assert nightly() == 0
    assert nightly.record()["baseline"] == slower
    assert nightly("accept", baseline.name) == 0
    accepted = json.loads((baseline.parent / "accepted.json").read_text())
    assert [entry["run"] for entry in accepted] == [baseline.name, slower, baseline.name]
    assert accepted[1].items() >= {"outcome": "failed", "by": "someone", "commit": "abc123"}.items()


@pytest.mark.parametrize(("code", "why"), [(1, "failed check"), (3, "judged nothing")])
def test_a_bad_run_is_gated_and_rendered_but_never_accepted(nightly, baseline, code, why):
    assert nightly(run=code, gate=code) == code
    assert len(nightly.calls("render")) == 3
    assert " accept " not in nightly.said
    before = nightly.files()
    assert nightly("accept") == 2
    assert why in nightly.said
    assert nightly.files() == before


def test_accept_needs_a_run_that_exists(nightly):
    assert nightly("accept") == 2
    assert not nightly.history.exists()
    assert [nightly(), nightly("accept", "yesterday")] == [0, 2]
    assert nightly.record()["run"] in nightly.said
    assert nightly("accept", "--size=small") == 2
    assert nightly("--history", nightly.history, "accept", "latest") == 0


@pytest.fixture
def building(nightly):
    """The stand-in has this machine's processor, and builds that run unless they are broken."""
    cpuinfo = Path("/proc/cpuinfo").read_text()
    nightly.environment["STAND_IN_CPU"] = re.search(r"model name\s*: (.*)", cpuinfo)[1]
    (nightly.checkout / "build/site").mkdir(parents=True)
    shutil.copy(FIXTURES / "stand_in_builds.py", nightly.checkout / "build/site/assay_builds.py")
    assert [nightly(), nightly("accept")] == [0, 0]
    run = nightly.latest.resolve()
    nightly.kept = run.parent / "builds" / run.name
    return nightly


def test_later_nights_run_against_the_accepted_build_and_few_others_are_kept(building):
    for _ in range(9):
        assert building() == 0
        assert building.option("run", "--against") == str(building.kept)
    assert building.record()["paired"] and "unpaired" not in building.said
    assert len(list(building.kept.parent.iterdir())) == 8


def test_a_build_that_cannot_run_is_rebuilt_or_the_night_says_that_it_is_unpaired(building):
    assert building(broken="folder") == 0
    assert building.option("run", "--against") == "built from abc123"
    for broken in ("folder commit", "worker"):
        assert building(broken=broken) == 0
        assert building.option("run", "--against") is None
        assert "unpaired" in (building.latest / "summary.md").read_text()
    shutil.rmtree(building.kept)
    assert building() == 0
    assert building.option("run", "--against") == "built from abc123"


def test_other_hardware_has_a_baseline_of_its_own(nightly, baseline):
    for arguments, stand_in in [
        (["--size", "small"], {}),
        (["--ranks=3"], {}),
        ([], {"cpu": "../Other"}),
        ([], {"gpus": "H100"}),
        ([], {"gpus": "A100"}),
    ]:
        assert nightly(*arguments, **stand_in) == 3
        assert "first run" in nightly.said
        assert f"There are baselines for {baseline.parent.name}" in nightly.said
        assert nightly.latest.resolve().parents[1] == nightly.history


def test_each_gpu_gets_a_rank_and_a_machine_without_gets_several(nightly):
    nightly(gpus="H100,H100,H100")
    assert nightly.option("run", "--ranks") == "3"
    assert nightly.option("run", "--size") == "full"
    assert nightly.option("run", "--processes") == "4"
    nightly("--device", "cpu", gpus="H100,H100,H100")
    assert nightly.option("run", "--ranks") in ("2", "4")


def test_unlike_gpus_are_refused_with_a_way_to_run_each_model(nightly):
    assert nightly(gpus="H100,T4,H100") == 2
    assert "H100: CUDA_VISIBLE_DEVICES=GPU-id0,GPU-id2" in nightly.said
    assert "T4: CUDA_VISIBLE_DEVICES=GPU-id1" in nightly.said
    assert nightly("--ranks", "1", gpus="H100,T4,H100") == 0


def test_other_arguments_reach_the_run_and_the_policy_reaches_the_gate(nightly):
    (nightly.home / "my policy").write_text("strict")
    assert nightly("whiten", "--case", "a b*", "--policy", "my policy", "logits") == 0
    assert nightly.calls("run")[0][-4:] == ["whiten", "--case", "a b*", "logits"]
    assert nightly.option("gate", "--policy") == nightly.option("render", "--policy") is not None
    assert (nightly.latest / "policy.json").read_text() == "strict"


@pytest.mark.parametrize(
    "arguments", [["--out", "x"], ["--policy", "absent"], ["--history="], ["--against-commit=main"]]
)
def test_bad_usage_is_refused_before_the_build(nightly, arguments):
    assert nightly(*arguments) == 2
    assert nightly.log.read_text() == ""


def test_fetched_originals_are_used_unless_others_are_named(nightly):
    def originals(*arguments):
        nightly(*arguments)
        return nightly.option("run", "--originals")

    assert originals() is None
    (nightly.checkout / "originals").mkdir()
    assert originals() == str(nightly.checkout / "originals")
    nightly.environment["ASSAY_ORIGINALS"] = "from a variable"
    assert originals() == "from a variable"
    assert originals("--originals", "from an option") == "from an option"


def test_the_history_is_outside_the_checkout_by_default(nightly):
    del nightly.environment["ASSAY_HISTORY"]
    assert nightly() == 0
    assert (nightly.home / ".local/state/assay/nightly/latest/report.html").exists()


def test_trends_are_bounded_and_end_with_tonight_even_if_the_clock_went_back(nightly, baseline):
    for year in range(3000, 3040):
        shutil.copytree(baseline, baseline.with_name(f"{year}0101-000000"))
    assert nightly() == 0
    runs = [Path(word).parent.name for word in nightly.calls("render")[0][:30]]
    assert runs == [*(f"{year}0101-000000" for year in range(3011, 3040)), nightly.record()["run"]]
    assert nightly.calls("render")[0][30] == "--format"
    assert runs == sorted(set(runs))


@pytest.mark.parametrize("fault", [{"version": 2}, {"run": 2}, {"run": 139}, {"gpus": "broken"}])
def test_a_breakdown_exits_2_and_does_not_pass_off_the_last_run(nightly, baseline, fault):
    before = nightly.files()
    assert nightly(**fault) == 2
    assert not nightly.latest.exists()
    assert nightly("accept") == 2
    assert nightly.files() == before


def test_a_lost_baseline_is_an_error_that_an_accept_repairs(nightly, baseline):
    (baseline / "report.json").unlink()
    assert [nightly(), nightly("accept"), nightly()] == [2, 0, 0]
    assert "without the earlier runs" in nightly.said
    assert (nightly.latest / "report.html").exists()


def test_a_failure_to_render_spoils_a_pass_and_hides_no_regression(nightly, baseline):
    assert [nightly(render=2), nightly(render=2, gate=1)] == [2, 1]


@pytest.mark.parametrize(
    ("number", "command"), [(signal.SIGINT, "run"), (signal.SIGTERM, "render")]
)
def test_an_interrupt_ends_the_program_and_leaves_the_history(nightly, baseline, number, command):
    before = nightly.files()
    process, child = nightly.hang_in(command)
    process.send_signal(number)
    process.communicate(timeout=30)
    assert process.returncode == 128 + number
    assert not Path(f"/proc/{child}").exists()
    assert nightly.files() == before
    assert set(os.listdir(nightly.history)) == {".lock", baseline.parent.name}


def test_a_second_nightly_is_refused_until_the_first_is_gone(nightly, baseline):
    process, child = nightly.hang_in("gate")
    try:
        for arguments in ([], ["accept", baseline.name]):
            assert nightly(*arguments) == 2
            assert "another nightly" in nightly.said
    finally:
        process.kill()
        os.kill(child, signal.SIGKILL)
        process.communicate()
    assert nightly() == 0
    assert len(list(nightly.history.glob("*/*/report.json"))) == 2


@pytest.fixture
def on_ranks(nightly):
    """Runs find the released report with an untimed case on ranks, and the real program judges."""
    (released,) = RELEASED.glob("*/*/report.json")
    report = json.loads(released.read_text())
    untimed = {"id": "whiten/a mesh/float32/cpu/gloox2/tuned", "case": "a mesh"}
    report["checks"].append(report["checks"][2] | untimed)
    (nightly.home / "found").write_text(json.dumps(report))
    nightly.environment |= {"STAND_IN_REPORT": nightly.home / "found", "STAND_IN_PROGRAM": PROGRAM}
    return nightly


def worlds_verified(nightly):
    return [int(words[words.index("--ranks") + 1]) for words in nightly.calls("verify")]


@pytest.mark.parametrize(("gpus", "others"), [(1, [2, 4]), (2, [4]), (4, [2]), (8, [2, 4])])
def test_worlds_of_2_and_4_are_in_the_report_whatever_the_gpus(on_ranks, gpus, others):
    assert on_ranks(gpus=",".join(["H100"] * gpus)) == 0
    assert worlds_verified(on_ranks) == on_ranks.record()["other_worlds"] == others
    assert all("--share-gpu" in words for words in on_ranks.calls("verify"))
    report = json.loads((on_ranks.latest / "report.json").read_text())
    assert [row["ranks"] for row in report["checks"] if row["case"] == "a mesh"] == [gpus, *others]
    assert report["environment"]["ranks"] == gpus
    assert on_ranks("accept") == 0


def test_an_explicit_number_of_ranks_is_the_only_one(on_ranks):
    assert on_ranks("--ranks", "3", gpus="H100") == 0
    assert (on_ranks.option("run", "--ranks"), worlds_verified(on_ranks)) == ("3", [])


def test_other_worlds_get_only_the_untimed_cases_on_ranks_and_no_option_of_timing(on_ranks):
    candidates = ["--candidate", "whiten=a b.py:f", "--candidate=top_p_logits=c.py:g"]
    timing = ["--rounds=8", "--budget", "5", "--processes", "2"]
    on_ranks("whiten", "--case", "*", *timing, "--model", "a b", *candidates, gpus="T4,T4")
    assert on_ranks.calls("verify")[0][2:] == [
        *("--ranks", "4", "--share-gpu", "--device", "auto", "--size", "full"),
        *("whiten", "--model", "a b", "--candidate=whiten=a b.py:f", "--case=a mesh/float32"),
    ]


@pytest.mark.parametrize(("code", "said"), [(1, "planted on 4 ranks"), (2, "ended with 2")])
def test_a_failure_in_another_world_fails_the_night_in_every_file(on_ranks, code, said):
    assert on_ranks(gpus="H100,H100", verify=code) == 1
    for name in ("verdict.json", "summary.md", "report.html"):
        assert said in (on_ranks.latest / name).read_text()
    failures = ElementTree.parse(on_ranks.latest / "junit.xml").findall(".//testcase[failure]")
    assert any(said in ElementTree.tostring(failure, "unicode") for failure in failures)
    report = json.loads((on_ranks.latest / "report.json").read_text())
    jsonschema.validate(report, json.loads((ROOT / "reports/report.schema.json").read_text()))
    assert len(report["measurements"]) == 4
    assert on_ranks("accept") == 2


@pytest.mark.parametrize(("command", "worlds"), [("run", []), ("verify", [2])])
def test_a_deadline_that_passes_in_any_world_ends_the_night(on_ranks, command, worlds):
    on_ranks(gpus="H100", **{command: 3})
    assert worlds_verified(on_ranks) == worlds
    report = json.loads((on_ranks.latest / "report.json").read_text())
    assert report["environment"]["deadline_passed"]
    assert on_ranks("accept") == 2


def test_a_released_history_is_the_baseline_of_a_night_with_more_worlds(on_ranks):
    shutil.copytree(RELEASED, on_ranks.history)
    # Its times on ranks are too noisy for the default policy, even against themselves.
    wide = {"schema": "assay.policy/1", "thresholds": [{"match": "*", "time_percent": 50}]}
    (on_ranks.home / "wide").write_text(json.dumps(wide))
    night = partial(on_ranks, "--policy", "wide", gpus="H100,H100")
    assert night() == 0
    assert on_ranks.record()["baseline"] == "20261229-140312"
    verdict = json.loads((on_ranks.latest / "verdict.json").read_text())
    assert verdict["counts"] == {"unchanged": 4, "new": 4}
    assert [on_ranks("accept"), night("--ranks", "2")] == [0, 1]
    assert "gloox4" in on_ranks.said
    assert [on_ranks("accept", "20261229-140312"), night("--ranks", "2")] == [0, 0]


def test_no_job_of_the_workflow_can_cancel_one_that_waits():
    workflow = yaml.safe_load((ROOT / ".github/workflows/nightly.yml").read_text())
    # Unless told to queue, a concurrency group cancels its pending job when another arrives.
    for scope in (workflow, *workflow["jobs"].values()):
        assert "concurrency" not in scope or scope["concurrency"].get("queue") == "max"
