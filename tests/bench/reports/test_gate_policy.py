"""Thresholds, demands, coverage and waivers."""

from datetime import UTC, datetime, timedelta

import pytest

TIMES = {"whiten": 1.0, "entropy": 2.0}
RELEASED = ["kai_zhang_clip_grad", "get_global_statistics", "WeightLoader"]


def waiver(days=1, **changes):
    expires = (datetime.now(UTC) + timedelta(days)).date().isoformat()
    return {"match": "whit*", "reason": "a safer sum", "expires": expires} | changes


def test_the_shipped_default_is_what_no_policy_gives(gate, make, shipped):
    times = {f"kernel{i}": 1 + i / 200 for i in range(40)}
    new, old = make.timed(times), make.timed(dict.fromkeys(times, 1))
    for i in range(40):
        new["measurements"][i]["peak_bytes"] = (10 << 20) + (i << 16)
        old["measurements"][i]["peak_bytes"] = 10 << 20
        new["checks"][i] |= {"max_error": i / 40, "bound_used": i / 40}
        old["checks"][i] |= {"max_error": i % 2 * 0.35, "bound_used": i % 2 * 0.35}
    plain = gate(new, old)
    assert {topic for topic, _ in plain.findings} == {"time", "memory", "error"}
    assert gate(new, old, shipped("default.policy.json")).verdict == plain.verdict


def test_a_later_threshold_overrides_an_earlier_one(gate, make):
    rules = [{"match": "*", "time_percent": 50}, {"match": "ent*/tuned", "time_percent": 2}]
    new = make.timed({"whiten": 1.3, "entropy": 2.1})
    judged = gate(new, make.timed(TIMES), make.policy(thresholds=rules))
    assert judged.rows == {"whiten/tuned": "unchanged", "entropy/tuned": "regressed"}


def test_a_threshold_that_matches_nothing_is_noted(gate, make):
    policy = make.policy(thresholds=[{"match": "whitten", "time_percent": 2}])
    assert "'whitten' match no row" in gate(make.timed(TIMES), make.timed(TIMES), policy).out


@pytest.mark.parametrize(
    ("demand", "code"),
    [
        ({"speedup_over_original": 3.5}, 0),
        ({"speedup_over_original": 4.5}, 1),
        ({"max_floor_ratio": 2.1}, 0),
        ({"max_floor_ratio": 2}, 3),
        ({"max_floor_ratio": 1.9}, 1),
        ({"max_floor_ratio": 9, "match": "whitten"}, 3),
        ({"max_floor_ratio": 9, "contender": "candidate*"}, 3),
    ],
)
def test_demands_hold_whatever_the_baseline_did(gate, make, demand, code):
    policy = make.policy(demands=[{"match": "whiten"} | demand])
    assert gate(make.timed(TIMES), make.timed(TIMES), policy).code == code


@pytest.mark.parametrize(
    ("demand", "code"),
    [
        ({"speedup_over_original": 3.5}, 0),
        ({"speedup_over_original": 4.5}, 1),
        ({"max_floor_ratio": 2.2}, 0),
        ({"max_floor_ratio": 1.8}, 1),
    ],
)
def test_demands_are_judged_on_rounds_that_do_not_pair_up(gate, make, demand, code):
    report = make.timed({"whiten": 1})
    tuned, original = report["measurements"]
    original["seconds"] *= 2
    tuned["floor_rounds"] = [4.9e-4, 5e-4, 5.1e-4] * 3
    assert gate(report, report, make.policy(demands=[{"match": "whiten"} | demand])).code == code


