"""Flow records and scores in, incidents and alerts out.

The engine has no I/O, clock or thread. It runs on packet time, and how its input is cut into
batches changes nothing, so `hunt` gives the alerts that the service would have sent.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple

import polars as pl

from oddflow.addresses import HomeNet
from oddflow.behaviour.detection import TICK_RECORDS, Detection, Detectors
from oddflow.behaviour.examples import scored_flows
from oddflow.behaviour.profiles import Observed, Profiles
from oddflow.behaviour.tables import HOUR
from oddflow.behaviour.windows import TICK_NS, on_ticks
from oddflow.incidents.aggregation import Aggregator
from oddflow.incidents.incident import Incident, Origin, Verdict
from oddflow.incidents.leads import Lead, evidence_of, nanoseconds
from oddflow.incidents.policy import Memory, Occasion, Policy
from oddflow.incidents.replay import Calibration, calibrate
from oddflow.incidents.rules import Rule, first_matches
from oddflow.incidents.story import Story
from oddflow.models.results import Results

# With no baseline, or with the input as its own, all seems rarer than it is.
LEARNING_THRESHOLD, OWN_BASELINE_THRESHOLD = 7.5, 9.0
MAX_WAITING_SCORES = 200_000  # for the records of their time, which may have been shed
MAX_SUPPRESSED = 100_000

c = pl.col


class Alert(NamedTuple):
    incident: Incident  # as it stood when it was sent
    occasion: Occasion


class Digest(NamedTuple):
    time_ns: int
    summaries: dict[int, str]  # by incident


@dataclass
class Update:
    incidents: list[Incident] = field(default_factory=list)  # that are new or have changed
    alerts: list[Alert | Digest] = field(default_factory=list)
    suppressed: Counter[tuple[str, str]] = field(default_factory=Counter)  # by rule and detector


@dataclass(frozen=True)
class Knowledge:
    """A baseline, ready to judge by. Making one can take seconds, and engines may share it."""

    profiles: Profiles
    calibration: Calibration
    model: str = ""

    @staticmethod
    def of(observed: Observed | None, home_net: Sequence[str] | None, model: str = "") -> Knowledge:
        """With no baseline, only blatant scans, floods and guessing are found. With no home
        network, that of the baseline counts.
        """
        home = HomeNet(home_net or (observed.home_net if observed else None))
        if observed is None or not observed.kinds:
            return Knowledge(Profiles(Observed(), home), Calibration({}, LEARNING_THRESHOLD), model)
        return Knowledge(Profiles(observed, home), calibrate(observed, home), model)

    @staticmethod
    def of_itself(observed: Observed) -> Knowledge:
        """For judging the very traffic that was observed."""
        profiles = Profiles(observed, HomeNet(observed.home_net), shared_only=True)
        return Knowledge(profiles, Calibration({}, OWN_BASELINE_THRESHOLD))


class Engine:
    def __init__(
        self,
        knowledge: Knowledge,
        alerts_a_day: float,
        origin: Origin = "file",
        ids: Iterator[int] | None = None,
    ) -> None:
        self.rules: Sequence[Rule] = ()  # the suppressions in effect; set it at any time
        self.now = 0  # packet time
        self._origin = origin
        self._detectors = Detectors(knowledge.profiles)
        self._aggregator = Aggregator(ids or count(1))
        self._policy = Policy(alerts_a_day, knowledge.calibration.threshold)
        self._records: list[pl.DataFrame] = []
        self._scores: list[pl.DataFrame] = []
        self._suppressed: dict[tuple[int, int, str], None] = {}
        self._tidied_ns = 0
        self.use(knowledge)

    def use(self, knowledge: Knowledge) -> None:
        """Open incidents and counts go on under a new model."""
        self.knowledge = knowledge
        self._detectors.use(knowledge.profiles)
        self._aggregator.noise, self._policy.threshold = knowledge.calibration
        self._aggregator.network_hosts = knowledge.profiles.hosts

    @property
    def open_incidents(self) -> int:
        return len(self._aggregator.stories)

    @property
    def mostly_external(self) -> bool:
        """The home network is probably wrong."""
        activity = self._detectors.activity
        return activity.external_records > activity.records / 2

    @property
    def waiting(self) -> int:
        """Rows that were added, and are not judged yet."""
        return sum(map(len, [*self._records, *self._scores]))

    @property
    def unjudged(self) -> tuple[list[pl.DataFrame], list[pl.DataFrame]]:
        """The very lists of waiting records and scores, to be saved, and extended at a restart."""
        return self._records, self._scores

    def name_of(self, ip: str) -> str | None:
        devices = self._detectors.activity.devices
        return devices.name(devices.at(ip))

    def add_records(self, records: pl.DataFrame, time_ns: int = 0) -> None:
        """Only gathers them. `time_ns` says how far a source with no records has come."""
        if len(records):
            self._records.append(on_ticks(records))
            time_ns = max(time_ns, records["time_ns"][-1])
        self.now = time_ns or self.now

    def add_scores(self, results: Results) -> None:
        """They wait until the records have reached their time."""
        if len(rows := scored_flows(results)):
            self._scores.append(rows)

    def advance(self) -> Update:
        """Judges the ticks that are over. A call costs 50 ms or more, however little has come."""
        tick = self.now // TICK_NS * TICK_NS
        is_last = c("time_ns") == tick
        in_whole_part = is_last.cum_sum() <= is_last.sum() // TICK_RECORDS * TICK_RECORDS
        records = _take(self._records, ~is_last | in_whole_part)
        is_crowded = sum(map(len, self._scores)) > MAX_WAITING_SCORES
        return self._judge(records, _take(self._scores, is_crowded | (c("time_ns") < tick)), False)

    def flush(self) -> Update:
        """Judges all that has come, and holds no alert back: for a pause or the input's end."""
        everything = pl.lit(True)
        return self._judge(_take(self._records, everything), _take(self._scores, everything), True)

    def set_verdict(self, incident: Incident, verdict: Verdict | None) -> None:
        """Also for an incident that has closed."""
        now = max(self.now, nanoseconds(incident.last_seen))
        self._policy.mute(incident, now, verdict == "normal")
        for story in self._aggregator.stories:
            if story.id == incident.id:
                story.verdict = verdict

    def save(self) -> str:
        """JSON for `restore`, without the incidents."""
        return self._policy.memory.model_dump_json()

    def restore(self, incidents: Iterable[Incident], saved: str | None) -> None:
        """Takes the last day's incidents, oldest first, so that none is lost or sent twice."""
        self._policy.memory = Memory.model_validate_json(saved or "{}")
        due, self._policy.memory.due = self._policy.memory.due, {}
        for incident in incidents:
            self.now = max(self.now, nanoseconds(incident.last_seen))
            if (story := self._aggregator.restore(incident)) and story.id in due:
                story.sent_rank = due[story.id]
                self._policy.consider(story, self.now)

    def _judge(self, records: pl.DataFrame, scores: pl.DataFrame, everything: bool) -> Update:
        update, changed = Update(), dict[Story, None]()
        found = self._detectors.run(records, scores, self._rule_of)
        for detection in self._unsuppressed(found, update):
            now = detection.row["time_ns"]
            changed |= self._decide(now, update)
            for story in self._aggregator.add(detection):
                self._policy.consider(story, now)
                changed[story] = None
        changed |= self._decide(self.now // TICK_NS * TICK_NS, update, everything)
        update.incidents = [self._tell(story) for story in changed]
        if abs(self.now - self._tidied_ns) > HOUR or self._aggregator.is_crowded:
            self._aggregator.close_old(self.now)
            self._tidied_ns = self.now
        return update

    def _decide(self, now: int, update: Update, everything: bool = False) -> dict[Story, None]:
        decided: dict[Story, None] = {}
        for story, occasion, about in self._policy.decide(now, everything):
            decided[story] = None
            if occasion:
                update.alerts.append(Alert(self._tell(story, about), occasion))
            elif story.id in self._policy.memory.held:
                self._policy.memory.held[story.id] = self._tell(story).summary
        if held := self._policy.digest(now, everything):
            update.alerts.append(Digest(now, held))
        return decided

    def _tell(self, story: Story, about: Lead | None = None) -> Incident:
        name_of = self._detectors.activity.devices.name
        return story.tell(name_of, about, origin=self._origin, model=self.knowledge.model)

    def _rule_of(self, flows: pl.DataFrame) -> pl.Series:
        rules = sorted(self.rules, key=lambda rule: rule.detector is not None)
        for_any_detector = [replace(rule, detector=None) for rule in rules]
        return first_matches(for_any_detector, flows.with_columns(detector=pl.lit(None, pl.String)))

    def _unsuppressed(self, found: list[Detection], update: Update) -> list[Detection]:
        """A window's flows all match the same rule, so its latest flow stands for them."""
        suspects = [each for each in found if each.row["rule"]]
        if not suspects:
            return found
        columns = ("src_ip", "dest_ip", "dest_port", "proto", "name")
        names = [evidence_of(each).detector for each in suspects]
        flows = pl.DataFrame(
            {name: [each.row[name] for each in suspects] for name in columns},
            schema_overrides={"name": pl.String},
        )
        rules = first_matches(self.rules, flows.with_columns(detector=pl.Series(names)))
        for each, rule, name in zip(suspects, rules, names, strict=True):
            window = each.row["key"], each.row["window_ns"], name
            if rule and window not in self._suppressed:
                update.suppressed[rule, name] += 1
                self._suppressed[window] = None
        self._suppressed = dict.fromkeys(list(self._suppressed)[-MAX_SUPPRESSED:])
        dropped = {id(each) for each, rule in zip(suspects, rules, strict=True) if rule}
        return [each for each in found if id(each) not in dropped]


def _take(waiting: list[pl.DataFrame], ready: pl.Expr) -> pl.DataFrame:
    if not waiting:
        return pl.DataFrame()
    rows = pl.concat(waiting)
    waiting[:] = [rows.filter(~ready)]
    return rows.filter(ready)
