import os
import subprocess
import sys
from pathlib import Path


def test_no_input_is_read_out_of_bounds():
    run = subprocess.run(
        [sys.executable, "-m", "tests.traffic.fuzz"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "NUMBA_BOUNDSCHECK": "1"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    assert int(run.stdout) > 50_000
