"""A suppression rule: reading it from fields or a file's text, and what it matches.

What could mean less than it would silence is refused.
"""

from __future__ import annotations

import hashlib
import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from ipaddress import ip_interface
from pathlib import Path
from typing import Any

import polars as pl

from oddflow import durations
from oddflow.addresses import KeyRange, Network, address_key, key_range, subnet
from oddflow.incidents.signatures import SIGNATURES
from oddflow.settings import SettingsError, setting_key
from oddflow.subnets import in_networks
from oddflow.traffic.protocols import ICMPV6, TCP, UDP, WITH_PORTS
from oddflow.traffic.records import PROTOCOL_NAMES

MAX_FILE_BYTES = 1 << 20
# Stored rules say `rate` of password guessing too, which had no name of its own.
_COVERED = {"rate": ("rate", "guessing")}
MATCHED = ("ip", "src_ip", "dest_ip", "domain", "dest_port", "proto", "detector")
FIELDS = (*MATCHED, "comment", "expires")
# fmt: off
_NAMES = {name: name for name in FIELDS} | {
    "subnet": "ip", "host": "ip", "src": "src_ip", "source": "src_ip", "dest": "dest_ip",
    "dst": "dest_ip", "dst_ip": "dest_ip", "destination": "dest_ip", "port": "dest_port",
    "dst_port": "dest_port", "protocol": "proto", "until": "expires",
}
# fmt: on
_PROTOCOLS = {name.lower(): number for number, name in enumerate(PROTOCOL_NAMES)}
_PROTOCOLS |= {str(number): number for number in range(256)} | {"icmpv6": ICMPV6, "icmp6": ICMPV6}
# 10.9.0.4/24 is how a host shows its LAN. With a shorter prefix, it is likelier a lost digit.
_LAN_PREFIX = {4: 24, 6: 64}
_QUOTES = "\"'\u201c\u201d\u2018\u2019"
_WORD = re.compile(
    r'"[^"]*"|(?<=comment=)[^\s,;=]+|#.*|\d{4}-\d\d-\d\d \d\d:[^\s#]+|[^\s,;=#]+', re.IGNORECASE
)


@dataclass(frozen=True)
class Rule:
    ip: Network | None = None
    src_ip: Network | None = None
    dest_ip: Network | None = None
    domain: str | None = None
    dest_port: tuple[int, int] | None = None
    proto: int | None = None
    detector: str | None = None
    comment: str = ""
    expires: datetime | None = None

    @staticmethod
    def of(fields: Mapping[str, object], now: float | None = None) -> Rule:
        """Null fields say nothing. With `now`, the expiry may be a length of time."""
        given = {name: str(value).strip() for name, value in fields.items() if value is not None}
        readers = dict.fromkeys(("ip", "src_ip", "dest_ip"), _subnet) | {
            "domain": domain_name,
            "dest_port": _ports,
            "proto": protocol_number,
            "detector": detector_name,
            "comment": str,
            "expires": lambda text: _expiry(text, now),
        }
        if blank := [name for name in MATCHED if given.get(name) == ""]:  # an unset shell variable
            raise SettingsError(f"{blank[0]} is empty: leave it out if it may be anything")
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
            "domain": self.domain,
            "dest_port": low if low == high else f"{low}-{high}",
            "proto": None if self.proto is None else PROTOCOL_NAMES[self.proto],
            "detector": self.detector,
            "comment": self.comment,
            "expires": self.expires and self.expires.isoformat(timespec="seconds"),
        }

    @cached_property
    def id(self) -> str:
        """Users hold the IDs of stored rules, so a rule without a domain keeps its own."""
        fields = {name: value for name, value in self.fields().items() if name != "domain" or value}
        return hashlib.sha256(ascii(fields).encode()).hexdigest()[:12]

    @property
    def scope(self) -> Rule:
        """Equal for rules that silence the same."""
        return replace(self, comment="", expires=None)

    def matches(self) -> pl.Expr:
        """Over `src_ip`, `dest_ip`, `dest_port`, `proto` and `name`; never null.

        A null matches no field that the rule has. The detector is left to the caller.
        """
        src_ip, dest_ip, proto, name = map(pl.col, ("src_ip", "dest_ip", "proto", "name"))
        tests = [proto.is_null() | True]  # a row each, for a rule that has only a detector
        if self.ip:
            tests.append(in_networks(src_ip, [self.ip]) | in_networks(dest_ip, [self.ip]))
        if self.src_ip:
            tests.append(in_networks(src_ip, [self.src_ip]))
        if self.dest_ip:
            tests.append(in_networks(dest_ip, [self.dest_ip]))
        if self.domain:
            tests.append((name == self.domain) | name.str.ends_with(f".{self.domain}"))
        if self.dest_port:  # for ICMP, that column holds the code
            has_ports = proto.is_in(WITH_PORTS).fill_null(True)
            tests.append(has_ports & pl.col("dest_port").is_between(*self.dest_port))
        if self.proto is not None:
            tests.append(proto == self.proto)
        return pl.all_horizontal(tests).fill_null(False)

    @cached_property
    def key_ranges(self) -> list[KeyRange]:
        return [key_range(network) for network in (self.ip, self.src_ip, self.dest_ip) if network]


