"""The history: incidents, their example packets and the deliveries of their alerts."""

from __future__ import annotations

import math
import sqlite3
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from oddflow.incidents.incident import Incident
from oddflow.service.metrics import Metrics
from oddflow.service.monitor import store_v1
from oddflow.service.monitor.database import Database
from oddflow.service.monitor.packets import FlowKey, example_keys
from oddflow.service.monitor.search import Search, terms_of, time_ns, words_of
from oddflow.service.runtime import log
from oddflow.traffic.heads import Heads
from oddflow.traffic.storage import heads_from_bytes

T = TypeVar("T")

VERSION = 2
DAY = 86_400
# When there is no room, what has the lowest priority goes first. So do its packets.
UNSENT, SENT, CONFIRMED, NORMAL = range(4)
KEPT_SECONDS = {UNSENT: 30 * DAY, SENT: 365 * DAY, CONFIRMED: 365 * DAY, NORMAL: 365 * DAY}
MAX_INCIDENTS = 250_000
PACKET_SECONDS = 7 * DAY
MAX_PACKET_BYTES = 256 << 20
# The next training needs these, so they outlast other packets.
MAX_NORMAL_EXAMPLES = 10_000
# A batch comes again only if it was in flight at a crash.
MAX_BATCHES = 50_000
# Of each kind of change, so many wait in memory while the disk is full.
MAX_UNSAVED = 10_000
# After a write has failed, the next try waits this long, since each one repeats the backlog.
RETRY_SECONDS = 5.0

_OF_INCIDENT = "incident INTEGER NOT NULL REFERENCES incidents ON DELETE CASCADE"
# A body is an `Incident` as JSON. A search reads only `incidents` and `terms`, which are short.
_SCHEMA = f"""
CREATE TABLE incidents (
    id INTEGER PRIMARY KEY, origin TEXT, first_ns INTEGER, last_ns INTEGER, severity INTEGER,
    rank REAL, alerted INTEGER, verdict TEXT, priority INTEGER, changed_at REAL, words TEXT
);
CREATE INDEX newest ON incidents (last_ns);
CREATE INDEX highest ON incidents (rank);
CREATE INDEX sent ON incidents (last_ns) WHERE alerted = 1;
CREATE INDEX with_verdict ON incidents (verdict, last_ns) WHERE verdict IS NOT NULL;
CREATE INDEX stalest ON incidents (priority, changed_at);
CREATE TABLE bodies (id INTEGER PRIMARY KEY REFERENCES incidents ON DELETE CASCADE, body BLOB);
CREATE TABLE terms ({_OF_INCIDENT}, kind TEXT, term, PRIMARY KEY (incident, kind, term))
    WITHOUT ROWID;
CREATE INDEX by_term ON terms (kind, term);
CREATE TABLE packets (
    {_OF_INCIDENT}, flow_id INTEGER, window INTEGER, priority INTEGER, saved_at REAL,
    size INTEGER, head BLOB, PRIMARY KEY (incident, flow_id, window)
);
CREATE INDEX expendable ON packets (priority, saved_at, size);
CREATE TABLE deliveries (
    id INTEGER PRIMARY KEY, incident INTEGER, receiver TEXT, output TEXT, place TEXT,
    occasion TEXT, time REAL, event BLOB, state TEXT, error TEXT
);
CREATE INDEX of_incident ON deliveries (incident);
CREATE TABLE batches (number INTEGER PRIMARY KEY, batch_id TEXT UNIQUE);
CREATE TABLE unjudged (name TEXT, place INTEGER, rows BLOB);
CREATE TABLE notes (name TEXT PRIMARY KEY, value BLOB);
"""
_UPSERT = """
INSERT INTO incidents VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE
SET (first_ns, last_ns, severity, rank, alerted, verdict, priority, changed_at, words)
  = (?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11)
"""


class Delivery(NamedTuple):
    """One alert on its way to one output."""

    id: int
    incident: int | None  # None for a digest
    receiver: str  # a digest of its address
    output: str
    place: str
    occasion: str
    time: float
    event: bytes  # while it waits
    state: str = "waiting"  # then "sent" or "lost"
    error: str | None = None


