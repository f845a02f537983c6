"""Real processes: their results merge, and their faults are named."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from assay_records import RECORDS

DISTRIBUTED = [r.utility for r in RECORDS if any(case.worlds for case in r.cases)]
SUMS = {"catalog": "rank_catalog"}


def cases_on(ranks):
    """The fixed described cases take minutes on few cores. Three ranks share least evenly."""
    records = [r for r in RECORDS if r.utility in DISTRIBUTED]
    cases = (case for r in records for case in (*r.cases, *r.workloads("small", "cpu")))
    names = {case.name for case in cases if case.worlds}
    left_out = "described sizes" if ranks == 3 else "described"
    return [f"--case={name}" for name in names if not name.startswith(left_out)]


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_the_whole_catalog_passes_beside_the_live_originals(assay, originals, ranks):
    # Utilities that never use a process group are the same at every world size.
    names = [] if ranks == 1 else [*DISTRIBUTED, *cases_on(ranks)]
    run = assay("verify", *names, f"--ranks={ranks}", "--device=cpu", f"--originals={originals}")
    assert run.code == 0
    failed = run.checks(status="fail")
    assert all(check["contender"].startswith("peer") and check["near_miss"] for check in failed)
    grouped = run.checks(backend="gloo", contender="tuned", status="pass")
    assert {check["ranks"] for check in grouped} == {ranks}
    assert all(check["mesh"] for check in grouped)
    assert run.statuses(contender="original") >= {"pass", "diverges"}


def test_a_training_step_is_checked_and_timed_both_ways(assay, originals):
    options = ["--ranks=2", "--device=cpu", "--rounds=1", f"--originals={originals}"]
    run = assay("run", "ppo_step", *options)
    assert run.code == 0
    for contender in ("tuned", "original"):
        assert run.statuses(contender=contender, device="cpu") == {"pass"}
        (row,) = run.measurements(contender=contender)
        assert row["counters"]["utility_seconds"] > 0


@pytest.fixture(scope="module")
def pids(tmp_path_factory):
    return tmp_path_factory.mktemp("pids")


@pytest.fixture(scope="module")
def troubled(assay, pids):
    options = ["--ranks=2", "--device=cpu", "--timeout=3", "--rounds=2"]
    return assay("run", *options, PID_FOLDER=pids, **SUMS)


@pytest.mark.parametrize(
    ("utility", "reason"),
    [
        ("wrong", "rank 1: result["),
        ("other_bits", "rank 1 got other bits than rank 0"),
        ("killed", "rank 1 crashed in killed/sum"),
        ("hangs", "rank 1 hung for 3 s in hangs/sum"),
        ("stopped", "rank 1 hung"),
        ("skips_the_collective", "rank 1 missed a collective"),
    ],
)
@pytest.mark.alone
def test_a_fault_on_one_rank_fails_the_check_and_names_the_rank(troubled, utility, reason):
    (check,) = troubled.checks(utility=utility)
    assert check["status"] == "fail"
    assert reason in check["reason"]
    assert "--ranks 2" in check["repeat"]
    assert troubled.measurements(utility=utility) == []


@pytest.mark.alone
def test_the_results_before_and_after_a_fault_are_kept(troubled):
    assert troubled.code == 1
    for utility in ("first", "last"):
        (check,) = troubled.checks(utility=utility, status="pass")
        assert (check["ranks"], check["backend"], check["mesh"]) == (2, "gloo", "data=2")
        assert len(troubled.measurements(utility=utility)) == 1


@pytest.mark.alone
def test_memory_is_that_of_the_largest_rank(troubled):
    (row,) = troubled.measurements(utility="heavy")
    assert row["peak_bytes"] >= 16 << 20


@pytest.mark.alone
def test_no_process_is_left_behind(troubled, pids):
    started = [file.name for file in pids.iterdir()]
    assert len(started) > 2
    assert [pid for pid in started if Path("/proc", pid).exists()] == []


def test_two_runs_at_once_do_not_collide(assay):
    def run(_):
        return assay("verify", "first", "--ranks=2", "--device=cpu", **SUMS)

    with ThreadPoolExecutor(2) as pool:
        assert [finished.statuses() for finished in pool.map(run, range(2))] == [{"pass"}] * 2


def test_nothing_listens_beyond_loopback(assay, tmp_path):
    # A cluster's profile names its network for jobs on several machines, which this is not.
    settings = {"catalog": "listening_catalog", "GLOO_SOCKET_IFNAME": "cluster0"}
    run = assay("verify", "--ranks=2", "--device=cpu", LISTENERS=tmp_path / "found", **settings)
    assert run.statuses() == {"pass"}
    found = {tuple(listener) for listener in json.loads((tmp_path / "found").read_text())}
    assert found == {("assay", "127.0.0.1"), ("assay-worker", "127.0.0.1")}


def test_a_rank_that_ends_before_it_reports_is_not_waited_for(assay, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os\nif os.getenv('RANK') == '1':\n    os._exit(7)\n"
    )
    path = os.pathsep.join([str(tmp_path), assay.environment()["PYTHONPATH"]])
    run = assay("verify", "first", "--ranks=2", "--device=cpu", PYTHONPATH=path, **SUMS)
    assert run.code == 1
    assert "could not start: exit code 7" in run.checks(status="fail")[0]["reason"]


def policy_after_asking_for_batch():
    """It changes the calling thread, unless the user chose a policy or the system refuses."""
    if os.sched_getscheduler(0) == os.SCHED_OTHER:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    return os.sched_getscheduler(0)


@pytest.mark.parametrize("fits", [True, False])
def test_a_cpu_rank_keeps_to_its_own_cores_if_its_threads_fit(assay, tmp_path, fits):
    cores = os.sched_getaffinity(0)
    half = len(cores) // 2
    threads = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], 1 if fits else half + 1)
    settings = SUMS | threads | {"MKL_DYNAMIC": "false", "SEAT_FOLDER": tmp_path}
    assert assay("verify", "first", "--ranks=2", "--device=cpu", **settings).code == 0
    with ThreadPoolExecutor(1) as pool:
        policy = pool.submit(policy_after_asking_for_batch).result()

    shares = []
    for rank in range(2):
        seats = json.loads((tmp_path / str(rank)).read_text())
        assert len(seats) > 1  # Gloo's threads too.
        assert seats == [[policy, seats[0][1]]] * len(seats)
        shares.append(set(seats[0][1]))
    if fits and half:
        assert [len(share & cores) for share in shares] == [half, half]
        assert not shares[0] & shares[1]
    else:
        assert shares == [cores, cores]


def under_two_agents(assay, out, *names):
    """Two torchrun agents on loopback, as on two machines, with a rank each."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}", "--no-python"]
    command = [
        assay.program,
        "verify",
        *names,
        "--device=cpu",
        "--out",
        out,
        "--catalog=rank_catalog",
    ]
    agents = [
        subprocess.Popen([*torchrun, f"--node-rank={node}", *command], env=assay.environment())
        for node in range(2)
    ]
    try:
        return [agent.wait(300) for agent in agents], assay.read_report(out)["checks"]
    finally:
        for agent in agents:
            agent.terminate()


def test_it_runs_under_the_users_own_torchrun(assay, tmp_path):
    codes, checks = under_two_agents(assay, tmp_path / "report.json", "first", "last")
    assert codes == [0, 0]
    assert [(check["status"], check["ranks"]) for check in checks] == [("pass", 2)] * 2


def test_a_rank_lost_under_the_users_torchrun_leaves_a_whole_report(assay, tmp_path):
    codes, checks = under_two_agents(assay, tmp_path / "report.json", "first", "killed", "last")
    assert codes[0] != 0
    assert [check["status"] for check in checks] == ["pass", "fail", "skipped"]
    assert "rank 1 crashed" in checks[1]["reason"]
