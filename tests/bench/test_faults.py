"""Every faulty candidate in docs/faults.md is caught, as that page says it is."""

import ast
import re
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

HERE = Path(__file__).parent
PAGE = (HERE.parents[1] / "docs/faults.md").read_text()
NEEDS_A_GPU = "stream_not_awaited"


class Fault(NamedTuple):
    utility: str
    file: str
    name: str
    case: str
    check: str

    @property
    def is_described(self):
        return self.case.startswith(("described", "drawn"))

    def option(self, candidates):
        return candidates(self.utility, f"kernels/{self.file}", [self.name])[0]


FAULTS = [
    Fault(utility, file, *row)
    for utility, file, table in re.findall(r"## `(\w+)`, in `(\S+)`\n\n((?:\|.*\n)+)", PAGE)
    for row in re.findall(r"\| `(\w+)` \| (.+) \| (.+) \|\n", table)
]
ON_THE_CPU = [fault for fault in FAULTS if fault.name != NEEDS_A_GPU]
WORDS = dict(re.findall(r"^\| ([a-z ]+) \| `([^`]+)`[^|]*\|$", PAGE, re.MULTILINE))

# A reason may have the words of several checks, of which the most telling counts.
GENERAL_FIRST = ["value", "form", "poison", "gradient", "rounding", "known fault"]


def check_that_gave(reason):
    order = [*GENERAL_FIRST, *(check for check in WORDS if check not in GENERAL_FIRST)]
    return next((check for check in reversed(order) if WORDS[check] in reason), reason)


def assert_caught(run, fault):
    contender = f"candidate:{fault.file}:{fault.name}"
    failed = run.checks(utility=fault.utility, contender=contender, status="fail")
    assert failed, "it got through"
    key = "/".join(filter(None, (failed[0]["case"], failed[0]["dtype"])))
    assert (key, check_that_gave(failed[0]["reason"])) == (fault.case, fault.check), failed[0]
    assert not run.measurements(contender=contender)


def enter(assay, candidates, command, faults, *options):
    return assay(
        command,
        *{fault.utility for fault in faults},
        *{f"--case={fault.case}" for fault in faults},
        *(fault.option(candidates) for fault in faults),
        *("--device=cpu", "--ranks=2", "--max-failures=1", "--no-shrink", "--seed=1", *options),
    )


@pytest.fixture(scope="module")
def field(assay, candidates):
    faults = [fault for fault in ON_THE_CPU if not fault.is_described]
    right = candidates("entropy_from_logits", "kernels/right_logits.py", ["counts_repeated_values"])
    return enter(assay, candidates, "run", faults, "--rounds=3", *right)


@pytest.fixture(scope="module")
def described(assay, candidates):
    """Apart, since they would catch many of the others before the check that those are to test."""
    return enter(assay, candidates, "verify", [each for each in ON_THE_CPU if each.is_described])


@pytest.mark.parametrize("fault", ON_THE_CPU, ids=lambda fault: fault.name)
def test_the_fault_is_caught(request, fault):
    assert_caught(request.getfixturevalue("described" if fault.is_described else "field"), fault)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_work_left_on_another_stream_is_caught(assay, candidates):
    (fault,) = (fault for fault in FAULTS if fault.name == NEEDS_A_GPU)
    options = ("--device=cuda", f"--case={fault.case}", "--no-shrink", fault.option(candidates))
    assert_caught(assay("verify", fault.utility, *options), fault)


def test_the_other_results_are_kept_and_the_run_exits_1(field):
    assert field.code == 1
    for contender in ("tuned", "aten"):
        assert field.statuses(contender=contender) == {"pass", "diverges"}
        assert field.measurements(contender=contender)


def test_no_timed_call_repeats_the_values_of_another(field):
    contender = "candidate:right_logits.py:counts_repeated_values"
    assert field.statuses(contender=contender) == {"pass", "diverges"}
    assert field.measurements(contender=contender)


def public_names(file):
    for node in ast.parse(file.read_text()).body:
        name = node.targets[0] if isinstance(node, ast.Assign) else node
        name = getattr(name, "id", None) or getattr(name, "name", "_")
        if not name.startswith("_"):
            yield file.name, name


def test_the_page_lists_every_faulty_candidate_and_every_check_catches_one():
    files = (HERE / "fixtures/kernels").glob("wrong_*.py")
    written = [pair for file in files for pair in public_names(file)]
    assert sorted((fault.file, fault.name) for fault in FAULTS) == sorted(written)
    assert {fault.check for fault in ON_THE_CPU} == set(WORDS)
