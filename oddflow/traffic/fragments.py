"""Gives each later fragment the flow of its first fragment, in whichever order they come.

Nothing is reassembled. The latest pieces lie in a ring, chained by hash; a link to a piece that
has been overwritten is dead, so nothing is ever deleted.
"""

from oddflow.traffic.jit import Bytes, Record, copy, inline, mix
from oddflow.traffic.reasons import LONE_FRAGMENT, TUNNEL_FRAGMENT
from oddflow.traffic.state import Pieces

RING = 4096
TIMEOUT_NS = 60 * 10**9  # RFC 8200


@inline
def _alive(state: Record, number: int) -> bool:
    return bool(number > max(0, state.pieces_made - RING))


@inline
def _add(state: Record, pieces: Pieces, packet: Record, datagram: int) -> int:
    """Makes a new piece. Returns the number of the last piece of the same datagram, or 0."""
    state.pieces_made += 1
    piece = pieces.ring[state.pieces_made % RING]
    if state.pieces_made > RING and piece.waiting:
        state.pieces_waiting -= 1
        state.skipped[LONE_FRAGMENT] += 1
    bucket = mix(datagram ^ state.seed[0], state.seed[1]) & (RING - 1)
    number = piece.in_bucket = pieces.buckets[bucket]
    pieces.buckets[bucket] = state.pieces_made
    piece.packet = packet
    piece.packet.datagram, piece.waiting, piece.sibling = datagram, False, 0
    while _alive(state, number):
        other = pieces.ring[number % RING]
        if other.packet.datagram == datagram:
            return number if abs(other.packet.time_ns - packet.time_ns) <= TIMEOUT_NS else 0
        number = other.in_bucket
    return 0


@inline
def _adopt(packet: Record, first: Record) -> None:
    packet.a0, packet.a1, packet.b0, packet.b1 = first.a0, first.a1, first.b0, first.b1
    packet.rest, packet.hash, packet.side = first.rest, first.hash, first.side
    packet.sequence, packet.skip = first.sequence, first.skip


@inline
def note_carrier(state: Record, pieces: Pieces, packet: Record) -> None:
    """The other pieces of a tunnel packet hold no IP packet of their own."""
    number = _add(state, pieces, packet, packet.carrier)
    piece = pieces.ring[state.pieces_made % RING]
    piece.packet.skip = TUNNEL_FRAGMENT
    while _alive(state, number) and pieces.ring[number % RING].waiting:
        other = pieces.ring[number % RING]
        other.waiting, number = False, other.sibling
        state.pieces_waiting -= 1
        state.skipped[TUNNEL_FRAGMENT] += 1


@inline
def place(state: Record, pieces: Pieces, packet: Record, data: Bytes) -> bool:
    """Returns whether the fragment can go on; if not, it is kept until its first one comes."""
    number = _add(state, pieces, packet, packet.datagram)
    piece = pieces.ring[state.pieces_made % RING]
    if not packet.later:
        state.releasing, state.released_by = number, state.pieces_made
        return True
    other = pieces.ring[number % RING]
    if number and not other.waiting:
        _adopt(packet, other.packet)
        _adopt(piece.packet, other.packet)
        return True
    piece.waiting, piece.sibling = True, number
    piece.packet.at = state.pieces_made % RING * state.snap
    copy(pieces.data, piece.packet.at, data, packet.at, min(packet.captured, state.snap))
    state.pieces_waiting += 1
    return False


@inline
def can_release(state: Record, pieces: Pieces) -> bool:
    return _alive(state, state.releasing) and pieces.ring[state.releasing % RING].waiting != 0


@inline
def next_released(state: Record, pieces: Pieces) -> Record:
    """A copy of the next fragment that came before its first one; `pieces.data` has its bytes."""
    piece = pieces.ring[state.releasing % RING]
    _adopt(piece.packet, pieces.ring[state.released_by % RING].packet)
    return piece.packet


@inline
def release(state: Record, pieces: Pieces) -> None:
    piece = pieces.ring[state.releasing % RING]
    piece.waiting, state.releasing = False, piece.sibling
    state.pieces_waiting -= 1
