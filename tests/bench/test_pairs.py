"""A paired run times this build in turns with another, and its report is its own baseline."""

import json
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import jsonschema
import pytest
import torch

pytestmark = pytest.mark.alone
ROOT = Path(__file__).parents[2]
SITE = ROOT / "build/site"
FIXTURES = Path(__file__).parent / "fixtures"
# So wide that a busy machine cannot move a sleep across it.
WIDE = {"schema": "assay.policy/1", "thresholds": [{"match": "*", "time_percent": 50}]}


def keep(folder):
    command = [sys.executable, SITE / "assay_builds.py", "--keep", folder, "--commit=abc123"]
    subprocess.run(command, check=True)
    return folder


def append(file, text):
    file.write_text(f"{file.read_text()}\n{text}\n")


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    folder = keep(tmp_path_factory.mktemp("old") / "an old site")
    append(folder / "torch_assay/__init__.py", "IS_OLD = True")
    return folder


@pytest.fixture(scope="module")
def judged(assay, tmp_path_factory):
    """Runs and gates. The result has the verdict, and its findings by utility."""

    def judged(*arguments, **variables):
        folder = tmp_path_factory.mktemp("paired")
        policy, verdict = folder / "policy.json", folder / "verdict.json"
        policy.write_text(json.dumps(WIDE))
        run = assay("run", *arguments, "--device=cpu", "--policy", policy, **variables)
        run.file = folder / "report.json"
        run.file.write_text(json.dumps(run.report))
        run.gate = assay("gate", run.file, "--policy", policy, "--out", verdict)
        run.verdict = json.loads(verdict.read_text())
        schema = json.loads((ROOT / "reports/verdict.schema.json").read_text())
        jsonschema.validate(run.verdict, schema)
        run.verdicts = {row["utility"]: row["verdict"] for row in run.verdict["rows"]}
        run.findings = {(f["id"].split("/")[0], f["topic"]): f for f in run.verdict["findings"]}
        return run

    return judged


@pytest.fixture(scope="module")
def pids(tmp_path_factory):
    return tmp_path_factory.mktemp("pids")


@pytest.fixture(scope="module")
def paired(judged, old, pids):
    options = ["--against", old, "--ranks=2", "--rounds=2"]
    return judged(*options, catalog="paired_catalog", PID_FOLDER=pids)


@pytest.mark.parametrize(
    ("utility", "verdict", "topics"),
    [
        ("same", "unchanged", []),
        ("evicted", "unchanged", []),
        ("slower", "regressed", ["time"]),
        ("faster", "improved", []),
        ("slow_now_and_then", "regressed", ["time"]),
        ("one_rank_slower", "regressed", ["time"]),
        ("copies", "regressed", ["count"]),
        ("reads", "regressed", ["count"]),
        ("communicates", "regressed", ["count"]),
        ("added", "new", []),
        ("crashes", "regressed", ["check"]),
        ("crashed", "inconclusive", ["time"]),
    ],
)
def test_each_row_gets_its_verdict_with_no_baseline_file(paired, utility, verdict, topics):
    assert paired.verdicts[utility] == verdict
    assert [topic for name, topic in paired.findings if name == utility] == topics


def test_a_new_row_that_cannot_run_here_is_not_missing(paired):
    assert paired.statuses(utility="added_for_more_ranks") == {"skipped"}
    assert "added_for_more_ranks" not in paired.verdicts


def test_a_finding_says_what_the_run_could_see_and_how_to_repeat_it(paired, old):
    finding = paired.findings["slower", "time"]
    assert "could have seen a change of" in finding["reason"]
    assert finding["repeat"].endswith(f"--against '{old}'")
    assert "collectives went from 0 to 1" in paired.findings["communicates", "count"]["reason"]


def test_a_crash_in_a_pair_fails_its_own_side(paired):
    (ours,) = paired.checks(status="fail")
    assert (ours["utility"], ours["kind"], ours["subject"]) == ("crashes", "crash", "Aborted")
    assert any("the baseline failed crashed/" in note for note in paired.verdict["notes"])


def test_the_report_has_both_sides_and_names_their_builds(paired):
    (row,) = paired.measurements(utility="slower")
    assert len(row["pairs"]) in (3, 6, 12, 24)
    assert all(pair["calls"] >= 16 for pair in row["pairs"])
    assert all(pair["seconds"] > 0.03 and pair["baseline_seconds"] > 0.01 for pair in row["pairs"])
    ours, theirs = paired.report["environment"], paired.report["baseline"]["environment"]
    assert (theirs["commit"], ours["method"]) == ("abc123", 2)
    assert theirs["build"] != ours["build"]


def test_fresh_processes_take_turns_in_random_order_while_the_other_is_stopped(paired, pids):
    calls, turns = defaultdict(int), []
    for pid, side, states in map(str.split, (pids / "log").read_text().splitlines()):
        calls[pid] += 1
        if calls[pid] > 1:  # The first calls, which are not timed, overlap.
            turns.append(side)
            assert set(states) == {"T"}
    (row,) = paired.measurements(utility="watching")
    assert len(calls) == 2 * len(row["pairs"])
    orders = set(zip(turns[::2], turns[1::2], strict=True))
    assert orders == {("old", "new"), ("new", "old")}


