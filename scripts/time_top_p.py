"""Times top-p on the CPU against `clone()`, and one row on one thread against all of them."""

import statistics
import time
from collections.abc import Callable

import torch

from torch_assay import top_p_logits

VOCABULARY = 151_936
THREADS = torch.get_num_threads()


def in_turns(
    calls: int, *works: tuple[Callable[[], object], int], cold: bool = True
) -> list[float]:
    """The median call of each, on its number of threads."""
    other_data = torch.ones(32 << 20 if cold else 1)
    times: list[list[float]] = [[] for _ in works]
    for _ in range(calls):
        for found, (work, threads) in zip(times, works, strict=True):
            torch.set_num_threads(threads)
            other_data.sum()
            start = time.perf_counter()
            result = work()
            found.append(time.perf_counter() - start)
            del result
    return [statistics.median(found) for found in times]


if __name__ == "__main__":
    torch.manual_seed(0)
    rows = torch.randn(64, VOCABULARY).softmax(-1)
    row = rows[:1]
    ours, copy = in_turns(60, (lambda: top_p_logits(rows), THREADS), (rows.clone, THREADS))
    print(f"64 rows: {ours * 1e3:.2f} ms, {ours / copy:.2f}x the time of clone()")
    for caches in ("warm", "cold"):
        works = [(lambda: top_p_logits(row), threads) for threads in (1, THREADS)]
        one, many = in_turns(300, *works, cold=caches == "cold")
        print(f"one row, {caches}: {many * 1e6:.0f} us, {one / many:.2f}x as fast as on one thread")
