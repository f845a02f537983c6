"""The product with which exact versions judge float64 kernels."""

import math
from fractions import Fraction
from operator import mul

import pytest
import torch
from torch.testing import assert_close

from assay_reference.exact.products import add_product, product

F64 = torch.float64


@pytest.mark.parametrize("length", [1, 63, 4000])
@pytest.mark.parametrize("kind", ["random", "equal", "huge and tiny"])
def test_it_is_rounded_once(length, kind):
    torch.manual_seed(length)
    left, right = torch.randn(3, length, dtype=F64), torch.randn(length, 2, dtype=F64)
    if kind != "random":
        left, right = left[:, :1].expand_as(left), right[:1].expand_as(right)
    if kind == "huge and tiny":
        left, right = left * 1e200, right * 1e-250
    rows, columns = ([list(map(Fraction, line)) for line in m.tolist()] for m in (left, right.T))
    expected = [[float(sum(map(mul, row, column))) for column in columns] for row in rows]
    found = torch.zeros(3, 2, dtype=F64)
    add_product(found, left, right, F64)
    assert_close(found, torch.tensor(expected, dtype=F64), rtol=2**-52, atol=0)


def test_many_small_terms_cancel_one_large_one():
    count = 200_003
    left = torch.full((2, count + 1), 1 / count, dtype=F64)
    left[:, 0] = -1
    found = product(left, torch.full((count + 1, 2), 0.7, dtype=F64), F64)
    expected = float((Fraction(1 / count) * count - 1) * Fraction(0.7))
    assert (found - expected).abs().max() < 2**-52


@pytest.mark.parametrize("value", [0, 5e-324, 1.7e308, math.inf, -math.inf, math.nan])
def test_values_at_the_ends_of_the_range_give_the_plain_product(value):
    left = torch.tensor([[value, 0], [1, 2]], dtype=F64)
    right = torch.tensor([[1, 0.5], [3, 0]], dtype=F64)
    assert_close(product(left, right, F64), left @ right, rtol=0, atol=0, equal_nan=True)
