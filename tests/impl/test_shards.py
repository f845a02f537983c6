"""The shard arithmetic, against distribute_tensor at every coordinate of a mesh."""

import math

import pytest
import torch
import torch.distributed as dist
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore

from torch_assay._C.loading import _shard_ranges


@st.composite
def layouts(draw):
    """A shape, and axes of (size, coordinate, dim, split_factor). A dim of -1 replicates."""
    shape = draw(st.lists(st.integers(0, 13), min_size=1, max_size=3))
    axes = []
    for size in draw(st.lists(st.integers(1, 4), min_size=1, max_size=3)):
        coordinate, dim = draw(st.integers(0, size - 1)), draw(st.integers(-1, len(shape) - 1))
        axes.append((size, coordinate, dim, draw(st.integers(1, 3))))
    return shape, axes


def distributed(whole, axes):
    """Without a source rank, distribute_tensor sends nothing, so one process can be any rank."""
    sizes, rank, placements = tuple(axis[0] for axis in axes), 0, []
    for size, coordinate, dim, factor in axes:
        rank = rank * size + coordinate
        strided = _StridedShard(dim, split_factor=factor)
        placements.append(Replicate() if dim < 0 else Shard(dim) if factor == 1 else strided)
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=math.prod(sizes))
    try:
        mesh = init_device_mesh("cpu", sizes)
        return distribute_tensor(whole, mesh, placements, src_data_rank=None).to_local()
    finally:
        dist.destroy_process_group()


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(layouts())
@example(([7, 3], [(2, 1, 0, 2), (2, 0, 0, 1)]))
@example(([2, 5], [(4, 3, 0, 1)]))
def test_the_byte_ranges_hold_what_distribute_tensor_gives(layout):
    shape, axes = layout
    expected = distributed(torch.arange(math.prod(shape)).reshape(shape), axes)
    local_shape, ranges = _shard_ranges(shape, axes, 8)
    assert local_shape == list(expected.shape)
    elements = [byte // 8 for begin, end in ranges for byte in range(begin, end, 8)]
    assert elements == expected.flatten().tolist()
    assert not {end for _, end in ranges} & {begin for begin, _ in ranges}, (
        "ranges should be joined"
    )


def test_a_shard_of_the_first_dimension_is_one_range_however_large():
    assert _shard_ranges([1 << 20, 1 << 20], [(4, 1, 0, 1)], 2)[1] == [(1 << 39, 1 << 40)]


def test_a_scalar_is_one_element():
    assert _shard_ranges([], [(2, 1, -1, 1)], 4) == ([], [(0, 4)])


@pytest.mark.parametrize("axis", [(2, 2, 0, 1), (0, 0, 0, 1), (2, 0, 1, 1), (2, 0, 0, 0)])
def test_an_axis_that_does_not_fit_is_refused(axis):
    with pytest.raises(ValueError, match="cannot take part"):
        _shard_ranges([4], [axis], 1)
