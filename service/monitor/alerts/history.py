"""Every incident with its example packets, for as long and as far as the limits allow."""

from __future__ import annotations

import hashlib
import sqlite3
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import orjson

from oddflow.addresses import address_key
from oddflow.service.bus.findings import Origin
from oddflow.service.monitor.alerts.database import Database
from oddflow.service.monitor.alerts.incident import LIKE_SCORES, Incident
from oddflow.service.monitor.alerts.packets import unpack_head
from oddflow.service.monitor.alerts.search import Search, detector_bits
from oddflow.service.monitor.alerts.severity import MOST_LOOK_ALIKES
from oddflow.service.monitor.alerts.wording import describe
from oddflow.traffic.heads import Heads

DAY = 86_400
# When there is no room, what is worth least goes first. Packets go by the same order.
UNSENT, SENT, CONFIRMED, NORMAL = range(4)
KEPT_SECONDS = {UNSENT: 30 * DAY, SENT: 365 * DAY, CONFIRMED: 365 * DAY, NORMAL: 365 * DAY}
MOST_INCIDENTS = 250_000
PACKET_SECONDS = 7 * DAY
PACKET_BYTES = 256 << 20
# The next training needs these, so they outlast other packets.
MOST_NORMAL_EXAMPLES = 10_000
# A batch comes again only if it was in hand at a crash.
MOST_TICKETS = 10_000
# How much waits in memory while the disk is full.
MOST_UNSAVED = 10_000
LOOK_ALIKE_SECONDS = 7 * DAY

_BODIES = "SELECT body FROM bodies JOIN incidents USING (id) WHERE"
_UPSERT = """
INSERT INTO incidents VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE
SET (last_ns, rank, score, alerted, verdict, detectors, dest_port, look, worth, changed_at,
     open_until, words) = (?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14)
"""


class History:
    """Changes wait in memory until `flush` has written them."""

    def __init__(self, state: Path, failed: Callable[[], None]) -> None:
        self.database = Database(state / "alerts.sqlite", failed)
        self.saved_since_pruning = 0
        self._unsaved: dict[int, Incident | None] = {}  # None deletes it
        self._tickets: dict[str, None] = {}
        self._notes: dict[str, object] = {}

    def keep(self, incident: Incident) -> None:
        self._unsaved[incident.id] = incident

    def drop(self, incident: Incident) -> None:
        self._unsaved[incident.id] = None

    def keep_ticket(self, ticket: str) -> None:
        self._tickets[ticket] = None

    def keep_note(self, name: str, value: object) -> None:
        self._notes[name] = value

    def flush(self, now: float) -> bool:
        if not (self._unsaved or self._tickets or self._notes):
            return True
        if not self.database.write(lambda connection: self._write(connection, now)):
            self._unsaved = dict(list(self._unsaved.items())[-MOST_UNSAVED:])
            self._tickets = dict.fromkeys(list(self._tickets)[-MOST_UNSAVED:])
            return False
        for incident in self._unsaved.values():
            for example in incident.examples if incident else ():
                example.packets = None
        self.saved_since_pruning += len(self._unsaved)
        self._unsaved, self._tickets, self._notes = {}, {}, {}
        return True

    def prune(self, now: float) -> None:
        self.saved_since_pruning = 0
        self.database.write(lambda connection: _prune(connection, now))

    def has_ticket(self, ticket: str) -> bool:
        query = "SELECT 1 FROM tickets WHERE ticket = ?"
        return ticket in self._tickets or bool(self.database.read(query, [ticket]))

    def note(self, name: str) -> Any:
        notes = self.database.read("SELECT value FROM notes WHERE name = ?", [name], orjson.loads)
        return notes[0] if notes else None

    def last_id(self) -> int:
        query = "SELECT max(id) FROM incidents UNION SELECT max(id) FROM packets"
        return max((highest or 0 for (highest,) in self.database.read(query)), default=0)

    def get(self, number: int) -> Incident | None:
        if number in self._unsaved:
            return self._unsaved[number]
        return next(iter(self._incidents("id = ?", number)), None)

    def still_open(self, now: float) -> list[Incident]:
        return self._incidents("open_until > ? ORDER BY id", now)

    def confirmed_on_the_tap(self) -> list[Incident]:
        return self._incidents("verdict = 'confirmed' AND origin = ?", Origin.TAP.value)

    def search(self, search: Search, now: float) -> tuple[list[Incident], int]:
        condition, values = search.condition(now)
        matching, order = f"FROM incidents WHERE {condition}", f"ORDER BY {search.ordering()}"
        total = sum(count for (count,) in self.database.read(f"SELECT count(*) {matching}", values))
        # To walk an index in search of rare matches is slower than to read the table once more.
        order = order.replace("BY ", "BY +") if total < MOST_INCIDENTS // 50 else order
        page = f"id IN (SELECT id {matching} {order} LIMIT ? OFFSET ?) {order}"
        found = self._incidents(page, *values, search.limit, search.offset) if total else []
        return found, total

    def look_alikes(self, incident: Incident, now: float) -> list[str | None]:
        """The verdicts of recent incidents with the same subject that scored about as high."""
        query = """SELECT verdict FROM incidents WHERE look = ? AND changed_at > ? AND score >= ?
                   AND id < ? ORDER BY verdict IS NULL LIMIT ?"""
        least = incident.score() - LIKE_SCORES
        values = _look(incident), now - LOOK_ALIKE_SECONDS, least, incident.id, MOST_LOOK_ALIKES
        return [verdict for (verdict,) in self.database.read(query, values)]

    def with_packets(self, incident: Incident) -> set[int]:
        """The IDs of its examples whose packets are still there."""
        rows = self.database.read("SELECT id FROM packets WHERE incident = ?", [incident.id])
        return {number for (number,) in rows} | {e.id for e in incident.examples if e.packets}

    def packets(self, incident: Incident) -> list[Heads]:
        query = "SELECT head FROM packets WHERE incident = ? ORDER BY id"
        unsaved = [unpack_head(e.packets) for e in incident.examples if e.packets]
        return self.database.read(query, [incident.id], unpack_head) + unsaved

    def normal_packets(self) -> list[Heads]:
        return self.database.read("SELECT head FROM packets WHERE worth = ?", [NORMAL], unpack_head)

    def _incidents(self, condition: str, *values: object) -> list[Incident]:
        return self.database.read(f"{_BODIES} {condition}", values, Incident.from_json)

    def _write(self, connection: sqlite3.Connection, now: float) -> None:
        for incident in filter(None, self._unsaved.values()):
            _write_incident(connection, incident, now)
        # Last, so that the packets of a merged incident have moved by then.
        gone = [[number] for number, incident in self._unsaved.items() if incident is None]
        connection.executemany("DELETE FROM incidents WHERE id = ?", gone)
        tickets = [[ticket] for ticket in self._tickets]
        connection.executemany("INSERT OR IGNORE INTO tickets (ticket) VALUES (?)", tickets)
        notes = [(name, orjson.dumps(value)) for name, value in self._notes.items()]
        connection.executemany("INSERT OR REPLACE INTO notes VALUES (?, ?)", notes)