@dataclass
class Changes:
    """What is written in one transaction."""

    incidents: dict[int, Incident] = field(default_factory=dict)
    packets: dict[tuple[int, FlowKey], bytes] = field(default_factory=dict)  # by incident
    deliveries: dict[int, Delivery] = field(default_factory=dict)
    batches: dict[str, None] = field(default_factory=dict)
    notes: dict[str, bytes] = field(default_factory=dict)
    # The parts of lists that grow until they are judged. A part at place 0 begins its list anew.
    unjudged: dict[tuple[str, int], bytes] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def add_deliveries(self, deliveries: Iterable[Delivery]) -> None:
        self.deliveries |= {delivery.id: delivery for delivery in deliveries}

    def update(self, later: Changes) -> None:
        for name, own in vars(self).items():
            for key, value in getattr(later, name).items():
                own.pop(key, None)  # so that they stay in the order of time
                own[key] = value
            for key in list(own)[:-MAX_UNSAVED] if len(own) > MAX_UNSAVED else ():
                del own[key]


class IncidentStore:
    """Any thread may call. While the disk is full, changes wait in memory."""

    def __init__(
        self, state: Path, metrics: Metrics, clock: Callable[[], float] = time.time
    ) -> None:
        failed = metrics.write_errors.labels("history").inc
        self._database = Database(state / "alerts.sqlite", _SCHEMA, VERSION, self._migrate, failed)
        self._clock = clock
        self._lock = threading.RLock()
        self._unsaved = Changes()
        self._retry_at = -math.inf
        self._unreadable: set[object] = set()
        self._skipped = metrics.counter("history_unreadable", "Stored records that were skipped.")

    @contextmanager
    def opened(self) -> Iterator[None]:
        try:
            self.prune()
            yield
        finally:
            with self._lock:
                self._retry_at = -math.inf
                self.save(Changes())
                self._database.close()

    def save(self, changes: Changes) -> None:
        """Never raises. What cannot be written now is written by a later call."""
        with self._lock:
            if time.monotonic() >= self._retry_at:
                with suppress(OSError):
                    return self.save_now(changes)
            return self._unsaved.update(changes)

    def save_now(self, changes: Changes) -> None:
        """Raises OSError, and then `changes` are not kept."""

        def write(connection: sqlite3.Connection) -> None:
            for each in (self._unsaved, changes):
                _write(connection, each, self._clock())

        with self._lock:
            if self._unsaved or changes:
                self._retry_at = time.monotonic() + RETRY_SECONDS
                self._database.write(write)
                self._unsaved, self._retry_at = Changes(), -math.inf

    def prune(self) -> None:
        with self._lock, suppress(OSError):
            self._database.write(lambda connection: _prune(connection, self._clock()))

    def has_batch(self, batch_id: str) -> bool:
        query = "SELECT 1 FROM batches WHERE batch_id = ?"
        return batch_id in self._unsaved.batches or bool(self._read(query, batch_id))

    def note(self, name: str, parse: Callable[[bytes], T]) -> T | None:
        rows = self._read("SELECT name, value FROM notes WHERE name = ?", name)
        return next(iter(self._parsed(rows, parse)), None)

    def unjudged(self, name: str, parse: Callable[[bytes], T]) -> list[T]:
        query = "SELECT name, rows FROM unjudged WHERE name = ? AND length(rows) ORDER BY place"
        return self._parsed(self._read(query, name), parse)

    def last_id(self) -> int:
        return sum(last or 0 for (last,) in self._read("SELECT max(id) FROM incidents"))

    def get(self, number: int) -> Incident | None:
        with self._lock:
            if number in self._unsaved.incidents:
                return self._unsaved.incidents[number]
            return next(iter(self._incidents("id = ?", number)), None)

    def search(self, search: Search) -> tuple[list[Incident], int]:
        condition, values = search.condition(self._clock())
        matching, order = f"FROM incidents WHERE {condition}", f"ORDER BY {search.ordering()}"
        total = sum(count for (count,) in self._read(f"SELECT count(*) {matching}", *values))
        # To walk an index in search of rare matches is slower than to read the table once more.
        order = order.replace("BY ", "BY +") if total < MAX_INCIDENTS // 50 else order
        page = f"id IN (SELECT id {matching} {order} LIMIT ? OFFSET ?) {order}"
        found = self._incidents(page, *values, search.limit, search.offset) if total else []
        return found, total - (min(search.limit, max(0, total - search.offset)) - len(found))

    def recent(self, seconds: float, limit: int) -> list[Incident]:
        """The highest of those that changed so lately, but for those marked normal."""
        chosen = """SELECT id FROM incidents WHERE changed_at >= ? AND verdict IS NOT 'normal'
                    ORDER BY rank DESC LIMIT ?"""
        return self._incidents(f"id IN ({chosen})", self._clock() - seconds, limit)

    def latest(self, origin: str, span_ns: int, limit: int) -> list[Incident]:
        """Those within a span of packet time of the newest. Those that were sent are preferred."""
        newest = "SELECT last_ns FROM incidents WHERE origin = ?1 ORDER BY id DESC LIMIT 1"
        chosen = f"""SELECT id FROM incidents WHERE origin = ?1 AND abs(last_ns - ({newest})) < ?2
                     ORDER BY alerted DESC, id DESC LIMIT ?3"""
        return self._incidents(f"id IN ({chosen}) ORDER BY id", origin, span_ns, limit)

    def with_verdict(self, verdict: str, origin: str) -> list[Incident]:
        return self._incidents("verdict = ? AND origin = ?", verdict, origin)

    def packet_keys(self, incident: int) -> set[FlowKey]:
        with self._lock:
            rows = self._read("SELECT flow_id, window FROM packets WHERE incident = ?", incident)
            return {*rows, *(key for owner, key in self._unsaved.packets if owner == incident)}

    def packets(self, incident: int) -> Heads:
        with self._lock:
            query = "SELECT incident, head FROM packets WHERE incident = ? ORDER BY rowid"
            rows = self._read(query, incident)
            rows += [
                (at, head) for (at, _), head in self._unsaved.packets.items() if at == incident
            ]
        return Heads.concat(self._parsed(rows, heads_from_bytes))

    def normal_packets(self) -> Heads:
        rows = self._read("SELECT incident, head FROM packets WHERE priority = ?", NORMAL)
        return Heads.concat(self._parsed(rows, heads_from_bytes))

    def deliveries(self, incident: int) -> list[Delivery]:
        return self._deliveries("incident", incident)

    def waiting_deliveries(self) -> list[Delivery]:
        return self._deliveries("state", "waiting")

    def _deliveries(self, column: str, value: object) -> list[Delivery]:
        with self._lock:
            rows = self._read(f"SELECT * FROM deliveries WHERE {column} = ?", value)
            known = {row[0]: Delivery(*row) for row in rows} | self._unsaved.deliveries
        return sorted(each for each in known.values() if getattr(each, column) == value)

    def _read(self, query: str, *values: object) -> list[Any]:
        with self._lock:
            return self._database.read(query, values)

    def _incidents(self, condition: str, *values: object) -> list[Incident]:
        query = f"SELECT id, body FROM bodies JOIN incidents USING (id) WHERE {condition}"
        return self._parsed(self._read(query, *values), Incident.model_validate_json)

    def _parsed(self, rows: Sequence[tuple[object, Any]], parse: Callable[[Any], T]) -> list[T]:
        """Each row is a name or an incident's ID, then a value. A bad one is skipped."""
        parsed = []
        for number, stored in rows:
            try:
                parsed.append(parse(stored))
            except (ValueError, LookupError, TypeError, AttributeError, OverflowError, zlib.error):
                if number not in self._unreadable:
                    log.warning("record %s of the history cannot be read, and is skipped", number)
                    self._unreadable.add(number)
                    self._skipped.inc()
        return parsed

    def _migrate(self, old: sqlite3.Connection, new: sqlite3.Connection) -> None:
        query = "SELECT id, body, changed_at FROM bodies JOIN incidents USING (id)"
        for number, body, changed_at in old.execute(query):
            if not (incidents := self._parsed([(number, body)], store_v1.incident_of)):
                new.execute("INSERT INTO notes VALUES (?, ?)", [f"unreadable {number}", body])
                continue
            rows = old.execute("SELECT incident, head FROM packets WHERE incident = ?", [number])
            heads = self._parsed(rows.fetchall(), store_v1.packets_of)
            packets = {(number, key): head for key, head in heads}
            _write(new, Changes({number: incidents[0]}, packets), changed_at)
        scored = old.execute("SELECT number, 'ScoredBatch ' || ticket FROM tickets")
        new.executemany("INSERT INTO batches VALUES (?, ?)", scored)


