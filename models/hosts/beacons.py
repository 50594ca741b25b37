"""Follows the rhythm of contacts, and tells a beacon from the polling that the baseline saw."""

import math

from oddflow.models.hosts import cases, notes, rhythm, traits
from oddflow.models.hosts.index import CROWD, PRECIOUS, enter, find, host_key, word
from oddflow.models.hosts.measures import (
    ALL,
    BEACON,
    HOSTS,
    LOGIN,
    LONG,
    LOWEST_SCORE,
    NAMES,
    PLAIN,
    SECOND,
)
from oddflow.traffic.jit import Record, fold, inline

# Digits of odds against chance. A beacon needs more among more contacts.
POLL_DIGITS = 5.0
FEWEST_DIGITS, DIGITS_OVER_CONTACTS = 5.5, 2.3
SLOPE = 1.35  # a clean dozen beats score 6.5, and no beacon is blatant
USED_DISCOUNT = 2.0  # the baseline used the service, though not regularly
BRIEF_DISCOUNT = 1.0  # the baseline was shorter than a period
PROVING_PERIODS = 16  # a shorter baseline need not have shown that a poll is regular
MANY = 4  # addresses that make a poller, and contacts that make a poll the custom
_LIKE_STEPS = notes.PERIOD_STEPS // 2


@inline
def _is_usual(state: Record, flow: Record, source: int, dest: int) -> bool:
    """Whether the contact may be as regular as it likes."""
    service = traits.service(flow)
    for question in range(3):
        kind = notes.POLLER if question else notes.POLLED
        if notes.look_up(state, kind, (dest, source, notes.anyone(state))[question], service):
            return True
    return False


@inline
def _is_custom(state: Record, flow: Record, beats: Record, network: int, period: float) -> bool:
    """Whether many contacts poll the flow's service in its network, at a like period.

    If the baseline would have seen that, they may be bots, and the first few are still told.
    """
    key = fold(fold(network, traits.service(flow)), notes.period_step(period) // _LIKE_STEPS)
    row, new = enter(state, state.hosts_table, key, traits.start(flow), word(PRECIOUS))
    fellows = state.hosts[row]
    fellows.contacts = min((0 if new else fellows.contacts) + (not beats.turn), MANY)
    beats.turn = beats.turn or fellows.contacts
    return bool((fellows.contacts if state.baseline_seconds < period else beats.turn) == MANY)


@inline
def _discount(state: Record, flow: Record, beats: Record, source: int, dest: int) -> float:
    """How much the baseline takes off a beacon's score."""
    evidence = state.evidence[BEACON]
    service, period = traits.service(flow), evidence.period
    prefix = flow.dest_ip[0] & (traits.IPV4_24 if flow.ip_version == 4 else traits.IPV6_48)
    network, step = host_key(state, flow.ip_version, prefix, word(0)), notes.period_step(period)
    for near in range(step - 1, step + 2):  # a polled service has moved to yet another address
        key = notes.note_key(word(notes.NEARBY), network, service, near)
        if find(state, state.notes_table, key):
            return math.inf
    unproven = state.baseline_seconds < PROVING_PERIODS * period
    evidence.note = notes.look_up(state, word(notes.USED), dest, service)
    if evidence.note:
        return math.inf if unproven or traits.port_class(flow) == NAMES else USED_DISCOUNT
    if unproven and _is_custom(state, flow, beats, network, period):
        return math.inf
    if state.baseline_seconds >= period:
        return 0.0
    # The baseline may have seen only a part of one round of polling.
    rounds = state.notes[notes.look_up(state, word(HOSTS), source, service)]
    if rounds.peaks[ALL, LONG] >= MANY and traits.port_class(flow) in (PLAIN, LOGIN):
        return math.inf
    return BRIEF_DISCOUNT


@inline
def _is_third_start(contact: Record, time_ns: int) -> bool:
    """Most contacts end before it, and never need a rhythm."""
    for at in range(contact.kept):
        if abs(time_ns - contact.starts[at]) < rhythm.SAME_START_NS:
            return False
    if contact.kept == len(contact.starts):
        return True
    contact.starts[contact.kept] = time_ns
    contact.kept += 1
    return False


@inline
def follow(
    state: Record, flow: Record, contact: Record, key: int, source: int, dest: int, rank: int
) -> None:
    time_ns, service = traits.start(flow), traits.service(flow)
    if not _is_third_start(contact, time_ns) and not find(state, state.rhythms_table, key):
        return
    poll = notes.note_key(word(notes.POLL), dest, service, source)
    if state.learning:
        if find(state, state.notes_table, poll):
            return
    elif _is_usual(state, flow, source, dest):
        return
    row, new = enter(state, state.rhythms_table, key, time_ns, rank)
    beats = state.rhythms[row]
    if new:
        beats.kept, beats.untold, beats.beat_until_ns = 2, contact.flows - 1, 0
        beats.starts[0] = min(contact.starts[0], contact.starts[1])
        beats.starts[1] = max(contact.starts[0], contact.starts[1])
        beats.turn = 0
    beats.untold += 1
    evidence, at = state.evidence[BEACON], rhythm.insert(beats, time_ns)
    digits = rhythm.regularity(state, beats, at, evidence) if at >= 0 else 0.0
    precious = PRECIOUS if rank != CROWD else CROWD
    if state.learning:
        if digits >= POLL_DIGITS:
            row = notes.write(state, word(notes.POLL), poll, service, flow, precious)
            state.notes[row].period = evidence.period
        return
    needed = max(FEWEST_DIGITS, math.log10(state.rhythms_table.rows) + DIGITS_OVER_CONTACTS)
    evidence.score = 0.0
    if digits >= needed:
        evidence.score = LOWEST_SCORE + SLOPE * math.log1p(digits - needed)
        evidence.score -= _discount(state, flow, beats, source, dest)
    if evidence.score >= LOWEST_SCORE:
        beats.beat_until_ns = time_ns + int(evidence.period * SECOND / 3)
        enter(state, state.rhythms_table, key, time_ns, precious)
    elif beats.starts[beats.kept - 2] <= time_ns < beats.beat_until_ns:
        evidence.score = LOWEST_SCORE  # the rest of a burst
        if not cases.is_open(state, key, time_ns):
            return
    else:
        return
    evidence.measure, evidence.flows, beats.untold = BEACON, beats.untold, 0
    cases.file(state, key, evidence, flow, word(0))
