"""The bundle and its `qualify`. They use the standard library alone: nothing is installed yet."""

import argparse
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

PASSED, FAILED, BAD_INPUT, NOT_FINISHED = range(4)


class Refusal(Exception):
    """The command cannot go on. It prints the message and exits 2."""


def folder(text: str) -> Path:
    """An option's value. Empty text, as from an unset variable, must not mean `.`."""
    if not text:
        raise argparse.ArgumentTypeError("it is empty")
    return Path(text)
