"""The SQLite file of the history: opening it, and what happens when it is full or damaged."""

from __future__ import annotations

import errno
import sqlite3
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from oddflow.files import PRIVATE, check_version
from oddflow.service.runtime import ErrorLog, log

JOURNAL_BYTES = 8 << 20
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)

Connection = sqlite3.Connection


class Database:
    """One thread at a time. While the file cannot be opened, it reads as empty."""

    def __init__(
        self,
        path: Path,
        schema: str,
        version: int,
        migrate: Callable[[Connection, Connection], None],
        failed: Callable[[], None],
    ) -> None:
        """`migrate` copies from a file of an earlier version to an empty one of this version."""
        self._path = path
        self._schema = f"BEGIN; {schema} PRAGMA user_version = {version}; COMMIT;"
        self._version = version
        self._migrate = migrate
        self._failed = failed
        self._errors = ErrorLog(f"saving {path}")
        self._connection: Connection | None = None

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def read(self, query: str, values: Sequence[object] = ()) -> list[Any]:
        try:
            return self._connection.execute(query, values).fetchall() if self._connection else []
        except sqlite3.DatabaseError as error:
            self._report(error)
            return []

    def write(self, change: Callable[[Connection], object]) -> None:
        """In one transaction. Raises OSError, which has been logged and counted."""
        try:
            self._connection = self._connection or self._open()
            changes = self._connection.total_changes
            with self._connection:
                change(self._connection)
        except (sqlite3.DatabaseError, OSError) as error:
            raise self._report(error) from None
        if self._connection.total_changes > changes:  # to write nothing proves nothing
            self._errors.clear()

    def _open(self) -> Connection:
        connection = _connect(self._path)
        try:
            [found] = connection.execute("PRAGMA user_version").fetchone()
            check_version(self._path, found, self._version)
            if 0 < found < self._version:
                self._upgrade(connection)
                return self._open()
            # A commit then outlives kill -9 without a wait for the disk. A power cut can lose the
            # last ones, but does no damage.
            connection.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA foreign_keys = ON;"
                f"PRAGMA journal_size_limit = {JOURNAL_BYTES}; PRAGMA temp_store = MEMORY;"
                + ("" if found else self._schema)
            )
        except BaseException:
            connection.close()
            raise
        return connection

    def _upgrade(self, old: Connection) -> None:
        """Into a new file, so that a crash loses nothing and no unmasked packet stays behind."""
        log.info("upgrading %s", self._path)
        draft = self._path.with_name(f".{self._path.name}.new")
        draft.unlink(missing_ok=True)
        try:
            with closing(_connect(draft)) as new:
                new.executescript(f"PRAGMA journal_mode = MEMORY; {self._schema}")
                with new:
                    self._migrate(old, new)
            old.execute("PRAGMA journal_mode = DELETE")  # its log must not outlive it
            old.close()
            draft.replace(self._path)
        finally:
            draft.unlink(missing_ok=True)

    def _report(self, error: Exception) -> OSError:
        self._failed()
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if not isinstance(error, OSError):
            number = errno.ENOSPC if code == sqlite3.SQLITE_FULL else errno.EIO
            error = OSError(number, f"the history cannot be used: {error}")
        if code in _DAMAGED:
            self._set_aside()
        else:
            self._errors.report(error)
        return error

    def _set_aside(self) -> None:
        self.close()
        aside = self._path.with_name(f"{self._path.name}.damaged-{time.time_ns()}")
        log.error("the history of incidents is damaged. It is kept as %s", aside)
        for suffix in ("", "-wal"):
            with suppress(OSError):
                Path(f"{self._path}{suffix}").rename(f"{aside}{suffix}")


def _connect(path: Path) -> Connection:
    """SQLite gives its log the mode of the file."""
    path.touch(PRIVATE)
    path.chmod(PRIVATE)
    connection = sqlite3.connect(path, check_same_thread=False, timeout=1)
    # With the file to itself, SQLite needs no shared memory, which a full disk refuses.
    connection.execute("PRAGMA locking_mode = EXCLUSIVE")
    return connection
