"""What the generator promises of the inputs that it makes from a description."""

import itertools
import json
import math
from random import Random

import pytest
import torch

from assay_catalog import Floats, Labels, Mask, Number, Size, series, values
from assay_catalog.covering import every_pair
from assay_catalog.description import Description
from assay_catalog.record import Support
from assay_catalog.sizes import Space
from assay_catalog.strides import LAYOUTS, laid_out
from assay_reference.exact.traced import Traced

DESCRIPTION = Description(
    arguments={
        "x": Floats("... width", special=[-math.inf]),
        "labels": Labels("...", "width"),
        "mask": Mask("..."),
        "scale": Number(0.5, 2.0, optional=True),
    },
    sizes={"width": Size(8, 8192, multiple=8, real=[5120])},
    elements=100_000,
)
CASES = {case.name: case for case in series.cases(DESCRIPTION)}


def choices(name, seed=0, support=None):
    return [json.loads(part.choices) for part in CASES[name].parts(seed, support)]


@pytest.mark.parametrize("seed", range(20))
def test_every_two_choices_meet_in_far_fewer_sets_than_all(seed):
    random = Random(seed)
    aspects = {f"aspect {i}": range(random.randint(1, 6)) for i in range(random.randint(2, 8))}
    sets = list(every_pair(aspects, random.random))
    for a, b in itertools.combinations(aspects, 2):
        assert {(s[a], s[b]) for s in sets} == set(itertools.product(aspects[a], aspects[b]))
    assert len(sets) <= 2 * math.prod(sorted(map(len, aspects.values()))[-2:])


@pytest.mark.parametrize("seed", range(20))
def test_sizes_keep_to_their_range_their_multiple_and_the_budget(seed):
    random = Random(seed)
    sizes = {
        name: Size(random.randint(0, 8), random.randint(64, 50_000), multiple=random.choice([1, 4]))
        for name in "abc"[: random.randint(1, 3)]
    }
    space, budget, draw = Space(sizes, lambda s: math.prod(s.values())), 1 << 20, random.random
    found = [*space.alone(budget, draw), *space.in_pairs(budget, draw)]
    found += [space.stretched(each, budget, draw) for each in space.stretches()]
    found += [space.drawn(budget, draw) for _ in range(10)]
    for chosen in found:
        assert math.prod(chosen.values()) <= budget
        for name, size in sizes.items():
            assert size.least <= chosen[name] <= size.most and chosen[name] % size.multiple == 0


def test_sizes_reach_both_ends_a_real_model_and_the_edges_of_blocks():
    found = choices("described sizes")
    assert {8, 1024, 1032, 5120, 8192} <= {each["the size of width"] for each in found}
    assert {0, 1, 1024, 1025} <= {each["the size of rows"] for each in found}


def test_only_the_drawn_case_follows_the_seed():
    for name in CASES:
        assert choices(name, 1) == choices(name, 1)
        assert (choices(name, 1) == choices(name, 2)) == (name != "drawn")


def test_a_candidate_gets_a_whole_series_of_what_it_supports():
    found = choices("described pairs", support=Support(["bfloat16"], "contiguous"))
    assert {each["the dtype"] for each in found} == {"bfloat16"}
    assert {each["x layout"] for each in found} == set(LAYOUTS["contiguous"])
    pairs = {(each["x values"], each["mask padding"]) for each in found}
    assert pairs == set(itertools.product(values.VALUES, values.PADDINGS))


@pytest.mark.parametrize("layout", [each for kind in LAYOUTS.values() for each in kind])
def test_a_layout_keeps_the_values_and_has_nan_between_them(layout):
    dense = torch.arange(24.0).view(2, 3, 4)
    tensor = laid_out(dense, layout)
    assert tensor.equal(dense[:1].expand(2, 3, 4) if layout == "expanded" else dense)
    assert ((tensor.stride(), tensor.storage_offset()) == (dense.stride(), 0)) == (
        layout == "contiguous"
    )
    memory = torch.empty(0).set_(tensor.untyped_storage())
    assert (~memory.isnan()).sum() == len(tensor.unique())


def terms_of(function, *inputs):
    trace = Traced()
    with trace.entered():
        result = function(*(torch.tensor(each, dtype=torch.float64) for each in inputs))
    return result, trace.terms(result)


@pytest.mark.parametrize(
    "function",
    [lambda x: x[0] + x[1], torch.sum, lambda x: x @ torch.ones(2), lambda x: x.cumsum(0)[1]],
)
def test_a_sum_that_cancels_has_the_size_of_its_terms(function):
    result, terms = terms_of(function, [1000.0, -1000.0])
    assert result == 0 and 2000 * 0.99 <= terms <= 2000 * 3


def test_terms_follow_writes_through_a_view_and_float32_is_widened():
    def function(x):
        out = torch.zeros(2, dtype=torch.float32)
        out[1:].add_(x[:1].float() - x[1:])
        return out

    result, terms = terms_of(function, [1000.0, 1000.0 - 1e-9])
    assert result.tolist() == pytest.approx([0, 1e-9], rel=1e-3)
    assert terms.tolist() == pytest.approx([0, 2000], rel=1e-3)
