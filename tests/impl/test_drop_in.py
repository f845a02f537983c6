"""Every definition in the originals has a record, and a namesake with the same signature."""

import ast
import inspect
import os
from pathlib import Path

import pytest

import torch_assay
from assay_records import RECORDS
from assay_reference.originals import FILE_OF, PINS, Originals
from assay_worker import reference


@pytest.fixture(scope="module")
def folder():
    if "ASSAY_ORIGINALS" not in os.environ:
        pytest.skip("ASSAY_ORIGINALS is not set")
    return Path(os.environ["ASSAY_ORIGINALS"])


@pytest.fixture(scope="module")
def originals(folder):
    return Originals(folder)


def test_every_definition_has_a_record_with_goldens(folder):
    defined = {
        node.name
        for file in PINS
        for node in ast.parse((folder / file).read_bytes()).body
        if isinstance(node, ast.FunctionDef | ast.ClassDef)
    }
    recorded = {r.utility for r in RECORDS if any(case.has_golden for case in r.cases)}
    assert len(defined) == 49
    assert defined - recorded == set()


def parameters(function, without=()):
    found = inspect.signature(function).parameters.values()
    return [(p.name, p.kind, p.default) for p in found if p.name not in without]


def assert_same_signature(ours, theirs):
    known = inspect.signature(theirs).parameters
    additions = [
        name
        for name, p in inspect.signature(ours).parameters.items()
        if name not in known and p.kind is p.KEYWORD_ONLY and p.default is not p.empty
    ]
    assert parameters(ours, without=additions) == parameters(theirs)


@pytest.mark.parametrize("name", FILE_OF)
def test_the_signature_is_the_originals_but_for_optional_keywords(originals, name):
    ours, theirs = getattr(torch_assay, name), getattr(originals, name)
    assert name in torch_assay.__all__
    assert ours.__doc__
    assert inspect.isclass(ours) == inspect.isclass(theirs)
    if not inspect.isclass(theirs) or "__init__" in vars(theirs):
        assert_same_signature(ours, theirs)
    if inspect.isclass(theirs):
        for member, value in vars(theirs).items():
            if isinstance(value, staticmethod) or (callable(value) and member != "__init__"):
                assert_same_signature(getattr(ours, member), getattr(theirs, member))


def test_the_reference_page_is_the_catalogs():
    assert (Path(__file__).parents[2] / "docs/reference.md").read_text() == reference.page()
