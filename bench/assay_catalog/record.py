"""What a catalog record says. docs/catalog.md explains how to write one."""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import torch

from .context import Context

Function = Callable[..., Any]

DEVICES = ("cpu", "cuda")
FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
ANY_WORLD = range(1, 1 << 31)


class Call:
    """The arguments of one call. Tensors among them are watched for changes, and refilled."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs
        self.held: list[torch.Tensor] = []

    def holding(self, *tensors: torch.Tensor) -> "Call":
        """Also treats as inputs these plain tensors, which hide inside an object such as a model.

        They are left out of the golden's digest, so their bits may differ between processors.
        """
        self.held.extend(tensors)
        return self


class Bound(NamedTuple):
    """The error allowed against the exact version."""

    ulps: float = 0.0
    """Units in the last place of the result's dtype."""
    terms: float = 0.0
    """Epsilons of the accumulator, times the size of the terms summed."""


class Tolerance(NamedTuple):
    """How far the original's own rounding may take it from the exact result."""

    absolute: float = 0.0
    relative: float = 0.0


@dataclass(frozen=True)
class Divergence:
    """Declares that the original is wrong here. The case's exact version is the right result."""

    reason: str
    _: KW_ONLY
    devices: Sequence[str] = DEVICES
    fatal: bool = False
    """The original hangs, aborts or returns uninitialised memory: only `record` runs it."""
    certain: bool = True
    """False where it depends on the data. Only a case without a golden may say so."""


def call(utility: Function, /, *args: Any, **kwargs: Any) -> Any:
    return utility(*args, **kwargs)


def returns(result: object) -> Function:
    """An exact version for one case, whose right result is known."""
    return lambda *args, **kwargs: result


@dataclass(frozen=True)
class Case:
    """One input, and how to observe what a utility does with it."""

    name: str
    inputs: Callable[[Context], Call]
    dtype: torch.dtype | None = None
    """Chooses the tolerance. With the name, it identifies the case."""
    _: KW_ONLY
    drive: Function = call
    """`drive(utility, *args, **kwargs)` returns what is compared: tensors and plain values."""
    exact: Function | None = None
    """Replaces the record's exact version. It gets the same arguments, and changes none."""
    raises: type[BaseException] | None = None
    """The right result is this exception."""
    divergence: Divergence | None = None
    max_error: float = math.inf
    """A promise tighter than the record's bound."""
    additions: Sequence[str] = ()
    """Keywords in use that the original lacks. Such a case has no golden."""
    mutates: bool = False
    """Changing the inputs is the job, so `drive` must return the changed values."""
    devices: Sequence[str] = DEVICES
    worlds: Container[int] | None = None
    """The world sizes it runs at, or None to run in a lone process with no process group."""
    mesh: Callable[[int], str] | None = None
    """Describes the layout at a world size, for the report."""
    replicated: Function | None = None
    """Picks from the result the part whose bits must be the same on every rank."""
    needs: Callable[[], str | None] | None = None
    """Returns why the case cannot run on this machine, if it cannot."""
    golden: bool = True
    """False where the inputs are not the project's own, as with a user's model."""

    @property
    def key(self) -> str:
        return self.name if self.dtype is None else f"{self.name}/{dtype_name(self.dtype)}"

    @property
    def has_golden(self) -> bool:
        return self.golden and not self.additions and "cpu" in self.devices


@dataclass(frozen=True, kw_only=True)
class Workload(Case):
    """A case that is also timed and measured, once each contender has passed it."""

    reads: int = 0
    writes: int = 0
    """With `reads`, the bytes that each rank must move. They give the floor."""
    timed: Function | None = None
    """Replaces `drive` while measuring, where `drive` spends time on observing."""
    reset: Function | None = None
    """Gets the arguments before each measured call, untimed."""
    counters: Callable[[], Mapping[str, float]] | None = None
    """Running totals, such as bytes read. Their growth over one call goes into the report."""
    peers: Mapping[str, Function] = field(default_factory=dict)
    """Other people's implementations, as yardsticks, with the utility's signature."""
    golden: bool = False


@dataclass(frozen=True, kw_only=True)
class Record:
    """Everything that the harness knows about one utility."""

    utility: str
    family: str
    summary: str
    cases: Sequence[Case]
    exact: Function | None = None
    """Without one, the golden is the only oracle."""
    bound: Bound = field(default_factory=Bound)
    tolerances: Mapping[torch.dtype | None, Tolerance] = field(default_factory=dict)
    """By the case's dtype. Without an entry the original must be exact."""
    kernels: bool = False
    """It has a tuned kernel and an ATen version, so there are two contenders."""
    workloads: Callable[[str, str], Sequence[Workload]] = lambda size, device: ()
    on_model: Callable[[str], Sequence[Case]] = lambda model: ()
    """The cases and workloads that `--model` adds."""
    bind: Callable[[Any], Function] | None = None
    """Makes the contender from a namespace of utilities, where its name alone is not enough."""
    bind_original: Callable[[Any], Function] | None = None
    """The same for the originals alone: how their users would do an addition's job."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
