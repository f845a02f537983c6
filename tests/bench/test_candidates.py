"""A user's own function: each way to name it, its own process, its skips, and its shrunk input."""

import json
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from assay_reference import InputError
from assay_worker import selection
from assay_worker.candidates.compiler import compiled
from assay_worker.candidates.load import load

pytestmark = pytest.mark.alone

UTILITY = "entropy_from_logits"
FIXTURES = Path(__file__).parent / "fixtures/candidates"
EXAMPLES = Path(__file__).parents[2] / "examples"
KERNELS = "candidates/kernels.py"

ENDS = {
    "kernels.py:segfaults": f"rank 0 crashed in {UTILITY}/batch/float32: Segmentation fault",
    "kernels.py:exits": "exit code 0",
    "kernels.py:hangs": "rank 0 hung for 3 s",
    "aborts.py:f": "crashed while loading the candidate: Aborted",
    "quits.py:f": "crashed while loading the candidate: exit code 0",
}
FORMS = [
    f"{FIXTURES}/kernels.py:right",
    f"{FIXTURES}/twin/kernels.py:right",
    "candidates.kernels:right",
    "torch.ops.mine.entropy",
]


def entered(*targets):
    return [f"--candidate={UTILITY}={target}" for target in targets]


def verify(assay, cases, *options, **variables):
    patterns = [f"--case={case}" for case in cases]
    return assay("verify", UTILITY, "--device=cpu", *patterns, *options, **variables)