def _write(connection: sqlite3.Connection, changes: Changes, now: float) -> None:
    run = connection.executemany
    for incident in changes.incidents.values():
        _write_incident(connection, incident, now)
    run(
        "INSERT OR IGNORE INTO packets SELECT id, ?, ?, priority, ?, ?, ? FROM incidents "
        "WHERE id = ?",
        [(*key, now, len(head), head, owner) for (owner, key), head in changes.packets.items()],
    )
    places = ", ".join("?" * len(Delivery._fields))
    run(f"INSERT OR REPLACE INTO deliveries VALUES ({places})", changes.deliveries.values())
    run("INSERT OR IGNORE INTO batches (batch_id) VALUES (?)", zip(changes.batches))
    run("INSERT OR REPLACE INTO notes VALUES (?, ?)", changes.notes.items())
    for (name, place), rows in changes.unjudged.items():
        if place == 0:
            connection.execute("DELETE FROM unjudged WHERE name = ?", [name])
        connection.execute("INSERT INTO unjudged VALUES (?, ?, ?)", [name, place, rows])


def _priority(incident: Incident) -> int:
    if incident.verdict == "normal" and incident.origin == "tap":
        return NORMAL
    return CONFIRMED if incident.verdict else SENT if incident.alerted else UNSENT


def _write_incident(connection: sqlite3.Connection, incident: Incident, now: float) -> None:
    run, number, priority = connection.execute, incident.id, _priority(incident)
    row = (
        *(number, incident.origin, time_ns(incident.first_seen), time_ns(incident.last_seen)),
        *(incident.severity, incident.severity_score, incident.alerted, incident.verdict),
        *(priority, now, words_of(incident)),
    )
    run(_UPSERT, row)
    run("INSERT OR REPLACE INTO bodies VALUES (?, ?)", [number, incident.model_dump_json()])
    terms = terms_of(incident)
    known = set(run("SELECT kind, term FROM terms WHERE incident = ?", [number]))
    for statement, changed in (
        ("DELETE FROM terms WHERE (incident, kind, term) = (?, ?, ?)", known - terms),
        ("INSERT INTO terms VALUES (?, ?, ?)", terms - known),
    ):
        connection.executemany(statement, [(number, *term) for term in changed])
    run(
        "UPDATE packets SET priority = ?1 WHERE incident = ?2 AND priority != ?1",
        [priority, number],
    )
    if priority != NORMAL:  # training is given the examples that the analyst saw
        kept = set(run("SELECT flow_id, window FROM packets WHERE incident = ?", [number]))
        for key in kept.difference(example_keys(incident)):
            run("DELETE FROM packets WHERE (incident, flow_id, window) = (?, ?, ?)", [number, *key])


