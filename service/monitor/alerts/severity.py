"""An incident's rank: one number on the scale of flow scores, which orders all incidents."""

from __future__ import annotations

import math

from oddflow.service.monitor.alerts.incident import THRESHOLD, Incident

SEVERE = 12.0  # from here on, severity 1
SERIOUS = 7.0  # and 2

# Past this score the calibration only extrapolates, and real false alarms reach 18 and more. So
# from here a flow's rank only approaches a limit, and one flow alone is never severe.
TRUSTED_SCORE = 6.0
MOST_BEYOND = 4.5
# Many attacks are hundreds of flows that each barely pass, while false alarms come in ones and
# twos. So volume counts for much, up to a limit.
VOLUME_A_DECADE = 1.3
USUAL_FLOWS, MOST_FLOWS = 2, 10_000
BLATANT_FINDING = 10.0
AGREEMENT = 0.5  # for each further detector that is sure
# The internet knocks at every door. A host of one's own that misbehaves is worse news.
INBOUND_SHARE = 0.85
FAMILIARITY = 0.75  # for each doubling of an incident's earlier look-alikes
MOST_LOOK_ALIKES = 15


def rank_of(incident: Incident) -> float:
    peak, by_detector = incident.flow_scores()
    findings = incident.host_scores()
    finding = max(findings.values(), default=0.0)
    evidence = max(
        damped(peak) + _volume(incident) if by_detector else 0.0,
        THRESHOLD + (finding - THRESHOLD) * (SEVERE - THRESHOLD) / (BLATANT_FINDING - THRESHOLD),
    )
    others = sorted([*by_detector.values(), *findings.values()])[:-1]
    rank = evidence + AGREEMENT * sum(map(_sureness, others))
    if incident.direction == "inbound" and finding < BLATANT_FINDING:
        rank -= (1 - INBOUND_SHARE) * max(0.0, rank - THRESHOLD)
    if rank < SEVERE:
        rank -= FAMILIARITY * math.log2(1 + min(incident.look_alikes, MOST_LOOK_ALIKES))
    return round(max(rank, 0.0), 3)


def severity_of(rank: float) -> int:
    return 1 if rank >= SEVERE else 2 if rank >= SERIOUS else 3


def damped(score: float) -> float:
    beyond = max(0.0, score - TRUSTED_SCORE)
    return score - beyond + MOST_BEYOND * beyond / (MOST_BEYOND + beyond)


def _volume(incident: Incident) -> float:
    flows = min(incident.peak_pace, incident.odd_flows, MOST_FLOWS)
    return VOLUME_A_DECADE * math.log10(max(1.0, flows / USUAL_FLOWS))


def _sureness(score: float) -> float:
    return min(max((score - THRESHOLD) / (TRUSTED_SCORE - THRESHOLD), 0.0), 1.0)