@pytest.fixture(scope="module")
def field(assay, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unloadable")
    (folder / "aborts.py").write_text("import os\nos.abort()")
    (folder / "quits.py").write_text("import sys\nsys.exit(0)")
    ending = [(FIXTURES if name.startswith("kernels") else folder) / name for name in ENDS]
    options = ["--timeout=3", "--no-shrink"]
    options += [f"--import={FIXTURES}/operators.py", *entered(*ending, *FORMS[::-1])]
    return verify(assay, ["batch/float32"], *options)


@pytest.mark.parametrize(("name", "reason"), ENDS.items())
def test_a_candidate_that_ends_its_process_fails_with_the_cause(field, name, reason):
    (check,) = field.checks(contender=f"candidate:{name}")
    assert check["status"] == "fail"
    assert reason in check["reason"]
    assert field.code == 1


def test_a_candidate_that_hoards_memory_is_stopped(assay, candidates):
    # Apart from the short time limit, which a host that is slow to find pages would reach first.
    options = ["--memory-cap=1GiB", "--no-shrink", *candidates(UTILITY, KERNELS, ["hoards"])]
    (check,) = verify(assay, ["batch/float32"], *options).checks(status="fail")
    assert "went over the memory cap of 1024 MiB" in check["reason"]


@pytest.mark.parametrize("contender", ["tuned", "aten", *(f"candidate:{form}" for form in FORMS)])
def test_every_form_passes_whatever_other_candidates_do_to_torch(field, contender):
    assert field.statuses(contender=contender) == {"pass"}


def test_the_report_keeps_the_options_and_a_changed_setting_is_undone(field):
    environment = field.report["environment"]
    assert environment["candidates"][-1] == f"{UTILITY}={FORMS[0]}"
    assert environment["imports"] == [f"{FIXTURES}/operators.py"]
    assert "changed the default dtype" in field.err


def test_what_a_candidate_lacks_or_does_not_declare_is_skipped(assay, candidates):
    reasons = {
        "batch/float32": "",
        "unaligned rows/float32": "",
        "batch/float64": "the candidate does not support float64",
        "transposed/float32": "the candidate does not support a strided last dimension",
        "batch, backward/float32": "the candidate does not support gradients",
        "as bfloat16/float32": "the candidate lacks dtype=",
    }
    run = verify(assay, reasons, *candidates(UTILITY, KERNELS, ["narrow", "gpu_only"]))
    narrow = run.checks(contender="candidate:kernels.py:narrow")
    assert {f"{check['case']}/{check['dtype']}": check["reason"] for check in narrow} == reasons
    assert run.statuses(contender="candidate:kernels.py:gpu_only") == {"skipped"}
    assert run.code == 3
    assert "No verdict" in run.out


SHRUNK = {
    "drops_a_tail": "shrunk to logits = float64 [1, 1, 65]: result[0, 0] is",
    "ignores_strides": "with strides [",
    "crashes_on_long_rows": "shrunk to logits = float64 [1, 1, 41]: rank 0 crashed",
    "doubles_the_gradient": "upstream = float64 [2, 1, 1]",
    "caches": "[1, 1, 2] of",
    "keeps_its_first_dtype": "not shrunk: the case fails only after other calls",
}


@pytest.fixture(scope="module")
def shrunk(assay, candidates):
    cases = ["batch/float64", "batch, backward/float64", "transposed/float64", "batch/float32"]
    options = ["--max-failures=1", *candidates(UTILITY, KERNELS, SHRUNK)]
    return verify(assay, cases, *options, ASSAY_PROGRAM=assay.program)


def failure(run, name):
    (check,) = run.checks(contender=f"candidate:kernels.py:{name}", status="fail")
    return check


@pytest.mark.parametrize(("name", "note"), SHRUNK.items())
def test_a_failing_input_is_shrunk_as_far_as_its_fault_allows(shrunk, name, note):
    check = failure(shrunk, name)
    assert note in check["shrunk"]
    assert f"{check['shrunk']}\n  repeat: {check['repeat']}" in shrunk.out


def test_cases_after_the_last_failure_allowed_are_skipped(shrunk):
    checks = shrunk.checks(contender="candidate:kernels.py:drops_a_tail")
    assert [check["status"] for check in checks] == ["fail"] + ["skipped"] * 3


@pytest.mark.parametrize("name", ["doubles_the_gradient", "keeps_its_first_dtype"])
def test_the_printed_command_repeats_the_failure(shrunk, name):
    check = failure(shrunk, name)
    again = subprocess.run(check["repeat"], shell=True, capture_output=True, text=True)
    assert again.returncode == 1
    replayed = "--replay" in check["repeat"]
    assert (check["shrunk"].split(": ", 1)[1] if replayed else check["reason"]) in again.stdout


def test_a_glob_of_saved_inputs_is_replayed(assay, candidates, shrunk):
    words = shlex.split(failure(shrunk, "drops_a_tail")["repeat"])
    files = sorted(Path(words[words.index("--replay") + 1]).parent.glob("*.safetensors"))
    options = ["--device=cpu", *candidates(UTILITY, KERNELS, ["drops_a_tail"])]
    run = assay("verify", "--replay", *files, UTILITY, *options)
    assert len(run.checks(contender="tuned", status="pass")) == len(files) > 2
    assert (run.code, run.report["environment"]["replays"]) == (1, list(map(str, files)))


def test_the_saved_input_is_a_plain_file_named_by_parameter(shrunk):
    words = shlex.split(failure(shrunk, "drops_a_tail")["repeat"])
    file = Path(words[words.index("--replay") + 1])
    assert file.parent.name == "assay-failures"
    assert torch.equal(load_file(file)["logits"], torch.zeros(1, 1, 65, dtype=torch.float64))


def test_a_folder_that_cannot_be_made_loses_no_result(assay, candidates):
    options = [f"--failures={__file__}/below", *candidates(UTILITY, KERNELS, ["zeros"])]
    run = verify(assay, [], "--shape=2,3x50", "--case=3x50", *options)
    check = failure(run, "zeros")
    assert check["shrunk"].startswith("not shrunk: cannot create")
    assert "--case 3x50/bfloat16 --device cpu --shape 2,3x50" in check["repeat"]
    assert run.statuses(contender="tuned") == {"pass"}


@pytest.mark.parametrize(
    ("about", "cause"),
    [
        (None, "assay did not save it"),
        ({}, "its metadata is damaged"),
        ({"layouts": {"logits": [[-1], 0]}}, "the layout of logits does not fit"),
        ({"layouts": {}, "utility": UTILITY, "case": "gone"}, "is from the case 'gone'"),
    ],
)
def test_a_file_that_cannot_be_replayed_is_refused(tmp_path, about, cause):
    file = str(tmp_path / "saved.safetensors")
    metadata = None if about is None else {"assay.failure/1": json.dumps(about)}
    save_file({"logits": torch.zeros(3)}, file, metadata)
    with pytest.raises(InputError, match=cause):
        selection.cases(selection.records([]), [], "small", "cpu", "", replay=[file])


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        (f"{FIXTURES}/kernels.py:rigth", "the nearest: right"),
        (f"{FIXTURES}/kernels.py:misdeclared", "but got 'fp32'"),
        ("no_such_module:f", "cannot load no_such_module:f: ModuleNotFoundError"),
        ("torch.ops.nobody.entropy", "name what registers it with --import"),
    ],
)
def test_a_target_that_cannot_be_used_is_refused(monkeypatch, request, target, cause):
    # Left behind, the fixture would shadow the package of that name, which transformers imports.
    request.addfinalizer(lambda: sys.modules.pop("kernels", None))
    monkeypatch.syspath_prepend(FIXTURES)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    with pytest.raises(InputError, match=cause):
        load(*selection.records([UTILITY]), target, [], {})


