"""What a catalog record says. docs/catalog.md explains how to write one."""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from .context import FLOATS as FLOATS
from .context import Context
from .given import Given

Function = Callable[..., Any]
Shape = tuple[int, ...]

DEVICES = ("cpu", "cuda")
ANY_WORLD = range(1, 1 << 31)
TWO_OR_MORE = range(2, 1 << 31)

INVALID = "the candidate got an invalid argument"
OUT_OF_RANGE = "the candidate got values beyond float32's range"


class Call:
    """The arguments of one call. Tensors among them are watched for changes, and refilled."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs
        self._find: Callable[[], Sequence[torch.Tensor]] = list

    @property
    def held(self) -> list[torch.Tensor]:
        return list(self._find())

    def holding(self, find: Callable[[], Sequence[torch.Tensor]]) -> "Call":
        """Also treats as inputs the plain tensors that `find` finds in an object such as a model.

        It is asked each time, since a contender may replace a tensor that it is meant to change.
        They are left out of the golden's digest, so their bits may differ between processors.
        """
        self._find = find
        return self


class Bound(NamedTuple):
    """The error allowed to `tuned` and `aten`. Others may also err as careful float32 does."""

    ulps: float = 0.0
    """Units in the last place of the result's dtype."""
    terms: float = 0.0
    """Epsilons of the accumulator, times the size of the terms summed."""


class Tolerance(NamedTuple):
    """How far the original's own rounding may take it from the exact result."""

    absolute: float = 0.0
    relative: float = 0.0
    terms: float = 0.0
    """Epsilons of the case's dtype, times the size of the terms summed."""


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


class Instead(NamedTuple):
    """From a `leeway`: what to compare, and its exact version for the contender's own choices."""

    result: Any
    exact: Any


class Support(NamedTuple):
    """What a candidate takes."""

    dtypes: Sequence[str] = ()
    """Empty for all."""
    layout: str = "strided"
    gradients: bool = True
    lacks: Callable[[Sequence[str]], Sequence[str]] = lambda keywords: ()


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
    """Keywords in use that the original lacks, or a phrase. Such a case has no golden."""
    promise: str | None = None
    """What assay promises here and the original does not, if that is all. Candidates skip it."""
    excuse: str | None = None
    """Why a candidate's failure here is only noted. A case that `raises` needs none."""
    leeway: Function | None = None
    """`leeway(result, *args, **kwargs)` redoes in assay's way what a candidate may do its own, or
    returns an `Instead`."""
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
    """False for a user's inputs, for a series of calls, and where the original's choice varies."""
    original: bool = True
    """False where the original is not run either."""
    repeated: bool = True
    """Whether a second call, on new values, looks for a cached result."""
    parameters: Sequence[str] = ()
    """The names of the positional arguments, where `drive` does not show them."""
    choices: str = ""
    about: str = ""
    """Of an input that was made from a description: its choices in JSON, and in words."""

    @property
    def key(self) -> str:
        return self.name if self.dtype is None else f"{self.name}/{dtype_name(self.dtype)}"

    @property
    def has_golden(self) -> bool:
        return self.golden and self.has_original and "cpu" in self.devices

    @property
    def has_original(self) -> bool:
        return self.original and not self.additions

    @property
    def excused(self) -> str | None:
        return self.excuse or (INVALID if self.raises else None)


@dataclass(frozen=True, kw_only=True)
class Workload(Case):
    """A case that is also timed and measured, once each contender has passed it."""

    reads: int = 0
    writes: int = 0
    """With `reads`, the bytes that each rank must move. They give the floor."""
    uploads: int = 0
    """The bytes that must cross from the host to a GPU, whose link then gives the floor."""
    flops: int = 0
    """Of matrix products in the case's dtype. They give the floor where they take longer."""
    new_bytes: int = 0
    """Of those written, the bytes that go to new pages. On a CPU their faults add to the floor."""
    timed: Function | None = None
    """Replaces `drive` while measuring, where `drive` spends time on observing."""
    reset: Function | None = None
    """Gets the arguments before each measured call, untimed."""
    counters: Callable[[], Mapping[str, float]] | None = None
    """Running totals, such as bytes read. Their growth over one call goes into the report."""
    peers: Mapping[str, Function] = field(default_factory=dict)
    """Other people's implementations, as yardsticks, with the utility's signature."""
    golden: bool = False


def in_new_pages(size: int) -> int:
    """The `new_bytes` of an output of this size. While it is timed, glibc reuses smaller blocks."""
    return size if size > 32 << 20 else 0


@dataclass(frozen=True, kw_only=True)
class Custom:
    """How the user's own shapes, dtypes and tensors become workloads."""

    shaped: Callable[[Shape, torch.dtype], Sequence[Workload]]
    retyped: Callable[[str, str, torch.dtype], Sequence[Workload]]
    """The usual workloads of a size and a device, in another dtype."""
    given: Callable[[Given], Sequence[Workload]] | None = None
    dtype: torch.dtype = torch.float32
    """Of a shape that comes without one."""
    dimensions: Container[int] = range(1, 1 << 31)
    meaning: str = ""
    """What those dimensions are, for someone who gave too few or too many."""
    elements: Callable[[Shape], int] = math.prod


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
    custom: Custom | None = None
    """Without it, `--shape`, `--dtype` and `--inputs` are refused."""
    retired: Mapping[str, str | None] = field(default_factory=dict)
    """The keys of deleted cases, each with that of a case in which its saved inputs replay."""
    reference: Function | None = None
    """Takes the place of the original, for an operator that is not one of assay's."""
    bind: Callable[[Any], Function] | None = None
    """Makes the contender from a namespace of utilities, where its name alone is not enough."""
    bind_original: Callable[[Any], Function] | None = None
    """The same for the originals alone: how their users would do an addition's job."""
    bind_candidate: Callable[[Any], Function] | None = None
    """The same for a candidate, whose namespace has assay's versions of the other utilities."""

    def function(self) -> Function:
        """One that has the utility's signature."""
        import torch_assay

        return self.reference or getattr(torch_assay, self.utility)

    def enter(self, candidate: Function) -> Function:
        """The contender for a function that has the original's signature."""
        if self.bind_candidate is None:
            return candidate
        import torch_assay

        return self.bind_candidate(SimpleNamespace(**vars(torch_assay) | {self.utility: candidate}))


def shape_name(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def addition_names(additions: Sequence[str], quote: str = "") -> str:
    return ", ".join(
        f"{quote}{name}={quote}" if name.isidentifier() else name for name in additions
    )


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
