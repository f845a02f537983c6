"""The main job: the catalog passes, and its workloads are timed and measured."""

import json
import os
import re

import pytest
import torch

MIB = 1 << 20
UTILITY = "entropy_from_logits"


def test_a_run_without_the_originals_uses_the_goldens_and_says_so(assay):
    run = assay("verify", "token_stats", "--case=masked", CUDA_VISIBLE_DEVICES="")
    assert run.code == 0
    assert run.report["environment"]["originals"] == "goldens"
    assert "committed goldens" in " ".join(run.out.split())
    assert run.statuses(device="cpu") == {"diverges"}
    assert {(c["status"], c["reason"]) for c in run.checks(device="cuda")} == {
        ("skipped", "there is no GPU")
    }


def test_the_table_fits_a_terminal_and_ends_with_what_a_newcomer_needs(assay):
    options = ["run", "stats", "grads", "--case=64x2048", "--case=*M parameters", "--rounds=1"]
    brief, verbose = assay(*options, "--device=cpu"), assay(*options, "--device=cpu", "--verbose")
    assert max(map(len, (brief.out + verbose.out + assay("list").out).splitlines())) <= 100
    assert re.search(r"^stats +\d+ +0 ", brief.out, re.M)
    assert re.search(r"^whiten\n  64x2048, float32 +\S+ [mu]s +[\d.]+x +[\d.]+x", brief.out, re.M)
    assert re.search(r"^    aten +\S+ [mu]s", verbose.out, re.M)
    assert not re.search(r"^    aten", brief.out, re.M)
    ending = " ".join(brief.out[brief.out.index("Passed.") :].split())
    words = ["tuned over aten", "Never checked:", "narrowed by --case", "scripts/fetch-originals"]
    assert sorted(words, key=ending.index) == words


@pytest.fixture(scope="module")
def measured(assay, candidates):
    options = candidates(
        UTILITY, "candidates/kernels.py", ["heap_scratch", "mapped_scratch", "zeros"]
    )
    return assay(
        "run", UTILITY, "--device=cpu", "--case=16x151936", "--rounds=5", "--no-shrink", *options
    )


def test_each_round_is_kept_with_its_floor(measured):
    assert len(measured.measurements()) == 4
    for row in measured.measurements():
        assert len(row["seconds"]) == len(row["floor_rounds"]) == 5
        assert row["floor_seconds"] == sorted(row["floor_rounds"])[2]
        assert row["bytes_moved"] == 16 * 151_936 * 2


@pytest.mark.parametrize("case", ["Case", "Workload"])
def test_threads_are_kept_apart_and_new_ones_get_every_core(assay, tmp_path, case):
    found, cores = tmp_path / "cores", sorted(os.sched_getaffinity(0))
    run = assay("verify", "--case", case, catalog="cores_catalog", OMP_NUM_THREADS=2, CORES=found)
    assert run.code == 0
    calling, started = json.loads(found.read_text())
    assert (len(calling), started) == (max(1, len(cores) // 2), cores)


def test_right_candidates_are_ranked_through_their_anchor(measured):
    for row in measured.measurements():
        anchored = row["contender"].startswith("candidate")
        assert len(row.get("anchor_seconds", [])) == len(row["seconds"]) * anchored
    ranked = re.findall(r"^  \d(?: tie)? +(\S+)", measured.out, re.MULTILINE)
    assert sorted(ranked) == sorted(row["contender"] for row in measured.measurements())
    assert "candidate:kernels.py:zeros" not in ranked


def test_only_a_right_candidate_hears_so_before_it_is_timed(measured):
    told = re.findall(r"(\w+) is right so far; timing it", measured.err)
    assert told == ["heap_scratch", "mapped_scratch"]


def test_gate_and_render_read_a_report_with_candidates(assay, measured, tmp_path):
    report, page = tmp_path / "report.json", tmp_path / "report.html"
    report.write_text(json.dumps(measured.report))
    gated = assay("gate", report, "--baseline", report)
    assert gated.code == 1
    assert "candidate:kernels.py:zeros" in gated.out
    assert assay("render", report, "--format=html", "--out", page).code == 0
    assert "candidate:kernels.py:heap_scratch" in page.read_text()


def test_the_tuned_kernel_needs_almost_no_memory(measured):
    (row,) = measured.measurements(contender="tuned")
    assert row["output_bytes"] == 16 * 2
    assert 0 < row["peak_bytes"] < MIB


@pytest.mark.parametrize("name", ["heap_scratch", "mapped_scratch"])
def test_memory_that_bypasses_torch_is_counted(measured, name):
    (row,) = measured.measurements(contender=f"candidate:kernels.py:{name}")
    assert 60 * MIB < row["peak_bytes"] < 80 * MIB


def test_a_model_folder_adds_cases_from_its_logits(assay, tmp_path):
    import tokenizers
    import transformers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    bytewise = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    bytewise.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise).save_pretrained(tmp_path)
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=257, n_positions=40, n_embd=16, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)

    run = assay("run", "logits", f"--model={tmp_path}", f"--case={tmp_path}*", "--rounds=1")
    assert run.code == 0
    assert len(run.checks(contender="tuned", status="pass")) == 16
    assert {row["bytes_moved"] for row in run.measurements(dtype="float32")} == {2 * 39 * 257 * 4}
