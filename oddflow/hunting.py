"""Captures or logs in, ranked incidents out, for the command line, the gateway and Python."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import polars as pl

from oddflow.addresses import HomeNet
from oddflow.behaviour.baseline import Baseline, from_arrays
from oddflow.incidents.engine import Alert, Digest, Engine, Knowledge, Update
from oddflow.incidents.incident import Incident
from oddflow.incidents.rules import Rule
from oddflow.inputs import Batch, InputReader
from oddflow.models import folder
from oddflow.models.results import Results, Thresholds
from oddflow.traffic.heads import Heads
from oddflow.traffic.options import TrafficOptions
from oddflow.traffic.stream import Summary

GATHERED_ROWS, BATCH_ROWS = 16_384, 350_000
MAX_INCIDENTS = 20_000  # beyond it, the lowest that were not alerted go
NO_HOME = (
    "Most flows have neither end in the home network, so traffic between your own hosts is not "
    "known as such. Name your subnets with --home-net."
)

# Scores come before the records that were made after them.
Traffic = Iterable[Results | pl.DataFrame]
Judge = Callable[[Heads], Iterable[Results]]


@dataclass(frozen=True)
class HuntOptions:
    home_net: Sequence[str] | None = None
    alerts_a_day: float = 20
    rules: Sequence[Rule] = ()
    thresholds: Thresholds = field(default_factory=Thresholds)
    traffic: TrafficOptions = field(default_factory=TrafficOptions)


@dataclass
class Hunt:
    incidents: list[Incident] = field(default_factory=list)  # the highest rank first
    alerts: list[Alert | Digest] = field(default_factory=list)  # as the service would send them
    threshold: float = 0.0
    notes: list[str] = field(default_factory=list)
    name_of: Callable[[str], str | None] = lambda ip: None


def hunt_files(
    inputs: Sequence[Path],
    model: Path | None,
    options: HuntOptions,
    device: str = "auto",
    on_progress: Callable[[Summary], None] = lambda _: None,
) -> tuple[Hunt, Summary]:
    HomeNet(options.home_net)  # a typing error should not wait for a long read
    knowledge, snap_bytes = None, 0
    if model:
        card, contents = folder.read(model)
        if contents.profiles:
            knowledge = Knowledge.of(from_arrays(contents.profiles), options.home_net, card.id)
        snap_bytes = card.snap_bytes * card.calibrated  # the starter weights flag nothing
    reader = InputReader(inputs, replace(options.traffic, snap_bytes=snap_bytes), skip_damaged=True)
    judge = (
        _scorer(model, device, options.thresholds) if snap_bytes and reader.has_packets else None
    )

    traffic = scored(reader.read(on_progress=on_progress), judge)
    found, summary = hunt(traffic, knowledge, options), reader.summary()
    return found, replace(summary, notes=(*summary.notes, *found.notes))


def scored(batches: Iterable[Batch], judge: Judge | None) -> Traffic:
    """Heads are gathered, since the models are fastest on many, and records wait for them."""
    heads: list[Heads] = []
    records: list[pl.DataFrame] = []
    rows = 0

    def take() -> Traffic:
        if judge and heads:
            yield from judge(Heads.concat(heads))
        yield from records
        heads.clear()
        records.clear()

    for more_heads, more_records in batches:
        if judge and len(more_heads):
            heads.append(more_heads)
        if len(more_records):
            records.append(more_records)
        if (rows := rows + len(more_heads) + len(more_records)) >= GATHERED_ROWS:
            yield from take()
            rows = 0
    yield from take()


def _scorer(path: Path | None, device: str, thresholds: Thresholds) -> Judge:
    from oddflow.models.model import load  # late: logs need no networks, nor does a gateway

    model = load(path, device)
    return lambda heads: [model.judge(heads, thresholds)]


def hunt(traffic: Traffic, knowledge: Knowledge | None, options: HuntOptions) -> Hunt:
    """With no knowledge of the network, the traffic is its own baseline."""
    if knowledge is None:
        baseline = Baseline(HomeNet(options.home_net))
        with tempfile.TemporaryFile() as file:
            sizes = []
            for records in _joined(part for part in traffic if isinstance(part, pl.DataFrame)):
                baseline.add(records)
                sizes.append(file.write(records.write_ipc(None, compression="lz4").getbuffer()))
            file.seek(0)
            again = (pl.read_ipc(file.read(size)) for size in sizes)
            return hunt(again, Knowledge.of_itself(baseline.observed()), options)

    engine = Engine(knowledge, options.alerts_a_day)
    engine.rules = options.rules
    found = Hunt(threshold=knowledge.calibration.threshold, name_of=engine.name_of)
    incidents: dict[int, Incident] = {}
    for update in _updates(engine, traffic):
        found.alerts += update.alerts
        incidents |= {incident.id: incident for incident in update.incidents}
        if len(incidents) > 2 * MAX_INCIDENTS:
            incidents = {incident.id: incident for incident in _highest(incidents.values())}
    found.incidents = sorted(_highest(incidents.values()), key=lambda i: (-i.severity_score, i.id))
    if engine.mostly_external:
        found.notes.append(NO_HOME)
    return found


def _updates(engine: Engine, traffic: Traffic) -> Iterator[Update]:
    for part in traffic:
        if isinstance(part, Results):
            engine.add_scores(part)
        else:
            engine.add_records(part)
        if engine.waiting >= BATCH_ROWS:
            yield engine.advance()
    yield engine.flush()


def _highest(incidents: Iterable[Incident]) -> list[Incident]:
    return sorted(incidents, key=lambda i: (not i.alerted, -i.severity_score))[:MAX_INCIDENTS]


def _joined(batches: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    waiting, rows = [], 0
    for batch in batches:
        waiting.append(batch)
        if (rows := rows + len(batch)) >= BATCH_ROWS:
            yield pl.concat(waiting)
            waiting, rows = [], 0
    if rows:
        yield pl.concat(waiting)
