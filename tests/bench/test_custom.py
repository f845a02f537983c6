"""Workloads from --shape, --dtype and --inputs."""

import math

import pytest
import torch
from safetensors.torch import save_file

from assay_catalog.context import Context
from assay_records import RECORDS
from assay_reference import InputError
from assay_worker import custom

RECORD = {record.utility: record for record in RECORDS}
ENTROPY, LOGPROBS, TOP_P = "entropy_from_logits", "logprobs_from_logits", "top_p_logits"
CLIP = "kai_zhang_clip_grad"

LOGITS = torch.arange(24.0).sin().reshape(2, 3, 4)
LABELS = torch.tensor([[0, 1, 2], [3, 0, 1]])
PROBABILITIES = LOGITS[0].softmax(-1)


def workloads(utility, shapes=(), dtypes=(), inputs=""):
    return custom.workloads(RECORD[utility], [*shapes], [*dtypes], str(inputs), "small", "cpu")


def keys(*arguments, **keywords):
    return [case.key for case in workloads(*arguments, **keywords)]


def call_of(case, variant=0):
    place = {"device": torch.device("cpu"), "rank": 0, "world": 1, "scratch": ""}
    return case.inputs(Context(key="", variant=variant, fill=lambda out, *_: out.fill_(1), **place))


@pytest.fixture
def file(tmp_path):
    def write(metadata=None, **tensors):
        tensors = {name: torch.as_tensor(value).clone() for name, value in tensors.items()}
        save_file(tensors, tmp_path / "mine.safetensors", metadata)
        return tmp_path / "mine.safetensors"

    return write


def test_a_sweep_is_every_combination_once_with_its_backward_pass():
    found = keys(ENTROPY, ["1,8x10, 20", "8X20", "2x3x4"])
    shapes = ["1x10", "1x20", "8x10", "8x20", "2x3x4"]
    assert found == [f"{shape}{way}/bfloat16" for shape in shapes for way in ("", ", backward")]


def test_dtypes_have_many_spellings():
    found = workloads("RunningMoments", ["5"], ["bf16,torch.bfloat16", "FP32", "half, float64"])
    dtypes = [torch.bfloat16, torch.float32, torch.float16, torch.float64]
    assert [case.dtype for case in found if case.worlds is None] == dtypes


@pytest.mark.parametrize("record", [r for r in RECORDS if r.custom], ids=lambda r: r.utility)
def test_a_dtype_alone_keeps_the_usual_shapes_and_floors(record):
    for usual in record.workloads("small", "cpu"):
        retyped = {case.key: case for case in workloads(record.utility, dtypes=[str(usual.dtype)])}
        assert (retyped[usual.key].reads, retyped[usual.key].writes) == (usual.reads, usual.writes)


@pytest.mark.parametrize(
    ("utility", "shape", "traffic"),
    [
        (ENTROPY, "3x10", [(120, 0), (240, 120)]),
        (TOP_P, "3x10", [(120, 120), (360, 240)]),
        ("whiten", "30", [(150, 120), (150, 120)]),
        ("reduce_mean", "30", [(120, 120), (240, 240)]),
        (CLIP, "30", [(120, 0), (240, 120)]),
        ("patch_lora_merge", "3x10x2", [(2 * (120 + 104), 240)]),
    ],
)
def test_the_floor_counts_the_bytes_of_the_shape(utility, shape, traffic):
    assert [(case.reads, case.writes) for case in workloads(utility, [shape], ["f32"])] == traffic


