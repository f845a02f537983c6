"""The logic of a bundle's qualify, against stand-ins for Torch and for every program."""

import importlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tarfile
import time
import venv
import zipfile
from itertools import combinations
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FIXTURES = Path(__file__).parent / "fixtures"
TOOLS = ["cmake", "ninja", "cc", "c++", "nvcc", "compute-sanitizer"]
PACKAGES = "numpy safetensors transformers accelerate peft six hypothesis triton"


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return lambda module: importlib.import_module(f"assay_offline.{module}")


class Qualify:
    """`how` goes to the stand-in tools: {"verify": "fail"} makes `assay verify` fail."""

    def __init__(self, home, manifest):
        self.home, self.bundle, self.out = home, home / "a bundle", home / "the results"
        self.work, self.log, self.bin = home / ".cache/assay/qualify", home / "calls", home / "bin"
        scripts = self.bundle / "source/scripts"
        shutil.copytree(ROOT / "scripts/assay_offline", scripts / "assay_offline")
        shutil.copy(ROOT / "scripts/qualify.py", scripts)
        shutil.copy(scripts / "assay_offline/qualify", self.bundle)
        for file in ("source/a.cpp", "source/b.cpp", "originals/o.py", "wheels/peers/p.whl"):
            (self.bundle / file).parent.mkdir(parents=True, exist_ok=True)
            (self.bundle / file).write_text("")
        with zipfile.ZipFile(self.bundle / "wheels/peers/p.whl", "w") as wheel:
            wheel.writestr("a_peer.py", "")
        manifest.write(self.bundle, "abc123", {})

        venv.create(home / "env", symlinks=True)
        (self.site,) = home.glob("env/lib/*/site-packages")
        for name in PACKAGES.split():
            (self.site / f"{name}.py").touch()
        shutil.copy(FIXTURES / "stand_in_torch.py", self.site / "torch.py")
        shutil.copy(FIXTURES / "stand_in_tools.py", self.site / "pytest.py")
        self.tool = home / "tool"
        self.tool.write_text(f"#!{home}/env/bin/python -S\n{(self.site / 'pytest.py').read_text()}")
        self.tool.chmod(0o755)
        self.bin.mkdir()
        for name in TOOLS:
            (self.bin / name).symlink_to(self.tool)
        for name in ("bash", "dirname", "env", "readlink"):
            (self.bin / name).symlink_to(shutil.which(name))

    def start(self, *arguments, how=None, gpus="L4", command=None, **variables):
        self.log.write_text("")
        environment = {
            "PATH": str(self.bin),
            "LD_LIBRARY_PATH": os.getenv("LD_LIBRARY_PATH", ""),
            "HOME": self.home,
            "TMPDIR": self.home,
            "CUDA_HOME": self.home,
            "ASSAY_PYTHON": self.home / "env/bin/python",
            "STAND_IN": json.dumps(how or {}),
            "STAND_IN_GPUS": gpus,
            "STAND_IN_LOG": self.log,
        }
        return subprocess.Popen(
            command or [self.bundle / "qualify", "--out", self.out, *arguments],
            env=environment | variables,
            cwd=self.home,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            # A shell ignores this in a background job, and qualify would inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def finish(self, process):
        self.said, self.errors = process.communicate(timeout=50)
        print(self.errors, self.said)
        return process.returncode

    def __call__(self, *arguments, **keywords):
        return self.finish(self.start(*arguments, **keywords))

    def hang_in(self, word, *arguments):
        """Returns qualify, and the process id of the command that it waits for."""
        process = self.start(*arguments, how={word: "hang"})
        while not (calls := self.calls(word)):
            assert process.poll() is None
            time.sleep(0.01)
        return process, calls[0]["pid"]

    def calls(self, word):
        calls = map(json.loads, self.log.read_text().split("\n")[:-1])
        return [call for call in calls if word in (call["name"], *call["words"][:1])]

    def archive(self):
        (path,) = self.out.iterdir()
        assert re.fullmatch(r"[\w.-]+", path.name)
        with tarfile.open(path) as tar:
            return {m.name.partition("/")[2]: tar.extractfile(m).read().decode() for m in tar}

    def states(self):
        lines = re.findall(
            r"(?m)^(\d[\d.]*) .{27,29}?(passed|FAILED|cut|skipped|not run)", self.said
        )
        return dict(lines)


@pytest.fixture
def qualify(tmp_path, offline):
    return Qualify(tmp_path, offline("manifest"))


def has_ended(pid):
    for _ in range(1000):
        try:
            if ") Z " in Path(f"/proc/{pid}/stat").read_text():
                return True
        except OSError:
            return True
        time.sleep(0.01)
    return False


def test_all_steps_run_in_order_and_leave_one_archive(qualify, offline):
    assert qualify(ASSAY_PROGRAM="another") == 0
    assert qualify.states() == {part.number: "passed" for part in offline("steps").PARTS}
    files = qualify.archive()
    summary = files["summary.txt"]
    assert summary in qualify.said
    assert summary.startswith("PASSED on 1 x L4\nassay abc123,")
    assert len(summary.splitlines()) <= 24
    assert "8-8x original, 2-2x best peer, failures in b" in summary
    reports = [json.loads(text) for name, text in files.items() if re.match("reports.*json", name)]
    assert [report["environment"]["commit"] for report in reports] == ["abc123"] * 14
    assert "logs/4.5-racecheck-b_device_test.log" in files

    verify, timed, *_ = qualify.calls("assay")
    assert {"verify", "--device=cuda"} <= set(verify["words"])
    assert verify["environment"].get("ASSAY_PROGRAM") != "another"
    assert (qualify.work / "source" / verify["environment"]["ASSAY_ORIGINALS"] / "o.py").exists()
    assert Path(timed["environment"]["PYTHONPATH"], "a_peer.py").exists()
    assert "-DCMAKE_CUDA_ARCHITECTURES=89-real" in qualify.calls("cmake")[0]["words"]
    assert not offline("manifest").read(qualify.bundle)[1]


@pytest.mark.parametrize(("steps", "targets"), [("1", ["assay"]), ("4.2", ["device_tests"])])
def test_only_what_the_steps_need_is_built(qualify, steps, targets):
    assert qualify("--steps", steps) == 0
    assert [call["words"][-1] for call in qualify.calls("ninja")] == targets
    assert f"(only --steps {steps})" in qualify.said


def test_a_gpu_is_shared_only_when_there_are_too_few(qualify):
    assert qualify("--steps", "3.1", "3.3", gpus="L4,L4") == 0
    two, four = (call["words"] for call in qualify.calls("assay"))
    assert "--ranks=2" in two and "--share-gpu" not in two
    assert {"--ranks=4", "--share-gpu"} <= set(four)
    assert qualify.said.count("x original") == 1  # Times on a shared GPU mean nothing.


def test_everything_that_is_missing_is_said_at_once(qualify):
    for name in ("ninja", "nvcc", "compute-sanitizer"):
        (qualify.bin / name).unlink()
    for name in ("peft", "six", "pytest", "triton"):
        (qualify.site / f"{name}.py").unlink()
    how = {"cmake --version": "3.22.1", "c++": "error"}
    assert qualify(how=how, STAND_IN_TORCH="2.9.1") == 2
    summary = qualify.archive()["summary.txt"]
    assert summary.count("Missing: ") == 8
    for advice in ("pip install peft six", "pip install pytest", "it is broken", "this is 2.9.1"):
        assert advice in summary
    assert "Without triton, the bundled peers cannot run" in summary
    assert not qualify.calls("cmake")


def test_what_only_other_steps_need_may_be_missing(qualify):
    (qualify.bin / "compute-sanitizer").unlink()
    (qualify.site / "pytest.py").unlink()
    assert qualify("--steps", "1") == 0


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"gpus": "broken"}, "a Torch that starts: RuntimeError: the driver is broken"),
        ({"how": {"nvcc --version": "12.4"}}, "nvcc for CUDA 13.0"),
        ({"how": {"nvcc": "error"}}, "an nvcc that suits this GPU"),
    ],
)
def test_tools_that_do_not_fit_are_missing(qualify, keywords, message):
    assert qualify(**keywords) == 2
    assert f"Missing: {message}" in qualify.said


