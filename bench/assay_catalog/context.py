"""What a case builds its inputs from."""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)

# Drawing a GPU's full sizes on the host would keep it idle for minutes, so they repeat a shorter
# draw. Its length is a prime, which gives every row another window on it.
_MOST_DRAWN, _PERIOD = 1 << 26, 16_777_213


def rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    """A portable cast. From float64 to 16 bits, some Torch versions round once and some twice."""
    return values.to(torch.promote_types(dtype, torch.float32)).to(dtype)


@dataclass(kw_only=True)
class Context:
    """The place where a case runs, and random numbers with the same bits on every platform.

    Each draw differs from the last, and between ranks unless it is `shared`. To keep the bits
    portable, transform draws only by operations that round exactly (+, -, *, /, `rounded`).
    """

    key: str
    variant: int
    """0, or 1 and 2 for new values of the same shapes, which expose a cached result."""
    device: torch.device
    rank: int
    world: int
    scratch: str
    """A folder that the ranks of one machine share, and that is removed after the run."""
    fill: Callable[[Tensor, int, bool, float, float], None]
    """The harness's generator: `fill(out, seed, normal, scale, shift)`."""
    draws: int = 0

    def folder(self, name: str) -> Path:
        path = Path(self.scratch, name)
        path.mkdir(parents=True, exist_ok=True)
        return path

    def normal(
        self,
        shape: Sequence[int],
        dtype: torch.dtype = torch.float32,
        *,
        std: float = 1.0,
        mean: float = 0.0,
        shared: bool = False,
    ) -> Tensor:
        return self._draw(shape, dtype, shared, True, std, mean)

    def uniform(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, *, shared: bool = False
    ) -> Tensor:
        """Between 0 and 1, before rounding to `dtype`."""
        return self._draw(shape, dtype, shared, False, 1.0, 0.0)

    def integers(self, shape: Sequence[int], below: int, *, shared: bool = False) -> Tensor:
        return self._draw(shape, torch.float64, shared, False, below, 0.0).long()

    def _draw(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        shared: bool,
        normal: bool,
        scale: float,
        shift: float,
    ) -> Tensor:
        self.draws += 1
        stream = f"{self.key} {self.variant} {self.draws} {-1 if shared else self.rank}"
        wide = torch.promote_types(dtype, torch.float32)
        count = math.prod(shape)
        out = torch.empty(count if count <= _MOST_DRAWN else _PERIOD, dtype=wide, device="cpu")
        self.fill(out, zlib.crc32(stream.encode()), normal, scale, shift)
        drawn = out.to(dtype).to(self.device)
        if len(drawn) < count:
            drawn = torch.cat([drawn] * (count // _PERIOD) + [drawn[: count % _PERIOD]])
        return drawn.reshape(shape)
