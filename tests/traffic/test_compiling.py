"""numba's cache, on a small project whose kernel uses a callee and a constant from elsewhere."""

import subprocess
import sys

import pytest

from tests.service.processes import environment

FILES = {
    "__init__.py": "",
    "sizes.py": "STEP = 1\n",
    "unrelated.py": "",
    "helpers/__init__.py": "",
    "helpers/adding.py": """
from numba import njit
from toy.sizes import STEP

@njit
def add(x):
    return x + STEP
""",
    "kernels.py": """
from oddflow.compiling import cached
from toy.helpers import (
    adding,
)

@cached()
def kernel(x):
    return adding.add(x)
""",
}
SCRIPT = "from toy.kernels import kernel; print(kernel(10), len(kernel.stats.cache_hits))"


@pytest.fixture
def project(tmp_path):
    (tmp_path / "toy" / "helpers").mkdir(parents=True)
    for name, source in FILES.items():
        (tmp_path / "toy" / name).write_text(source)
    return tmp_path / "toy"


def run(project, **variables):
    return subprocess.run(
        [sys.executable, "-B", "-c", SCRIPT],
        cwd=project.parent,
        env=environment(NUMBA_CACHE_DIR="", **variables),
        capture_output=True,
        text=True,
        check=True,
    )


def test_only_an_edit_to_what_a_kernel_imports_compiles_it_again(project):
    assert run(project).stdout == "11 0\n"
    (project / "unrelated.py").write_text("x = 1\n")
    assert run(project).stdout == "11 1\n"
    (project / "sizes.py").write_text("STEP = 2\n")
    assert run(project).stdout == "12 0\n"
    assert sorted(path.suffix for path in project.glob("__pycache__/*")) == [".nbc", ".nbi"]


def test_with_no_folder_to_write_to_it_runs_and_says_what_to_set(project):
    (blocked := project / "__pycache__").touch()  # a file in the way stops even root
    done = run(project, HOME=str(blocked), XDG_CACHE_HOME=str(blocked))
    assert done.stdout == "11 0\n"
    (line,) = done.stderr.splitlines()
    assert "NUMBA_CACHE_DIR" in line