def test_without_a_gpu_only_asking_for_the_cpu_can_pass(qualify):
    assert qualify("--steps=1", gpus="") == 3
    assert "NOT FINISHED on the CPU" in qualify.said
    assert qualify("--steps=1", "--device=cuda", gpus="") == 2
    (qualify.bin / "nvidia-smi").symlink_to(qualify.tool)
    assert qualify("--steps=1", gpus="") == 2
    assert "Missing: a GPU that Torch finds" in qualify.said


def test_a_run_on_the_cpu_says_so_and_skips_what_needs_a_gpu(qualify):
    assert qualify("--steps=1,4", "--device=cpu") == 0
    assert "PASSED on the CPU, which says nothing about a GPU" in qualify.said
    assert list(qualify.states().values()) == ["passed"] + ["skipped"] * 5
    assert qualify("--steps=4.2", "--device=cpu") == 3


@pytest.mark.parametrize(
    ("step", "how", "message"),
    [
        ("1", {"verify": "fail"}, "1: u/tuned: off by one"),
        ("1", {"verify": "crash"}, "no report; ended by signal 9"),
        ("1", {"verify": "no kernels"}, "the build has no CUDA kernels"),
        ("4.1", {"b_device_test": "fail"}, "4.1: S.t: wrong"),
        ("4.1", {"a_device_test": "crash"}, "a_device_test: ended by signal 9"),
        ("4.2", {"--tool=memcheck": "finding"}, "a_device_test: exit code 1"),
        ("4.3", {"pytest": "error"}, "graph-capture: exit code 1"),
    ],
)
def test_a_failure_is_named_and_later_parts_still_run(qualify, step, how, message):
    assert qualify("--steps", step, "4.5", how=how) == 1
    assert qualify.states() == {step: "FAILED", "4.5": "passed"}
    assert message in qualify.archive()["summary.txt"]


