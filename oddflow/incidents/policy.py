"""The alert policy: which incidents are sent, when one is sent again, and what the digest holds."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from typing import Literal, NamedTuple

from pydantic import BaseModel

from oddflow.behaviour.tables import DAY, HOUR, MINUTE, SECOND
from oddflow.incidents.incident import Evidence, Incident
from oddflow.incidents.leads import Lead
from oddflow.incidents.story import SEVERE, Story, severity

HOLD_NS = 5 * SECOND  # so that an alert has a useful count. It doubles with each alert of a story.
ESCALATION = 3.0  # a rise in rank that is worth another alert, if the severity rises too
PAST_CEILING = 1.0  # an incident this much stronger than all of the day's alerts is sent even so
DIGEST_WAIT_NS = 10 * MINUTE
MUTED_NS, MUTED_MARGIN = (
    7 * DAY,
    2.0,
)  # what was marked normal stays quiet unless it is far stronger
MAX_REMEMBERED = 10_000

Occasion = Literal["new", "escalation"]


class Decision(NamedTuple):
    story: Story
    occasion: Occasion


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
        self._waiting: dict[int, Story] = {}

    def consider(self, story: Story, now: int) -> None:
        """Call after each change to an incident."""
        if story.id not in self._waiting and self._news(story, now):
            self._waiting[story.id], self.memory.due[story.id] = story, story.sent_rank
            heapq.heappush(self._due, (now + min(HOLD_NS << min(story.alerts, 16), HOUR), story.id))

    def decide(self, now: int, everything: bool = False) -> Iterator[tuple[Story, Occasion | None]]:
        """The incidents whose hold is over, each with the occasion if it is sent."""
        while self._due and (everything or self._due[0][0] < now):
            time_ns, story_id = heapq.heappop(self._due)
            story = self._waiting.pop(story_id)
            del self.memory.due[story_id]
            yield story, self._send(story, time_ns) if self._news(story, time_ns) else None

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
        heard = [lead for lead in strong if not self._is_muted(lead, now)]
        if not strong:
            story.not_alerted = f"Its rank is below the threshold of {self.threshold:.1f}."
        elif not heard:
            story.not_alerted = "An incident like it was marked normal in the last week."
        sent = story.sent_rank or story.rank
        is_worse = severity(story.rank) < severity(sent) and top in heard
        escalates = is_worse and story.rank >= min(sent + ESCALATION, SEVERE)
        return heard if escalates or any(not lead.sent for lead in heard) else []

    def _send(self, story: Story, now: int) -> Occasion | None:
        memory, leads = self.memory, self._news(story, now)
        memory.sent = [each for each in memory.sent if abs(now - each[0]) < DAY][-MAX_REMEMBERED:]
        # An incident that was sent before passes the ceiling only on what is new in it.
        fresh = [lead.score for lead in leads if not lead.sent]
        rank = fresh[0] if story.sent_rank and fresh else story.rank
        strongest = max((rank for _, rank in memory.sent), default=SEVERE)
        if len(memory.sent) >= self._ceiling and rank < min(strongest + PAST_CEILING, SEVERE):
            story.not_alerted = (
                f"It is in the digest: the day's {self._ceiling:g} alerts were used up."
            )
            if not memory.held:
                memory.held_since_ns = now
            if len(memory.held) < MAX_REMEMBERED and not story.is_digested:
                memory.held[story.id] = ""
            story.alerts, story.is_digested = story.alerts + 1, True
            return None
        occasion: Occasion = "escalation" if story.sent_rank else "new"
        memory.sent.append((now, rank))
        memory.held.pop(story.id, None)
        story.sent_rank, story.alerts = story.rank, story.alerts + 1
        for lead in leads:
            lead.sent = True
            for evidence in lead.evidence.values():
                evidence.sent = True
        return occasion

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
