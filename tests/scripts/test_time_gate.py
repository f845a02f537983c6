import json
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts/time_gate.py"


def test_the_gate_that_is_timed_judges_every_row_but_the_originals():
    run = subprocess.run([sys.executable, SCRIPT, "--rows=30"], check=True, capture_output=True)
    result = json.loads(run.stdout)
    assert result["verdicts"] == {"unchanged": 20}
    assert len(result["seconds"]) == 5
