import itertools
import json
from dataclasses import dataclass
from pathlib import Path

import jsonschema
import pytest

SHIPPED = Path(__file__).parents[3] / "reports"
ROUNDS = [1.0, 1.004, 0.996, 1.008, 0.992, 1.002, 0.998]


class Make:
    """Makes reports with no more than the keys that every report must have."""

    @staticmethod
    def row(utility, contender, changes):
        where = {"device": "cpu", "ranks": 1, "backend": None}
        named = {"id": f"{utility}/{contender}", "utility": utility, "contender": contender}
        return named | where | changes

    def check(self, utility="whiten", contender="tuned", **changes):
        result = {"status": "pass", "reason": "", "max_error": 1e-7}
        return self.row(utility, contender, result | changes)

    def measurement(self, utility="whiten", contender="tuned", ms=1.0, **changes):
        work = {"case": "batch", "dtype": "float32", "floor_seconds": 5e-4, "peak_bytes": 4096}
        seconds = [ms * factor / 1000 for factor in ROUNDS]
        return self.row(utility, contender, work | {"seconds": seconds} | changes)

    @staticmethod
    def report(checks=(), measurements=(), **environment):
        rows = {"checks": list(checks), "measurements": list(measurements)}
        return {"schema": "assay.report/1", "environment": environment} | rows

    @staticmethod
    def policy(**lists):
        return {"schema": "assay.policy/1"} | lists

    def timed(self, times, machine=1.0, **environment):
        """Each utility takes its `times` in ms, beside an original that takes 4."""
        rows = [(name, "tuned", ms) for name, ms in times.items()]
        rows += [(name, "original", 4.0) for name in times]
        checks = [self.check(name, contender) for name, contender, _ in rows]
        measurements = [
            self.measurement(name, contender, ms * machine, floor_seconds=5e-4 * machine)
            for name, contender, ms in rows
        ]
        return self.report(checks, measurements, **environment)


@pytest.fixture(scope="session")
def make():
    return Make()


def saver(folder):
    numbers = itertools.count()

    def save(document):
        path = folder / f"input{next(numbers)}.json"
        path.write_bytes(document if isinstance(document, bytes) else json.dumps(document).encode())
        return path

    return save


@pytest.fixture
def save(tmp_path):
    """Writes a document as JSON, or bytes as they are."""
    return saver(tmp_path)


@pytest.fixture(scope="session")
def shipped():
    return lambda name: json.loads((SHIPPED / name).read_text())


@dataclass
class Judged:
    code: int
    out: str
    err: str
    verdict: dict | None

    @property
    def rows(self):
        return {row["id"]: row["verdict"] for row in self.verdict["rows"]}

    @property
    def findings(self):
        return [(finding["topic"], finding["id"]) for finding in self.verdict["findings"]]


@pytest.fixture(scope="session")
def gate(assay, shipped, tmp_path_factory):
    """Every verdict, and every policy that the gate accepts, is held to its schema."""
    verdicts = jsonschema.Draft202012Validator(shipped("verdict.schema.json"))
    policies = jsonschema.Draft202012Validator(shipped("policy.schema.json"))
    save = saver(tmp_path_factory.mktemp("gate"))

    def gate(report, baseline=None, policy=None):
        path = save(report)
        out = path.with_suffix(".verdict")
        options = ["--no-baseline"] if baseline is None else []
        if baseline not in (None, "own"):
            options = ["--baseline", save(baseline)]
        options += [] if policy is None else ["--policy", save(policy)]
        run = assay("gate", path, *options, "--out", out)
        assert out.exists() == (run.code != 2)
        if run.code == 2:
            return Judged(run.code, run.out, run.err, None)
        verdict = json.loads(out.read_text())
        verdicts.validate(verdict)
        assert verdict["exit_code"] == run.code
        if isinstance(policy, dict):
            policies.validate(policy)
        return Judged(run.code, run.out, run.err, verdict)

    return gate
