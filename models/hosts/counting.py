"""Takes each flow through the measures. Learning and watching count in just the same way."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from oddflow.models.hosts import beacons, cases, notes, tallies, traits
from oddflow.models.hosts.index import ATTEMPT, CROWD, ORDINARY, enter, expect, find, word
from oddflow.models.hosts.measures import (
    HOSTS,
    HOUR,
    MEASURES,
    OPENED,
    PORTS,
    RECEIVED,
    REPEATS,
    SCATTER,
    SUBNET,
    WEB,
)
from oddflow.models.hosts.state import WORDY_FLOW
from oddflow.traffic.heads import FLOW, first_seen
from oddflow.traffic.jit import Record, Records, fold, inline, kernel
from oddflow.traffic.protocols import UDP

# New contacts of one address in half an hour, past which their rows are the first to go.
FAIR_SHARE = 4096
_FIRST_TRACEROUTE, _LAST_TRACEROUTE = 33434, 33534
_FIRST_HIGH_PORT = 1024
_NONE = -1
# A flow's part in a measure.
_APART = 0
_FOLLOWS = 1  # not counted, but part of a finding that other flows cause
_JOINS = 2  # counted if others have begun a tally
_COUNTS = 3


def fresh(flows: NDArray[np.void]) -> NDArray[Any]:
    """Each flow once, in the form that `count` takes."""
    return np.asarray(flows, FLOW).take(np.flatnonzero(first_seen(flows))).view(WORDY_FLOW)


@inline
def _part(measure: int, flow: Record, novel: bool) -> int:
    if measure >= REPEATS:
        return _FOLLOWS if novel and measure == REPEATS else _COUNTS
    attempt, web = traits.is_attempt(flow), traits.port_class(flow) == WEB
    if not (novel or attempt) or traits.is_chatter(flow):
        return _APART
    if measure == PORTS and not traits.HAS_PORTS[flow.proto]:
        return _APART
    traceroute = flow.proto == UDP and _FIRST_TRACEROUTE <= flow.dest_port <= _LAST_TRACEROUTE
    if not novel or traceroute or traits.is_reply(flow):
        return _FOLLOWS
    if measure == PORTS and not attempt and flow.dest_port >= _FIRST_HIGH_PORT:
        return _FOLLOWS  # FTP, RTP and RPC agree on a new port for each conversation
    if measure == SCATTER and web:
        return _FOLLOWS if attempt else _APART
    return _JOINS if web and not attempt and measure != HOSTS else _COUNTS


@inline
def _subject(state: Record, measure: int, flow: Record, source: int, dest: int) -> int:
    if measure == RECEIVED:
        return fold(dest, -measure)
    where, what = 0, 0
    if measure == PORTS:
        where, what = dest, word(flow.proto)
    elif measure == SUBNET:
        where, what = traits.subnet_key(state, flow), traits.service(flow)
    elif measure in (HOSTS, REPEATS):
        where, what = dest if measure == REPEATS else 0, traits.service(flow)
    return fold(fold(source, where), measure << 32 | what)


@kernel
def _weigh(
    state: Record, flow: Record, source: int, dest: int, novel: bool, rank: int, first: int, to: int
) -> int:
    """Counts a flow in a range of measures. Returns the one whose case took it, or _NONE.

    One cause should make one finding. So a flow that a case takes counts no further, and an open
    case on all of a source's scanning, say, keeps new ones on each target from opening.
    """
    time_ns, attempt = traits.start(flow), traits.is_attempt(flow)
    taker, case, settled = _NONE, word(0), False
    for measure in range(first, to):
        if (settled and measure != HOSTS) or (taker != _NONE and measure == REPEATS):
            break
        part = _part(measure, flow, novel)
        if part == _APART:
            continue
        key = _subject(state, measure, flow, source, dest)
        if part == _COUNTS:
            row, new = enter(state, state.tallies_table, key, time_ns, rank)
            if new:
                state.tallies[row] = state.tallies[0]
        else:
            row = find(state, state.tallies_table, key)
            if not row:
                continue
        tally = state.tallies[row]
        host, marked = (dest, novel) if measure == RECEIVED else (source, attempt)
        if part != _FOLLOWS:
            tallies.add(tally, time_ns, marked)
        if state.learning:
            if part != _FOLLOWS:
                tallies.note_peaks(state, tally, measure, flow, host, rank)
        elif tallies.judge(state, tally, measure, flow, host, marked):
            if measure == SUBNET:  # a sweep is one case, however many subnets it crosses
                key = _subject(state, word(HOSTS), flow, source, dest)
            is_open = cases.is_open(state, key, time_ns)
            stronger = state.evidence[measure].score > state.evidence[taker].score
            if taker == _NONE or (is_open and (stronger or not settled)):
                taker, case, settled = measure, key, is_open
    if taker == _NONE:
        return taker
    evidence, claimed = state.evidence[taker], word(0)
    evidence.is_novel = novel
    if taker <= SCATTER and not settled:
        sender = state.hosts[find(state, state.hosts_table, source)]
        widest = _subject(state, word(SCATTER), flow, source, dest)
        if taker == SCATTER:
            claimed = word(sender.claimed)
        elif cases.is_running(state, widest, time_ns):  # an open web port, say
            case, evidence.score = widest, 0.0
        else:
            sender.claimed = min(sender.claimed + evidence.flows, FAIR_SHARE)
    cases.file(state, case, evidence, flow, claimed)
    return taker


@inline
def _is_current(host: Record, time_ns: int) -> bool:
    return bool(0 <= host.half_hour - time_ns // (HOUR // 2) <= 1)


@inline
def _host(state: Record, key: int, time_ns: int, rank: int) -> int:
    row, new = enter(state, state.hosts_table, key, time_ns, rank)
    host = state.hosts[row]
    if new or not _is_current(host, time_ns):
        state.hosts[row] = state.hosts[0]
        host.half_hour = time_ns // (HOUR // 2)
    return row


@inline
def _is_crowded(state: Record, key: int, time_ns: int) -> bool:
    host = state.hosts[find(state, state.hosts_table, key)]
    return (host.reported or host.contacts >= FAIR_SHARE) and _is_current(host, time_ns)


@inline
def _rank(flow: Record, crowded: bool) -> int:
    return CROWD if crowded else ORDINARY if flow.answered else ATTEMPT


@kernel
def _follow(state: Record, flow: Record, source: int, to: int) -> None:
    """Counts a flow of a source that has sent more than one."""
    time_ns, dest = traits.start(flow), traits.dest_key(state, flow)
    key = fold(fold(source, dest), traits.service(flow))
    expect(state, state.contacts_table, key)
    expect(state, state.hosts_table, ~dest)
    for measure in range(to):
        expect(state, state.tallies_table, _subject(state, measure, flow, source, dest))
    # An address has a row as a source, and another as a destination.
    besieged = _is_crowded(state, ~dest, time_ns)
    rank = _rank(flow, besieged or _is_crowded(state, source, time_ns))
    sender = state.hosts[_host(state, source, time_ns, _rank(flow, besieged))]
    row, novel = enter(state, state.contacts_table, key, time_ns, rank)
    contact = state.contacts[row]
    if novel:
        contact.flows, contact.kept = 0, 0
    contact.flows += contact.flows < FAIR_SHARE
    novel = novel or abs(time_ns - contact.counted_ns) >= HOUR
    if novel:
        contact.counted_ns = time_ns
        sender.contacts += sender.contacts < FAIR_SHARE
    taker = _weigh(state, flow, source, dest, novel, rank, word(PORTS), to)
    sender.reported = _NONE < taker < REPEATS
    if novel and rank != CROWD:
        state.hosts[_host(state, ~dest, time_ns, min(rank, ATTEMPT))].contacts += 1
    # A bot that floods may well call home meanwhile.
    if taker in (_NONE, OPENED) and not traits.is_chatter(flow) and not traits.is_reply(flow):
        beacons.follow(state, flow, contact, key, source, dest, rank)


@inline
def _note_use(state: Record, flow: Record, source: int, dest: int) -> None:
    service, rank = traits.service(flow), _rank(flow, _is_crowded(state, source, flow.start_ns))
    key = notes.note_key(word(notes.USED), dest, service, word(0))
    note = state.notes[notes.write(state, word(notes.USED), key, service, flow, rank)]
    if note.source[0] != flow.src_ip[0] or note.source[1] != flow.src_ip[1]:
        note.shared, note.source[0], note.source[1] = True, 0, 0


@kernel
def count(states: Records, flows: Records) -> None:
    """A source's first flow counts only for its destination, and waits for a second. So spoofed
    sources, which seldom send one, take up nothing but that waiting room.
    """
    state = states[0]
    for flow in flows:
        source, dest = traits.source_key(state, flow), traits.dest_key(state, flow)
        if state.learning:
            _note_use(state, flow, source, dest)
        if not find(state, state.hosts_table, source):
            rank = ORDINARY if flow.answered else ATTEMPT
            row, new = enter(state, state.strangers_table, source, traits.start(flow), rank)
            waiting = state.strangers[row]
            new = new or not waiting.ip_version
            if new:
                state.strangers[row] = flow
                _weigh(state, flow, source, dest, new, rank, word(RECEIVED), word(MEASURES))
                continue
            _follow(state, waiting, source, word(RECEIVED))
            waiting.ip_version = 0
        _follow(state, flow, source, word(MEASURES))