@pytest.mark.parametrize(
    ("step", "how"),
    [("2.1", {"run": "skipped"}), ("3.1", {"run": "ungrouped"}), ("4.3", {"pytest": "skipped"})],
)
def test_on_a_gpu_a_part_that_checked_nothing_is_no_pass(qualify, step, how):
    assert qualify("--steps", "1", step, how=how) == 3
    assert qualify.states() == {"1": "passed", step: "skipped"}


def test_a_failed_build_leaves_its_log_and_what_does_not_need_it_runs(qualify):
    assert qualify("--steps=4.1,4.3", how={"device_tests": "error"}) == 2
    assert qualify.states() == {"4.1": "not run", "4.3": "passed"}
    assert "a.cpp:1: error: it is broken" in qualify.said
    assert "it is broken" in qualify.archive()["logs/build-device_tests.log"]


def test_a_cut_part_keeps_its_report_and_the_summary_says_how_to_go_on(qualify):
    how = {"entropy_from_logits": "late"}
    assert qualify("--steps=2.1-2.3,4.1", "--minutes=2", how=how) == 3
    assert qualify.states() == {"2.1": "passed", "2.2": "cut", "2.3": "passed", "4.1": "passed"}
    assert "reports/2.2-entropy_from_logits.json" in qualify.archive()
    assert qualify.calls("assay")[-1]["words"][-1] in ("--deadline=39", "--deadline=40")

    (first,) = qualify.out.iterdir()
    before = first.read_bytes()
    assert qualify(command=shlex.split(qualify.said.split("To go on:\n")[1].splitlines()[0])) == 0
    assert list(qualify.states()) == ["2.2"]
    assert 40 < int(qualify.calls("assay")[-1]["words"][-1].removeprefix("--deadline=")) < 120
    assert first.read_bytes() == before
    assert len(list(qualify.out.iterdir())) == 2


def test_a_part_that_hangs_leaves_time_for_the_next(qualify):
    assert qualify("--steps=3.1,4.1", "--minutes=0.3", how={"--ranks=2": "hang"}) == 3
    assert qualify.states() == {"3.1": "cut", "4.1": "passed"}


def test_results_are_kept_out_of_the_work_folder(qualify):
    assert qualify("--work", qualify.out) == 2
    assert "for the build alone" in qualify.errors and not qualify.out.exists()


