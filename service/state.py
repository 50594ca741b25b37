"""The state folder: what a service keeps across restarts."""

from __future__ import annotations

import errno
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout
from platformdirs import user_state_path

from oddflow.files import PRIVATE
from oddflow.service.runtime import log
from oddflow.settings import SettingsError

DEFAULT_STATE = user_state_path("oddflow")
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
# Long enough for a service that was told to stop to finish its requests and flush its alerts.
LOCK_SECONDS = 20.0
# What version 1 left readable to all who could enter the folder.
_VERSION_1_FILES = (
    *("alerts.sqlite*", "suppressions.json", "thresholds.json", "follow-*.json"),
    *(f"{name}{below}" for name in ("baseline", "models", "training") for below in ("", "/**/*")),
)


def open_state(folder: Path | None) -> Path:
    """Make the folder if it is missing. It says who talked to whom, so other users are kept out.

    Its group keeps the rights that it was given, so that a log shipper can read eve.json.
    """
    folder = folder or DEFAULT_STATE
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    # A shared folder, such as /tmp or a volume that belongs to another user, is not ours to close.
    if not folder.stat().st_mode & stat.S_ISVTX:
        _revoke(folder.resolve(), stat.S_IRWXO)
    for pattern in _VERSION_1_FILES:
        for path in folder.glob(pattern):
            _revoke(path, stat.S_IRWXG | stat.S_IRWXO)
    with unless_full():
        tempfile.TemporaryFile(dir=folder).close()  # fail now, and not at the first alert
    return folder


def _revoke(path: Path, rights: int) -> None:
    with suppress(FileNotFoundError):  # a running service has deleted it
        status = path.lstat()
        ours = os.name == "posix" and status.st_uid == os.getuid()
        if ours and status.st_mode & rights and not stat.S_ISLNK(status.st_mode):
            path.chmod(stat.S_IMODE(status.st_mode) & ~rights)


def folder_lock(folder: Path) -> BaseFileLock:
    """Only the process that holds it keeps its alerts and learning in the folder."""
    return FileLock(folder / "lock", mode=PRIVATE, thread_local=False)


def try_lock(lock: BaseFileLock, seconds: float = 0) -> bool:
    with suppress(Timeout):
        lock.acquire(seconds)
    return lock.is_locked


def wait_for_lock(lock: BaseFileLock) -> None:
    if try_lock(lock):
        return
    folder = Path(lock.lock_file).parent
    log.info("waiting for another oddflow to leave %s", folder)
    if not try_lock(lock, LOCK_SECONDS):
        raise SettingsError(
            f"another oddflow is using {folder}: stop it, or give this one its own --state"
        )


@contextmanager
def unless_full() -> Iterator[None]:
    """For a write whose other faults are mistakes that the operator should hear of.

    A full disk will have room again, so the service goes on.
    """
    try:
        yield
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
