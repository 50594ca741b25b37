"""The rules in effect, from the operator's file and from the API, and what each has held back."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import polars as pl
from pydantic import BaseModel

from oddflow.errors import OddflowError
from oddflow.incidents.incident import Incident
from oddflow.incidents.rules import Rule, first_matches, protocol_number, read_rules
from oddflow.incidents.signatures import SIGNATURES
from oddflow.records import SCHEMA
from oddflow.service.metrics import Metrics
from oddflow.service.monitor.schemas import Suppression, SuppressionList
from oddflow.service.runtime import log
from oddflow.service.state import DamagedError, JsonStore
from oddflow.settings import SettingsError

MAX_API_RULES = 10_000
_FILE = "file-"  # begins the ID of a rule from the file
_MATCHED = ("src_ip", "dest_ip", "dest_port", "name", "proto")


class InFileError(OddflowError):
    """The API cannot change a rule that is in the operator's file."""


class _Saved(BaseModel):
    rules: list[dict[str, Any]]
    counts: dict[str, int]
    total: int


def _from_version_1(saved: dict[str, Any]) -> dict[str, Any]:
    """Version 2 adds `domain`, which a reader of version 1 would take for damage."""
    if saved["format"] != 1:
        raise ValueError("not version 1")
    return saved


class Suppressions:
    """One thread at a time."""

    def __init__(self, state: Path, file: Path | None, metrics: Metrics) -> None:
        self.rules: list[Rule] = []  # replaced when it changes
        path = state / "suppressions.json"
        self._store = JsonStore(path, _Saved, metrics, "suppressions", {1: _from_version_1})
        self._file = file
        self._file_version: object = None
        self._file_error: str | None = None
        self._from_file: dict[str, Rule] = {}  # by Rule.id
        self._from_api: dict[str, Rule] = {}
        self._counts: Counter[str] = Counter()
        self._total = self._saved_total = 0
        self._counter = metrics.counter(
            "suppressed", "Detections that a rule held back.", "detector"
        )
        for detector in SIGNATURES:
            self._counter.labels(detector)

    def load(self, now: float) -> None:
        """To go on without the rules would send what they silence, so a fault stops the start."""
        try:
            if saved := self._store.load():
                self._from_api = {rule.id: rule for rule in map(_stored_rule, saved.rules)}
                self._counts = Counter(saved.counts)
                self._total = self._saved_total = saved.total
        except DamagedError:
            raise OddflowError(f"{self._store.path} is damaged: mend it, or move it away") from None
        if self._file:
            self._read_file(self._file)
        self.refresh(now)

    def refresh(self, now: float) -> None:
        """Follow the file, and let rules expire."""
        if self._file and _version_of(self._file) != self._file_version:
            try:
                self._read_file(self._file)
                log.info("the suppressions in %s were read again", self._file)
            except SettingsError as error:
                self._file_error = str(error)
                log.error("%s. The rules from before this edit stay in effect.", error)
        known = self._from_file | self._from_api
        if (rules := [rule for rule in known.values() if not _expired(rule, now)]) != self.rules:
            self.rules = rules

    def duplicate_of(self, rule: Rule) -> Rule | None:
        return next((other for other in self.rules if other.scope == rule.scope), None)

    def add(self, rule: Rule, now: float) -> Suppression:
        """It replaces a rule that silences the same. Raises OSError if it is not saved."""
        if _expired(rule, now):
            raise SettingsError("this rule has expired already")
        same = self.duplicate_of(rule)
        if same and same.id in self._from_file:
            raise InFileError(f"{self._file} has this rule already: change it there")
        kept = {
            name: other
            for name, other in self._from_api.items()
            if other.scope != rule.scope and not _expired(other, now)
        }
        if len(kept) >= MAX_API_RULES:
            raise SettingsError(f"there are {MAX_API_RULES:,} rules, which is the limit")
        self._counts[rule.id] = self._counts[same.id] if same else 0
        self._replace(kept | {rule.id: rule})
        self.refresh(now)
        return self._describe(rule)

    def delete(self, name: str, now: float) -> bool:
        """Raises OSError if that is not saved."""
        if name.startswith(_FILE) and name.removeprefix(_FILE) in self._from_file:
            raise InFileError(f"this rule is from {self._file}: delete it there")
        if name not in self._from_api:
            return False
        self._replace({other: rule for other, rule in self._from_api.items() if other != name})
        self.refresh(now)
        return True

    def listing(self) -> SuppressionList:
        rules = [self._describe(rule) for rule in self.rules]
        return SuppressionList(
            suppressions=rules, suppressed=self._total, file_error=self._file_error
        )

    def public_id(self, rule_id: str) -> str:
        return _FILE + rule_id if rule_id in self._from_file else rule_id

    def count(self, held_back: Mapping[tuple[str, str], int]) -> None:
        """Takes detections by the rule's ID and the detector."""
        for (rule_id, detector), amount in held_back.items():
            self._counts[self.public_id(rule_id)] += amount
            self._total += amount
            self._counter.labels(detector).inc(amount)

    def save_counts(self) -> None:
        if self._total != self._saved_total:
            with suppress(OSError):  # it has been counted, and the next call tries again
                self._replace(self._from_api)

    def _replace(self, from_api: dict[str, Rule]) -> None:
        names = [*from_api, *map(self.public_id, self._from_file)]
        counts = {name: self._counts[name] for name in names}
        rules = [rule.fields() for rule in from_api.values()]
        self._store.save(_Saved(rules=rules, counts=counts, total=self._total))
        self._from_api, self._counts, self._saved_total = from_api, Counter(counts), self._total

    def _read_file(self, file: Path) -> None:
        self._file_version = _version_of(file)
        self._from_file, self._file_error = {rule.id: rule for rule in read_rules(file)}, None

    def _describe(self, rule: Rule) -> Suppression:
        name = self.public_id(rule.id)
        fields: dict[str, Any] = rule.fields() | {
            "source": "file" if rule.id in self._from_file else "api"
        }
        return Suppression(id=name, suppressed=self._counts[name], **fields)


def coverage(rules: Sequence[Rule], incidents: Sequence[Incident]) -> list[list[str | None]]:
    """For each piece of each incident's evidence, the ID of the first rule that matches it."""
    evidence = [_evidence(incident) for incident in incidents]
    pieces = [piece for own in evidence for piece in own]
    columns = {name: [piece.get(name) for piece in pieces] for name in (*_MATCHED, "detector")}
    columns["proto"] = [proto and protocol_number(proto) for proto in columns["proto"]]
    schema = {name: SCHEMA[name] for name in _MATCHED} | {"detector": pl.String()}
    found = iter(first_matches(rules, pl.DataFrame(columns, schema)).to_list())
    return [[next(found) for _ in own] for own in evidence]


def _evidence(incident: Incident) -> list[dict[str, Any]]:
    """An incident from version 1 has none but its own fields."""
    own = [vars(incident) | {"detector": detector} for detector in incident.detectors]
    return [vars(each) for each in incident.evidence] or own


def _stored_rule(fields: dict[str, Any]) -> Rule:
    try:
        return Rule.of(fields)
    except (SettingsError, KeyError):
        raise DamagedError from None


def _expired(rule: Rule, now: float) -> bool:
    return rule.expires is not None and rule.expires.timestamp() <= now


def _version_of(file: Path) -> tuple[int, ...] | None:
    with suppress(OSError):
        status = file.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None
