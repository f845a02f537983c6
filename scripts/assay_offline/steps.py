"""The steps of a qualification. Each has parts, which keep their results if a later one is cut."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from . import Refusal


@dataclass(frozen=True)
class Part:
    number: str
    title: str
    kind: Literal["assay", "device_tests", "sanitizer", "pytest"]
    arguments: Sequence[str] = ()
    ranks: int = 1

    @property
    def step(self) -> str:
        return self.number.partition(".")[0]

    @property
    def target(self) -> str:
        """What must be built first."""
        return "assay" if self.kind in ("assay", "pytest") else "device_tests"

    @property
    def stem(self) -> str:
        """The name of its files."""
        return "-".join([self.number, *re.findall(r"\w+", self.title)])


def _timed(number: str, title: str, *utilities: str, peers: bool = True) -> Part:
    # assay's own budget at this size is 60 s a utility, which is a third of half an hour in all.
    options = ["--size=full", "--budget=20", *["--peers"] * peers]
    return Part(number, title, "assay", ["run", *(utilities or [title]), *options])


def _on_ranks(number: str, ranks: int, *families: str) -> Part:
    title = f"{' and '.join(families)} on {ranks} ranks"
    return Part(
        number, title, "assay", ["run", *families, f"--ranks={ranks}", "--timeout=45"], ranks
    )


_GRAPHS = "tests/impl/test_graphs.py"

# In each step, what matters most or takes least comes first.
PARTS = [
    Part("1", "the whole catalog", "assay", ["verify"]),
    _timed("2.1", "logprobs_from_logits"),
    _timed("2.2", "entropy_from_logits"),
    _timed("2.3", "token_stats_from_hidden"),
    _timed("2.4", "top_p_logits"),
    # Here and in 2.7 the peers are always entered, and --peers would only compile a whole model.
    _timed("2.5", "kai_zhang_clip_grad", peers=False),
    _timed("2.6", "token_stats"),
    _timed("2.7", "patch_lora_merge", peers=False),
    _timed("2.8", "statistics", "whiten", "get_global_statistics", "RunningMoments"),
    _timed("2.9", "category entropy", "get_category_distribution_entropy"),
    _on_ranks("3.1", 2, "grads", "stats"),
    _on_ranks("3.2", 2, "loading"),
    _on_ranks("3.3", 4, "grads", "stats"),
    _on_ranks("3.4", 4, "loading"),
    Part("4.1", "tests/cuda on the device", "device_tests"),
    Part("4.2", "memcheck", "sanitizer", ["--tool=memcheck"]),
    Part("4.3", "graph capture", "pytest", [_GRAPHS]),
    Part(
        "4.4", "the other GPU tests", "pytest", ["tests/impl", "tests/bench", f"--ignore={_GRAPHS}"]
    ),
    Part("4.5", "racecheck", "sanitizer", ["--tool=racecheck"]),
]


def _places(number: str) -> list[int]:
    return [place for place, part in enumerate(PARTS) if number in (part.number, part.step)]


def select(text: str) -> list[Part]:
    """The parts that text such as `1,3` or `2.4-4` picks, in their own order."""
    chosen: set[int] = set()
    for item in re.split(r"[,\s]+", text.strip()):
        first, dash, last = item.partition("-")
        start, end = _places(first), _places((last or PARTS[-1].step) if dash else first)
        if not start or not end or start[0] > end[-1]:
            raise Refusal(
                f"--steps needs steps from 1 to {PARTS[-1].step} or their parts, as in 1,3 or "
                f"2.4-4, but got '{item}'; --help lists them"
            )
        chosen.update(range(start[0], end[-1] + 1))
    return [PARTS[place] for place in sorted(chosen)]


def spell(parts: Sequence[Part]) -> str:
    """Short text from which `select` gives these parts."""
    items = []
    for wanted, group in groupby(range(len(PARTS)), key=lambda place: PARTS[place] in parts):
        if wanted:
            run = list(group)
            first, last = PARTS[run[0]], PARTS[run[-1]]
            opens, closes = run[0] == _places(first.step)[0], run[-1] == _places(last.step)[-1]
            if first.step == last.step and opens != closes:
                opens = closes = False
            ends = [first.step if opens else first.number, last.step if closes else last.number]
            items.append("-".join(dict.fromkeys(ends)))
    return ",".join(items)
