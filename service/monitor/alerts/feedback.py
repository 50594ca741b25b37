"""What analysts have said of incidents, for the next training."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from oddflow.service.monitor.alerts.incident import Incident
from oddflow.service.monitor.alerts.subjects import Columns
from oddflow.traffic.heads import Heads

# An attack's first and last flows need not have looked odd.
MARGIN_NS = 300 * 10**9


@dataclass(frozen=True)
class Feedback:
    normal: Heads  # examples from the tap's incidents that were marked normal
    confirmed: Callable[[NDArray[np.void]], NDArray[np.bool_]]  # which FLOWs are in such incidents
    distrusted: list[str]  # the addresses that confirmed incidents are about


def feedback_of(normal: Sequence[Heads], confirmed: Sequence[Incident]) -> Feedback:
    """A flow is in an incident if it has its subject and began in its time, odd or not."""
    spans = [(i.subject, i.first_ns - MARGIN_NS, i.last_ns + MARGIN_NS) for i in confirmed]
    shown = np.array([e.record["flow_id"] for i in confirmed for e in i.examples], np.uint64)

    def in_confirmed(flows: NDArray[np.void]) -> NDArray[np.bool_]:
        inside = np.isin(flows["flow_id"], shown)
        order = np.argsort(flows["start_ns"])
        times = flows["start_ns"][order]
        for subject, first_ns, last_ns in spans:
            rows = order[times.searchsorted(first_ns) : times.searchsorted(last_ns, "right")]
            inside[rows[subject.mask(Columns.of(flows[rows]))]] = True
        return inside

    ends = {end for subject, *_ in spans for end in (subject.src_ip, subject.dest_ip) if end}
    return Feedback(Heads.concat(normal), in_confirmed, sorted(ends))
