"""The incident manager: it feeds batches to the engines, stores what changed and sends the alerts.

Each origin has an engine of its own, because files and the tap are at different times.
"""

from __future__ import annotations

import io
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import polars as pl

from oddflow.addresses import HomeNet
from oddflow.behaviour import baseline
from oddflow.behaviour.tables import DAY
from oddflow.behaviour.windows import TICK_NS
from oddflow.errors import ModelError
from oddflow.incidents.engine import Alert, Digest, Engine, Knowledge, Update
from oddflow.incidents.eve import eve_event, without_names
from oddflow.incidents.incident import Incident, Verdict
from oddflow.incidents.leads import time_of
from oddflow.incidents.policy import Memory
from oddflow.incidents.rules import Rule
from oddflow.incidents.signatures import SIGNATURES
from oddflow.models.folder import Contents
from oddflow.output import Record
from oddflow.service.bus.messages import Origin, RecordBatch, ScoredBatch
from oddflow.service.metrics import Metrics
from oddflow.service.monitor import schemas
from oddflow.service.monitor.feedback import Feedback
from oddflow.service.monitor.options import AlertOptions
from oddflow.service.monitor.outputs.delivery import Outputs
from oddflow.service.monitor.outputs.options import OutputOptions
from oddflow.service.monitor.packets import RecentHeads, example_keys, flow_keys, pack_head
from oddflow.service.monitor.search import MAX_RESULTS, Search
from oddflow.service.monitor.store import Changes, Delivery, IncidentStore
from oddflow.service.monitor.suppressions import Suppressions, coverage
from oddflow.service.runtime import log, repeating
from oddflow.traffic.heads import Heads

TICK_SECONDS = 1.0
QUIET_SECONDS = 3.0  # a source that has sent nothing for so long is at rest, and nothing is held
PRUNE_SECONDS = 60.0
MAX_WAITING_ROWS = 100_000  # then they are judged at once
MAX_SAVED_ROWS = 50_000  # of those that wait for their tick. More are too costly to store.
REOPENED_NS, MAX_REOPENED = 2 * DAY, 5000
MAX_SENSOR_ADDRESSES = 200_000
RISK_SECONDS = 7 * 86_400
MAX_PREVIEWED = 20
# The API gives these of every example, though a flow's JSON leaves out what it does not have.
_EXAMPLE = dict.fromkeys(("src_port", "dest_port", "icmp_type", "icmp_code"))

CurrentModel = Callable[[], tuple[str, Contents] | None]


@dataclass
class _Source:
    origin: Origin
    engine: Engine
    heard_at: float | None  # None once it has been flushed
    batches: dict[str, None] = field(default_factory=dict)  # since the last commit
    sensor: str = ""  # of the latest batch
    sensors: dict[str, str] = field(default_factory=dict)  # by client, once there are several
    tick: int = 0  # in which it was last judged
    saved: dict[str, int] = field(default_factory=dict)  # how many of the unjudged frames

    def unjudged(self) -> dict[str, list[pl.DataFrame]]:
        names = f"records {self.origin}", f"scores {self.origin}"
        return dict(zip(names, self.engine.unjudged, strict=True))

    def take_changes(self) -> Changes:
        """The batches since the last call. Their rows outlast a crash, and are written once."""
        changes, self.batches = Changes(batches=self.batches), {}
        for name, frames in self.unjudged().items():
            first = self.saved.get(name, 0)
            new = frames[first:] if self.engine.waiting <= MAX_SAVED_ROWS else []
            if new or name not in self.saved:
                changes.unjudged[name, first] = _pack(new)
            self.saved[name] = len(frames)
        return changes


def _pack(frames: list[pl.DataFrame]) -> bytes:
    if not any(map(len, frames)):
        return b""
    pl.concat(frames, rechunk=True).write_ipc(file := io.BytesIO())
    return zlib.compress(file.getvalue(), 1)


def _unpack(packed: bytes) -> pl.DataFrame:
    return pl.read_ipc(zlib.decompress(packed))


