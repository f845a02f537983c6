"""Files as people really save them, damaged files, and the command line."""

import codecs
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

TIMES = {"whiten": 1.0, "entropy": 2.0}
PUBLISHED = sorted(Path(__file__).parents[3].glob("reports/*.report.json"))
quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def reversed_keys(value):
    if isinstance(value, dict):
        return {key: reversed_keys(value[key]) for key in reversed(value)}
    return [reversed_keys(item) for item in value] if isinstance(value, list) else value


def from_windows(document):
    text = json.dumps(reversed_keys(document), indent="\t") + "\n"
    return codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode()


def test_a_mark_crlf_and_reordered_keys_change_nothing(gate, make):
    policy = make.policy(thresholds=[{"match": "whiten", "time_percent": 2}])
    files = make.timed(TIMES | {"whiten": 1.05}), make.timed(TIMES), policy
    clean = gate(*files)
    assert clean.code == 1
    assert gate(*map(from_windows, files)).verdict == clean.verdict


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("[0.001,", "[NaN,", "no NaN"),
        ("[0.001,", "[1e999,", "not valid JSON"),
        ("[0.001,", "[null,", "seconds[0] must be a number above 0"),
        ("[0.001,", "[-0.001,", "seconds[0] must be a number above 0"),
        ("[0.001,", "[0,", "seconds[0] must be a number above 0"),
        ('"peak_bytes": 4096', '"peak_bytes": -1', "peak_bytes must be a number of 0 or more"),
        ('"seconds"', '"counts": [1], "seconds"', "counts must be an object"),
        ('"seconds"', '"counts": {"launches": -1}, "seconds"', "launches must be a number of 0"),
        ('"seconds"', '"pairs": [{"seconds": 1}], "seconds"', "lacks 'baseline_seconds'"),
        ('"seconds"', '"process": [0, 1], "seconds"', "a number for each round"),
        ('"seconds"', '"process": [0.5, 0, 0, 0, 0, 0, 0], "seconds"', "whole numbers below 32"),
        ('"seconds"', '"process": [32, 0, 0, 0, 0, 0, 0], "seconds"', "whole numbers below 32"),
        ('"entropy/tuned"', '"whiten/tuned"', "duplicate"),
        ('"status": "pass"', '"status": "fail", "status": "pass"', "'status' appears twice"),
        ('"status": "pass"', '"status": "ok"', "must be one of"),
        ("report/1", "report/2", "use a newer assay"),
        ("report/1", "verdict/1", "this assay reads assay.report/1"),
        ("}]}", "}]}\0 and more", "save it as UTF-8"),
        ('"checks"', '"cheques"', "lacks 'checks'"),
        ('"environment": {}', '"environment": ' + "[" * 100_000, "deeper than 32"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_report_is_refused_with_the_cause(gate, make, old, new, cause):
    good = make.timed(TIMES)
    bad = json.dumps(good).replace(old, new, 1).encode()
    for judged in (gate(bad, good), gate(good, bad)):
        assert judged.code == 2
        assert cause in judged.err


@quick
@given(share=st.floats(0, 1, exclude_max=True))
def test_a_truncated_report_is_refused(gate, make, share):
    text = json.dumps(make.timed(TIMES)).encode()
    judged = gate(text[: int(share * len(text))], text)
    assert judged.code == 2
    assert "not valid JSON" in judged.err


@quick
@given(
    kind=st.sampled_from(["checks", "measurements"]),
    key=st.sampled_from(
        ["id", "ranks", "seconds", "pairs", "counts", "process", "floor_rounds", "dtype"]
    ),
    value=st.recursive(
        st.none() | st.floats(allow_nan=False, allow_infinity=False) | st.text(), st.lists
    ),
)
def test_no_value_in_one_row_hides_a_regression_in_another(gate, make, kind, key, value):
    new = make.timed(TIMES | {"entropy": 9})
    new[kind][0][key] = value
    assert gate(new, make.timed(TIMES)).code in (1, 2)


def test_a_file_past_the_size_limit_is_refused(assay, save):
    huge = save(b"{")
    with huge.open("ab") as file:
        file.truncate((64 << 20) + 1)
    run = assay("gate", huge, "--no-baseline")
    assert run.code == 2
    assert "larger than" in run.err


def test_the_baseline_must_be_named_or_declined(assay, make, save):
    report = save(make.timed(TIMES))
    for options in ([], ["--baseline", ""], ["--baseline", report, "--no-baseline"]):
        assert assay("gate", report, *options).code == 2
    missing = assay("gate", report, "--baseline", report.with_name("absent.json"))
    assert missing.code == 2
    assert "absent.json" in missing.err


def test_the_verdict_never_replaces_an_input(assay, make, save):
    report, baseline = save(make.timed(TIMES)), save(make.timed(TIMES))
    before = baseline.read_bytes()
    assert assay("gate", report, "--baseline", baseline, "--out", baseline).code == 2
    assert baseline.read_bytes() == before


@pytest.mark.parametrize("path", PUBLISHED, ids=lambda path: path.name)
def test_published_reports_open_whole(assay, gate, path):
    report = assay.read_report(path)
    ours = [row for row in report["checks"] if row["contender"] in ("tuned", "aten")]
    judged = gate(path.read_bytes())
    assert judged.code == 0
    assert set(judged.rows) == {row["id"] for row in ours if row["status"] != "skipped"}
