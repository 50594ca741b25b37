"""Learning a baseline from flow records, in bounded memory, and its stored form."""

from __future__ import annotations

import io
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from oddflow.addresses import HomeNet
from oddflow.behaviour import habits_v1
from oddflow.behaviour.activity import Activity
from oddflow.behaviour.detectors import DETECTORS, WINDOWS
from oddflow.behaviour.devices import Devices
from oddflow.behaviour.pairs import PAIRS
from oddflow.behaviour.profiles import CONTACT_KEY, CONTACTS, Observed, Profiles
from oddflow.behaviour.tables import HOUR, MINUTE, SECOND, best_rows, hashed
from oddflow.behaviour.windows import Totals, Window, on_ticks
from oddflow.errors import ModelError
from oddflow.files import check_version
from oddflow.traffic.protocols import WITH_PORTS

FORMAT_VERSION = 2
MAX_CONTACTS = 1 << 20
MAX_PAIRS, MAX_TOTALS = 1 << 18, 1 << 16  # rows of the pairs' window, and of each other one
BATCH_RECORDS = 50_000  # gathered before they are merged into those tables
SLOT_NS = 4 * HOUR  # of a key's windows in one slot, only the highest is kept
MIN_HEIGHT = 0.25  # a window is kept if a measure reaches this share of its floor
MAX_SILENCE_NS = 15 * MINUTE  # a longer silence lies between recordings
# Beside its totals, a stored window has these columns of its latest flow.
_OF_THE_FLOW = (
    *("client", "server", "src_ip", "dest_ip", "domain", "service", "lookup", "name", "app_proto"),
    *("flow_id", "start_ns", "proto", "src_port", "dest_port"),
)

Arrays = dict[str, NDArray[Any]]
c = pl.col