class IncidentManager:
    """Any thread may call, inside `running`. Only then is the state folder this process's."""

    def __init__(
        self,
        state: Path,
        metrics: Metrics,
        options: AlertOptions,
        outputs: OutputOptions,
        model: CurrentModel,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.knowledge = Knowledge.of(None, options.home_net)
        self.options, self._output_options = options, outputs
        self._model, self._clock = model, clock
        self._store = IncidentStore(state, metrics, clock)
        self._outputs = Outputs(state, metrics, outputs, self._store)
        self._suppressions = Suppressions(state, options.suppressions, metrics)
        self._lock, self._model_lock = threading.RLock(), threading.Lock()
        self._sources: dict[Origin, _Source] = {}
        self._odd_heads, self._other_heads = RecentHeads(), RecentHeads()
        self._last_id = 0
        labels = "detector", "severity"
        self._incidents = metrics.counter("incidents", "Incidents, as they open.", *labels)
        self._alerts = metrics.counter("alerts", "Alerts, by the detector that leads.", *labels)
        for counter in (self._incidents, self._alerts):
            for detector in SIGNATURES:
                for severity in (1, 2, 3):
                    counter.labels(detector, severity)
        self._open = metrics.gauge("incidents_open", "Incidents that new flows can still join.")
        level = metrics.gauge("alert_level", "The severity score that alerts on the tap.")
        level.set_function(lambda: self.knowledge.calibration.threshold)

    @contextmanager
    def running(self) -> Iterator[None]:
        """On the way out, all that has come is judged."""
        with ExitStack() as parts:
            self._suppressions.load(self._clock())
            parts.enter_context(self._store.opened())
            parts.enter_context(self._outputs.running())
            self._follow_model()
            # IDs follow the clock, so that none is used twice even if the history is lost.
            self._last_id = max(self._store.last_id(), int(self._clock() * 1000))
            ids = count(self._last_id + 1)
            self._sources = {origin: self._reopen(origin, ids) for origin in Origin}
            parts.callback(self.tidy)
            parts.callback(self.commit, flush=True)
            parts.enter_context(repeating("judging incidents", self.commit, TICK_SECONDS))
            parts.enter_context(repeating("pruning the history", self.tidy, PRUNE_SECONDS))
            yield

    def add_scores(self, batch: ScoredBatch) -> None:
        with self._adding(batch) as source:
            if source:
                odd = batch.results.anomalous[batch.rows] == 1
                self._odd_heads.add(batch.heads.where(odd))
                self._other_heads.add(batch.heads)
                source.engine.add_scores(batch.results)

    def add_records(self, batch: RecordBatch) -> None:
        with self._adding(batch) as source:
            if source:
                source.engine.add_records(batch.records, batch.time_ns)
                if source.sensors or source.sensor not in ("", batch.sensor):
                    if len(source.sensors) > MAX_SENSOR_ADDRESSES:
                        source.sensors.clear()
                    source.sensors |= dict.fromkeys(batch.records["src_ip"].unique(), batch.sensor)
                source.sensor = batch.sensor

    def commit(self, flush: bool = False) -> None:
        """When this returns, the batches so far may be acked. A full disk is no error here."""
        self._follow_model()
        with self._lock:
            now = self._clock()
            self._suppressions.refresh(now)
            for source in self._sources.values():
                if source.heard_at is None:
                    continue
                if flush or not 0 <= now - source.heard_at < QUIET_SECONDS:
                    self._judge(source, flush=True)
                elif source.engine.now // TICK_NS != source.tick:
                    self._judge(source, flush=False)
                else:
                    self._store.save(source.take_changes())
            self._store.save(Changes())

    def tidy(self) -> None:
        self._store.prune()
        with self._lock:
            self._suppressions.save_counts()

    @property
    def rules(self) -> Sequence[Rule]:
        return self._suppressions.rules

    @property
    def home_net(self) -> HomeNet:
        return self.knowledge.profiles.home

    def name_of(self, ip: str) -> str | None:
        with self._lock:
            names = (source.engine.name_of(ip) for source in self._sources.values())
            return next(filter(None, names), None)

    def search(self, search: Search) -> schemas.Incidents:
        """Raises SettingsError for a value that means nothing."""
        found, total = self._store.search(search)
        level = self.knowledge.calibration.threshold
        return schemas.Incidents(alerts=self._replies(found), total=total, level=level)

    def incident(self, number: int) -> schemas.IncidentReply | None:
        incident = self._store.get(number)
        return self._replies([incident])[0] if incident else None

    def packets(self, number: int) -> Heads:
        """Of those examples that still have theirs."""
        return self._store.packets(number)

    def example(self, number: int, flow_id: int, window: int) -> Heads | None:
        keys = flow_keys(heads := self.packets(number))
        rows = [row for row, key in enumerate(keys) if key == (flow_id, window)]
        return heads.slice(rows[0], rows[0] + 1) if rows else None

    def host_risks(self, limit: int = MAX_RESULTS) -> list[schemas.HostRisk]:
        """By the last week's highest incidents, but for those marked normal or suppressed."""
        incidents = self._store.recent(RISK_SECONDS, MAX_RESULTS)
        of_hosts: dict[str, list[Incident]] = {}
        for incident, rules in zip(
            incidents, coverage(self._suppressions.rules, incidents), strict=True
        ):
            for ip in () if all(rules) else incident.hosts:
                of_hosts.setdefault(ip, []).append(incident)
        risks = [
            schemas.HostRisk(
                ip=ip,
                risk=max(each.severity_score for each in own),
                severity=min(each.severity for each in own),
                incidents=len(own),
                alerts=sum(each.alerted for each in own),
                last_seen=max(each.last_seen for each in own),
            )
            for ip, own in of_hosts.items()
        ]
        return sorted(risks, key=lambda host: (-host.risk, -host.incidents, host.ip))[:limit]

    def set_verdict(self, number: int, verdict: Verdict | None) -> schemas.IncidentReply | None:
        """Raises OSError if it cannot be saved, and then nothing has changed."""
        with self._lock:
            if not (before := self._store.get(number)):
                return None
            engine = self._sources[Origin(before.origin)].engine
            engine.set_verdict(before, verdict)
            changes = Changes({number: before.model_copy(update={"verdict": verdict})})
            changes.notes[f"policy {before.origin}"] = engine.save().encode()
            try:
                self._store.save_now(changes)
            except OSError:
                engine.set_verdict(before, before.verdict)
                raise
        return self.incident(number)

    def feedback(self) -> Feedback:
        return Feedback(self._store.normal_packets(), self._store.with_verdict("confirmed", "tap"))

    def suppressions(self) -> schemas.SuppressionList:
        with self._lock:
            self._suppressions.refresh(self._clock())
            return self._suppressions.listing()

    def suppress(self, fields: Mapping[str, object]) -> schemas.Suppression:
        """Raises SettingsError if the fields make no rule, and OSError if it cannot be saved."""
        with self._lock:
            return self._suppressions.add(Rule.of(fields, now := self._clock()), now)

    def unsuppress(self, rule_id: str) -> bool:
        with self._lock:
            return self._suppressions.delete(rule_id, self._clock())

    def preview(self, fields: Mapping[str, object]) -> schemas.Preview:
        rule = Rule.of(fields, self._clock())
        network, ports = rule.src_ip or rule.dest_ip or rule.ip, set(rule.dest_port or ())
        port = ports.pop() if len(ports) == 1 else None
        near = Search(ip=str(network or ""), name=rule.domain, port=port, limit=MAX_RESULTS)
        incidents, _ = self._store.search(near)
        covered = zip(incidents, coverage([rule], incidents), strict=True)
        found = [incident for incident, rules in covered if any(rules)]
        same = self._suppressions.duplicate_of(rule)
        return schemas.Preview(
            alerts=self._replies(found[:MAX_PREVIEWED], [rule]),
            total=len(found),
            duplicate_of=self._suppressions.public_id(same.id) if same else None,
        )

    def _follow_model(self) -> None:
        """Outside the lock, since to replay a baseline can take seconds."""
        with self._model_lock:
            if (current := self._model()) and current[0] != self.knowledge.model:
                model, profiles = current[0], current[1].profiles
                try:
                    observed = baseline.from_arrays(profiles) if profiles else None
                except ModelError as error:
                    log.error("%s. Until then, only blatant attacks alert.", error)
                    observed = None
                self.knowledge = Knowledge.of(observed, self.options.home_net, model)

    def _reopen(self, origin: Origin, ids: Iterator[int]) -> _Source:
        engine = Engine(self.knowledge, self.options.alerts_a_day, origin.value, ids)
        policy = self._store.note(f"policy {origin}", Memory.model_validate_json)
        latest = self._store.latest(origin.value, REOPENED_NS, MAX_REOPENED)
        engine.restore(latest, policy.model_dump_json() if policy else None)
        if not policy:  # the verdicts of a version-1 history
            for incident in self._store.with_verdict("normal", origin.value):
                engine.set_verdict(incident, "normal")
        source = _Source(origin, engine, None)
        for name, frames in source.unjudged().items():
            frames += self._store.unjudged(name, _unpack)
        source.heard_at = self._clock() if latest or engine.waiting else None
        return source

    @contextmanager
    def _adding(self, batch: ScoredBatch | RecordBatch) -> Iterator[_Source | None]:
        """Yields None for a batch that has come before."""
        with self._lock:
            source, key = self._sources[batch.origin], f"{type(batch).__name__} {batch.batch_id}"
            if key in source.batches or self._store.has_batch(key):
                yield None
                return
            yield source
            source.batches[key], source.heard_at = None, self._clock()
            source.sensor = source.sensor or batch.sensor
        ended = isinstance(batch, RecordBatch) and batch.ended
        if ended or source.engine.waiting > MAX_WAITING_ROWS:
            self._follow_model()
            with self._lock:
                self._judge(source, ended)

    def _judge(self, source: _Source, flush: bool) -> None:
        engine = source.engine
        if engine.knowledge is not self.knowledge:
            engine.use(self.knowledge)
        engine.rules = self._suppressions.rules
        source.tick, source.saved = engine.now // TICK_NS, {}
        try:
            update = engine.flush() if flush else engine.advance()
        except Exception:
            for frames in engine.unjudged:  # or the same rows would fail every later call
                frames.clear()
            raise
        changes = self._changes(source, update)
        source.heard_at = None if flush else source.heard_at
        self._store.save(changes)
        self._outputs.send(changes.deliveries.values())
        self._count(update)

    def _changes(self, source: _Source, update: Update) -> Changes:
        changes = source.take_changes()
        changes.incidents = {each.id: each for each in update.incidents}
        for incident in update.incidents:
            # Training may be given only the examples that the analyst saw.
            keys = [] if incident.verdict == "normal" else example_keys(incident)
            stored = self._store.packet_keys(incident.id)
            for key in (key for key in keys if key not in stored):
                if head := self._odd_heads.get(key) or self._other_heads.get(key):
                    changes.packets[incident.id, key] = pack_head(head)
        for alert in update.alerts:
            number = alert.incident.id if isinstance(alert, Alert) else None
            event = self._event(source, alert, changes.incidents)
            changes.add_deliveries(self._outputs.deliveries(event, number))
        if update.incidents or update.alerts:
            changes.notes[f"policy {source.origin}"] = source.engine.save().encode()
        return changes

    def _event(
        self, source: _Source, alert: Alert | Digest, changed: Mapping[int, Incident]
    ) -> Record:
        def nameless(incident: Incident) -> Incident:
            ends = [end for each in incident.evidence for end in (each.src_ip, each.dest_ip) if end]
            names = map(source.engine.name_of, {*incident.hosts, *ends})
            return without_names(incident, filter(None, names))

        sensor = source.sensor
        if isinstance(alert, Alert):
            sensor = source.sensors.get(alert.incident.examples[0]["src_ip"], sensor)
            if self._output_options.hide_names:
                alert = alert._replace(incident=nameless(alert.incident))
        elif self._output_options.hide_names:
            held = (changed.get(number) or self._store.get(number) for number in alert.summaries)
            alert = alert._replace(summaries={i.id: nameless(i).summary for i in held if i})
        return eve_event(alert, sensor, self._output_options.console())

    def _count(self, update: Update) -> None:
        for incident in update.incidents:
            if incident.id > self._last_id:
                self._incidents.labels(incident.detectors[0], incident.severity).inc()
        self._last_id = max([self._last_id, *(incident.id for incident in update.incidents)])
        for alert in update.alerts:
            if isinstance(alert, Alert):
                self._alerts.labels(alert.incident.detectors[0], alert.incident.severity).inc()
        self._suppressions.count(update.suppressed)
        if update.incidents:
            self._open.set(sum(source.engine.open_incidents for source in self._sources.values()))

    def _replies(
        self, incidents: Sequence[Incident], more_rules: Sequence[Rule] = ()
    ) -> list[schemas.IncidentReply]:
        covering = coverage([*more_rules, *self._suppressions.rules], incidents)
        return [self._reply(*each) for each in zip(incidents, covering, strict=True)]

    def _reply(self, incident: Incident, rules: Sequence[str | None]) -> schemas.IncidentReply:
        stored = self._store.packet_keys(incident.id)
        examples = zip(incident.examples, example_keys(incident), strict=True)
        flows = [_EXAMPLE | flow | {"has_packets": key in stored} for flow, key in examples]
        rule = rules[0] if all(rules) else None
        return schemas.IncidentReply(
            **vars(incident.model_copy(update={"examples": flows})),
            suppressed_by=rule and self._suppressions.public_id(rule),
            deliveries=list(map(self._delivery, self._store.deliveries(incident.id))),
        )

    def _delivery(self, delivery: Delivery) -> schemas.DeliveryReply:
        error, time = self._outputs.error_of(delivery), time_of(int(delivery.time * 1e9))
        return schemas.DeliveryReply.model_validate(
            delivery._asdict() | {"error": error, "time": time}
        )
