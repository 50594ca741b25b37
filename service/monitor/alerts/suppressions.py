"""The rules in effect, from the operator's file and from the API, and what each has held back."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from oddflow.errors import OddflowError
from oddflow.files import replace_file
from oddflow.models.results import DETECTORS, Results
from oddflow.service.bus.findings import Findings
from oddflow.service.monitor.alerts.ledger import Ledger
from oddflow.service.monitor.alerts.meters import Meters
from oddflow.service.monitor.alerts.rules import ALL_DETECTORS, Rule, read_rules
from oddflow.service.monitor.alerts.sieve import Sieve
from oddflow.service.monitor.alerts.subjects import Subject
from oddflow.service.runtime import Trouble, log
from oddflow.settings import SettingsError

FORMAT = 1
MOST_API_RULES = 10_000
# A flow is counted once, though it comes at two stages and in many windows.
REMEMBERED_FLOWS = 1 << 19
_FILE = "file-"  # begins the ID of a rule from the file


class Suppressions:
    def __init__(self, state: Path, file: Path | None, meters: Meters, now: float) -> None:
        self._path = state / "suppressions.json"
        self._file = file
        self._meters = meters
        self._trouble = Trouble(f"saving {self._path}")
        self._rules: dict[str, Rule] = {}
        self._counts: Counter[str] = Counter()
        self._total = 0
        self._unsaved = False
        self._counted = Ledger(REMEMBERED_FLOWS)
        self._file_version: object = None
        self._file_error: str | None = None
        self._load()
        if file:
            self._read_file(file)
        self._compile(now)

    def refresh(self, now: float) -> None:
        """Follow the file, and let rules expire."""
        if self._file and _version_of(self._file) != self._file_version:
            try:
                self._read_file(self._file)
                log.info("the suppressions in %s were read again", self._file)
            except SettingsError as error:
                self._file_error = str(error)
                log.error("%s. The rules from before this edit stay in effect.", error)
            self._compile(now)
        elif now >= self._next_expiry:
            self._compile(now)

    def add(self, rule: Rule, now: float) -> dict[str, Any]:
        if _expiry(rule) <= now:
            raise SettingsError("this rule has expired already")
        if sum(not name.startswith(_FILE) for name in self._rules) >= MOST_API_RULES:
            raise SettingsError(f"there are {MOST_API_RULES:,} rules, which is the limit")
        self._rules[rule.digest] = rule
        self._change(now)
        return self._describe(rule.digest)

    def delete(self, name: str, now: float) -> bool:
        if name not in self._rules:
            return False
        if name.startswith(_FILE):
            raise SettingsError(f"this rule is from {self._file}: delete it there")
        del self._rules[name]
        self._change(now)
        return True

    def listing(self) -> dict[str, Any]:
        rules = [self._describe(name) for name in self._names]
        return {"suppressions": rules, "suppressed": self._total, "file_error": self._file_error}

    def sift(self, findings: Findings) -> tuple[Results, NDArray[np.intp]]:
        """The results without suppressed detectors, and the odd rows that are left."""
        odd = np.flatnonzero(findings.results.anomalous == 1)
        if not self._names or not len(odd):
            return findings.results, odd
        sifted = self._sieve.sift(findings.results, odd, findings.false_alarm_rate)
        ids, first = np.unique(sifted.results.flows["flow_id"][sifted.dropped], return_index=True)
        new = self._counted.get(ids) == 0
        self._counted.put(ids[new], 1)
        pairs = (sifted.rules * len(DETECTORS) + sifted.leaders)[first[new]]
        for pair, flows in zip(*np.unique(pairs, return_counts=True), strict=True):
            rule, leader = divmod(int(pair), len(DETECTORS))
            self.count(self._names[rule], DETECTORS[leader], int(flows))
        return sifted.results, sifted.kept

    def silencing(self, subject: Subject, examples: Sequence[Subject]) -> dict[str, str]:
        """For each detector that is suppressed for such flows, the first rule that says so."""
        silenced: dict[str, str] = {}
        for number in reversed(self._sieve.covering(subject, examples)):
            name = self._names[number]
            detector = self._rules[name].detector
            silenced |= dict.fromkeys([detector] if detector else ALL_DETECTORS, name)
        return silenced

    def count(self, name: str, detector: str, amount: int) -> None:
        self._counts[name] += amount
        self._total += amount
        self._meters.suppressed.labels(detector).inc(amount)
        self._unsaved = True

    def save(self) -> None:
        if not self._unsaved:
            return
        own = [rule.fields() for name, rule in self._rules.items() if not name.startswith(_FILE)]
        counts = {name: self._counts[name] for name in self._rules.keys() & self._counts}
        saved = {"format": FORMAT, "rules": own, "counts": counts, "total": self._total}
        try:
            replace_file(self._path, orjson.dumps(saved))
        except OSError as error:
            self._trouble.report(error)
            self._meters.write_errors.labels("suppressions").inc()
        else:
            self._trouble.clear()
            self._unsaved = False

    def _load(self) -> None:
        try:
            saved = orjson.loads(self._path.read_bytes())
            if saved["format"] > FORMAT:
                raise OddflowError(f"{self._path} was written by a newer oddflow")
            self._rules = {rule.digest: rule for rule in map(Rule.of, saved["rules"])}
            self._counts, self._total = Counter(saved["counts"]), saved["total"]
        except FileNotFoundError:
            pass
        except (ValueError, KeyError, TypeError, AttributeError, SettingsError):
            raise OddflowError(f"{self._path} is damaged: mend it, or move it away") from None

    def _read_file(self, file: Path) -> None:
        self._file_version = _version_of(file)
        rules = {_FILE + rule.digest: rule for rule in read_rules(file)}
        rules |= {name: rule for name, rule in self._rules.items() if not name.startswith(_FILE)}
        self._rules, self._file_error = rules, None

    def _change(self, now: float) -> None:
        self._compile(now)
        self._unsaved = True
        self.save()

    def _compile(self, now: float) -> None:
        self._rules = {name: rule for name, rule in self._rules.items() if _expiry(rule) > now}
        self._counts = Counter({name: self._counts[name] for name in self._rules})
        self._names = list(self._rules)
        self._sieve = Sieve(list(self._rules.values()))
        self._next_expiry = min(map(_expiry, self._rules.values()), default=math.inf)

    def _describe(self, name: str) -> dict[str, Any]:
        source = "file" if name.startswith(_FILE) else "api"
        fields = self._rules[name].fields()
        return {"id": name, "source": source, **fields, "suppressed": self._counts[name]}


def _expiry(rule: Rule) -> float:
    return rule.expires.timestamp() if rule.expires else math.inf


def _version_of(file: Path) -> tuple[int, ...] | None:
    with suppress(OSError):
        status = file.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None
