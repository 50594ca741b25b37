"""A suppression rule: reading it from fields or a file, and what it matches."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from oddflow import durations
from oddflow.addresses import Network, address_key, key_range, subnet
from oddflow.models.hosts.finding import HOST_DETECTORS
from oddflow.models.results import DETECTORS
from oddflow.service.monitor.alerts.subjects import PROTOCOL_NUMBERS, Subject
from oddflow.settings import SettingsError, setting_key
from oddflow.traffic.protocols import ICMPV6, WITH_PORTS
from oddflow.traffic.records import PROTOCOL_NAMES

Range = tuple[Any, Any]  # the lowest and the highest value

ALL_DETECTORS = (*DETECTORS, *HOST_DETECTORS)
MATCHED = ("ip", "src_ip", "dest_ip", "dest_port", "proto", "detector")
FIELDS = (*MATCHED, "comment", "expires")
LARGEST_FILE_BYTES = 1 << 20
# fmt: off
_NAMES = {name: name for name in FIELDS} | {
    "subnet": "ip", "host": "ip", "src": "src_ip", "source": "src_ip", "dest": "dest_ip",
    "dst": "dest_ip", "dst_ip": "dest_ip", "destination": "dest_ip", "port": "dest_port",
    "dst_port": "dest_port", "protocol": "proto", "until": "expires",
}
# fmt: on
_PROTOCOLS = {name.lower(): number for name, number in PROTOCOL_NUMBERS.items()}
_PROTOCOLS |= {str(number): number for number in range(256)} | {"icmpv6": ICMPV6, "icmp6": ICMPV6}
_QUOTES = "\"'\u201c\u201d\u2018\u2019"
_WORD = re.compile(r'"[^"]*"|#.*|\d{4}-\d\d-\d\d \d\d:[^\s#]+|[^\s,;=#]+')


@dataclass(frozen=True)
class Rule:
    ip: Network | None = None
    src_ip: Network | None = None
    dest_ip: Network | None = None
    dest_port: tuple[int, int] | None = None
    proto: int | None = None
    detector: str | None = None
    comment: str = ""
    expires: datetime | None = None

    @staticmethod
    def of(fields: Mapping[str, object], now: float | None = None) -> Rule:
        """Empty fields say nothing. With `now`, the expiry may be a length of time."""
        given = {name: str(value).strip() for name, value in fields.items() if value is not None}
        readers = dict.fromkeys(("ip", "src_ip", "dest_ip"), subnet) | {
            "dest_port": _ports,
            "proto": _protocol,
            "detector": _detector,
            "comment": str,
            "expires": lambda text: _expiry(text, now),
        }
        values: dict[str, Any] = {name: readers[name](text) for name, text in given.items() if text}
        if not values.keys() & MATCHED:
            raise SettingsError(f"a rule needs at least one of {', '.join(MATCHED)}")
        rule = Rule(**values)
        if rule.dest_port and rule.proto is not None and rule.proto not in WITH_PORTS:
            raise SettingsError(f"{PROTOCOL_NAMES[rule.proto]} has no ports")
        return rule

    def fields(self) -> dict[str, Any]:
        """For JSON, and for `of`."""
        low, high = self.dest_port or (None, None)
        return {
            "ip": _subnet_text(self.ip),
            "src_ip": _subnet_text(self.src_ip),
            "dest_ip": _subnet_text(self.dest_ip),
            "dest_port": low if low == high else f"{low}-{high}",
            "proto": None if self.proto is None else PROTOCOL_NAMES[self.proto],
            "detector": self.detector,
            "comment": self.comment,
            "expires": self.expires and self.expires.isoformat(timespec="seconds"),
        }

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(ascii(self.fields()).encode()).hexdigest()[:12]

    @cached_property
    def tests(self) -> list[tuple[tuple[int, ...], Range]]:
        """Each must hold: places in a Subject, of which any one has a value in the range."""
        subnets = ((0, 1), self.ip), ((0,), self.src_ip), ((1,), self.dest_ip)
        tests: list[tuple[tuple[int, ...], Range]]
        tests = [(places, key_range(network)) for places, network in subnets if network]
        if self.proto is not None:
            tests.append(((2,), (self.proto, self.proto)))
        if self.dest_port:
            tests.append(((3,), self.dest_port))
        return tests

    def covers(self, subject: Sequence[Any], examples: Sequence[Sequence[Any]]) -> bool:
        """Takes `comparable` subjects. Where flows differ, every example must be in the range."""

        def holds(place: int, low: Any, high: Any) -> bool:
            if subject[place] is not None:
                return bool(low <= subject[place] <= high)
            return low != high and all(low <= example[place] <= high for example in examples)

        return all(any(holds(place, *span) for place in places) for places, span in self.tests)


def comparable(subject: Subject) -> list[Any]:
    return [address_key(value) if isinstance(value, str) else value for value in subject]


def read_rules(path: Path) -> list[Rule]:
    """One rule a line, as `name=value` pairs. A `#` begins its comment."""
    try:
        if path.stat().st_size > LARGEST_FILE_BYTES:
            raise SettingsError(f"{path} is larger than {LARGEST_FILE_BYTES >> 20} MiB")
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise SettingsError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise SettingsError(f"{path}: {error.strerror}") from None
    rules = []
    for number, line in enumerate(text.split("\n"), 1):
        words = _WORD.findall(line)
        comment = words.pop().lstrip("#") if words and words[-1].startswith("#") else ""
        try:
            if words:
                rules.append(Rule.of({"comment": comment} | _named(words)))
        except SettingsError as error:
            raise SettingsError(f"{path}, line {number}: {error}") from None
    return rules


def _named(words: list[str]) -> dict[str, str]:
    fields: dict[str, str] = {}
    rest = (word.strip(_QUOTES) for word in words)
    for word in rest:
        if name := _NAMES.get(setting_key(word).removesuffix(":")):
            value = next(rest, "")
        elif re.search(r"\d\.\d|:.*:", word):  # a subnet alone
            name, value = "ip", word
        else:
            raise SettingsError(
                f"{word!r} is not one of {', '.join(FIELDS)}. Each takes one value: "
                "put a second one on a line of its own"
            )
        if not value.strip():
            raise SettingsError(f"{word} has no value")
        if name in fields:
            raise SettingsError(f"{name} is given twice: put each on a line of its own")
        fields[name] = value
    return fields


def _subnet_text(network: Network | None) -> str | None:
    if network is None:
        return None
    return str(network[0] if network.num_addresses == 1 else network)


def _ports(text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"([0-9]{1,5})(?: *[-:\u2013] *([0-9]{1,5}))?", text):
        low, high = int(match[1]), int(match[2] or match[1])
        if low <= high <= 0xFFFF:
            return low, high
    raise SettingsError(f"{text!r} is not a port, or a range such as 8000-8099")


def _protocol(text: str) -> int:
    if text.lower() not in _PROTOCOLS:
        raise SettingsError(f"{text!r} is not an IP protocol, such as TCP, UDP, ICMP or 47")
    return _PROTOCOLS[text.lower()]


def _detector(text: str) -> str:
    if setting_key(text) not in ALL_DETECTORS:
        raise SettingsError(f"{text!r} is not one of {', '.join(ALL_DETECTORS)}")
    return setting_key(text)


def _expiry(text: str, now: float | None) -> datetime:
    try:
        time = datetime.fromisoformat(text.upper())
        return time.replace(tzinfo=time.tzinfo or UTC, microsecond=0).astimezone(UTC)
    except (ValueError, OverflowError):
        # In a file, a length of time would begin anew whenever the file is read.
        if now is None or not text[-1].isalpha():
            raise SettingsError(
                f"{text!r} is not a time such as 2027-03-01 or 2027-03-01T18:00+01:00"
            ) from None
    return datetime.fromtimestamp(round(now + durations.seconds(text) + 0.5), UTC)