def _look(incident: Incident) -> int:
    manner = incident.kind, incident.busy, *incident.host_scores()
    look = incident.origin.value, *incident.subject, *manner
    return int.from_bytes(hashlib.blake2b(orjson.dumps(look), digest_size=7).digest())


def _worth(incident: Incident) -> int:
    if incident.verdict == "normal" and incident.origin is Origin.TAP:
        return NORMAL
    return CONFIRMED if incident.verdict else SENT if incident.told else UNSENT


def _write_incident(connection: sqlite3.Connection, incident: Incident, now: float) -> None:
    said, number, worth = describe(incident), incident.id, _worth(incident)
    ends = {example.record[end] for example in incident.examples for end in ("src_ip", "dest_ip")}
    ends |= set(filter(None, incident.subject[:2]))
    texts: Iterable[str] = said["summary"], said["signature"], said["direction"], *said["reasons"]
    words = " ".join([*texts, *said["detectors"][1:], *sorted(ends - set(incident.subject))])
    row = (
        *(number, said["origin"], incident.last_ns, incident.rank, said["score"], said["alerted"]),
        *(incident.verdict, detector_bits(said["detectors"]), said["dest_port"], _look(incident)),
        *(worth, incident.changed_at, incident.open_until, words.lower()),
    )
    connection.execute(_UPSERT, row)
    connection.execute("INSERT OR REPLACE INTO bodies VALUES (?, ?)", [number, incident.to_json()])
    connection.executemany(
        "INSERT OR IGNORE INTO addresses VALUES (?, ?)",
        [(number, address_key(address)) for address in ends],
    )
    shown = orjson.dumps([example.id for example in incident.examples]).decode()
    among = "(SELECT value FROM json_each(?))"
    connection.execute(
        f"DELETE FROM packets WHERE incident = ? AND id NOT IN {among}", [number, shown]
    )
    connection.execute(
        f"UPDATE packets SET incident = ?1, worth = ?2 WHERE id IN {among} "
        "AND (incident, worth) != (?1, ?2)",
        [number, worth, shown],
    )
    connection.executemany(
        "INSERT OR REPLACE INTO packets VALUES (?, ?, ?, ?, ?, ?)",
        [
            (e.id, number, worth, now, len(e.packets), e.packets)
            for e in incident.examples
            if e.packets
        ],
    )


def _prune(connection: sqlite3.Connection, now: float) -> None:
    run = connection.execute
    for worth, seconds in KEPT_SECONDS.items():
        run("DELETE FROM incidents WHERE worth = ? AND changed_at < ?", [worth, now - seconds])
        if worth != NORMAL:
            run(
                "DELETE FROM packets WHERE worth = ? AND saved_at < ?",
                [worth, now - PACKET_SECONDS],
            )
    [count] = run("SELECT count(*) FROM incidents").fetchone()
    stalest = "SELECT id FROM incidents ORDER BY worth, changed_at LIMIT ?"
    run(f"DELETE FROM incidents WHERE id IN ({stalest})", [max(0, count - MOST_INCIDENTS)])
    oldest = "SELECT id FROM packets WHERE worth = ? ORDER BY saved_at DESC LIMIT -1 OFFSET ?"
    run(f"DELETE FROM packets WHERE id IN ({oldest})", [NORMAL, MOST_NORMAL_EXAMPLES])

    [size] = run("SELECT total(size) FROM packets WHERE worth < ?", [NORMAL]).fetchone()
    surplus, cursor = [], run("SELECT id, size FROM packets ORDER BY worth, saved_at")
    while size > PACKET_BYTES:
        number, freed = cursor.fetchone()
        surplus.append([number])
        size -= freed
    cursor.close()
    connection.executemany("DELETE FROM packets WHERE id = ?", surplus)
    newest = "SELECT max(number) FROM tickets"
    run(f"DELETE FROM tickets WHERE number <= ({newest}) - ?", [MOST_TICKETS])
