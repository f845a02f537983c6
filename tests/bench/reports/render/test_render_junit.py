"""JUnit XML is as green as the gate, and no greener."""

from xml.etree import ElementTree

import pytest


@pytest.fixture
def junit(render):
    return lambda *reports, **options: ElementTree.parse(render("junit", *reports, **options))


def outcomes(tree, gate):
    """The tag within each case, of the gate's suite or of the others."""
    return {
        case.get("name"): next((tag.tag for tag in case if tag.tag != "system-out"), "passed")
        for suite in tree.iter("testsuite")
        if (suite.get("name") == "gate") == gate
        for case in suite.iter("testcase")
    }


def test_each_check_is_a_case_and_only_our_own_can_fail(junit, make):
    checks = [
        make.check("a"),
        make.check("a", "original", status="fail", reason="NaN"),
        make.check("a", "peer:liger", status="fail", reason="NaN"),
        make.check("b", status="diverges", reason="the original overflows"),
        make.check("c", status="skipped", reason="there is no GPU"),
        make.check(
            "d", "candidate:mine", status="fail", reason="off by 3", repeat="assay verify d"
        ),
    ]
    tree = junit(make.report(checks))
    expected = ["passed", "passed", "passed", "passed", "skipped", "failure"]
    assert outcomes(tree, gate=False) == {c["id"]: e for c, e in zip(checks, expected, strict=True)}
    assert tree.find(".//skipped").get("message") == "there is no GPU"
    assert tree.find("*[@name='d']//failure").text == "off by 3\nrepeat: assay verify d"
    counts = [tree.getroot().get(name) for name in ("tests", "failures", "errors")]
    assert counts == ["7", "2", "0"]  # The gate's finding is the second failure.
    assert tree.find("*[@name='a']").get("tests") == "3"
    assert tree.find("*[@name='c']").get("skipped") == "1"


def test_it_has_only_the_attributes_that_jenkins_xunit_schema_allows(junit, make):
    counted = {"name", "tests", "failures", "errors"}
    allowed = {
        "testsuites": counted,
        "testsuite": counted | {"skipped"},
        "testcase": {"name", "classname"},
        "property": {"name", "value"},
        **{tag: {"type", "message"} for tag in ("failure", "error", "skipped")},
        **{tag: set() for tag in ("properties", "system-out")},
    }
    statuses = ("pass", "fail", "skipped", "diverges")
    tree = junit(make.report([make.check(name, status=name, reason="why") for name in statuses]))
    assert [tag.tag for tag in tree.iter() if not set(tag.attrib) <= allowed[tag.tag]] == []
    assert all(counted <= set(suite.attrib) for suite in tree.iter("testsuite"))


def test_a_regression_fails_and_a_waived_one_is_skipped(junit, make):
    waiver = {"match": "b", "reason": "traded for accuracy", "expires": "2999-01-01"}
    tree = junit(
        make.timed({"a": 2, "b": 2, "c": 1}),
        baseline=make.timed({"a": 1, "b": 1, "c": 1}),
        policy={"schema": "assay.policy/1", "waivers": [waiver]},
    )
    assert outcomes(tree, gate=True) == {"time: a/tuned": "failure", "time: b/tuned": "skipped"}
    assert "traded for accuracy" in tree.find(".//skipped").get("message")


@pytest.mark.parametrize("statuses", [[], ["skipped"]])
def test_a_report_in_which_nothing_ran_is_an_error(junit, make, statuses):
    tree = junit(make.report([make.check(status=status) for status in statuses]))
    assert set(outcomes(tree, gate=True).values()) == {"error"}


def test_characters_that_xml_forbids_are_spelt_out(junit, make):
    text = "]]><a b='\"'>&amp; \x00\x1b[31m\ufffe é😀"
    tree = junit(make.report([make.check(text, status="fail", reason=text)]))
    shown = "]]><a b='\"'>&amp; \\u0000\\u001b[31m\\ufffe é😀"
    assert outcomes(tree, gate=False) == {f"{shown}/tuned": "failure"}
    assert tree.findall(".//failure")[-1].text == shown