@pytest.mark.skipif(torch.cuda.is_available(), reason="a machine with a GPU forks no workers")
def test_all_pairs_share_the_place_of_torch_but_not_that_of_the_library(paired, pids):
    places = defaultdict(set)
    for name, place in map(str.split, (pids / "places").read_text().splitlines()):
        places[name].add(place)
    assert len(places["libtorch_cpu.so"]) == 1
    starts = [int(place.partition("-")[0], 16) for place in places["libassay_core.so"]]
    assert max(starts) - min(starts) > 32 << 20


def test_every_format_shows_the_pairs(assay, paired, tmp_path):
    assert "against the baseline" in paired.out
    commit = paired.report["baseline"]["environment"].get("user_commit")
    baseline = f'name="baseline" value="{commit or "the other side"}'
    for form, words in [("markdown", " pairs)"), ("html", '"pairs":[['), ("junit", baseline)]:
        assert assay("render", paired.file, "--format", form, "--out", tmp_path / form).code == 0
        assert words in (tmp_path / form).read_text()


def test_an_unpaired_run_also_counts_a_cost_that_one_call_in_fifteen_pays(assay):
    run = assay("run", "slow_now_and_then", "--budget=0", catalog="paired_catalog")
    (row,) = run.measurements()
    assert sum(row["seconds"]) / len(row["seconds"]) > 0.02


def test_two_versions_of_a_candidate_are_paired(judged):
    file = FIXTURES / "paired_catalog.py"
    versions = [f"--candidate=same={file}:slow_double", f"--against-candidate=same={file}:double"]
    run = judged("same", *versions, "--rounds=2", catalog="paired_catalog")
    (finding,) = run.verdict["findings"]
    assert (run.gate.code, finding["topic"]) == (1, "time")
    assert finding["id"].endswith("candidate:paired_catalog.py:slow_double")
    assert "--against-candidate" in finding["repeat"]


def test_the_old_side_runs_the_old_library_and_its_own_workloads_are_missed(judged, tmp_path):
    old = keep(tmp_path / "site")
    append(old / "torch_assay/__init__.py", "def whiten(*args, **kwargs): raise KeyError")
    gone = """
import dataclasses
_at = [record.utility for record in RECORDS].index("whiten")
_first = RECORDS[_at].workloads("small", "cpu")[0]
_gone = [dataclasses.replace(_first, name="64x2048 gone")]
RECORDS[_at] = dataclasses.replace(RECORDS[_at], workloads=lambda *_: _gone)"""
    append(old / "assay_records/__init__.py", gone)
    run = judged("whiten", "--case=64x2048*", "--against", old, "--rounds=1")
    assert {row["status"] for row in run.report["baseline"]["checks"]} == {"fail"}
    assert run.verdict["counts"] == {"new": 2, "missing": 1}
    assert run.findings["whiten", "missing"]["id"] == "whiten/64x2048 gone/float32/cpu/tuned"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--against", FIXTURES], "has no built torch_assay"),
        (["--against-commit", "no such revision"], "has no commit"),
        (["--against", SITE, "--against-commit", "HEAD"], "excludes"),
        (["--against-candidate", "whiten=torch:sum"], "needs a --candidate"),
    ],
)
def test_what_cannot_be_run_against_is_refused_at_once(assay, options, cause):
    run = assay("run", "whiten", *options)
    assert (run.code, run.report) == (2, None)
    assert cause in run.err


def test_a_build_for_another_torch_is_refused(assay, tmp_path):
    (keep(tmp_path / "site") / "torch_assay/torch_version.txt").write_text("2.0.0")
    run = assay("run", "whiten", "--against", tmp_path / "site")
    assert run.code == 2
    assert "was built for Torch 2.0.0" in run.err


def test_a_commit_is_built_once_from_its_own_files(old, tmp_path, monkeypatch):
    """The repository's one target copies a real build, which would take minutes to make."""
    repository, script = tmp_path / "repository", tmp_path / "a/b/assay_builds.py"
    repository.mkdir(), script.parent.mkdir(parents=True)
    shutil.copy(SITE / "assay_builds.py", script)
    shutil.copy(ROOT / "CMakePresets.json", repository)
    (repository / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.25)\nproject(p NONE)\nadd_custom_target(assay_python "
        f'COMMAND cp -r "{old}" site COMMAND mktemp "{tmp_path}/built.XXX")\n'
    )
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "A commit"]):
        subprocess.run(["git", *command], cwd=repository, check=True, capture_output=True)
    (repository / "CMakeLists.txt").write_text("not committed")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for _ in range(2):
        command = [sys.executable, script, "--commit=HEAD", "--answer", tmp_path / "answer"]
        subprocess.run(command, cwd=repository, check=True)
    built = Path((tmp_path / "answer").read_text())
    assert len(list(tmp_path.glob("built.*"))) == 1
    assert built.name.startswith((built / "torch_assay/commit.txt").read_text().strip())