def first_matches(rules: Sequence[Rule], rows: pl.DataFrame) -> pl.Series:
    """For each row, the ID of the first rule that matches it and its `detector`, or null."""
    found = [
        pl.when(rule.matches(), _has_detector(rule.detector)).then(pl.lit(rule.id))
        for rule in _candidates(rules, rows)
    ]
    return rows.with_columns(rule=pl.coalesce(*found, pl.lit(None, pl.String)))["rule"]


def _has_detector(name: str | None) -> pl.Expr | bool:
    return name is None or pl.col("detector").is_in(_COVERED.get(name, [name]))


def _candidates(rules: Sequence[Rule], rows: pl.DataFrame) -> list[Rule]:
    """Of thousands of rules, only those whose every value is in some row are worth a query."""

    def distinct(*columns: str) -> list[Any]:
        return pl.concat(rows[column] for column in columns).drop_nulls().unique().to_list()

    def reaches(values: list[Any], low: Any, high: Any) -> bool:
        at = bisect_left(values, low)
        return at < len(values) and values[at] <= high

    if not rules:
        return []
    keys, ports = sorted(map(address_key, distinct("src_ip", "dest_ip"))), distinct("dest_port")
    ports.sort()
    domains = {
        name.split(".", cut)[-1] for name in distinct("name") for cut in range(name.count(".") + 1)
    }
    return [
        rule
        for rule in rules
        if (not rule.domain or rule.domain in domains)
        and (not rule.dest_port or reaches(ports, *rule.dest_port))
        and all(reaches(keys, *span) for span in rule.key_ranges)
    ]


def read_rules(path: Path) -> list[Rule]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise SettingsError(f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
        return parse_rules(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise SettingsError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise SettingsError(f"{path}: {error.strerror}") from None
    except SettingsError as error:
        raise SettingsError(f"{path}, {error}") from None


def parse_rules(text: str) -> list[Rule]:
    """One rule a line, as `name=value` pairs. An error begins with its line's number."""
    rules: list[Rule] = []
    above, gap = "", True  # the last rule's line, and whether an empty one has come since
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            gap = True
        elif not line.lstrip().startswith(("#", ";", "//")):
            try:
                if fields := _fields(line):
                    rule = Rule.of(fields)
                    if rules and _may_continue(rules[-1], above, rule, line, gap):
                        raise SettingsError(
                            "this looks like more of the rule above. Put a rule on one line, or "
                            "set a new one apart with an empty line and no indent"
                        )
                    rules.append(rule)
                    above, gap = line, False
            except SettingsError as error:
                raise SettingsError(f"line {number}: {error}") from None
    return rules


def _may_continue(first: Rule, above: str, second: Rule, line: str, gap: bool) -> bool:
    """Each half of a wrapped rule would silence far more than the whole."""
    if all((getattr(first, name) is None) == (getattr(second, name) is None) for name in MATCHED):
        return False
    indents = [len(text) - len(text.lstrip()) for text in map(str.expandtabs, (above, line))]
    unfinished = above.partition("#")[0].rstrip().endswith(",") or line.lstrip().startswith(",")
    everything = any(rule.scope in (Rule(proto=TCP), Rule(proto=UDP)) for rule in (first, second))
    return indents[1] > indents[0] or (not gap and (unfinished or everything))


def _fields(line: str) -> dict[str, str]:
    words = _WORD.findall(line)
    remark = words.pop() if words and words[-1].startswith("#") else ""
    fields: dict[str, str] = {}
    rest = (word.strip(_QUOTES) for word in words)
    for word in rest:
        if name := _field_name(word):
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
    if "comment" in fields and any(map(_field_name, _WORD.findall(remark.replace("#", " ")))):
        raise SettingsError('a # hides the rest of the line: write comment="ticket #12"')
    return fields and {"comment": remark.lstrip("#")} | fields


def _field_name(word: str) -> str | None:
    return _NAMES.get(setting_key(word).removesuffix(":"))


def _subnet(text: str) -> Network:
    network = subnet(text)
    address = ip_interface(re.sub(r"%[^/]*", "", text)).ip
    if address != network[0] and network.prefixlen < _LAN_PREFIX[network.version]:
        raise SettingsError(f"{text!r} would be all of {network}: write that, or {address} alone")
    return network


def _subnet_text(network: Network | None) -> str | None:
    if network is None:
        return None
    return str(network[0] if network.num_addresses == 1 else network)


def domain_name(text: str) -> str:
    """As names are in flow records. `*.example.com` and `.example.com` mean `example.com`."""
    with suppress(UnicodeError):
        name = re.sub(r"^\*?\.|\.$", "", text.strip()).encode("idna").decode().lower()
        if re.fullmatch(r"[\w.-]{1,253}", name) and not name.rpartition(".")[2].isdecimal():
            return name
    raise SettingsError(f"{text!r} is not a domain, such as example.com")


def _ports(text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"([0-9]{1,5})(?: *[-:\u2013] *([0-9]{1,5}))?", text):
        low, high = int(match[1]), int(match[2] or match[1])
        if low <= high <= 0xFFFF:
            return low, high
    raise SettingsError(f"{text!r} is not a port, or a range such as 8000-8099")


def protocol_number(text: str) -> int:
    if text.lower() not in _PROTOCOLS:
        raise SettingsError(f"{text!r} is not an IP protocol, such as TCP, UDP, ICMP or 47")
    return _PROTOCOLS[text.lower()]


def detector_name(text: str) -> str:
    if setting_key(text) not in SIGNATURES:
        raise SettingsError(f"{text!r} is not one of {', '.join(SIGNATURES)}")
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
