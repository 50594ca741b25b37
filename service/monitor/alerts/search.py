"""What a search of the history asks for, and that as SQL. No value is ever part of the SQL."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel, Field

from oddflow import durations
from oddflow.addresses import key_range, subnet
from oddflow.service.bus.findings import Origin
from oddflow.service.monitor.alerts.rules import ALL_DETECTORS
from oddflow.service.monitor.alerts.schemas import Detector
from oddflow.service.monitor.alerts.severity import SERIOUS, SEVERE
from oddflow.settings import SettingsError

MOST_RESULTS = 1000
MOST_WORDS = 8
_LATEST_NS = 2**63 - 1
_RANKS = {1: (SEVERE, float("inf")), 2: (SERIOUS, SEVERE), 3: (0.0, SERIOUS)}


class Search(BaseModel):
    limit: int = Field(default=100, ge=0, le=MOST_RESULTS)
    offset: int = Field(default=0, ge=0, le=10**9)
    order: Literal["newest", "severity"] = "newest"
    alerted: bool | None = None
    severity: int | None = Field(default=None, ge=1, le=3, description="Exactly this one.")
    ip: str | None = Field(
        default=None, max_length=100, description="An address or subnet, at either end."
    )
    port: int | None = Field(default=None, ge=0, le=65535, description="The destination port.")
    detector: Detector | None = None
    verdict: Literal["normal", "confirmed", "none"] | None = None
    origin: Origin | None = None
    since: str | None = Field(
        default=None,
        max_length=100,
        description="Last seen at or after this ISO 8601 time, or within a time such as 24h.",
    )
    q: str | None = Field(
        default=None, max_length=200, description="Words in the summary, reasons or addresses."
    )

    def condition(self, now: float) -> tuple[str, list[object]]:
        tests: list[tuple[object, ...]] = [("1",)]
        if self.alerted is not None:
            tests.append(("alerted = 1" if self.alerted else "alerted = 0",))
        if self.severity:
            tests.append(("rank >= ? AND rank < ?", *_RANKS[self.severity]))
        if self.ip and self.ip.strip():
            inside = "id IN (SELECT incident FROM addresses WHERE address BETWEEN ? AND ?)"
            tests.append((inside, *key_range(subnet(self.ip))))
        if self.port is not None:
            tests.append(("dest_port = ?", self.port))
        if self.detector:
            tests.append(("detectors & ?", detector_bits([self.detector])))
        if self.verdict:
            judged = self.verdict != "none"
            tests.append(("verdict = ?", self.verdict) if judged else ("verdict IS NULL",))
        if self.origin:
            tests.append(("origin = ?", self.origin.value))
        if self.since and self.since.strip():
            tests.append(("last_ns >= ?", _nanoseconds(self.since.strip(), now)))
        words = (self.q or "").lower().split(maxsplit=MOST_WORDS - 1)
        tests += [("instr(words, ?)", word) for word in words]
        values = [value for _, *own in tests for value in own]
        return " AND ".join(str(test[0]) for test in tests), values

    def ordering(self) -> str:
        return "last_ns DESC, id DESC" if self.order == "newest" else "rank DESC, id DESC"


def detector_bits(detectors: list[str]) -> int:
    return sum(1 << ALL_DETECTORS.index(detector) for detector in detectors)


def _nanoseconds(text: str, now: float) -> int:
    try:
        # In a URL, the plus of a time zone is a space unless it is escaped.
        head, space, zone = text.rpartition(" ")
        time = datetime.fromisoformat(f"{head}+{zone}" if space and ":" in head else text)
        seconds = time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    except ValueError:
        try:
            seconds = now - durations.seconds(text)
        except SettingsError:
            raise SettingsError(f"since: {text!r} is no time, such as 2027-03-01 or 24h") from None
    return min(max(round(seconds * 10**6) * 1000, 0), _LATEST_NS)
