from collections.abc import Iterable
from typing import Literal, TypeVar

_T = TypeVar("_T")

def pad_sequences(
    seqs: Iterable[list[_T]],
    pad_value: _T,
    padding: Literal["right", "left"] = "right",
    pad_to: int | None = None,
) -> list[list[_T]]: ...