@pytest.mark.parametrize(
    ("utility", "options", "message"),
    [
        *(
            (ENTROPY, {"shapes": [text]}, "positive sizes joined by x")
            for text in ("", "4x", "0x5", "-1x5", "2.5x3", "4,,5x6", "4*5", "٣x3", "9" * 5000)
        ),
        (ENTROPY, {"shapes": ["100"]}, "needs rows and a vocabulary"),
        (ENTROPY, {"shapes": ["x".join("1" * 9)]}, "has 9 dimensions"),
        (ENTROPY, {"shapes": ["x".join(["1,2,3,4,5,6,7,8,9,10"] * 8)]}, "100,000,000 shapes"),
        (ENTROPY, {"shapes": ["1000000x1000000000"]}, "memory can verify"),
        (ENTROPY, {"dtypes": ["int8"]}, "needs one of float64, float32, bfloat16, float16"),
        (ENTROPY, {"shapes": ["2x3"], "inputs": "x.safetensors"}, "exclude each other"),
        (ENTROPY, {"inputs": "x.pt"}, "needs a .safetensors file"),
        (ENTROPY, {"inputs": "absent.safetensors"}, "no such file"),
        ("patch_lora_merge", {"shapes": ["5"]}, "outputs and inputs"),
        ("patch_lora_merge", {"inputs": "x.safetensors"}, "takes a model"),
        ("pad_sequences", {"shapes": ["2x3"]}, "takes no --shape"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_option_is_refused_with_its_cause(utility, options, message):
    with pytest.raises(InputError, match=message):
        workloads(utility, **options)


def test_the_first_call_gets_the_values_and_scalars_of_the_file(file):
    path = file({"topp": "0.5", "format": "pt"}, logits=PROBABILITIES, min_topk=2)
    forward, backward = workloads(TOP_P, inputs=path)
    assert (forward.name, backward.name) == ("mine.safetensors 3x4", f"{forward.name}, backward")
    call = call_of(forward)
    assert torch.equal(call.args[0], PROBABILITIES)
    assert call.kwargs == {"topp": 0.5, "min_topk": 2}


@pytest.mark.parametrize("utility", [ENTROPY, "whiten", TOP_P])
def test_each_variant_of_even_one_row_has_another_result(file, utility):
    path = file(**{"xs" if utility == "whiten" else "logits": PROBABILITIES[:1]})
    calls = [call_of(workloads(utility, inputs=path)[0], variant) for variant in range(3)]
    first, *others = (RECORD[utility].exact(*call.args).value for call in calls)
    assert not any(torch.allclose(first, other) for other in others)


def test_a_dtype_casts_the_values_and_not_the_labels(file):
    case = workloads(LOGPROBS, dtypes=["bf16"], inputs=file(logits=LOGITS, labels=LABELS))[0]
    assert [tensor.dtype for tensor in call_of(case).args] == [torch.bfloat16, torch.int64]


def test_gradients_are_clipped_only_if_their_norm_is_over_the_limit(file, tmp_path):
    over = file(a=[3.0], b=[4.0], max_norm=4.5).rename(tmp_path / "over.safetensors")
    assert keys(CLIP, inputs=over) == ["over.safetensors 2 parameters, clipped/float32"]
    assert keys(CLIP, inputs=file(a=[3.0], max_norm=4.5)) == [
        "mine.safetensors 1 parameters/float32"
    ]


@pytest.mark.parametrize(
    ("utility", "contents", "message"),
    [
        (ENTROPY, {}, "needs a tensor named 'logits', but the file has no tensors"),
        (LOGPROBS, {"logits": LOGITS}, "named 'labels', but the file has 'logits'"),
        (ENTROPY, {"logits": LOGITS, "labels": LABELS}, "'chunk_size', but not 'labels'"),
        (ENTROPY, {"logits": LABELS}, "needs floats"),
        (ENTROPY, {"logits": LOGITS[:0]}, "needs values in 'logits'"),
        (ENTROPY, {"logits": LOGITS[0, 0]}, "2 or more dimensions"),
        (ENTROPY, {"logits": [[0, math.nan]]}, "has NaN"),
        (ENTROPY, {"logits": LOGITS, "chunk_size": 0}, "positive 'chunk_size'"),
        (ENTROPY, {"logits": LOGITS, "chunk_size": 1.5}, "of type int, but got 1.5"),
        (LOGPROBS, {"logits": LOGITS, "labels": LABELS[0]}, r"shape \[2, 3\], but got int64 \[3\]"),
        (LOGPROBS, {"logits": LOGITS, "labels": LABELS - 100}, "label -100.*'ignore_index'"),
        ("get_category_distribution_entropy", {"logits": LOGITS, "bsz": 4}, "divides the 6 rows"),
        (TOP_P, {"logits": LOGITS}, "needs probabilities"),
        (TOP_P, {"logits": PROBABILITIES, "topp": [0.1, 0.2]}, "one number in 'topp'"),
        (TOP_P, {"logits": PROBABILITIES, "filter_value": -math.inf}, "finite 'filter_value'"),
        (TOP_P, {"logits": PROBABILITIES, "metadata": {"topp": "high"}}, "but got high"),
        (TOP_P, {"logits": PROBABILITIES, "topp": 1, "metadata": {"topp": "1"}}, "twice"),
        ("whiten", {"xs": LOGITS, "mask": LABELS}, r"broadcasts to \[2, 3, 4\]"),
        ("whiten", {"xs": LOGITS, "mask": LOGITS}, "not negative"),
        (CLIP, {"max_norm": 1.0}, "at least one gradient"),
    ],
)
def test_an_unsuitable_file_is_refused_with_its_cause(file, utility, contents, message):
    with pytest.raises(InputError, match=message):
        workloads(utility, inputs=file(**contents))


@pytest.mark.parametrize("keep", [0, 5, 30, -3])
def test_a_damaged_file_is_refused(file, keep):
    path = file(logits=LOGITS)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(InputError, match=r"mine\.safetensors cannot be read"):
        workloads(ENTROPY, inputs=path)


def test_a_file_too_large_to_verify_is_refused(file, monkeypatch):
    monkeypatch.setattr(custom, "BYTES_PER_ELEMENT", 1 << 60)
    with pytest.raises(InputError, match="has 24 elements in 1 tensors"):
        workloads(ENTROPY, inputs=file(logits=LOGITS))


def test_every_tensor_utility_is_right_and_timed_at_a_shape(assay):
    utilities = {record.utility for record in RECORDS if record.custom} - {"reduce_mean"}
    options = ("--shape=3x67", "--dtype=f16,f64", "--case=*3x67*", "--rounds=1", "--device=cpu")
    run = assay("run", *utilities, *options)
    assert run.code == 0
    timed = {(row["utility"], row["dtype"]) for row in run.measurements(contender="tuned")}
    assert timed == {(utility, dtype) for utility in utilities for dtype in ("float16", "float64")}


def test_a_cached_result_shows_on_the_values_of_a_file(assay, candidates, file):
    path = file(logits=LOGITS[:1, 0].index_fill(-1, torch.tensor(1), -math.inf))
    cached = candidates(ENTROPY, "kernels/wrong_calls.py", ["cached_by_shape"])
    run = assay("verify", ENTROPY, f"--inputs={path}", "--case=mine*", "--no-shrink", *cached)
    (check,) = run.checks(status="fail")
    assert check["contender"].endswith("cached_by_shape")
    assert check["reason"].startswith("with new values at the same address")


def test_a_huge_draw_is_mostly_repeated_but_no_two_rows_are_alike():
    drawn = []

    def fill(out, *_):
        drawn.append(len(out.normal_()))

    place = {"device": torch.device("cpu"), "rank": 0, "world": 1, "scratch": ""}
    values = Context(key="", variant=0, fill=fill, **place).normal([513, 1 << 17], torch.bfloat16)
    assert drawn[0] < values.numel() / 4
    assert values.untyped_storage().nbytes() == values.nbytes
    assert len(values[:, :8].unique(dim=0)) == 513
