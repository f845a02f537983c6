"""With --processes, a workload is checked and timed in each of several new processes."""

import pytest


@pytest.fixture(scope="module")
def pids(tmp_path_factory):
    return tmp_path_factory.mktemp("pids")


@pytest.fixture(scope="module")
def pooled(assay, pids):
    options = ["--device=cpu", "--processes=3", "--rounds=5", "--no-shrink"]
    return assay("run", *options, catalog="process_catalog", PID_FOLDER=pids)


def test_a_row_has_the_rounds_of_every_process(pooled):
    (row,) = pooled.measurements()
    assert row["utility"] == "right"
    assert row["process"] == [0, 0, 1, 1, 2]
    assert len(row["seconds"]) == 5


def test_only_what_was_timed_runs_again(pooled, pids):
    assert {folder.name: len(list(folder.iterdir())) for folder in pids.glob("[!_]*")} == {
        "right": 3,
        "untimed": 1,
        "wrong_at_first": 1,
        "wrong_later": 2,
        "crashes_later": 2,
        "gone_later": 1,
    }
    assert pooled.statuses(utility="untimed") == pooled.statuses(utility="right") == {"pass"}


@pytest.mark.parametrize(
    "utility", ["wrong_at_first", "wrong_later", "crashes_later", "gone_later"]
)
def test_a_failure_in_any_process_fails_the_row(pooled, utility):
    assert pooled.code == 1
    (check,) = pooled.checks(utility=utility)
    assert check["status"] == "fail"
    assert check["reason"].endswith("(in a later process)") == utility.endswith("later")
    assert "--processes 3" in check["repeat"]


def test_ranks_are_started_again_while_there_are_rounds_to_share(assay):
    options = ["--device=cpu", "--ranks=2", "--processes=3", "--rounds=2"]
    run = assay("run", "first", *options, catalog="rank_catalog")
    assert run.code == 0
    assert [(row["ranks"], row["process"]) for row in run.measurements()] == [(2, [0, 1])]


def test_a_candidate_keeps_its_anchor_in_every_process(assay, candidates):
    utility = "entropy_from_logits"
    options = ["--device=cpu", "--case=16x151936", "--processes=2", "--rounds=4"]
    options += candidates(utility, "candidates/kernels.py", ["heap_scratch"])
    run = assay("run", utility, *options)
    assert run.code == 0
    assert run.err.count("timing it") == 1
    (row,) = run.measurements(contender="candidate:kernels.py:heap_scratch")
    assert row["process"] == [0, 0, 1, 1]
    assert len(row["anchor_seconds"]) == len(row["floor_rounds"]) == 4


@pytest.mark.parametrize("processes", [1, 3])
def test_a_candidate_far_below_the_floor_fails_however_its_rounds_are_shared(
    assay, candidates, processes
):
    options = ["--device=cpu", f"--processes={processes}", "--rounds=3"]
    options += candidates("double", "floor_catalog.py", ["double"])
    run = assay("run", *options, catalog="floor_catalog")
    assert run.code == 1
    (failure,) = run.checks(status="fail")
    assert failure["contender"] == "candidate:floor_catalog.py:double"
    assert "skipped work" in failure["reason"]
    assert not run.measurements(contender=failure["contender"])


def test_a_process_that_cannot_start_loses_nothing_of_the_first(assay, tmp_path):
    options = ["gone_later", "--device=cpu", "--processes=2", "--rounds=2"]
    run = assay("run", *options, catalog="process_catalog", PID_FOLDER=tmp_path)
    assert run.code == 1
    assert [row["utility"] for row in run.measurements()] == ["gone_later"]
    (failure,) = run.checks(status="fail")
    assert failure["case"] == "start again"
    assert "gone_later" in failure["reason"]


def test_the_users_own_torchrun_is_refused(assay):
    run = assay("run", "--processes=2", RANK=1, WORLD_SIZE=2, TORCHELASTIC_RUN_ID="none")
    assert run.code == 2
    assert "use --ranks" in run.err
