"""What an incident is found by, and a search as SQL. No value is ever part of the SQL."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from oddflow.addresses import address_key, key_range, subnet
from oddflow.incidents.incident import Incident
from oddflow.incidents.leads import nanoseconds
from oddflow.incidents.rules import detector_name
from oddflow.service.monitor.terms import MAX_NS, domain, instant_ns
from oddflow.settings import SettingsError

MAX_RESULTS = 1000
MAX_WORDS = 16
MAX_ID = 2**53 - 1
_TIME = "an ISO 8601 time, or a length of time ago, such as 24h."

Test = tuple[object, ...]  # SQL, then its values


class Search(BaseModel, extra="forbid"):
    limit: int = Field(default=100, ge=0, le=MAX_RESULTS)
    offset: int = Field(default=0, ge=0, le=10**9)
    order: Literal["newest", "severity"] = "newest"
    id: int | None = Field(default=None, ge=0, le=MAX_ID)
    alerted: bool | None = None
    severity: int | None = Field(default=None, ge=1, le=3, description="Exactly this one.")
    ip: str | None = Field(
        default=None, max_length=100, description="An address or subnet, at either end."
    )
    port: int | None = Field(default=None, ge=0, le=65535, description="A destination port.")
    name: str | None = Field(default=None, max_length=300, description="A domain and all below it.")
    detector: str | None = Field(default=None, max_length=100)
    verdict: Literal["normal", "confirmed", "none"] | None = None
    origin: Literal["tap", "file", "upload"] | None = None
    since: str | None = Field(default=None, max_length=100, description=f"Last seen from {_TIME}")
    until: str | None = Field(default=None, max_length=100, description=f"First seen by {_TIME}")
    q: str | None = Field(
        default=None,
        max_length=300,
        description="Addresses, subnets, domains, ports, IDs and words, which must all match.",
    )

    def condition(self, now: float) -> tuple[str, list[object]]:
        """Raises SettingsError for a value that means nothing."""
        makers: dict[str, Callable[[Any], Test]] = {
            "id": lambda number: ("id = ?", number),
            "alerted": lambda alerted: ("alerted = 1" if alerted else "alerted = 0",),
            "severity": lambda severity: ("severity = ?", severity),
            "ip": _address_test,
            "port": _port_test,
            "name": _domain_test,
            "detector": lambda text: _term_test("detector", *[detector_name(text)] * 2),
            "verdict": lambda text: (
                ("verdict IS NULL",) if text == "none" else ("verdict = ?", text)
            ),
            "origin": lambda origin: ("origin = ?", origin),
            "since": lambda text: ("last_ns >= ?", instant_ns(text, now)),
            "until": lambda text: ("first_ns <= ?", instant_ns(text, now)),
        }
        tests: list[Test] = [("1",)]
        for name, make in makers.items():
            if (value := getattr(self, name)) is not None and str(value).strip():
                try:
                    tests.append(make(value))
                except SettingsError as error:
                    raise SettingsError(f"{name}: {error}") from None
        tests += map(_word_test, _words(self.q or "")[:MAX_WORDS])
        values = [value for _, *own in tests for value in own]
        return " AND ".join(str(test[0]) for test in tests), values

    def ordering(self) -> str:
        return "last_ns DESC, id DESC" if self.order == "newest" else "rank DESC, id DESC"


def terms_of(incident: Incident) -> set[tuple[str, object]]:
    """Every address, port, domain and detector that it holds."""
    parts = [vars(incident), *map(vars, incident.evidence), *incident.examples]

    def values(*keys: str) -> set[str]:
        return {part[key] for part in parts for key in keys if part.get(key) is not None}

    addresses = {*values("src_ip", "dest_ip", "host"), *incident.hosts, *incident.peers}
    return {
        *(("ip", address_key(address)) for address in addresses),
        *(("port", port) for port in values("dest_port")),
        *(("ports", low << 16 | high) for low, high in incident.ports),
        *(("name", _domain_key(name)) for name in {*values("name"), *incident.names}),
        *(("detector", detector) for detector in incident.detectors),
    }


def words_of(incident: Incident) -> str:
    """Each has a space on either side."""
    texts = incident.summary, incident.signature, incident.direction, incident.proto or ""
    technique = vars(incident.technique).values() if incident.technique else ()
    text = " ".join([*texts, *incident.reasons, *incident.detectors, *technique])
    return f" {' '.join(dict.fromkeys(_words(text)))} "


def time_ns(time: datetime) -> int:
    return min(max(nanoseconds(time), 0), MAX_NS)


def _words(text: str) -> list[str]:
    return [word.rstrip(".") or word for word in re.findall(r'[^\s,;()"\0]+', text.lower())]


def _word_test(word: str) -> Test:
    """Only a plain word matches in part, so 192.168.0.1 does not find 192.168.0.10."""
    if re.fullmatch("[0-9]{1,18}", word):
        return _either(("id = ?", int(word)), _port_test(int(word)))
    with suppress(SettingsError):
        return _address_test(word)
    if re.search(r"\w\[?\.]?[^\W\d]", word):
        return _either(("instr(words, ?)", f" {word} "), _domain_test(word))
    return "instr(words, ?)", word


def _either(first: Test, second: Test) -> Test:
    return f"({first[0]} OR {second[0]})", *first[1:], *second[1:]


def _term_test(kind: str, low: object, high: object) -> Test:
    terms = "SELECT incident FROM terms WHERE kind = ? AND term BETWEEN ? AND ?"
    return f"id IN ({terms})", kind, low, high


def _port_test(port: int) -> Test:
    """A range is one term, with its first port in the upper bits."""
    ranges = (
        "SELECT incident FROM terms WHERE kind = 'ports' AND term >> 16 <= ? AND term & 65535 >= ?"
    )
    return _either(_term_test("port", port, port), (f"id IN ({ranges})", port, port))


def _address_test(text: str) -> Test:
    return _term_test("ip", *key_range(subnet(text)))


def _domain_test(text: str) -> Test:
    key = _domain_key(domain(text))
    return _term_test("name", key, f"{key}\U0010ffff")


def _domain_key(name: str) -> str:
    """Backwards, so that a domain and all below it are one range."""
    return "".join(f"{label}." for label in reversed(name.split(".")))
