"""The SQLite file of the history: opening it, and what happens when it is full or damaged."""

from __future__ import annotations

import sqlite3
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from oddflow.errors import OddflowError
from oddflow.service.runtime import Trouble, log

T = TypeVar("T")

FORMAT = 1
JOURNAL_BYTES = 8 << 20
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
# A search reads only `incidents` and `addresses`, whose rows are short.
_SCHEMA = f"""
BEGIN;
CREATE TABLE incidents (
    id INTEGER PRIMARY KEY, origin TEXT, last_ns INTEGER, rank REAL, score REAL, alerted INTEGER,
    verdict TEXT, detectors INTEGER, dest_port INTEGER, look INTEGER, worth INTEGER,
    changed_at REAL, open_until REAL, words TEXT
);
CREATE INDEX newest ON incidents (last_ns);
CREATE INDEX highest ON incidents (rank);
CREATE INDEX sent ON incidents (last_ns) WHERE alerted = 1;
CREATE INDEX judged ON incidents (verdict, last_ns) WHERE verdict IS NOT NULL;
CREATE INDEX alike ON incidents (look, changed_at);
CREATE INDEX stalest ON incidents (worth, changed_at);
CREATE TABLE bodies (id INTEGER PRIMARY KEY REFERENCES incidents ON DELETE CASCADE, body BLOB);
CREATE TABLE addresses (
    incident INTEGER REFERENCES incidents ON DELETE CASCADE, address BLOB,
    PRIMARY KEY (incident, address)
) WITHOUT ROWID;
CREATE INDEX by_address ON addresses (address);
CREATE TABLE packets (
    id INTEGER PRIMARY KEY, incident INTEGER REFERENCES incidents ON DELETE CASCADE,
    worth INTEGER, saved_at REAL, size INTEGER, head BLOB
);
CREATE INDEX of_incident ON packets (incident);
CREATE INDEX expendable ON packets (worth, saved_at, size);
CREATE TABLE tickets (number INTEGER PRIMARY KEY, ticket TEXT UNIQUE);
CREATE TABLE notes (name TEXT PRIMARY KEY, value BLOB);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class Database:
    """One thread at a time. While the file cannot be opened, it reads as empty."""

    def __init__(self, path: Path, failed: Callable[[], None]) -> None:
        self.replaced = False  # a damaged file was set aside; the caller resets this
        self._path = path
        self._failed = failed
        self._trouble = Trouble(f"saving {path}")
        self._connection: sqlite3.Connection | None = None
        self.write(lambda _: None)

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def read(
        self, query: str, values: Sequence[object] = (), make: Callable[..., T] | None = None
    ) -> list[Any]:
        """The rows, each passed through `make` if that is given."""
        if not self._connection:
            return []
        try:
            rows = self._connection.execute(query, values).fetchall()
        except sqlite3.Error as error:
            self._report(error)
            return []
        try:
            return [make(*row) for row in rows] if make else rows
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
            self._set_aside("a record in it cannot be read")
            return []

    def write(self, change: Callable[[sqlite3.Connection], object]) -> bool:
        """In one transaction. False if nothing was written, which has been reported."""
        try:
            self._connection = self._connection or self._connect()
            changes = self._connection.total_changes
            with self._connection:
                change(self._connection)
        except sqlite3.Error as error:
            self._report(error)
            return False
        if self._connection.total_changes > changes:  # to write nothing proves nothing
            self._trouble.clear()
        return True

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self._path, check_same_thread=False, timeout=1)
        try:
            # With the file to itself, SQLite needs no shared memory, which a full disk refuses.
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")
            [version] = connection.execute("PRAGMA user_version").fetchone()
            if version > FORMAT:
                raise OddflowError(f"{self._path} was written by a newer oddflow")
            # A commit then outlives kill -9 without a wait for the disk. A power cut can lose the
            # last ones, but does no damage.
            connection.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA foreign_keys = ON;"
                f"PRAGMA journal_size_limit = {JOURNAL_BYTES}; PRAGMA temp_store = MEMORY;"
                + ("" if version else _SCHEMA)
            )
        except BaseException:
            connection.close()
            raise
        return connection

    def _report(self, error: sqlite3.Error) -> None:
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGED:
            self._set_aside(str(error))
        else:
            self._trouble.report(OddflowError(str(error)))
            self._failed()

    def _set_aside(self, why: str) -> None:
        self.close()
        self._failed()
        aside = self._path.with_name(f"{self._path.name}.damaged-{time.time_ns()}")
        try:
            for suffix in ("", "-wal"):
                if (part := Path(f"{self._path}{suffix}")).exists():
                    part.rename(f"{aside}{suffix}")
        except OSError as error:
            self._trouble.report(error)
            return
        log.error("the alert history is damaged (%s). It is kept as %s", why, aside)
        self.replaced = True
