"""Goldens come from the originals, hold the catalog to them, and cannot be altered unseen."""

import ast
import json
import shutil
from pathlib import Path

import pytest

from assay_reference import InputError
from assay_reference.fingerprint import fingerprints
from assay_reference.originals import FILE_OF, Originals

GOLDEN = Path(__file__).parents[2] / "golden"
UTILITY = "logprobs_from_logits"
TOYS = ["agrees", "misread", "declared", "stale", "aborts", "hangs"]


@pytest.fixture(scope="module")
def toys(assay, originals, tmp_path_factory):
    folder = tmp_path_factory.mktemp("goldens")

    def run(*arguments, **variables):
        options = [f"--goldens={folder}", f"--originals={originals}"]
        return assay(*arguments, *options, catalog="toy_catalog", **variables)

    assert run("record", *TOYS).code == 0
    run.folder = folder
    return run


@pytest.fixture(scope="module")
def verified(toys):
    return toys("verify", *TOYS, "--device=cpu")


@pytest.mark.parametrize(
    ("utility", "status", "reason"),
    [
        ("agrees", "pass", ""),
        ("misread", "fail", "an undeclared divergence"),
        ("declared", "diverges", "it doubles"),
        ("stale", "fail", "a divergence is declared, but the golden agrees"),
        ("aborts", "diverges", "it never returns"),
        ("hangs", "diverges", "it never returns"),
    ],
)
def test_the_golden_and_the_declaration_must_agree(verified, utility, status, reason):
    (check,) = verified.checks(utility=utility, contender="tuned")
    assert (check["status"], check["oracles"]) == (status, ["exact", "golden"])
    assert reason in check["reason"]


@pytest.mark.parametrize(("utility", "outcome"), [("aborts", "crashes"), ("hangs", "hangs")])
def test_a_fatal_original_is_recorded_and_never_run_live(toys, verified, utility, outcome):
    (golden,) = json.loads((toys.folder / f"{utility}.json").read_text())["cases"]["only/float32"]
    assert golden["result"] == [{"path": "result", "form": outcome}]
    assert verified.checks(utility=utility, contender="original") == []


def test_a_failed_recording_writes_nothing(toys):
    before = {file: file.read_bytes() for file in toys.folder.iterdir()}
    run = toys("record", "agrees", "aborts_undeclared", TOY_DRIFT=1)
    assert run.code == 1
    assert "no fatal divergence is declared" in run.out
    assert {file: file.read_bytes() for file in toys.folder.iterdir()} == before


def test_record_check_allows_rounding_but_not_another_result(toys):
    assert toys("record", "--check", "agrees", TOY_DRIFT=5e-7).code == 0
    assert toys("record", "--check", "agrees", TOY_DRIFT=1e-3).code == 1


def test_a_case_that_cannot_be_prepared_fails_by_itself(toys):
    reasons = {
        "agrees": "recorded from other inputs",
        "declared": "its golden is missing",
        "bad_inputs": "ZeroDivisionError",
        "bad_needs": "ZeroDivisionError",
    }
    run = toys("verify", *reasons, "no_golden", "--device=cpu", TOY_SIZE=10, TOY_RENAMED="declared")
    assert run.code == 1
    for utility, reason in reasons.items():
        (check,) = run.checks(utility=utility, contender="tuned", status="fail")
        assert reason in check["reason"]
    assert run.statuses(utility="no_golden") == {"pass"}


def test_a_run_in_which_nothing_ran_cannot_judge(toys):
    run = toys("verify", "cannot_run")
    assert (run.code, run.statuses()) == (3, {"skipped"})
    assert "it needs a quantum computer" in run.out


def rewrite(suffix, change):
    def edit(folder):
        file = folder / f"{UTILITY}{suffix}"
        file.write_bytes(change(file.read_bytes()))

    return edit


def verify_edited(assay, folder, edit):
    shutil.copytree(GOLDEN, folder, dirs_exist_ok=True)
    edit(folder)
    return assay("verify", UTILITY, "--case=batch", f"--goldens={folder}")


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda folder: (folder / f"{UTILITY}.json").unlink(), ".json: No such file"),
        (rewrite(".json", lambda b: b.replace(b"RuntimeError", b"KeyError")), ".json was altered"),
        (rewrite(".json", lambda _: (GOLDEN / "token_stats.json").read_bytes()), "token_stats"),
        (rewrite(".safetensors", lambda b: b[:-1] + bytes([b[-1] ^ 1])), "tensors was altered"),
    ],
)
def test_a_missing_or_altered_golden_exits_2(assay, tmp_path, edit, cause):
    run = verify_edited(assay, tmp_path, edit)
    assert (run.code, run.report) == (2, None)
    assert cause in run.err


def test_a_golden_checked_out_on_windows_is_whole(assay, tmp_path):
    windows = rewrite(".json", lambda b: b"\xef\xbb\xbf" + b.replace(b"\n", b"\r\n"))
    assert verify_edited(assay, tmp_path, windows).code == 0


def test_the_goldens_stay_under_20_megabytes():
    assert 0 < sum(file.stat().st_size for file in GOLDEN.iterdir()) < 20e6


def fingerprint(source):
    return fingerprints(ast.parse(source))["f"]


def test_a_fingerprint_ignores_layout_comments_and_docstrings():
    plain = fingerprint("def f(x):\n  return f'{x:>{3}}' * 2")
    assert plain == fingerprint('def f(x):  # why\n\n    "Doc."\n    return (f"{x:>{3}}"\n * 2)')
    assert plain != fingerprint("def f(x):\n  return f'{x:>{3}}' * 2.0")


def test_reformatted_originals_are_accepted_and_changed_ones_are_not(originals, tmp_path):
    for file in originals.glob("*.py"):
        text = "# A header\n" + ast.unparse(ast.parse(file.read_bytes()))
        (tmp_path / file.name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert Originals(tmp_path).round_robin.__name__ == "round_robin"

    file = tmp_path / FILE_OF[UTILITY]
    file.write_bytes(file.read_bytes().replace(b"log_softmax", b"softmax"))
    with pytest.raises(InputError, match=f"missing or changed: {UTILITY}$"):
        Originals(tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        lambda source: source.replace("import torch.nn.functional as F", "import math as F"),
        lambda source: source + "\ndef extra(): pass\n",
        lambda source: "def whiten(x=print()): pass\n" + source,  # The real one replaces it later.
    ],
    ids=["an import", "another definition", "an earlier namesake"],
)
def test_a_change_around_the_definitions_is_refused(originals, tmp_path, change):
    for file in originals.glob("*.py"):
        source = file.read_text()
        (tmp_path / file.name).write_text(
            change(source) if file.name == FILE_OF[UTILITY] else source
        )
    with pytest.raises(InputError, match="statements around its definitions"):
        Originals(tmp_path)
