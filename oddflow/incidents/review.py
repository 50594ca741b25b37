"""Hunting through a baseline before it is learned, so that no attack in it becomes normal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from oddflow.addresses import HomeNet
from oddflow.behaviour.activity import DYNAMIC_PORTS
from oddflow.behaviour.baseline import SLOT_NS
from oddflow.behaviour.detection import detect_stored
from oddflow.behaviour.detector import ALERTING_SCORE, Role
from oddflow.behaviour.devices import Devices
from oddflow.behaviour.profiles import Observed, Profiles
from oddflow.behaviour.tables import MINUTE
from oddflow.incidents.incident import Evidence, Incident
from oddflow.incidents.leads import evidence_of, nanoseconds
from oddflow.incidents.replay import stories
from oddflow.incidents.story import address_of
from oddflow.traffic.frames import from_flows
from oddflow.traffic.records import PROTOCOL_NAMES

BLATANT_SCORE = 7.5
_ALSO_BLATANT = ("dns_tunnel", "dga")  # once a whole baseline shows that only one host does it
HABITUAL_SLOTS = 3  # what comes in this many parts of the day is a job, such as a monitor's
MAX_SUSPECTS, MAX_LEFT_OUT = 10, 200
MARGIN_NS = 5 * MINUTE  # a confirmed attack's first and last flows need not have looked odd

c = pl.col


@dataclass(frozen=True)
class Review:
    observed: Observed  # without what is left out
    left_out: list[Evidence]  # what is blatant
    suspects: list[Incident]  # the rest, which now count as normal; the highest first
    excludes: Callable[[NDArray[np.void]], NDArray[np.bool_]]  # which FLOWs not to learn from

    def lines(self) -> Iterator[str]:
        """For the person who trains."""
        if self.left_out:
            yield "These look like attacks, and were left out:"
        for each in self.left_out[:MAX_SUSPECTS]:
            yield f"  {each.first_seen:%F %T}  {address_of(each)} {each.text}"
        if (more := len(self.left_out) - MAX_SUSPECTS) > 0:
            yield f"  and {more:,} more"
        if self.suspects:
            yield "These stand out from the rest. Check them, as they now count as normal:"
        for incident in self.suspects:
            yield f"  {incident.first_seen:%F %T}  {incident.summary}"


def review(observed: Observed, confirmed: Sequence[Incident] = ()) -> Review:
    profiles = Profiles(observed, HomeNet(observed.home_net), shared_only=True)
    found = detect_stored(observed, profiles)
    blatant = [
        evidence_of(each)
        for each in found
        if each.score >= BLATANT_SCORE
        and (each.detector.role is Role.BLATANT or each.detector.name in _ALSO_BLATANT)
    ]
    slots = Counter((each.subject, each.peer, each.key) for each in blatant)
    blatant = [
        each for each in blatant if slots[each.subject, each.peer, each.key] < HABITUAL_SLOTS
    ]
    blatant = sorted(blatant, key=lambda each: -each.score)[:MAX_LEFT_OUT]
    # The baseline keeps only the highest window of a slot, so a flood or guessing may outlast it.
    attacks = [_flows_of(each, SLOT_NS * (each.kind in ("flood", "guessing"))) for each in blatant]
    attacks += [_flows_of(each, MARGIN_NS) for one in confirmed for each in one.parts]
    is_attack = pl.any_horizontal(c("src_ip").is_null(), *attacks)
    kept = observed.where(~is_attack)

    def excludes(flows: NDArray[np.void]) -> NDArray[np.bool_]:
        rows = from_flows(flows).with_columns(
            first_ns="start_ns",
            last_ns="start_ns",
            service=c("proto").cast(pl.UInt32) * 65536 + c("dest_port"),
        )
        return rows.select(is_attack).to_series().to_numpy()

    rest = stories(detect_stored(kept, profiles) if attacks else found, profiles, {})
    name_of = Devices(observed.leases).name
    suspects = [
        story.tell(name_of, origin="file", model="")
        for story in rest[:MAX_SUSPECTS]
        if story.rank >= ALERTING_SCORE
    ]
    return Review(kept, blatant, suspects, excludes)


def _flows_of(attack: Evidence | Incident, margin_ns: int) -> pl.Expr:
    """Those with its addresses and port, within its time. What outlasts it was there anyway."""
    first_ns, last_ns = nanoseconds(attack.first_seen), nanoseconds(attack.last_seen) + 1000
    tests = [c("first_ns") >= first_ns - margin_ns, c("last_ns") <= last_ns + margin_ns]
    tests += [
        c(end) == getattr(attack, end) for end in ("src_ip", "dest_ip") if getattr(attack, end)
    ]
    if attack.proto is not None:
        tests.append(c("service") // 65536 == PROTOCOL_NAMES.tolist().index(attack.proto))
    if attack.dest_port is not None:
        tests.append(
            (c("service") % 65536).clip(0, DYNAMIC_PORTS) == min(attack.dest_port, DYNAMIC_PORTS)
        )
    return pl.all_horizontal(tests)
