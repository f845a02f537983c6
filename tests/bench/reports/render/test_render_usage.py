"""What holds for every format: bad input changes nothing, and the newest report is the subject."""

import pytest

FORMATS = ["html", "markdown", "junit"]


@pytest.mark.parametrize("bad", ["report", "older report", "--baseline", "--policy"])
def test_unreadable_input_exits_2_and_keeps_the_old_file(assay, make, save, tmp_path, bad):
    good, broken, out = save(make.report([make.check()])), tmp_path / "cut.json", tmp_path / "out"
    broken.write_text('{"schema": "assay.rep')
    out.write_text("old")
    inputs = {"report": [broken], "older report": [broken, good]}.get(bad, [good, bad, broken])
    run = assay("render", *inputs, "--format", "html", "--out", out)
    assert (run.code, out.read_text()) == (2, "old")
    assert "cut.json: not valid JSON" in run.err
    assert set(tmp_path.iterdir()) == {good, broken, out}


@pytest.mark.parametrize("victim", ["report", "baseline", "policy"])
def test_out_never_replaces_an_input_even_through_a_link(assay, make, save, tmp_path, victim):
    report, baseline = save(make.report([make.check()])), save(make.report([make.check()]))
    policy = save({"schema": "assay.policy/1"})
    target = {"report": report, "baseline": baseline, "policy": policy}[victim]
    before, link = target.read_text(), tmp_path / "link"
    link.symlink_to(target)
    options = ["--baseline", baseline, "--policy", policy, "--format", "junit", "--out", link]
    run = assay("render", report, *options)
    assert (run.code, target.read_text()) == (2, before)
    assert "would replace the input" in run.err


def test_an_unknown_format_exits_2(assay, make, save, tmp_path):
    run = assay("render", save(make.report()), "--format", "pdf", "--out", tmp_path / "out")
    assert (run.code, (tmp_path / "out").exists()) == (2, False)
    assert "pdf" in run.err


@pytest.mark.parametrize("form", FORMATS)
def test_without_a_baseline_it_says_that_nothing_was_compared(render, make, form):
    text = render(form, make.timed({"whiten": 1})).read_text()
    assert "There is no baseline, so nothing was compared" in text
    assert text.count("is no baseline") == 1


@pytest.mark.parametrize("form", FORMATS)
def test_an_environment_of_the_wrong_types_is_ignored(render, make, form):
    odd = make.timed({"whiten": 1}, commit=7, started=[], size={}, gpu=False)
    assert "input1.json" in render(form, odd, odd).read_text()


@pytest.mark.parametrize(
    ("first", "second", "subject"),
    [
        ("2026-03-02T00:00:00Z", "2026-03-01T00:00:00Z", "first"),
        ("2026-03-01T11:00:00Z", "2026-03-01T12:00:00+02:00", "first"),
        ("2026-03-01T11:00:00.5Z", "2026-03-01T11:00:00Z", "first"),
        ("2026-03-02T00:00:00Z", "2026-03-02T00:00:00Z", "second"),
        ("2026-03-02T00:00:00Z", None, "second"),
    ],
)
def test_the_subject_is_the_last_to_start_or_else_the_last_named(
    render, make, first, second, subject
):
    reports = [make.report(commit="first", started=first)]
    reports += [make.report(commit="second", started=second)]
    assert f"Report: `{subject}" in render("markdown", *reports).read_text()
