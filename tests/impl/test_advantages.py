"""group_advantages as a user meets it. The catalog checks its accuracy, on ranks too."""

import statistics

import pytest
import torch
from torch.testing import assert_close

from torch_assay import group_advantages


@pytest.mark.usefixtures("version")
@pytest.mark.parametrize("groups", [3, [7, 7, 7, -1, -1, -1]])
def test_each_group_is_normalised_by_itself(device, groups):
    rewards = torch.tensor([1.0, 2, 3, 5, 5, 5], device=device, requires_grad=True)
    found = group_advantages(rewards, groups, eps=0)
    assert found.tolist() == [-1, 0, 1, 0, 0, 0]
    assert not found.requires_grad


@pytest.mark.usefixtures("version")
@pytest.mark.parametrize("scale", [False, True])
def test_a_large_group_in_float64_keeps_its_digits(device, scale):
    values = [8.1] + [0.1, 0.7] * 5000
    mean, spread = statistics.mean(values), statistics.stdev(values) if scale else 1
    rewards = torch.tensor(values, dtype=torch.float64, device=device)
    found = group_advantages(rewards, len(values), eps=0, scale=scale)
    assert_close(found, (rewards - mean) / spread, rtol=1e-15, atol=4e-15 / spread)


@pytest.mark.usefixtures("version")
def test_an_infinite_reward_gives_the_others_an_infinite_disadvantage(device):
    rewards = torch.tensor([1, torch.inf, 2, 1, 2, 3], dtype=torch.float64, device=device)
    found = group_advantages(rewards, 3, scale=False)
    assert found[[0, 2, 3, 4, 5]].tolist() == [-torch.inf, -torch.inf, -1, 0, 1]


def test_it_compiles_to_one_graph():
    compiled = torch.compile(group_advantages, backend="aot_eager", fullgraph=True)
    rewards = torch.randn(8)
    assert_close(compiled(rewards, 4), group_advantages(rewards, 4))


@pytest.mark.parametrize(
    ("groups", "keywords", "cause"),
    [
        (2, {"scale": "none"}, "True or False"),
        (2, {"correction": 2}, "from 0 to 1"),
        (0, {}, "divides the 2 rewards"),
        (["a", "b"], {}, "integer ids"),
        ([0.5, 1], {}, "an integer id for each reward"),
    ],
)
def test_bad_arguments_are_refused(groups, keywords, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        group_advantages(torch.ones(2), groups, **keywords)