class Baseline:
    """Not safe to share between threads."""

    def __init__(self, home: HomeNet | None = None, saved: Mapping[str, Any] | None = None) -> None:
        """`saved` is what `to_arrays` gave. The windows that were open then begin again."""
        earlier = from_arrays(saved) if saved else Observed(kinds=_ALL_KINDS)
        self._home = home or HomeNet()
        nothing = Profiles(Observed(), self._home)
        self._activity = Activity(nothing)
        self._activity.devices = Devices(earlier.leases)
        self._windows = {w: Totals(w, nothing) for w in WINDOWS if not w.of_scores}
        self._contacts, self._totals = earlier.contacts, dict(earlier.totals)
        self._seconds, self._kinds = earlier.seconds, earlier.kinds
        self._last_ns: int | None = None
        self._waiting: list[pl.DataFrame] = []

    def add(self, records: pl.DataFrame) -> None:
        if len(records):
            self._waiting.append(records)
        if sum(map(len, self._waiting)) >= max(BATCH_RECORDS, len(self._contacts) // 4):
            self._merge()

    def forget_before(self, time_ns: int) -> None:
        """For a baseline that rolls on."""
        recent = self.observed().where(c("last_ns") >= time_ns)
        self._contacts, self._totals = recent.contacts, dict(recent.totals)
        if self._last_ns is not None and self._seconds > (self._last_ns - time_ns) / SECOND:
            self._seconds = max((self._last_ns - time_ns) / SECOND, 0)
            self._kinds = _ALL_KINDS  # what an earlier version saw has all been replaced

    def observed(self) -> Observed:
        self._merge()
        leases = self._activity.devices.to_frame()
        kinds = self._kinds if len(self._contacts) else frozenset()
        totals = dict(self._totals)
        return Observed(self._contacts, totals, leases, self._seconds, kinds, self._home.texts)

    def to_arrays(self) -> Arrays:
        return to_arrays(self.observed()) if self._waiting or len(self._contacts) else {}

    def _merge(self) -> None:
        if not self._waiting:
            return
        records, self._waiting = pl.concat(self._waiting), []
        ends = pl.concat([pl.Series([self._last_ns], dtype=pl.Int64), records["time_ns"]]).diff()
        self._seconds += int(ends.filter(ends.is_between(0, MAX_SILENCE_NS)).sum()) / SECOND
        self._last_ns = records["time_ns"][-1]
        rows = self._activity.of_records(on_ticks(records)).with_columns(
            rule=pl.lit(None, pl.String)
        )
        self._add_contacts(rows)
        for window, totals in self._windows.items():
            measures = [d.measure for d in DETECTORS if d.window is window and d.measure]
            height = pl.max_horizontal(0, *(each.value / each.floor for each in measures))
            # Every pair is needed, to replay what was new.
            if len(found := totals.add(rows, (height > MIN_HEIGHT) | (window is PAIRS))):
                self._add_totals(window, found.with_columns(height=height), totals.names)

    def _add_contacts(self, rows: pl.DataFrame) -> None:
        new = rows.filter(c("pkts_toserver") > 0).with_columns(
            served=c("conversed") & c("proto").is_in(WITH_PORTS) & ~c("background"),
            first_ns="start_ns",
            last_ns="end_ns",
        )
        new, key = new.select(CONTACTS.names()), hashed(CONTACT_KEY).alias("key")
        again = self._contacts.select(key.is_in(new.select(key)["key"].implode())).to_series()
        changed = (
            pl.concat([self._contacts.filter(again), new])
            .group_by(key)
            .agg(
                c(*CONTACT_KEY, "server", "src_ip").last(),
                c("lookup", "served", "background", "last_ns").max(),
                c("first_ns").min(),
            )
        )
        contacts = pl.concat([self._contacts.filter(~again), changed.select(CONTACTS.names())])
        worth = [c("served"), c("last_ns") - c("first_ns")]
        self._contacts = best_rows(contacts, MAX_CONTACTS, worth).rechunk()

    def _add_totals(self, window: Window, found: pl.DataFrame, names: list[str]) -> None:
        slot = c("window_ns") // SLOT_NS
        found = found.select(*_OF_THE_FLOW, *names, "key", "height", slot=slot)
        rows = pl.concat([self._totals.get(window.name, found.clear()), found], how="diagonal")
        order = "last_ns" if window is PAIRS else ["height", "last_ns"]
        # The rows are wide, so they are chosen by a few columns and copied once.
        chosen = rows.select("key", "slot", "height", "last_ns").with_row_index("row")
        chosen = chosen.sort(order, maintain_order=True).unique(["key", "slot"], keep="last")
        chosen = best_rows(chosen, MAX_PAIRS if window is PAIRS else MAX_TOTALS, [c("height")])
        self._totals[window.name] = rows[chosen["row"].sort()]


_ALL_KINDS = frozenset(detector.kind for detector in DETECTORS)


def to_arrays(observed: Observed) -> Arrays:
    """For safetensors: each table as the bytes of a Parquet file, in an order of its own."""
    tables = {"contacts": observed.contacts, "leases": observed.leases}
    tables |= {f"totals.{name}": rows for name, rows in observed.totals.items()}
    facts = {
        "seconds": observed.seconds,
        "kinds": sorted(observed.kinds),
        "home_net": list(observed.home_net),
    }
    files = {"facts": json.dumps(facts).encode()}
    for name, table in tables.items():
        table.sort(pl.all()).write_parquet(file := io.BytesIO())
        files[name] = file.getvalue()
    arrays: Arrays = {name: np.frombuffer(data, np.uint8) for name, data in files.items()}
    return arrays | {"format": np.array([FORMAT_VERSION], np.int64)}


def from_arrays(arrays: Mapping[str, Any]) -> Observed:
    try:
        version = int(arrays["format"].item())
        check_version("the baseline", version, FORMAT_VERSION, ModelError)
        if version == 1:
            return habits_v1.migrate(arrays)
        facts = json.loads(arrays["facts"].tobytes())
        tables = {
            name: pl.read_parquet(data.tobytes())
            for name, data in arrays.items()
            if name not in ("format", "facts")
        }
        contacts, leases = tables.pop("contacts"), tables.pop("leases")
        totals = {name.removeprefix("totals."): rows for name, rows in tables.items()}
        kinds = frozenset(facts["kinds"])
        return Observed(contacts, totals, leases, facts["seconds"], kinds, facts["home_net"])
    except (KeyError, ValueError, pl.exceptions.PolarsError):
        raise ModelError("the hosts' profiles are damaged: train again") from None
