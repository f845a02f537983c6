"""A user's own catalog: its verdicts, its shards, its goldens, and the mistakes made in one."""

import hashlib
import shutil
import subprocess
from pathlib import Path

import pytest

from assay_reference import InputError
from assay_worker import catalog

pytestmark = pytest.mark.alone

EXAMPLE = Path(__file__).parents[2] / "examples/own_operator/catalog.py"
KERNELS = Path(__file__).parent / "fixtures/norm_kernels.py"
WRONG = {
    "ignores_eps": "eps = ",
    "detaches_the_weight": "result['gradient']['weight']",
    "sums_in_bfloat16": "expected",
}


@pytest.fixture(scope="module")
def field(assay, candidates):
    options = candidates("rmsnorm", KERNELS.name, ["right", *WRONG])
    options += ["--case=described pairs", "--case=drawn", "--case=6x40*", "--shape=6x40"]
    options += ["--device=cpu", "--rounds=2", "--max-failures=1", "--seed=7"]
    return assay("run", "rmsnorm", *options, catalog=EXAMPLE, ASSAY_PROGRAM=assay.program)


def failure(run, name):
    (check,) = run.checks(contender=f"candidate:{KERNELS.name}:{name}", status="fail")
    return check


@pytest.mark.parametrize("contender", ["tuned", f"candidate:{KERNELS.name}:right"])
def test_a_right_kernel_passes_and_is_timed_on_the_shape_against_a_floor(field, contender):
    assert field.statuses(contender=contender) == {"pass"}
    timed = field.measurements(contender=contender)
    assert [row["case"] for row in timed] == ["6x40", "6x40, backward"]
    assert timed[0]["bytes_moved"] == 4 * (2 * 6 * 40 + 40) and timed[0]["floor_seconds"] > 0


@pytest.mark.parametrize(("name", "words"), WRONG.items())
def test_a_wrong_kernel_fails_and_is_shrunk(field, name, words):
    check = failure(field, name)
    assert words in check["reason"]
    assert check["shrunk"].startswith("shrunk to x = ")


def test_the_printed_command_has_the_catalog_and_repeats_the_failure(field):
    check = failure(field, "ignores_eps")
    assert f"--catalog {EXAMPLE}" in check["repeat"] and "--replay" in check["repeat"]
    again = subprocess.run(check["repeat"], shell=True, capture_output=True, text=True)
    assert again.returncode == 1
    assert check["shrunk"].split(": ", 1)[1] in again.stdout


def test_the_report_says_what_was_checked(field):
    facts = field.report["environment"]
    assert (facts["catalog"], facts["seed"]) == (str(EXAMPLE), 7)
    digest = hashlib.sha256(KERNELS.read_bytes()).hexdigest()
    assert facts["candidate_hashes"][f"candidate:{KERNELS.name}:right"] == digest
    (drawn,) = field.checks(case="drawn", contender="tuned")
    assert (drawn["inputs"], drawn["max_error"]) == (24, None)


def test_a_sharded_operator_is_held_to_its_reference_on_the_gathered_tensors(assay):
    names = ["row_parallel_linear", "any_mean", "even_mean"]
    options = ["--ranks=3", "--device=cpu", "--case=plain*", "--case=drawn", "--no-shrink"]
    run = assay("verify", *names, *options, catalog=KERNELS.stem)
    found = {name: run.statuses(utility=name, contender="tuned", ranks=3) for name in names}
    assert found.pop("any_mean") >= {"fail"}
    assert found == {"row_parallel_linear": {"pass"}, "even_mean": {"pass"}}


def test_goldens_beside_the_catalog_show_that_the_reference_has_changed(assay, tmp_path):
    mine = Path(shutil.copy(EXAMPLE, tmp_path))
    assert assay("record", "rmsnorm", catalog=mine).code == 0
    assert (tmp_path / "golden/rmsnorm.json").exists()
    mine.write_text(mine.read_text().replace("+ eps)", "+ eps + 1)"))
    run = assay("verify", "rmsnorm", "--case=plain/float32", "--no-shrink", catalog=mine)
    (check,) = run.checks(contender="tuned", device="cpu")
    assert run.code == 1 and "golden" in check["reason"]


def test_one_rank_does_not_pass_a_sharded_operator(assay):
    run = assay("verify", "any_mean", "--device=cpu", "--case=drawn", catalog=KERNELS.stem)
    assert (run.code, run.statuses()) == (3, {"skipped"})


@pytest.fixture(scope="module")
def common(assay):
    return assay("verify", "--device=cpu", "--case=described pairs", catalog="common_operators")


@pytest.mark.parametrize("name", ["softmax", "gelu", "layer_norm", "embedding", "add_and_scale"])
def test_torchs_own_float32_kernels_pass(common, name):
    assert common.statuses(utility=name, contender="tuned") == {"pass"}


def test_each_wrong_operator_is_shrunk_within_its_shapes(common):
    overflow, typo = common.checks(status="fail")
    assert "is inf, expected" in overflow["reason"] and "shrunk to x" in overflow["shrunk"]
    assert "common_operators.py:" in typo["reason"] and ", 64]" in typo["shrunk"]


HEAD = "from assay_catalog import *\ndef double(x, factor=2): return x * factor\n"
MISTAKES = {
    "RECORDS = [operator(double, {'y': Floats('n')})]": "has no parameter 'y'",
    "RECORDS = [operator(double, {'factor': Number(1, 2)})]": "'x' has no default",
    "RECORDS = [operator(double, {'x': Floats((3, 4))})]": "a shape is a string",
    "RECORDS = [operator(double, {'x': 'n'})]": "must be described by",
    "RECORDS = [operator(double, {'x': Floats('n')}, sizes={'m': Size()})]": "for some of n",
    "RECORDS = [operator(double, {'x': Floats('n')}, timed=[(3, 4)])]": r"list of \(n\) tuples",
    "RECORDS = [operator(double, {'x': Floats('n')}, sharded={'x': 'n'})]": "needs kernel=",
    "RECORDS = [operator(double, {'x': Floats('n')}, kernel=lambda: 0)]": "must take the ref",
    "RECORDS = [operator(lambda x: x.dubble(), {'x': Floats('n')}, name='f')]": "dubble",
    "RECORDS = [operator(double, {'x': Floats('n')}": "never closed",
}


@pytest.fixture
def load(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)

    def load(line):
        file = tmp_path / f"{tmp_path.name}.py"
        file.write_text(HEAD + line)
        monkeypatch.setattr(catalog, "_name", str(file))
        return catalog.records()

    return load


@pytest.mark.parametrize(("line", "cause"), MISTAKES.items())
def test_a_mistake_in_a_catalog_names_its_line(load, line, cause):
    with pytest.raises(InputError, match=cause) as raised:
        load(line)
    assert ".py:3" in str(raised.value)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "must set RECORDS"),
        ("RECORDS = [double]", "must set RECORDS"),
        ("RECORDS = 2 * [operator(double, {'x': Floats('n')})]", "two records of double"),
    ],
)
def test_a_catalog_without_one_record_for_each_operator_is_refused(load, line, cause):
    with pytest.raises(InputError, match=cause):
        load(line)