@pytest.mark.parametrize(("word", "interrupts"), [("verify", 0), ("ninja", 1)])
def test_a_program_that_ignores_the_deadline_is_killed(qualify, word, interrupts):
    for minutes in (0.04, 0.15, 0.6):  # A busy machine needs longer to get that far.
        shutil.rmtree(qualify.out, ignore_errors=True)
        assert qualify("--steps=1", f"--minutes={minutes}", how={word: "deaf"}) == 3
        if qualify.calls(word) and len(qualify.calls("SIGINT")) >= interrupts:
            break
    # assay keeps its own deadline, and an interrupt would cost it its report.
    assert len(qualify.calls("SIGINT")) == interrupts
    assert has_ended(qualify.calls(word)[0]["pid"])
    assert "Steps 1 remain" in qualify.archive()["summary.txt"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_the_work_and_what_was_done_is_kept(qualify, number):
    process, pid = qualify.hang_in("run", "--steps=1-2")
    process.send_signal(number)
    assert qualify.finish(process) == (-number if number == signal.SIGKILL else 128 + number)
    assert has_ended(pid)
    files = qualify.archive()
    assert "reports/1-the-whole-catalog.json" in files
    assert files["summary.txt"].startswith("NOT FINISHED")
    assert "Steps 2 remain" in files["summary.txt"]


def test_a_long_log_keeps_its_ends(qualify):
    assert qualify("--steps=1", how={"verify": "chatty"}) == 0
    log = qualify.archive()["logs/1-the-whole-catalog.log"]
    assert len(log) < 1 << 19 and "the start" in log and log.endswith("the end\n")


def test_a_build_lasts_until_the_tools_change(qualify):
    assert qualify("--steps=1") == 0
    source = qualify.work / "source"
    (source / "build/object").touch()
    os.utime(source / "a.cpp", (1, 1))
    qualify.bundle = qualify.bundle.rename(qualify.home / "moved")
    (qualify.bundle / "source/b.cpp").rename(qualify.bundle / "source/c.cpp")
    assert qualify("--steps=1") == 0
    assert sorted(path.name for path in source.glob("*.cpp")) == ["a.cpp", "c.cpp"]
    assert (source / "build/object").exists() and (source / "a.cpp").stat().st_mtime == 1
    assert "assay abc123-dirty," in qualify.said

    assert qualify("--steps=1", how={"c++ --version": "14.1"}) == 0
    assert not (source / "build/object").exists()


def test_a_work_folder_that_is_not_free_is_left_alone(qualify):
    assert qualify("--work", qualify.bin) == 2
    assert "holds other files" in qualify.said and not (qualify.bin / "source").exists()
    process, _ = qualify.hang_in("verify")
    assert qualify("--steps=1") == 2
    assert "another qualify is using" in qualify.said
    process.terminate()
    qualify.finish(process)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--steps=5"], "but got '5'"),
        (["--steps=3-1"], "but got '3-1'"),
        (["--steps="], "but got ''"),
        (["--minutes=nan"], "--minutes needs over 0"),
        (["--out="], "it is empty"),
        (["--out=calls"], "File exists"),
        (["--work=a bundle/source/w"], "--work cannot be inside"),
    ],
)
def test_bad_usage_writes_nothing(qualify, arguments, message):
    assert qualify(*arguments) == 2
    assert message in qualify.errors
    assert not qualify.out.exists()


def test_steps_are_spelled_as_they_are_read(offline):
    steps = offline("steps")
    assert [part.number for part in steps.select("4.4-, 1")] == ["1", "4.4", "4.5"]
    assert steps.spell(steps.select("2.4-")) == "2.4-4"
    for start, end in combinations(range(len(steps.PARTS) + 1), 2):
        for parts in (steps.PARTS[start:end], steps.PARTS[:start] + steps.PARTS[end:]):
            assert not parts or steps.select(steps.spell(parts)) == parts


def test_an_interrupted_pytest_passes_only_the_tests_that_ended(offline, tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import pytest\n"
        "def test_passes(): pass\n"
        "def test_skips(): pytest.skip()\n"
        "def test_is_cut(): raise KeyboardInterrupt\n"
    )
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "--junitxml=out.xml"]
    code = subprocess.run(command, cwd=tmp_path, env=environment).returncode
    ending = offline("processes").Ending(code, stopped=True)
    result = offline("results").of_tests([(tmp_path / "out.xml", ending)])
    assert (result.state, result.passed, result.skipped) == ("cut", 1, 1)


def test_the_steps_time_every_utility_of_the_catalog_that_has_a_workload(offline):
    from assay_records import RECORDS
    from assay_worker import selection

    parts = [part for part in offline("steps").PARTS if part.step in "23"]
    names = [word for part in parts for word in part.arguments[1:] if not word.startswith("--")]
    timed = {r.utility for r in RECORDS if r.family != "examples" and r.workloads("full", "cpu")}
    assert timed <= {record.utility for record in selection.records(names)}
