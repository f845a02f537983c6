"""Markdown leads with the verdict, fits in one comment, and keeps names and reasons as text."""

import re

import pytest
from markdown_it import MarkdownIt

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])


@pytest.fixture
def markdown(render):
    return lambda *reports, **options: render("markdown", *reports, **options).read_text()


def spans(text):
    return [span for block in PARSER.parse(text) for span in block.children or []]


def test_the_verdict_comes_first_then_the_cause_then_what_was_never_checked(markdown, make):
    new = make.timed({"a": 1, "b": 2})
    new["checks"] += [make.check(n, status="skipped", reason="there is no GPU") for n in "cd"]
    text = markdown(new, baseline=make.timed({"a": 1, "b": 1}))
    assert text.startswith("## assay: Failed\n")
    assert text.index("**failed** (time) `b/tuned`") < text.index("### Never checked")
    assert "- 2 skipped: `there is no GPU` (`c, d`)" in text
    assert "own code ran for `c, d`" in text
    first_row = r"--\|\n\| `b/tuned` \| 2\.00× \(1\.9\d–2\.0\d\) \| 4\.00× .* regressed, \+100\.0%"  # noqa: RUF001
    assert re.search(first_row, text)


GAPS = ["on a GPU", "over NCCL", "more than one rank", "two distinct GPUs", "shared one GPU"]
NCCL = {"device": "cuda", "backend": "nccl", "ranks": 2}


@pytest.mark.parametrize(
    ("check", "gaps"),
    [
        ({}, GAPS[:3]),
        (NCCL | {"status": "skipped"}, GAPS[:3]),
        (NCCL | {"contender": "original"}, GAPS[:3]),
        ({"backend": "gloo", "ranks": 2}, GAPS[:2]),
        (NCCL | {"ranks": 1}, GAPS[2:4]),
        (NCCL | {"shared_gpu": True}, GAPS[3:]),
        (NCCL, []),
    ],
)
def test_only_our_own_checks_that_ran_close_a_gap(markdown, make, check, gaps):
    text = markdown(make.report([make.check("a"), make.check("b", **check)]))
    assert [gap for gap in GAPS if gap in text] == gaps
    assert ("originals did not run live" in text) == ("contender" not in check)


@pytest.mark.parametrize(
    "name",
    [
        "a|b\\|c",
        "`a`` ```b`",
        "a\n\n# b\n- c",
        "</details><img src=x onerror=alert(1)><!--",
        "[a](https://example.invalid) ![b](c) **d** ~~e~~ &lt;",
        "@octocat #123 :tada: https://example.invalid $x$",
    ],
)
def test_names_and_reasons_stay_text(markdown, make, name):
    def rendered(name):
        old, new = (make.timed({name: ms}, commit=name) for ms in (1, 2))
        new["checks"] += [make.check(id=s, status=s, reason=name) for s in ("fail", "skipped")]
        return markdown(old, new, baseline=old)

    def outline(text):
        prose = [(s.type, s.content) for s in spans(text) if s.type != "code_inline"]
        return [block.type for block in PARSER.parse(text)], prose

    text = rendered(name)
    assert outline(text) == outline(rendered("plain"))
    code = [span.content for span in spans(text) if span.type == "code_inline"]
    assert code[-1] == name.replace("\n", " ") + "/tuned"  # The table's cell.


@pytest.mark.parametrize("filler", ["x", "`", "|", "😀"])
def test_a_huge_report_fits_in_a_comment_and_says_what_is_left_out(markdown, make, filler):
    names = [f"{number}{filler * 420}" for number in range(60)]
    old, new = (make.timed(dict.fromkeys(names, ms), commit=names[0]) for ms in (1, 2))
    new["checks"] += [make.check(n, "aten", status="skipped", reason=n) for n in names]
    others = [make.timed({"a": 1}, size=name) for name in names[:12]]
    new["environment"]["size"] = "full"
    text = markdown(*others, old, new, baseline=old)
    assert len(text.encode()) < 65_536
    left_out = re.findall(r"Left out here: (\d+) more (\w+)", text)
    assert [noun for _, noun in left_out] == ["findings", "reasons", "steps", "reports", "rows"]
    assert int(left_out[0][0]) + text.count("**failed**") == 60
    assert text.endswith("</details>\n")


def test_a_candidates_speed_up_allows_for_the_speed_of_its_own_process(markdown, make):
    report = make.timed({"a": 1})
    twice_as_slow = make.measurement(ms=2)["seconds"]
    report["measurements"].append(
        make.measurement("a", "candidate:f", ms=4, anchor_seconds=twice_as_slow)
    )
    assert re.search(r"a/candidate:f` \| 2\.00", markdown(report))


def test_a_step_names_its_commit_and_a_slower_machine_is_no_step(markdown, make):
    text = markdown(
        make.timed({"a": 1, "b": 1}, commit="c1"),
        make.timed({"a": 1, "b": 1}, commit="c2", machine=1.3),
        make.timed({"a": 1.5, "b": 1}, commit="c3"),
        make.timed({"a": 1.5, "b": 0.5}, commit="c4"),
    )
    assert re.findall(r"- `(.*)` \*\*(\w+)\*\* at `(\w+)`, after `(\w+)`", text) == [
        ("b/tuned", "improved", "c4", "c3"),
        ("a/tuned", "regressed", "c3", "c2"),
    ]


def test_a_time_on_another_workload_is_no_part_of_a_trend(markdown, make):
    reports = [make.timed({"a": ms}, commit=f"c{ms}") for ms in (1, 2, 3)]
    for report, size in zip(reports, (100, 200, 100), strict=True):
        report["measurements"][0]["bytes_moved"] = size
    assert "**regressed** at `c3`, after `c1`" in markdown(*reports)


def test_a_noisy_run_neither_hides_a_step_nor_repeats_one(markdown, make):
    reports = [make.timed({"a": ms}, commit=f"c{n}") for n, ms in enumerate((1, 1, 2, 2, 2))]
    for noisy in reports[1::2]:
        del noisy["measurements"][0]["seconds"][2:]
    steps = re.findall(r"\*\*regressed\*\* at `(\w+)`, after `(\w+)`", markdown(*reports))
    assert steps == [("c2", "c0")]


def test_runs_of_one_commit_are_told_apart(markdown, make):
    runs = [make.timed({"a": n}, commit="c", started=f"2026-03-0{n}T02:00:00Z") for n in (1, 2)]
    assert "at `c (2026-03-02T02:00:00Z)`, after `c (2026-03-01T02:00:00Z)`" in markdown(*runs)


def test_a_run_of_other_utilities_hides_no_step(markdown, make):
    times = [{"a": 1, "b": 1}, {"b": 1}, {"a": 2, "b": 1}]
    text = markdown(*(make.timed(t, commit=f"c{n}") for n, t in enumerate(times)))
    assert "`a/tuned` **regressed** at `c2`, after `c0`" in text


@pytest.mark.parametrize("key", ["size", "gpu", "cpu", "device"])
def test_a_report_of_another_kind_is_named_and_not_joined(markdown, make, key):
    text = markdown(make.timed({"a": 1}, **{key: "x"}), make.timed({"a": 2}, **{key: "y"}))
    assert f"Not in the trend: `input0.json, taken as a baseline: another {key}" in text
    assert "regressed" not in text
