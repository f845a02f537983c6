"""Patterns of values, of special values and of padding, on a matrix of rows by columns."""

import torch
from torch import Tensor

from .context import Context

VALUES = (
    *("normal", "small", "large", "offset up", "offset down", "uneven rows"),
    *("rising", "falling", "outliers", "ties", "flat rows"),
)
SPECIALS = ("none", "early", "late", "inside", "alone", "scattered", "all but one")
PADDINGS = (
    *("right", "left", "both sides", "inside", "scattered"),
    *("longest first", "shortest first", "none", "all"),
)


def _indices(rows: int, columns: int, context: Context) -> tuple[Tensor, Tensor]:
    row, column = (torch.arange(n, device=context.device) for n in (rows, columns))
    return row[:, None], column


def shaped(
    normal: Tensor,
    pattern: str,
    context: Context,
    *,
    small: float,
    large: float,
    offset: float,
    outlier: float,
) -> Tensor:
    """Changes standard normal draws, perhaps in place. The numbers are in standard deviations."""
    rows, columns = normal.shape
    row, column = _indices(rows, columns, context)
    match pattern:
        case "small" | "large":
            return normal.mul_(small if pattern == "small" else large)
        case "offset up" | "offset down":
            return normal.add_(offset if pattern == "offset up" else -offset)
        case "uneven rows":
            spread, shift = context.uniform((2, rows, 1), normal.dtype)
            return normal.mul_(2 ** (5 * spread - 3)).add_((2 * shift - 1) * offset)
        case "rising" | "falling":
            height = torch.where(row % 2 == 0, offset, 4.0) * (1 if pattern == "rising" else -1)
            return normal.add_(height * (2 * column / columns - 1))
        case "outliers":
            # Counted from the last row, whose end is also the tensor's.
            size = min(outlier, 2 + columns**0.5)
            normal[(rows - 1) % 3 :: 3, [0, -1]] = normal.new_tensor([0.95 * size, size])
            some = normal[rows % 3 :: 3]
            some.scatter_(1, context.integers((len(some), 1), columns), size)
        case "ties":
            return normal.round_()
        case "flat rows":
            normal[1::3], normal[2::3] = normal[1::3, :1].clone(), 0
    return normal


def special_places(rows: int, columns: int, pattern: str, context: Context) -> Tensor:
    """Every row keeps an ordinary value."""
    row, column = _indices(rows, columns, context)
    kept = context.integers((rows, 1), columns)
    match pattern:
        case "early":
            return column < torch.where(row % 2 == 0, columns * 0.9 - 1, kept)
        case "late":
            return (column >= columns - 1 - columns // 100).expand(rows, -1) & (column > 0)
        case "inside":
            start = torch.where(row % 2 == 0, columns // 50, kept // 2)
            return (column > start) & (column < columns - 1 - columns // 20)
        case "alone":
            return (row == rows - 1) & (column == kept) & (column > 0)
        case "scattered":
            return (context.uniform((rows, columns)) < 0.3) & (column != kept)
    return column != kept


def counted(rows: int, columns: int, padding: str, context: Context) -> Tensor:
    """False where there is padding."""
    row, column = _indices(rows, columns, context)
    first, second = (context.integers((rows, 1), max(1, columns // 3) + 1) for _ in range(2))
    end = columns - second - int(columns > 2)
    match padding:
        case "right":
            return column < end
        case "left":
            return column >= columns - end
        case "both sides":
            return (column >= first) & (column < end)
        case "inside":
            return (column <= first // 2) | (column >= end)
        case "scattered":
            return context.uniform((rows, columns)) > 0.25
        case "longest first":
            return column < columns - row * columns // rows
        case "shortest first":
            return column < (row * columns + (rows == 1) * columns) // max(1, rows - 1)
    return torch.full((rows, columns), padding == "none", device=context.device)
