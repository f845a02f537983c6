"""Runs programs within the time that is left."""

import ctypes
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


class Clock:
    """Work ends at the deadline. What has not ended by the hard stop is killed."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.started = seconds, time.monotonic()
        self.margin = min(10, seconds / 20)
        # One margin is for the archive, and two for a program to write what it has.
        self.hard_stop = self.started + seconds - self.margin
        self.deadline = self.hard_stop - 2 * self.margin
        self.signal = 0
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # As it is under nohup.
                signal.signal(number, self._note)

    # It raises nothing, so no signal can spoil the archive.
    def _note(self, number: int, _: object) -> None:
        self.signal = number

    def used(self) -> float:
        return time.monotonic() - self.started

    def left(self) -> float:
        return 0 if self.signal else max(0, self.deadline - time.monotonic())

    @contextmanager
    def at_most(self, seconds: float) -> Iterator[None]:
        early = max(0, self.left() - seconds)
        self.deadline -= early
        self.hard_stop -= early
        try:
            yield
        finally:
            self.deadline += early
            self.hard_stop += early


@dataclass(frozen=True)
class Command:
    words: Sequence[str | Path]
    log: Path
    environment: Mapping[str, str]
    cwd: Path
    keeps_deadline: bool = False
    """It was told the deadline, and must not be interrupted while it writes its report."""


@dataclass
class Ending:
    code: int = 0
    stopped: bool = False
    """The time ran out or a signal came, so the code says nothing."""

    def __str__(self) -> str:
        if self.code < 0:
            return f"ended by signal {-self.code} ({signal.strsignal(-self.code)})"
        return f"exit code {self.code}"


def _become_child() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def _start(command: Command) -> subprocess.Popen[bytes]:
    with command.log.open("ab", buffering=0) as log:
        log.write(os.fsencode(f"$ {shlex.join(map(str, command.words))}\n"))
        return subprocess.Popen(
            command.words,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=command.environment,
            cwd=command.cwd,
            start_new_session=True,
            preexec_fn=_become_child,
        )


def _signal_group(child: subprocess.Popen[bytes], number: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(child.pid, number)


def run(commands: Sequence[Command], clock: Clock) -> list[Ending]:
    """Runs them side by side. Like Ctrl-C, the deadline lets each one end in good order."""
    children: list[subprocess.Popen[bytes]] = []
    endings = [Ending() for _ in commands]
    hard_stop = clock.hard_stop
    try:
        children.extend(map(_start, commands))
        while time.monotonic() < hard_stop and any(child.poll() is None for child in children):
            if clock.signal:
                hard_stop = min(hard_stop, time.monotonic() + clock.margin / 2)
            for command, child, ending in zip(commands, children, endings, strict=True):
                due = clock.signal or not (clock.left() or command.keeps_deadline)
                if due and not ending.stopped and child.poll() is None:
                    ending.stopped = True
                    _signal_group(child, signal.SIGINT)
            time.sleep(0.01)
    finally:
        for child, ending in zip(children, endings, strict=False):
            ending.stopped |= child.poll() is None
            _signal_group(child, signal.SIGKILL)
            # One that is stuck in the GPU's driver never ends.
            with suppress(subprocess.TimeoutExpired):
                ending.code = child.wait(clock.margin / 20)
    return endings
