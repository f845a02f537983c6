"""One nightly run: measure, gate, render, keep."""

import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from . import BAD_INPUT, CANNOT_JUDGE, COMMAND, OUTCOMES, PASSED, ROOT, VERDICTS, Refusal, as_typed
from .builds import against_baseline, drop_old_builds, keep_build
from .hardware import foresee, hardware_name
from .history import History, Series, default_folder, read_json, write_json
from .program import assay, build
from .worlds import verify_other_worlds

TREND_RUNS = 30
UNPAIRED_PROCESSES = 4
RENDERINGS = {"html": "report.html", "markdown": "summary.md", "junit": "junit.xml"}


@dataclass(frozen=True)
class Request:
    device: str
    size: str
    ranks: int | None
    processes: int | None
    originals: str | None
    policy: Path | None
    others: list[str]
    """Go to `assay run` as they are."""


def _run(
    request: Request, history: History, policy: list[str], report: Path
) -> tuple[list[str], int]:
    """Paired if it can be. Returns the arguments of `assay run`, and its exit code."""
    machine = foresee(request.device, request.ranks, request.size)
    common = ["--device", request.device, "--size", request.size, "--ranks", str(machine["ranks"])]
    fetched = ROOT / "originals"
    if originals := request.originals or (fetched.is_dir() and as_typed(fetched)):
        common += ["--originals", originals]

    def attempt(processes: int, *pairing: str) -> tuple[list[str], int]:
        count = processes if request.processes is None else request.processes
        arguments = [*common, *pairing, "--processes", str(count), *request.others]
        return arguments, assay("run", "--out", report, *arguments)

    if pairing := against_baseline(history.series(hardware_name(machine))):
        arguments, code = attempt(1, *pairing, *policy)
        if code != BAD_INPUT:
            return arguments, code
        print("nightly: running again, without the baseline's build", file=sys.stderr)
    return attempt(UNPAIRED_PROCESSES)


def _render(run: Path, earlier: list[Path], judging: list[str]) -> bool:
    reports = [folder / "report.json" for folder in (*earlier, run)]
    if all(
        assay("render", *reports, "--format", form, "--out", run / file, *judging) == PASSED
        for form, file in RENDERINGS.items()
    ):
        return True
    if not earlier:
        return False
    # One unreadable old report must not cost a month of summaries.
    print("nightly: rendering again, without the earlier runs", file=sys.stderr)
    return _render(run, [], judging)


def _judge(run: Path, series: Series, policy: list[str]) -> tuple[int, str]:
    """Gates and renders. Returns the exit code, and what it rests on."""
    baseline = series.baseline()
    against = ["--baseline", str(baseline / "report.json")] if baseline else []
    gating = [*(against or ["--no-baseline"]), *policy, "--out", str(run / "verdict.json")]
    code = assay("gate", run / "report.json", *gating)
    if code not in VERDICTS:
        return BAD_INPUT, "The gate could not use the report, the baseline or the policy."
    rendered = _render(run, series.runs()[1 - TREND_RUNS :], against + policy)

    if baseline:
        basis = f"The baseline is run {baseline.name}."
    elif not series.folder.exists():
        basis = "This first run has no baseline: only its checks and the policy were judged."
    else:
        basis = "There is still no baseline, and no run passes until one is accepted."
        code = code or CANNOT_JUDGE
    return (code, basis) if rendered else (code or BAD_INPUT, f"{basis} Rendering failed.")


def _accept_command(history: History, run: Path) -> str:
    elsewhere = history.folder != default_folder().absolute()
    option = ["--history", str(history.folder)] if elsewhere else []
    return shlex.join([*COMMAND, "accept", run.name, *option])


def _head_summary(run: Path, lines: list[str]) -> None:
    """The renderer knows neither the run's name, nor that a baseline is overdue."""
    summary = run / RENDERINGS["markdown"]
    rendered = summary.read_bytes() if summary.exists() else b""
    block = "".join(f"    {line}\n" for line in lines)
    summary.write_bytes(f"{block}\n".encode(errors="replace") + rendered)


def run_night(history: History, request: Request) -> int:
    with history.locked(), history.new_run() as run:
        policy = []
        if request.policy:
            policy = ["--policy", str(shutil.copyfile(request.policy, run / "policy.json"))]
        build()
        report = run / "report.json"
        arguments, run_code = _run(request, history, policy, report)
        if run_code not in VERDICTS or not report.exists():
            raise Refusal(f"`assay run` ended with {run_code} and left nothing to judge")
        worlds: list[int] = []
        if request.ranks is None:
            worlds, run_code = verify_other_worlds(report, arguments, run_code)

        found = read_json(report)
        hardware = hardware_name(found["environment"])
        series = history.series(hardware)
        baseline = series.baseline()
        code, basis = _judge(run, series, policy)
        # A GPU that drops out must not turn the night into a first run that passes.
        if others := [] if baseline else history.hardware_with_baselines():
            code = code or CANNOT_JUDGE

        lines = [f"Run {run.name} on {hardware}: {OUTCOMES[code]}.", basis]
        if baseline and "baseline" not in found:
            lines.append("This night is unpaired: that run's build is not at hand, or cannot run.")
        if worlds:
            sizes = " and ".join(map(str, worlds))
            lines.append(f"It includes checks of the distributed cases on {sizes} ranks.")
        if others:
            lines.append(f"Has the hardware changed? There are baselines for {', '.join(others)}.")
        if run_code == PASSED and (code != PASSED or not baseline):
            lines.append(f"To make this run the baseline: {_accept_command(history, run)}")
        _head_summary(run, lines)
        record = {
            "run": run.name,
            "hardware": hardware,
            "arguments": arguments,
            "other_worlds": worlds,
            "baseline": baseline.name if baseline else None,
            "paired": "baseline" in found,
            "run_exit_code": run_code,
            "exit_code": code,
            "outcome": OUTCOMES[code],
        }
        write_json(run / "run.json", record)
        history.keep(run, series)
        if run_code == PASSED:
            keep_build(series, history.latest.resolve())
        drop_old_builds(series)
    print("", *lines, f"Its files are in {history.latest}", sep="\n")
    return code
