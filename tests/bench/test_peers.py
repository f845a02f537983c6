from importlib.util import find_spec


def test_peers_are_verified_then_timed_and_absent_ones_are_skipped(assay):
    options = ["--device=cpu", "--shape=4x1000", "--dtype=float32", "--case=4x1000*", "--rounds=1"]
    run = assay("run", "logprobs_from_logits", "top_p_logits", "--peers", *options)
    assert run.code == 0
    assert run.statuses(contender="peer:cross_entropy") == {"pass"}
    assert run.statuses(contender="peer:trl") == {"pass" if find_spec("trl") else "skipped"}
    assert "pass" in run.statuses(contender="peer:TopPLogitsWarper")
    assert {row["reason"] for row in run.checks(contender="peer:liger")} == {"the peer needs a GPU"}
    passed = {row["id"] for row in run.checks(status="pass")}
    assert {row["id"] for row in run.measurements()} == passed
