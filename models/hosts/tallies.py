"""Counts in windows of packet time, which come out the same in any order of flows."""

import math

from oddflow.models.hosts import notes, traits
from oddflow.models.hosts.index import CROWD, PRECIOUS, host_key, word
from oddflow.models.hosts.measures import (
    ALL,
    CELL_NS,
    FAN_OUT_SLOPE,
    FLOORS,
    HIGHEST_SCORE,
    HOSTS,
    HOUR,
    LONG,
    LOWEST_SCORE,
    MARKED,
    MINUTE,
    PEER_LIFT,
    RATE_SLOPE,
    RECEIVED,
    REPEATS,
    SHORT,
    SUBNET,
)
from oddflow.models.hosts.state import HALF_HOUR_CELLS, MINUTE_CELLS
from oddflow.traffic.jit import Record, inline

_MOST = (1 << 31) - 1
_SHORTS_IN_LONG = int(CELL_NS[LONG] // CELL_NS[SHORT])
_NOTABLE = 8  # a peak from which a note outranks those of services that were merely used


@inline
def _place(window: int, time_ns: int) -> tuple[int, int]:
    """Which of a tally's cells holds a time, and how far into the cell the time is."""
    if window == SHORT:
        return time_ns // MINUTE % MINUTE_CELLS, time_ns % MINUTE
    return MINUTE_CELLS + time_ns // (HOUR // 2) % HALF_HOUR_CELLS, time_ns % (HOUR // 2)


@inline
def add(tally: Record, time_ns: int, marked: bool) -> None:
    for window in range(2):
        at, into = _place(window, time_ns)
        cell = tally.cells[at]
        ahead = cell.first_ns - (time_ns - into)
        if not 0 <= ahead < CELL_NS[window] or not cell.counts[ALL]:
            # A straggler must not wipe out the present. If many come, time has gone back.
            if 0 < ahead < HOUR and cell.counts[ALL] > 1:
                for count in range(2):
                    cell.counts[count] = cell.counts[count] * 3 // 4
                continue
            cell.first_ns, cell.counts[ALL], cell.counts[MARKED] = time_ns, 0, 0
        cell.first_ns = min(cell.first_ns, time_ns)
        if cell.counts[ALL] < _MOST:
            cell.counts[ALL] += 1
            cell.counts[MARKED] += marked


@inline
def _cell(tally: Record, window: int, time_ns: int) -> tuple[int, int, int]:
    at, into = _place(window, time_ns)
    cell = tally.cells[at]
    if cell.counts[ALL] and 0 <= cell.first_ns - (time_ns - into) < CELL_NS[window]:
        return word(cell.counts[ALL]), word(cell.counts[MARKED]), cell.first_ns
    return 0, 0, traits.LATEST_NS


@inline
def _fullest(tally: Record, count: int, window: int, time_ns: int) -> tuple[int, int, int]:
    """Of the two windows around a time, the fuller: its flows, marked flows and first time."""
    own = _cell(tally, window, time_ns)
    other = _cell(tally, window, time_ns - CELL_NS[window])
    after = _cell(tally, window, time_ns + CELL_NS[window])
    if after[count] > other[count]:
        other = after
    return own[ALL] + other[ALL], own[MARKED] + other[MARKED], min(own[2], other[2])


@inline
def _service(measure: int, flow: Record) -> int:
    return traits.service(flow) if measure in (SUBNET, HOSTS, REPEATS) else 0


@inline
def note_peaks(
    state: Record, tally: Record, measure: int, flow: Record, host: int, rank: int
) -> None:
    time_ns, row = traits.start(flow), 0
    for step in range(4):
        count, window = step >> 1, LONG - (step & 1)
        value = _fullest(tally, count, window, time_ns)[count]
        if not row:
            if value < 2:
                return
            service = _service(measure, flow)
            key = notes.note_key(measure, host, service, word(0))
            rank = PRECIOUS if value >= _NOTABLE and rank != CROWD else rank
            row = notes.write(state, measure, key, service, flow, rank)
        peaks = state.notes[row].peaks
        peaks[count, window] = max(peaks[count, window], value)


@inline
def _habits(state: Record, measure: int, flow: Record, host: int) -> tuple[int, int]:
    """The rows of the host's own note, and of its peers'."""
    service = _service(measure, flow)
    own, peers = notes.look_up(state, measure, host, service), 0
    if flow.ip_version == 6 and not own and measure != RECEIVED:  # perhaps a new privacy address
        network = host_key(state, flow.ip_version, flow.src_ip[0], word(0))
        peers = notes.look_up(state, measure, network, service)
    return own, peers or notes.look_up(state, measure, notes.anyone(state), service)


@inline
def _limit(note: Record, count: int, window: int) -> float:
    return float(note.peaks[count, window] * note.margins[window])


@inline
def judge(
    state: Record, tally: Record, measure: int, flow: Record, host: int, marked: bool
) -> bool:
    """Whether the flow is part of more than the host's habit. If so, fills in its evidence."""
    time_ns, floors = traits.start(flow), FLOORS[measure, traits.port_class(flow)]
    lately = 0
    for at in range(MINUTE_CELLS, MINUTE_CELLS + HALF_HOUR_CELLS):
        lately += word(tally.cells[at].counts[ALL])
    if lately <= min(floors[ALL, SHORT], floors[MARKED, SHORT]):  # as nearly every tally is
        return False
    evidence = state.evidence[measure]
    own, peers, worst, recent = -1, 0, 1.0, 0
    for step in range(4):
        count, window = step >> 1, step & 1
        flows, marks, first_ns = _fullest(tally, count, window, time_ns)
        value, floor = marks if count == MARKED else flows, floors[count, window]
        if window == SHORT:
            recent = value
        if value <= floor:
            continue
        # A few dead addresses among many live ones are no scan.
        if count == MARKED and (2 * marks < flows or (window == LONG and not marked)):
            continue
        if own < 0:
            own, peers = _habits(state, measure, flow, host)
        lifted = min(_limit(state.notes[peers], count, window), PEER_LIFT * floor)
        limit = max(floor, lifted, _limit(state.notes[own], count, window))
        # The hour stays full after a flood, but what comes at the usual pace is no part of it.
        paced = window == LONG and (count == ALL or measure == RECEIVED)
        if value > worst * limit and not (paced and recent * _SHORTS_IN_LONG < limit):
            worst = value / limit
            evidence.flows, evidence.marked, evidence.first_ns = flows, marks, first_ns
            evidence.count, evidence.window, evidence.note = count, window, own or peers
    if worst == 1.0:
        return False
    slope = FAN_OUT_SLOPE if measure < REPEATS else RATE_SLOPE
    evidence.measure, evidence.is_marked = measure, marked
    evidence.score = min(LOWEST_SCORE + slope * math.log2(worst), HIGHEST_SCORE)
    return True
