"""A matrix product that is more accurate than any kernel for `dtype`, float64 included."""

import torch
from torch import Tensor


def _leading(matrix: Tensor, dim: int, bits: int) -> Tensor:
    """Rounded to so many bits of the largest value along `dim`, and 0 where that is not finite."""
    exponent = matrix.abs().amax(dim, keepdim=True).frexp().exponent
    unit = torch.ldexp(matrix.new_ones(exponent.shape), exponent - bits)
    return (matrix / unit).round_().mul_(unit).nan_to_num_(0, 0, 0)


def product(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """Of float64 matrices, for inputs that were of `dtype`.

    BLAS may add terms one by one, and so err as much as a float64 kernel. But the products of the
    leading bits add up exactly in any order, and the rest is small (Ozaki's splitting).
    """
    plain = left @ right
    if dtype != torch.float64 or 0 in (*left.shape, *right.shape):
        return plain
    bits = (53 - len(right).bit_length()) // 2
    first, second = _leading(left, 1, bits), _leading(right, 0, bits)
    careful = first @ second + (first @ (right - second) + (left - first) @ right)
    return careful.where(careful.isfinite(), plain)


def add_product(total: Tensor, left: Tensor, right: Tensor, dtype: torch.dtype) -> None:
    """For narrower inputs, which may be huge, with no second tensor of the total's size."""
    if dtype == torch.float64:
        total += product(left, right, dtype)
    else:
        total.addmm_(left, right)
