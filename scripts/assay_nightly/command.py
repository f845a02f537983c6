"""Runs assay, gates the report against the accepted baseline, and renders it."""

import argparse
import os
import signal
import sys
import traceback
from pathlib import Path

from . import BAD_INPUT, COMMAND, PASSED, Refusal
from .accept import accept
from .history import History, default_folder
from .night import Request, run_night

USAGE = """%(prog)s [OPTIONS] [NAME...] [OPTIONS OF assay run]
       %(prog)s accept [RUN] [--history DIR] [--catalog FILE.py|MODULE]"""


class Interrupted(BaseException):
    """Its argument is the signal."""


def interrupt(number: int, _: object) -> None:
    raise Interrupted(number)


def folder(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("it is empty")
    return Path(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=" ".join(COMMAND),
        usage=USAGE,
        description=__doc__,
        epilog="`accept` makes a run (default: latest) the baseline for its hardware.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--history",
        type=folder,
        metavar="DIR",
        help="or ASSAY_HISTORY (default: one for each catalog, in ~/.local/state/assay)",
    )
    parser.add_argument("--catalog", metavar="FILE.py|MODULE", help="default: assay's own")
    return parser


def history_of(options: argparse.Namespace) -> History:
    return History(options.history or default_folder(options.catalog))


def accept_command() -> int:
    parser = make_parser()
    parser.add_argument("command", choices=["accept"])
    parser.add_argument("run", nargs="?", default="latest")
    options = parser.parse_intermixed_args()
    accept(history_of(options), options.run)
    return PASSED


def dispatch() -> int:
    parser = make_parser()
    add = parser.add_argument
    add("--policy", type=Path, metavar="FILE", help="default: the gate's own")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="default: auto")
    add("--size", choices=["small", "full"], default="full", help="default: full")
    add("--ranks", type=int, metavar="N", help="only so many (default: one a GPU, then 2 and 4)")
    add("--processes", type=int, metavar="N", help="that time a workload (default: 4 if unpaired)")
    add("--originals", metavar="DIR", help="default: ASSAY_ORIGINALS, or the fetched ones")
    add("--against", "--against-commit", "--against-candidate", help=argparse.SUPPRESS)
    add("--out", help=argparse.SUPPRESS)
    options, rest = parser.parse_known_args()
    if rest[:1] == ["accept"]:
        return accept_command()
    if options.out is not None:
        parser.error("--out cannot be set: the report goes to latest/report.json in the history")
    if options.against is not None:
        parser.error("--against and its kin cannot be set: a night runs against its baseline")
    originals = options.originals or os.getenv("ASSAY_ORIGINALS")
    request = Request(
        options.device,
        options.size,
        options.ranks,
        options.processes,
        originals,
        options.policy,
        rest if options.catalog is None else [f"--catalog={options.catalog}", *rest],
    )
    return run_night(history_of(options), request)


def main() -> int:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # As it is under nohup.
            signal.signal(number, interrupt)
    try:
        return dispatch()
    except Interrupted as interrupted:
        print("nightly: interrupted", file=sys.stderr)
        return 128 + interrupted.args[0]
    except (Refusal, OSError) as error:
        print(f"nightly: {error}", file=sys.stderr)
    except Exception:  # Python would exit 1, which means a regression.
        traceback.print_exc()
    return BAD_INPUT