def test_libraries_can_look_up_a_module_that_a_candidate_is_named_after(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    file = tmp_path / "optional_library.py"
    file.write_text("def entropy(logits): ...")
    load(*selection.records([UTILITY]), f"{file}:entropy", [], {})
    assert find_spec(file.stem).origin == str(file)


def test_a_cpp_function_is_compiled_and_the_triton_example_is_interpreted(assay, tmp_path):
    targets = entered(
        f"{FIXTURES}/entropy.cpp:mine::entropy", f"{EXAMPLES}/entropy_triton.py:entropy"
    )
    cases = ["batch/float32", "batch/bfloat16", "batch, backward/float32", "chunks of 2"]
    run = verify(
        assay, cases, *targets, XDG_CACHE_HOME=tmp_path, CXXFLAGS="-O0", TRITON_INTERPRET=1
    )
    assert run.code == 0
    for name in ("entropy.cpp:mine::entropy", "entropy_triton.py:entropy"):
        assert len(run.checks(contender=f"candidate:{name}", status="pass")) == 3


def test_a_source_is_compiled_again_only_when_it_or_a_header_changes(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    source, header = tmp_path / "mine.cpp", tmp_path / "mine.h"
    source.write_text('#include "mine.h"\nint f() { return kValue; }')
    libraries = []
    for value in (1, 2, 1):
        header.write_text(f"constexpr int kValue = {value};")
        libraries.append(compiled(source, "", "cpu"))
    assert libraries[0] == libraries[2] != libraries[1]
    assert capsys.readouterr().err.count("compiling") == 2

    header.write_text("")
    with pytest.raises(InputError, match=r"mine\.cpp:2:\d+: error: .*kValue"):
        compiled(source, "", "cpu")


def test_candidates_get_ranks_of_their_own(assay, candidates):
    options = candidates("first", "candidates/sums.py", ["exits", "local", "right"])
    run = assay(
        "run",
        "first",
        "--ranks=2",
        "--device=cpu",
        "--rounds=2",
        *options,
        catalog="rank_catalog",
    )
    exits, local = run.checks(status="fail")
    assert exits["reason"] == "rank 1 crashed in first/sum: exit code 0"
    assert local["shrunk"] == "not shrunk: the case runs on ranks"
    timed = {(row["contender"], row["ranks"]) for row in run.measurements()}
    assert timed == {("tuned", 2), ("candidate:sums.py:right", 2)}