def test_a_demand_that_names_an_absent_original_cannot_be_judged(gate, make):
    report = make.report([make.check()], [make.measurement()])
    judged = gate(report, report, make.policy(demands=[{"match": "*", "speedup_over_original": 1}]))
    assert judged.code == 3
    assert "--originals" in judged.out


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({}, None),
        ({"device": "cpu", "backend": "gloo"}, "only on cpu"),
        ({"backend": "gloo"}, "only over gloo"),
        ({"backend": None, "ranks": 1}, "in a lone process"),
        ({"ranks": 1}, "on 1 rank"),
        ({"shared_gpu": True}, "shared a GPU"),
        ({"status": "skipped"}, "none of its checks passed"),
        ({"contender": "aten"}, "no check of it"),
    ],
)
def test_the_release_policy_needs_nccl_on_distinct_gpus(gate, make, shipped, changes, why):
    where = {"device": "cuda", "backend": "nccl", "ranks": 2}
    checks = [make.check(name) | where | changes for name in RELEASED]
    judged = gate(make.report([make.check(), *checks]), policy=shipped("release.policy.json"))
    assert judged.code == (1 if why else 0)
    assert judged.findings == [("coverage", name) for name in RELEASED if why]
    assert all(why in finding["reason"] for finding in judged.verdict["findings"])


@pytest.mark.parametrize(
    ("changes", "code", "said"),
    [
        ({}, 0, "waiver: a safer sum"),
        ({"days": -1}, 1, "expired on"),
        ({"topics": ["memory"]}, 1, "excused nothing"),
        ({"match": "entropy"}, 1, "excused nothing"),
    ],
)
def test_waivers(gate, make, changes, code, said):
    policy = make.policy(waivers=[waiver(**changes)])
    judged = gate(make.timed(TIMES | {"whiten": 2}), make.timed(TIMES), policy)
    assert (judged.code, judged.rows["whiten/tuned"]) == (code, "regressed")
    assert said in judged.out


def test_no_waiver_excuses_a_failed_check_or_an_empty_report(gate, make):
    policy = make.policy(waivers=[waiver(match="*")])
    assert gate(make.report([make.check(status="fail")]), policy=policy).code == 1
    assert gate(make.report(), make.timed(TIMES), policy).code == 3


@pytest.mark.parametrize(
    ("lists", "cause"),
    [
        ({"treshold": []}, 'unknown key "treshold"'),
        ({"thresholds": [{"match": "*", "time": 5}]}, 'thresholds[0] has the unknown key "time"'),
        ({"demands": [{"match": "*", "speedup": 5}]}, 'unknown key "speedup"'),
        ({"coverage": [{"match": "*", "ranks": 5}]}, 'unknown key "ranks"'),
        ({"waivers": [waiver(until="")]}, 'unknown key "until"'),
        ({"thresholds": [{"match": "*"}]}, "sets no threshold"),
        ({"thresholds": [{"match": "*", "time_percent": -1}]}, "0 or more"),
        ({"thresholds": [{"match": "*", "time_percent": "10%"}]}, "must be a number"),
        ({"thresholds": [{"match": "*", "time_percent": 1}] * 1001}, "more than 1000"),
        ({"demands": [{"match": "*"}]}, "demands nothing"),
        ({"coverage": [{"match": "*", "backend": "mpi"}]}, "one of nccl, gloo"),
        ({"coverage": [{"match": "*", "device": "cpu", "distinct_gpus": True}]}, "at once"),
        ({"waivers": [{"match": "*", "reason": "x"}]}, "lacks 'expires'"),
        ({"waivers": [waiver(reason=" ")]}, "reason is empty"),
        ({"waivers": [waiver(expires="2099-02-30")]}, "YYYY-MM-DD"),
        ({"waivers": [waiver(expires="01/02/2099")]}, "YYYY-MM-DD"),
        ({"waivers": [waiver(topics=["check"])]}, "must be one of"),
        ({"schema": "assay.policy/2"}, "use a newer assay"),
    ],
)
def test_a_bad_policy_is_refused_with_the_cause(gate, make, lists, cause):
    judged = gate(make.timed(TIMES), make.timed(TIMES), make.policy(**lists))
    assert judged.code == 2
    assert cause in judged.err
