import ctypes
import os
import tempfile
from pathlib import Path

import pytest

from tests.deploy.files import output_of

CLONE_NEWNET = 0x40000000


@pytest.fixture
def root():
    if os.geteuid():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("this needs root")


@pytest.fixture
def open_folder():
    """Unlike `tmp_path`, other users may enter it."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        yield Path(name)


@pytest.fixture
def own_network(root, program):
    """This thread and its children have a network namespace to themselves, with only loopback."""
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/proc/thread-self/ns/net").open() as before:
        assert libc.unshare(CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
        try:
            output_of(program("ip"), "link", "set", "lo", "up")
            yield
        finally:
            assert libc.setns(before.fileno(), CLONE_NEWNET) == 0
