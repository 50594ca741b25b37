"""The state folder: what a service keeps across restarts."""

from __future__ import annotations

import errno
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from uuid import uuid4

from filelock import BaseFileLock, FileLock, Timeout
from platformdirs import user_state_path

from oddflow.files import replace_file

DEFAULT_STATE = user_state_path("oddflow")
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


def open_state(folder: Path | None) -> Path:
    """Make the folder if it is missing. It says who talked to whom, so it is private."""
    folder = folder or _free_default()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    # A shared folder, such as /tmp or a volume that belongs to another user, is not ours to close.
    if os.name == "posix" and status.st_uid == os.getuid() and not status.st_mode & stat.S_ISVTX:
        folder.chmod(0o700)
    with unless_full():
        tempfile.TemporaryFile(dir=folder).close()  # fail now, and not at the first alert
    return folder


def try_lock(folder: Path) -> BaseFileLock | None:
    """Only one process keeps its alerts and learning in a folder. None if another does."""
    lock = FileLock(folder / "lock", thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return None
    return lock


def identity(folder: Path) -> str:
    """Tells this folder from all others, so that a restart is not taken for a second gateway."""
    path = folder / "identity"
    if path.exists():
        return path.read_text()
    name = uuid4().hex
    with unless_full():  # then the next start has another name, and waits out this one's post
        replace_file(path, name.encode())
    return name


@contextmanager
def unless_full() -> Iterator[None]:
    """For a write at the start, whose other faults are mistakes that the operator should hear of.

    A full disk will have room again, so the service goes on.
    """
    try:
        yield
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise


def _free_default() -> Path:
    """A second service of the same user has a folder of its own."""
    for number in count(1):
        folder = DEFAULT_STATE if number == 1 else DEFAULT_STATE.with_name(f"oddflow-{number}")
        if not folder.exists():
            break
        if lock := try_lock(folder):
            lock.release()
            break
    return folder
