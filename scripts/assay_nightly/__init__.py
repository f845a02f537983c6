"""The nightly run. It uses the standard library alone, because it starts before the set-up."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
IS_INSTALLED = not (ROOT / "scripts/assay").exists()
SITE = Path(__file__).parents[1] if IS_INSTALLED else ROOT / "build/site"

PASSED, FAILED, BAD_INPUT, CANNOT_JUDGE = range(4)
VERDICTS = (PASSED, FAILED, CANNOT_JUDGE)
OUTCOMES = {PASSED: "passed", FAILED: "failed", BAD_INPUT: "error", CANNOT_JUDGE: "cannot judge"}


class Refusal(Exception):
    """The nightly cannot go on. It prints the message and exits 2."""


def as_typed(path: Path) -> str:
    """A path in the checkout, written so that a printed command also works in another checkout."""
    return str(path.relative_to(ROOT) if Path.cwd() == ROOT else path)


COMMAND = ["assay", "nightly"] if IS_INSTALLED else [as_typed(ROOT / "scripts/nightly")]