def _prune(connection: sqlite3.Connection, now: float) -> None:
    run = connection.execute
    for priority, seconds in KEPT_SECONDS.items():
        run(
            "DELETE FROM incidents WHERE priority = ? AND changed_at < ?", [priority, now - seconds]
        )
    run("DELETE FROM packets WHERE priority < ? AND saved_at < ?", [NORMAL, now - PACKET_SECONDS])
    [count] = run("SELECT count(*) FROM incidents").fetchone()
    stalest = "SELECT id FROM incidents ORDER BY priority, changed_at LIMIT ?"
    run(f"DELETE FROM incidents WHERE id IN ({stalest})", [max(0, count - MAX_INCIDENTS)])
    oldest = "SELECT rowid FROM packets WHERE priority = ? ORDER BY saved_at DESC LIMIT -1 OFFSET ?"
    run(f"DELETE FROM packets WHERE rowid IN ({oldest})", [NORMAL, MAX_NORMAL_EXAMPLES])
    sizes = """SELECT rowid AS row, sum(size) OVER (ORDER BY priority DESC, saved_at DESC, size DESC
               ROWS UNBOUNDED PRECEDING) AS so_far FROM packets WHERE priority < ?"""
    surplus = f"SELECT row FROM ({sizes}) WHERE so_far > ?"
    [size] = run("SELECT total(size) FROM packets WHERE priority < ?", [NORMAL]).fetchone()
    if size > MAX_PACKET_BYTES:
        run(f"DELETE FROM packets WHERE rowid IN ({surplus})", [NORMAL, MAX_PACKET_BYTES])
    owner = "SELECT 1 FROM incidents WHERE incidents.id = incident"
    run(f"DELETE FROM deliveries WHERE state != 'waiting' AND NOT EXISTS ({owner})")
    run("DELETE FROM batches WHERE number <= (SELECT max(number) FROM batches) - ?", [MAX_BATCHES])
