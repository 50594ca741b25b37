import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent


def _program(name):
    """The path of a program that the tests drive. Its absence is a skip, but never in CI."""
    path = shutil.which(name)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path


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
