"""A matrix product that is more accurate than any kernel for `dtype`, float64 included."""

import torch
from torch import Tensor


def _leading(matrix: Tensor, dim: int, bits: int) -> Tensor:
    """Rounded to so many bits of the largest value along `dim`, and 0 where that is not finite."""
    unit = (matrix.abs().amax(dim, keepdim=True).log2().floor() + (1 - bits)).exp2()
    return (matrix / unit).round_().mul_(unit).nan_to_num_(0, 0, 0)


def _split(left: Tensor, right: Tensor, depth: int) -> Tensor:
    """The products of the leading bits add up exactly, in any order (Ozaki's splitting)."""
    if depth == 0:
        return left @ right
    bits = (53 - len(right).bit_length()) // 2
    first, second = _leading(left, 1, bits), _leading(right, 0, bits)
    rest = _split(first, right - second, depth - 1) + _split(left - first, right, depth - 1)
    return first @ second + rest


def product(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """Of float64 matrices, for inputs that were of `dtype`.

    BLAS may add terms one by one, and so err as much as a float64 kernel. Two splits are needed
    where one term is far larger than the others, as a label's is.
    """
    plain = left @ right
    if dtype != torch.float64 or 0 in (*left.shape, *right.shape):
        return plain
    careful = _split(left, right, 2)
    return careful.where(careful.isfinite(), plain)


def add_product(total: Tensor, left: Tensor, right: Tensor, dtype: torch.dtype) -> None:
    """For narrower inputs, which may be huge, with no second tensor of the total's size."""
    if dtype == torch.float64:
        total += product(left, right, dtype)
    else:
        total.addmm_(left, right)
