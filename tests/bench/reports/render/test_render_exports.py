"""The formats for other tools, and what every format says of a narrowed run."""

import csv
import json

import pytest


@pytest.fixture
def report(make):
    report = make.timed({"whiten": 1, "top_p": 2})
    report["checks"][1]["status"] = "fail"
    return report


def test_benchmark_has_the_fields_that_its_readers_need_and_no_wrong_row(render, report):
    found = json.loads(render("benchmark", report).read_text())
    assert found["context"]["caches"] == []
    rows = {row["name"]: row for row in found["benchmarks"]}
    assert set(rows) == {"whiten/tuned", "whiten/original", "top_p/original"}
    row = rows["whiten/tuned"]
    assert row["real_time"] == row["cpu_time"] == pytest.approx(1e6)
    assert (row["time_unit"], row["iterations"], row["threads"]) == ("ns", 7, 1)


def test_bencher_has_memory_and_intervals(render, report):
    found = json.loads(render("bencher", report).read_text())
    assert "top_p/tuned" not in found
    row = found["whiten/tuned"]
    assert row["peak-memory"] == {"value": 4096}
    assert 0.99e6 < row["latency"]["lower_value"] < 1e6 < row["latency"]["upper_value"] < 1.01e6
    assert row["speed-up-over-original"]["value"] == pytest.approx(4)


def rows_of(file):
    with file.open(newline="") as text:
        return list(csv.DictReader(text, strict=True))


def test_csv_has_a_line_for_each_measurement(render, report):
    right, wrong, *_ = rows = rows_of(render("csv", report))
    assert len(rows) == 4 and None not in right and None not in right.values()
    assert (right["seconds"], right["speed_up"], right["over_floor"]) == ("0.001", "4", "2")
    assert (wrong["check"], wrong["speed_up"]) == ("fail", "")


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@A1", "\t=1", " =1", "\n=1", '=a","=b'])
def test_a_name_never_becomes_a_formula(render, make, name):
    row = rows_of(render("csv", make.timed({name: 1})))[0]
    assert row["utility"] == "'" + name.replace("\t", " ").replace("\n", " ")
    assert row["id"].startswith("'") and row["contender"] == "tuned"


@pytest.mark.parametrize(
    ("key", "option"), [("names", "names (NAME)"), ("cases", "--case"), ("shapes", "--shape")]
)
def test_a_narrowed_run_says_so_everywhere(assay, render, gate, save, make, tmp_path, key, option):
    whole, narrowed = (make.timed({"whiten": 1}, **{key: given}) for given in ([], ["x"]))
    words = f"narrowed by {option}"
    for form in ("html", "markdown", "junit", "benchmark", "csv"):
        assert words in render(form, narrowed).read_text()
        assert "narrowed" not in render(form, whole).read_text().replace(tmp_path.name, "")
    assert words in assay("render", save(narrowed), "--format=bencher", "--out", tmp_path / "b").err
    judged = gate(narrowed)
    assert f"Never checked: The run was {words}" in judged.out
    assert words in judged.verdict["narrowing"][0]


def test_a_table_with_no_rows_still_says_what_was_skipped(assay, save, make, tmp_path):
    report = make.report([make.check(), make.check("top_p", status="skipped", reason="no GPU")])
    run = assay("render", save(report), "--format=csv", "--out", tmp_path / "out")
    assert "Nothing was timed" in run.err and "1 skipped: no GPU" in run.err


@pytest.mark.parametrize("form", ["benchmark", "bencher", "csv"])
def test_a_second_report_is_refused_and_not_dropped(assay, save, report, tmp_path, form):
    run = assay("render", save(report), save(report), "--format", form, "--out", tmp_path / "out")
    assert (run.code, "takes one report" in run.err) == (2, True)
