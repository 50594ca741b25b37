"""The state folder, and its files: versioned, private, and replaced whole.

A write that fails raises OSError. A route then answers 507 for a full disk, and a background loop
tries again.
"""

from __future__ import annotations

import errno
import json
import os
import stat
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
from filelock import BaseFileLock, FileLock, Timeout
from numpy.typing import NDArray
from platformdirs import user_state_path
from pydantic import BaseModel
from safetensors import SafetensorError
from safetensors import numpy as safetensors

from oddflow.errors import OddflowError
from oddflow.files import PRIVATE, check_version, replace_file
from oddflow.service.runtime import log
from oddflow.settings import SettingsError

if TYPE_CHECKING:
    from oddflow.service.metrics import Metrics

DEFAULT_STATE = user_state_path("oddflow")
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
# Long enough for a service that was told to stop to finish its requests and flush its alerts.
LOCK_SECONDS = 20.0
# What version 1 left readable to all who could enter the folder.
_VERSION_1_FILES = (
    *("alerts.sqlite*", "suppressions.json", "thresholds.json", "follow-*.json"),
    *(f"{name}{below}" for name in ("baseline", "models", "training") for below in ("", "/**/*")),
)
Arrays = dict[str, NDArray[Any]]
Json = dict[str, Any]
Value = TypeVar("Value", bound=BaseModel)

_VERSION, _CHECKSUM = "format_version", "crc32"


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


class DamagedError(OddflowError):
    """A file is not as it was written."""


def counting_errors(metrics: Metrics, what: str) -> AbstractContextManager[object]:
    """Counts an OSError in `oddflow_write_errors_total`, and lets it pass. It can be used again."""
    counter: AbstractContextManager[object] = metrics.write_errors.labels(what).count_exceptions(
        OSError
    )
    return counter


class JsonStore(Generic[Value]):
    """One value in a JSON file.

    `migrations[n]` turns the JSON of version n into that of the next, and the present version is
    the one after the last migration. A file that names no version is of version 1.
    """

    def __init__(
        self,
        path: Path,
        kind: type[Value],
        metrics: Metrics,
        what: str,
        migrations: Mapping[int, Callable[[Json], Json]] | None = None,
    ) -> None:
        self.path = path
        self._kind = kind
        self._counting_errors = counting_errors(metrics, what)
        self._migrations = migrations or {}
        self._version = len(self._migrations) + 1

    def load(self) -> Value | None:
        """None if there is no file. Raises DamagedError, or SettingsError for a newer version."""
        try:
            saved = json.loads(self.path.read_bytes())
            version = saved.pop(_VERSION, 1)
            check_version(self.path, version, self._version, SettingsError)
            for old in range(version, self._version):
                saved = self._migrations[old](saved)
            return self._kind.model_validate(saved)
        except FileNotFoundError:
            return None
        except (ValueError, TypeError, KeyError, AttributeError):
            raise DamagedError(f"{self.path} is damaged") from None

    def save(self, value: Value) -> None:
        text = json.dumps({_VERSION: self._version} | value.model_dump(mode="json"))
        with self._counting_errors:
            _write(self.path, text.encode())


def write_arrays(path: Path, arrays: Arrays, version: int) -> None:
    # safetensors would save a strided array's memory as it lies.
    plain = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    marks = {_VERSION: np.array([version]), _CHECKSUM: np.array([_checksum(plain)])}
    _write(path, safetensors.save(plain | marks))


def read_arrays(path: Path, version: int) -> Arrays:
    """Of this version or an earlier one. Raises DamagedError, or SettingsError for a newer one."""
    try:
        arrays: Arrays = safetensors.load(path.read_bytes())
        found, checksum = arrays.pop(_VERSION).item(), arrays.pop(_CHECKSUM).item()
    except (SafetensorError, KeyError, ValueError):
        raise DamagedError(f"{path} is damaged") from None
    check_version(path, found, version, SettingsError)
    if checksum != _checksum(arrays):  # the kernels that read packets check no bounds
        raise DamagedError(f"{path} is damaged: it does not match its checksum")
    return arrays


def nested(group: str, arrays: Arrays) -> Arrays:
    return {f"{group}/{name}": array for name, array in arrays.items()}


def group_of(group: str, arrays: Arrays) -> Arrays:
    """Undoes `nested`."""
    prefix = f"{group}/"
    return {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    replace_file(path, content, PRIVATE)


def _checksum(arrays: Arrays) -> int:
    checksum = 0
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name}{array.dtype.str}{array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.reshape(-1).view(np.uint8).data, checksum)
    return checksum
