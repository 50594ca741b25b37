"""The alert policy: which incidents are sent, when one is sent again, and what the digest holds."""

from __future__ import annotations

import heapq
import statistics
from collections.abc import Iterator
from typing import Literal, NamedTuple

from pydantic import BaseModel

from oddflow.behaviour.tables import DAY, HOUR, MINUTE, SECOND
from oddflow.incidents.incident import Evidence, Incident
from oddflow.incidents.leads import Lead
from oddflow.incidents.story import SEVERE, Story, severity, telling

HOLD_NS = 5 * SECOND  # so that an alert has a useful count
ESCALATION = 3.0  # a rise in rank that is worth another alert, if the severity rises too
PAST_CEILING = 1.0  # an incident this much stronger than most of the day's alerts is sent even so
DIGEST_WAIT_NS = 10 * MINUTE
# What was marked normal stays quiet so long, unless it is this much stronger.
MUTED_NS, MUTED_MARGIN = 7 * DAY, 2.0
MAX_REMEMBERED = 10_000

Occasion = Literal["new", "escalation"]


class Decision(NamedTuple):
    story: Story
    occasion: Occasion | None = None  # if it is sent
    about: Lead | None = None  # what is new in it


class Memory(BaseModel):
    """What must outlast a restart. Times are packet times."""

    sent: list[tuple[int, float]] = []  # the times and ranks of the last day's alerts
    held: dict[int, str] = {}  # for the digest: summaries, by incident
    held_since_ns: int = 0
    digest_ns: int | None = None
    due: dict[int, float | None] = {}  # the incidents that wait, and the ranks they were sent at
    muted: dict[str, tuple[int, float]] = {}  # until when, and the rank


class Policy:
    def __init__(self, alerts_a_day: float, threshold: float) -> None:
        self.threshold, self.memory = threshold, Memory()
        self._ceiling = alerts_a_day
        self._due: list[tuple[int, int]] = []  # a heap of times and IDs
        self._waiting: dict[int, tuple[int, Story]] = {}

    def consider(self, story: Story, now: int) -> None:
        """Call after each change to an incident."""
        if not (leads := self._news(story, now)):
            return
        # More of what has been sent waits ever longer, so that one alert has many hosts or peers.
        told = {lead.first.kind for lead in story.leads if lead.sent}
        is_repeat = story.is_digested or {lead.first.kind for lead in leads} <= told
        due_ns = now + min(HOLD_NS * 4 ** (min(story.alerts, 8) * is_repeat), HOUR)
        if story.id not in self._waiting or due_ns < self._waiting[story.id][0]:
            self._waiting[story.id], self.memory.due[story.id] = (due_ns, story), story.sent_rank
            heapq.heappush(self._due, (due_ns, story.id))

    def decide(self, now: int, everything: bool = False) -> Iterator[Decision]:
        """The incidents whose hold is over."""
        while self._due and (everything or self._due[0][0] < now):
            time_ns, story_id = heapq.heappop(self._due)
            if story_id in self._waiting and self._waiting[story_id][0] == time_ns:
                _, story = self._waiting.pop(story_id)
                del self.memory.due[story_id]
                yield self._send(story, time_ns) if self._news(story, time_ns) else Decision(story)

    def digest(self, now: int, everything: bool = False) -> dict[int, str]:
        """What the ceiling has held back, once a day at most."""
        memory = self.memory
        is_early = now < memory.held_since_ns + DIGEST_WAIT_NS and not everything
        if not memory.held or is_early or abs(now - (memory.digest_ns or -DAY)) < DAY:
            return {}
        held, memory.held, memory.digest_ns = memory.held, {}, now
        return held

    def mute(self, incident: Incident, now: int, muted: bool) -> None:
        """The week counts from the verdict."""
        for each in incident.parts:
            self.memory.muted.pop(key := _mute_key(each), None)
            if muted:
                self.memory.muted[key] = now + MUTED_NS, incident.severity_score
        self.memory.muted = dict(list(self.memory.muted.items())[-MAX_REMEMBERED:])

    def _news(self, story: Story, now: int) -> list[Lead]:
        """The leads that an alert would now be about. Otherwise, the incident says why not."""
        top = story.leads[0]
        strong = [
            lead
            for lead in story.leads
            if lead.score + story.bonus * (lead is top) >= self.threshold
        ]
        muted = self.memory.muted
        heard = [lead for lead in strong if not (muted and self._is_muted(lead, now))]
        if not strong:
            story.not_alerted = f"Its rank is below the threshold of {self.threshold:.1f}."
        elif not heard:
            story.not_alerted = "An incident like it was marked normal in the last week."
        sent = story.sent_rank or story.rank
        is_worse = severity(story.rank) < severity(sent) and top in heard
        escalates = is_worse and story.rank >= min(sent + ESCALATION, SEVERE)
        is_more = any(not (lead.sent or story.repeats(lead)) for lead in heard)
        return heard if escalates or is_more else []

    def _send(self, story: Story, now: int) -> Decision:
        memory, leads = self.memory, self._news(story, now)
        memory.sent = [each for each in memory.sent if abs(now - each[0]) < DAY][-MAX_REMEMBERED:]
        # An incident that was sent before is ranked and titled by what is new in it.
        fresh = [lead for lead in leads if not lead.sent and story.sent_rank]
        about = max(fresh, key=telling, default=None)
        rank = about.score if about else story.rank
        if len(memory.sent) >= self._ceiling and rank < self._rank_past_ceiling():
            story.not_alerted = (
                f"It is in the digest: the day's {self._ceiling:g} alerts were used up."
            )
            if not memory.held:
                memory.held_since_ns = now
            if len(memory.held) < MAX_REMEMBERED and not story.is_digested:
                memory.held[story.id] = ""
            story.alerts, story.is_digested = story.alerts + 1, True
            return Decision(story)
        occasion: Occasion = "escalation" if story.sent_rank else "new"
        memory.sent.append((now, rank))
        memory.held.pop(story.id, None)
        story.sent_rank, story.alerts = story.rank, story.alerts + 1
        for lead in leads:
            lead.sent = True
            for evidence in lead.evidence.values():
                evidence.sent = True
        return Decision(story, occasion, about)

    def _rank_past_ceiling(self) -> float:
        highest = heapq.nlargest(int(self._ceiling), (rank for _, rank in self.memory.sent))
        return statistics.median(highest) + PAST_CEILING if highest else SEVERE

    def _is_muted(self, lead: Lead, now: int) -> bool:
        for key in {_mute_key(lead.first), _mute_key(lead.first, by_address=True)}:
            until_ns, rank = self.memory.muted.get(key, (0, 0))
            if now < until_ns and lead.score <= rank + MUTED_MARGIN:
                return True
        return False


def _mute_key(about: Evidence | Incident, by_address: bool = False) -> str:
    """Incidents of format 1 have no evidence, and go by their addresses."""
    if isinstance(about, Incident) or by_address:
        return f"{about.src_ip} {about.dest_ip} {about.dest_port}"
    return f"{about.subject} {about.peer} {about.key}"
