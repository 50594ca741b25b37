"""Gathers the flows of one finding between its reports."""

from oddflow.models.hosts import traits
from oddflow.models.hosts.index import enter, find
from oddflow.models.hosts.measures import BEACON, HOUR, MINUTE, REPEATS, SECOND
from oddflow.models.hosts.state import EXAMPLES
from oddflow.traffic.jit import Record, inline, kernel

_SILENT_BEATS = 6  # a beacon's case ends after so many, and any other after an hour


@inline
def _goes_on(case: Record, time_ns: int) -> bool:
    patience = max(HOUR, _SILENT_BEATS * case.evidence[0].period * SECOND)
    near = case.first_ns - patience <= time_ns <= case.last_ns + patience
    return bool(near or case.pending)


@inline
def is_open(state: Record, key: int, time_ns: int) -> bool:
    row = find(state, state.cases_table, key)
    return row != 0 and _goes_on(state.cases[row], time_ns)


@inline
def is_running(state: Record, key: int, time_ns: int) -> bool:
    row = find(state, state.cases_table, key)
    return row != 0 and abs(time_ns - state.cases[row].last_ns) < MINUTE


@kernel
def file(state: Record, key: int, evidence: Record, flow: Record, claimed: int) -> None:
    """Adds a flow to its case. A new case starts with all the flows that led to it, but does not
    report those that other cases have claimed.
    """
    time_ns = traits.start(flow)
    row, new = enter(state, state.cases_table, key, time_ns, int(evidence.score))
    case = state.cases[row]
    flows = evidence.flows if evidence.measure == BEACON else 1
    if new or not _goes_on(case, time_ns):
        state.cases[row] = state.cases[0]
        # A contact's first flow is no repeat, so its tally lacks it.
        flows = evidence.flows + (evidence.measure == REPEATS)
        case.marked = evidence.marked + (evidence.measure == REPEATS and evidence.is_marked)
        case.contacts, case.pending = flows, -min(claimed, flows - 1)
        case.first_ns, case.last_ns = evidence.first_ns, time_ns
    else:
        case.contacts += evidence.is_novel
        case.marked += evidence.is_marked
    case.flows += flows
    case.pending += flows
    case.first_ns, case.last_ns = min(case.first_ns, time_ns), max(case.last_ns, time_ns)
    case.examples[case.shown % EXAMPLES] = flow
    case.shown += 1
    if evidence.score > case.evidence[0].score:
        case.evidence[0] = evidence
        case.usual[0] = state.notes[evidence.note]
