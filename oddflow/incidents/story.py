"""An open incident: the leads that belong together, their rank, and how an analyst tells it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from typing import Any, TypeVar

from oddflow.behaviour.detector import ALERTING_SCORE, Role
from oddflow.behaviour.examples import MAX_EXAMPLES
from oddflow.behaviour.tables import SECOND
from oddflow.incidents.incident import Activity, Evidence, Incident, Technique, Verdict
from oddflow.incidents.leads import COUNTS, NOTABLE, Lead, detector_of, is_generic, time_of
from oddflow.incidents.signatures import SIGNATURES

SEVERE, SERIOUS = 12.0, 7.0  # the ranks at which severities 1 and 2 begin
# Each other kind of lead adds this share of its score above that, and all together this at most.
OTHER_SHARE, MAX_BONUS = 0.4, 2.0
MAX_LEADS_TOLD, MAX_REASONS, MAX_HOSTS, MAX_LISTED, MAX_STEPS = 12, 12, 100, 1024, 240

T = TypeVar("T")


def severity(rank: float) -> int:
    return 1 if rank >= SEVERE else 2 if rank >= SERIOUS else 3


@dataclass(eq=False)
class Story:
    id: int
    leads: list[Lead] = field(default_factory=list)  # the highest first
    bonus: float = 0.0
    sent_rank: float | None = None
    alerts: int = 0  # times that it was due
    is_digested: bool = False
    not_alerted: str | None = None
    verdict: Verdict | None = None
    hosts: dict[str, None] = field(default_factory=dict)
    peers: dict[str, None] = field(default_factory=dict)
    ports: set[int] = field(default_factory=set)
    step_ns: int = 5 * SECOND
    timeline: dict[int, list[int]] = field(default_factory=dict)

    @property
    def rank(self) -> float:
        return round(max(self.leads[0].score + self.bonus, self.sent_rank or 0), 3)

    def rerank(self) -> None:
        self.leads.sort(key=lambda lead: -lead.score)
        top, kinds = self.leads[0], dict[str, float]()
        for lead in self.leads:
            if lead.score < NOTABLE:
                break
            if lead.subject == top.subject:
                kinds.setdefault(detector_of(lead.first).name, lead.score - NOTABLE)
        self.bonus = min(OTHER_SHARE * sum(list(kinds.values())[1:]), MAX_BONUS)

    def add_traffic(self, time_ns: int, counts: Iterable[int]) -> None:
        step = self.timeline.setdefault(time_ns // self.step_ns * self.step_ns, [0, 0, 0])
        step[:] = map(sum, zip(step, counts, strict=True))
        if len(self.timeline) > MAX_STEPS:
            steps, self.timeline, self.step_ns = self.timeline, {}, 2 * self.step_ns
            for start_ns, earlier in steps.items():
                self.add_traffic(start_ns, earlier)

    def repeats(self, lead: Lead) -> bool:
        """It says only that flows are odd which an alert has named already."""
        sent = (each.first for each in self.leads if each.sent and each.subject == lead.subject)
        return is_generic(lead.first) and any(_is_repeat(lead, evidence) for evidence in sent)

    def tell(
        self, name_of: Callable[[str], str | None], about: Lead | None = None, **context: Any
    ) -> Incident:
        """`name_of` gives a device's own name, and `about` the title, if not the strongest lead.

        `context` has the origin and the model.
        """
        told = [lead for lead in self.leads if lead.score >= min(NOTABLE, self.leads[0].score / 2)]
        told = sorted(told, key=lambda lead: -telling(lead))
        top, *_ = told = list(dict.fromkeys([about or told[0], *told]))
        evidence = [each for lead in told[:MAX_LEADS_TOLD] for each in lead.ranked()]
        first = evidence[0]
        # The fields are those of the event in the title, whichever hosts took part in it.
        alike = [lead for lead in told if _is_alike(lead, top)]
        titled = [each for lead in alike for each in lead.ranked() if each.kind == first.kind]
        scores: dict[str, float] = {}
        for each in evidence:
            scores[each.detector] = max(each.score, scores.get(each.detector, 0))
        signature, technique = SIGNATURES[first.detector], detector_of(first).technique
        turns = zip_longest(*(lead.examples for lead in told[:MAX_EXAMPLES]))
        flows = {key: flow for lead in reversed(told) for key, flow in lead.examples.items()}
        return Incident(
            id=self.id,
            first_seen=min(each.first_seen for each in evidence),
            last_seen=max(each.last_seen for each in evidence),
            severity=severity(self.rank),
            severity_score=self.rank,
            score=max(scores.values()),
            scores=scores,
            detectors=list(scores),
            signature=f"ODDFLOW {signature.text} ({first.detector})",
            signature_id=signature.id,
            summary=_summary(told, alike, name_of),
            direction=first.direction,
            host=address_of(first),
            hosts=_distinct([*(address_of(lead.first) for lead in told), *self.hosts], MAX_HOSTS),
            proto=_shared(each.proto for each in titled),
            src_ip=_shared(each.src_ip for each in titled),
            dest_ip=_shared(each.dest_ip for each in titled),
            dest_port=_shared(each.dest_port for each in titled),
            names=_distinct((each.name for each in evidence), MAX_HOSTS),
            peers=list(self.peers),
            ports=_ranges(self.ports),
            reasons=_distinct(map(_reason, evidence), MAX_REASONS),
            evidence=[each.model_copy() for each in evidence],
            timeline=[
                Activity(time=time_of(start_ns), **dict(zip(COUNTS, counts, strict=True)))
                for start_ns, counts in sorted(self.timeline.items())
            ],
            technique=technique and Technique(id=technique[0], name=technique[1]),
            next_steps=_distinct((detector_of(each).next_step for each in evidence), MAX_REASONS),
            alerted=self.sent_rank is not None,
            not_alerted=None if self.sent_rank else self.not_alerted,
            verdict=self.verdict,
            examples=[flows[key] for key in _distinct(chain(*turns), MAX_EXAMPLES)],
            flows=_total(told, "flows"),
            bytes_toserver=_total(told, "bytes_toserver"),
            bytes_toclient=_total(told, "bytes_toclient"),
            **context,
        )


def address_of(evidence: Evidence) -> str | None:
    """That of its subject."""
    subject = detector_of(evidence).subject
    is_client = subject == "client" or (subject == "host" and evidence.direction != "inbound")
    return evidence.src_ip if is_client else evidence.dest_ip


def telling(lead: Lead) -> float:
    """A lead that could alert and names what happened makes a better title than any odd flows."""
    return min(lead.score, ALERTING_SCORE) if is_generic(lead.first) else lead.score


def _total(leads: list[Lead], name: str) -> int:
    """The flow models count again the flows that other detectors have."""
    sums = Counter[str]()
    for lead in leads:
        sums[lead.first.kind if is_generic(lead.first) else ""] += lead.count(name)
    return max(sums.values())


def _is_repeat(lead: Lead, told: Evidence) -> bool:
    return is_generic(lead.first) and lead.first.dest_ip in (None, told.dest_ip)


def _is_alike(lead: Lead, top: Lead) -> bool:
    return lead is top or (lead.peer == top.peer and lead.first.key == top.first.key)


def _summary(told: list[Lead], alike: list[Lead], name_of: Callable[[str], str | None]) -> str:
    def called(lead: Lead) -> str:
        name, address = name_of(lead.subject), address_of(lead.first)
        return f"{name} ({address})" if name else str(address)

    top = told[0]
    if detector_of(top.first).role is Role.HARMLESS:
        return top.first.text
    summary = f"{called(top)} {_sentence(top)}"
    if others := [called(lead) for lead in alike[1:]]:
        more = f" and {len(others) - 9} more" if len(others) > 9 else ""
        summary += f". So did {', '.join(others[:9])}{more}"
        summary += ", which suggests a common change" if top.share(top.first) < 1 else ""
    also = {lead.first.kind: lead for lead in reversed(told) if lead.sent or lead.score >= SERIOUS}
    for lead in sorted(also.values(), key=lambda lead: -lead.score):
        if lead not in alike and not _is_repeat(lead, top.first):
            who = "It" if lead.subject == top.subject else called(lead)
            summary += f". {who} also {lead.first.text}"
    return summary


def _sentence(lead: Lead) -> str:
    first, *rest = lead.ranked()
    of_it = [each for each in reversed(rest) if each.dest_port == first.dest_port]
    context = {each.kind: each for each in of_it if detector_of(each).role is Role.CONTEXT}
    context.pop("new_service" if first.kind == "first_use" else first.kind, None)  # said already
    text, new_peer = first.text, context.pop("new_peer", None)
    if new_peer and (first.direction == "inbound" or detector_of(first).role is Role.CONTEXT):
        context["new_peer"] = new_peer
    elif new_peer:
        text += f", which {str(new_peer.usual).partition(' that ')[0]}"
    return "; ".join(filter(None, [text, first.usual, *(each.usual for each in context.values())]))


def _reason(evidence: Evidence) -> str:
    return f"{evidence.text}; {evidence.usual}" if evidence.usual else evidence.text


def _shared(values: Iterable[T]) -> T | None:
    first, *others = set(values)
    return None if others else first


def _distinct(values: Iterable[T | None], limit: int) -> list[T]:
    return [value for value in dict.fromkeys(values) if value is not None][:limit]


def _ranges(ports: set[int]) -> list[tuple[int, int]]:
    starts = sorted(port for port in ports if port - 1 not in ports)
    ends = sorted(port for port in ports if port + 1 not in ports)
    return list(zip(starts, ends, strict=True))[:MAX_LISTED]
