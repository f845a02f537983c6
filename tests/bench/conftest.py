import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import jsonschema
import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
PROGRAM = ROOT / "build/site/torch_assay/bin/assay"
SCHEMA = json.loads((ROOT / "reports/report.schema.json").read_text())


def refuse_constant(name):
    raise AssertionError(f"{name} is not strict JSON")


@dataclass
class Finished:
    code: int
    out: str
    err: str
    report: dict | None

    def rows(self, kind, wanted):
        return [row for row in self.report[kind] if all(row[k] == v for k, v in wanted.items())]

    def checks(self, **wanted):
        return self.rows("checks", wanted)

    def measurements(self, **wanted):
        return self.rows("measurements", wanted)

    def statuses(self, **wanted):
        return {check["status"] for check in self.checks(**wanted)}


class Assay:
    """Runs the built program as a user would. Every report is held to the schema."""

    program = PROGRAM

    def __init__(self, folders):
        self.folders = folders

    @staticmethod
    def environment(**changes):
        inherited = {k: v for k, v in os.environ.items() if k != "ASSAY_ORIGINALS"}
        path = os.pathsep.join(filter(None, [str(HERE / "fixtures"), os.getenv("PYTHONPATH")]))
        return inherited | {"PYTHONPATH": path} | {k: str(v) for k, v in changes.items()}

    @staticmethod
    def read_report(path):
        report = json.loads(path.read_text(), parse_constant=refuse_constant)
        jsonschema.validate(report, SCHEMA)
        for rows in (report["checks"], report["measurements"]):
            assert len({row["id"] for row in rows}) == len(rows)
        return report

    def __call__(self, *arguments, catalog=None, **variables):
        command = [str(word) for word in (self.program, *arguments)]
        command += [f"--catalog={catalog}"] if catalog else []
        out = self.folders.mktemp("report") / "report.json"
        if command[1] in ("run", "verify"):
            command += [] if "--out" in command else ["--out", str(out)]
            command += [] if any(word.startswith("--seed") for word in command) else ["--seed=1"]
        run = subprocess.run(
            command, env=self.environment(**variables), capture_output=True, text=True, timeout=1500
        )
        print(run.stdout, run.stderr)
        report = self.read_report(out) if out.exists() else None
        return Finished(run.returncode, run.stdout, run.stderr, report)


@pytest.fixture(scope="session")
def assay(tmp_path_factory):
    return Assay(tmp_path_factory)


@pytest.fixture(scope="session")
def originals():
    if "ASSAY_ORIGINALS" not in os.environ:
        pytest.skip("ASSAY_ORIGINALS is not set")
    return Path(os.environ["ASSAY_ORIGINALS"]).absolute()


@pytest.fixture(scope="session")
def candidates():
    """Makes the options that enter these functions of a file in fixtures/ as candidates."""

    def options(utility, file, names):
        return [f"--candidate={utility}={HERE / 'fixtures' / file}:{name}" for name in names]

    return options
