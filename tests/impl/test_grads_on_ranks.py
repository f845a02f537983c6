"""The gradient norm on four real ranks, against the unsharded model."""

import math

import pytest
from ranks import on_four_ranks

FSDP1 = [
    f"FSDP1 {strategy} {original}"
    for strategy in ("FULL_SHARD", "SHARD_GRAD_OP", "HYBRID_SHARD", "NO_SHARD")
    for original in (False, True)
]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    results = on_four_ranks("grads_on_ranks.py", tmp_path_factory.mktemp("ranks"))

    def of(name):
        for result in results:
            assert "crash" not in result[name], result[name]["crash"]
        return [result[name] for result in results]

    return of


@pytest.mark.parametrize(
    "name",
    [
        "pipeline",
        "pipeline x FSDP2",
        "declared stages",
        "declared stages x FSDP2",
        *FSDP1,
        "FSDP1 with an ignored module",
        "declared experts",
        "declared experts with copies",
        "declared sharded experts",
        "named experts",
        "partial stages",
        "wrapped on one rank",
        "None on some ranks",
        "None on all ranks",
        "copies of two widths",
        "copies by other paths",
        "tied by hand",
        "tied in transformers",
        "tied in transformers, but trained apart",
    ],
)
def test_every_rank_gets_the_true_norm(outcomes, name):
    (norm,) = {rank["norm"] for rank in outcomes(name)}
    assert norm == pytest.approx(outcomes(name)[0]["right"], rel=1e-6)


@pytest.mark.parametrize(
    "name",
    [
        "declared stages x FSDP2",
        "declared experts with copies",
        "FSDP1 FULL_SHARD True",
        "FSDP1 HYBRID_SHARD False",
        "last bits of torch.bfloat16",
    ],
)
def test_ranks_with_the_same_names_make_one_collective(outcomes, name):
    assert [rank["collectives"] for rank in outcomes(name)] == [1] * 4


@pytest.mark.parametrize(
    "name",
    [
        "stages",
        "experts",
        "experts of one norm",
        "experts with one element",
        "experts with one row",
        "small experts",
        "experts beside bfloat16",
        "experts beside bfloat16 and a None",
        "experts and a None",
    ],
)
def test_copies_that_differ_are_refused_on_every_rank(outcomes, name):
    for rank in outcomes(f"undeclared {name}"):
        assert rank["unchanged"]
        assert "pipeline_stage=" in rank["error"] and "per_rank=" in rank["error"]
        assert name == "stages" or "'expert'" in rank["error"]


@pytest.mark.parametrize("name", ["torch.float32", "torch.bfloat16", "subnormals", "noise"])
def test_copies_that_differ_by_rounding_stop_no_run(outcomes, name):
    (norm,) = {rank["norm"] for rank in outcomes(f"last bits of {name}")}
    assert 0 < norm < math.inf


def test_a_gradient_that_is_not_finite_shows_on_every_rank(outcomes):
    assert all(math.isnan(rank["norm"]) for rank in outcomes("a NaN"))
    assert all(rank["norm"] == math.inf for rank in outcomes("an infinity"))
