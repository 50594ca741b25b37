"""Thresholds that an operator set while the service ran.

Workers read them from the bus. Each gateway also keeps a copy in its state folder, and the newer
of the two replaces the other, so they outlast a restart of either the gateway or Redis.
"""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Collection, Mapping
from pathlib import Path

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from oddflow.files import replace_file
from oddflow.models.results import Thresholds
from oddflow.service.bus import Bus
from oddflow.settings import SettingsError

SETTING = "thresholds"
FORMAT_VERSION = 1


class Override(BaseModel, frozen=True):
    format_version: int = FORMAT_VERSION
    changed_ns: int = 0  # 0 until someone sets anything
    false_alarm_rate: float | None = Field(default=None, gt=0, lt=1)
    raw: dict[str, FiniteFloat] = {}
    model: str = ""  # raw thresholds mean something only for the model that they were set for

    def apply(self, model: str, default_rate: float) -> Thresholds:
        rate = self.false_alarm_rate or default_rate
        return Thresholds(rate, self.raw if model == self.model else {})


def newest_override(bus: Bus, known: Override) -> Override:
    """`known` stands if the bus has lost the setting, or holds an older or a damaged one."""
    try:
        shared = Override.model_validate_json(bus.setting(SETTING) or b"{}")
    except ValidationError:
        return known
    return shared if shared.changed_ns > known.changed_ns else known


class ThresholdStore:
    def __init__(self, bus: Bus, state: Path) -> None:
        self._bus = bus
        self._path = state / "thresholds.json"
        self._lock = threading.RLock()
        self._saved = self._read()

    def sync(self) -> Override:
        """Bring the bus and the state folder to the newer of their two copies."""
        with self._lock:
            newest = newest_override(self._bus, self._saved)
            if newest.changed_ns:
                self._store(newest)
            return newest

    def set(self, rate: float | None, raw: Mapping[str, float], model: str) -> None:
        with self._lock:
            # Later than the last change, even if the gateway that made it has a faster clock.
            now = max(time.time_ns(), self.sync().changed_ns + 1)
            self._store(Override(changed_ns=now, false_alarm_rate=rate, raw=dict(raw), model=model))

    def drop_raw_unless(self, models: Collection[str]) -> None:
        """Clear raw thresholds that were set for a model which no worker runs any more."""
        with self._lock:
            current = self.sync()
            if current.raw and current.model not in models:
                self.set(current.false_alarm_rate, {}, "")

    def _store(self, override: Override) -> None:
        content = override.model_dump_json().encode()
        if override != self._saved:
            replace_file(self._path, content)
            self._saved = override
        if self._bus.setting(SETTING) != content:
            self._bus.set_setting(SETTING, content)

    def _read(self) -> Override:
        try:
            saved = json.loads(self._path.read_bytes())
            if saved.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
                raise SettingsError(
                    f"{self._path} was written by a newer oddflow: upgrade to open it"
                )
            return Override.model_validate(saved)
        except FileNotFoundError:
            return Override()
        except (ValueError, TypeError, AttributeError):
            raise SettingsError(
                f"{self._path} is damaged; delete it, and set the thresholds again"
            ) from None
