import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Tests run side by side, and torch's threads would spin while they wait for each other.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

ROOT = Path(__file__).parent.parent


def pytest_make_parametrize_id(val, argname):
    """Parallel processes must name each test alike, and bytes can hold the time, as gzip's do."""
    return argname if isinstance(val, bytes) else None


def _program(name):
    """The path of a program that the tests drive. Its absence is a skip, but never in CI."""
    path = shutil.which(name)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path


@pytest.fixture(scope="session", autouse=True)
def own_cache_folder(tmp_path_factory):
    """A gateway that a test kills leaves its token's link there."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def program():
    return _program


@pytest.fixture(scope="session")
def shared():
    """Public captures that are kept beside the checkout, because their licences differ."""
    folder = ROOT.parent / "shared"
    if not folder.is_dir():
        pytest.skip("the public captures are not beside this checkout")
    return folder


@pytest.fixture(scope="session")
def trained_model(tmp_path_factory):
    """A model folder, trained briefly on the sample of normal traffic."""
    if ready := os.environ.get("ODDFLOW_TEST_MODEL"):  # saves a minute while developing
        return Path(ready)
    # The processes of a parallel run share the folder above their own.
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "model"
    capture = ROOT / "samples" / "normal.pcap.gz"
    command = ["train", capture, "--out", folder, "--effort", "0.15", "--device", "cpu"]
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "model.json").exists():
            subprocess.run([sys.executable, "-m", "oddflow", *command], check=True)
    return folder
