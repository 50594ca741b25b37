"""Says which fields make a flow odd, by comparing it with the normal flows most like it."""

from __future__ import annotations

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from oddflow.models.cache import distinct_rows
from oddflow.models.encoding import fields as f
from oddflow.models.encoding import grid
from oddflow.models.encoding.sheet import MISSING, PACKET, START, VALUE, Sheet
from oddflow.models.neighbours.search import FAR, STEP, UNIT, Grids, Neighbours, spread
from oddflow.models.results import Reason
from oddflow.models.wording import NAME_IN, WORDS
from oddflow.traffic.heads import HEAD_PACKETS, Heads
from oddflow.traffic.names.protocols import DHCP
from oddflow.traffic.protocols import ACK, RST, SYN

Floats = NDArray[np.float32]

MAX_REASONS = 3
WEAKEST_SHARE = 0.25  # of the first reason's oddness, below which no further one is given
COMPARED = 12  # distinct normal grids
CLOSENESS = 1.0  # a grid this much further than the nearest counts 1/e as much
FLOWS_AT_ONCE = 256
SAMPLED = 512
BYTE_NORM = 8

# One reason is given for a field, however many packets have it, and one for a name's shape.
_SUBJECTS = np.array(f.NAMES)
_SUBJECTS[f.NAME_LENGTH : f.NAME_SUFFIX] = "name_length"
_GROUPS = [np.flatnonzero(subject == _SUBJECTS) for subject in dict.fromkeys(_SUBJECTS)]
_IS_BYTE = np.isin(f.NAMES, ["payload", "name"])
# Oddness is nearly the same in every packet; the slope breaks ties towards the first.
_EMPHASIS = f.IMPORTANCE**0.03
_EMPHASIS[_IS_BYTE] *= 0.7
_EMPHASIS[np.isin(f.NAMES, ["tcp_sequence", "gap"])] *= 0.4  # more often an effect than a cause
_EMPHASIS[f.NAME_LENGTH] *= 1.3  # it says more than the measures that grow with it
# To an analyst, a flow of another protocol is never a like one.
_LIKENESS = np.where(np.arange(f.POSITIONS) == f.PROTOCOL, 20 * STEP, STEP)


def _difference(first: Grids, second: Grids) -> Floats:
    """From 0 for equal tokens to 1 for wholly different ones."""
    gap = np.minimum(np.abs(first - second), f.REACH)
    difference: Floats = gap / f.REACH.astype(np.float32)
    return difference


def _credit_resets(tokens: Grids, oddness: Floats) -> None:
    """A reset has no window and no options, so what is odd in those is the reset itself."""
    rows = tokens.reshape(-1, f.ROWS, f.COLUMNS)[:, :HEAD_PACKETS]
    odd = oddness.reshape(-1, f.ROWS, f.COLUMNS)[:, :HEAD_PACKETS]
    is_reset = rows[..., f.TCP_FLAGS] & RST > 0
    for column in (f.WINDOW, f.OPTIONS):
        follows = is_reset & (rows[..., column] == 0)
        np.maximum(odd[..., f.TCP_FLAGS], odd[..., column] * follows, out=odd[..., f.TCP_FLAGS])
        odd[..., column] *= ~follows


def _is_refusal(sheet: Sheet, position: int) -> bool:
    """Whether these are the flags of a reset that answers a SYN."""
    flags = sheet[f.TCP_FLAGS : position + 1 : f.COLUMNS, VALUE]
    from_server = sheet[position - f.TCP_FLAGS + f.DIRECTION, VALUE] == 1
    return bool(from_server and flags[-1] & RST and (flags[:-1] & (SYN | ACK) == SYN).all())


class _Normal:
    """The normal heads, or the normal windows."""

    def __init__(self, neighbours: Neighbours) -> None:
        self._neighbours = neighbours
        self._grids = spread(neighbours.grids)

    @cached_property
    def _rarity(self) -> Floats:
        """[position, token]: -log of the chance that a normal flow departs from its like so.

        It is high for a field that seldom differs between like flows, and for a rare value.
        """
        grids = self._grids
        sample = slice(None, None, -(-len(grids) // SAMPLED))
        nearest = self._neighbours.nearest(self._neighbours.grids[sample], 2)[1][:, -1]
        both = (grids[sample] != FAR) & (grids[nearest] != FAR)
        departures = (_difference(grids[sample], grids[nearest]) * both).sum(0)
        changes = (departures + 0.5) / (both.sum(0) + 10)
        seen = np.stack([np.bincount(column, minlength=FAR + 1) for column in grids.T])
        seen[:, FAR] = 0
        in_packets = seen[: HEAD_PACKETS * f.COLUMNS].reshape(HEAD_PACKETS, f.COLUMNS, -1)
        in_packets[:] = in_packets.sum(0)  # a value is not rare for coming a packet late
        kinds = (seen > 0).sum(1, keepdims=True) + 1
        # Witten-Bell: a field that has shown many values is likely to show a new one.
        share = np.where(seen, seen, kinds / 16) / (seen.sum(1, keepdims=True) + kinds)
        # On a scale, a value is rarer the further it lies beyond all that were seen.
        tokens, known = np.arange(FAR + 1), seen > 0
        lowest, highest = known.argmax(1)[:, None], FAR - known[:, ::-1].argmax(1)[:, None]
        reach = f.REACH[:, None]
        beyond = np.maximum(lowest - tokens, tokens - highest).clip(0) / reach * (reach > 1)
        rarity: Floats = -np.log(changes[:, None] * share / (1 + beyond)).astype(np.float32)
        return rarity

    def oddness(self, tokens: Grids) -> tuple[Floats, NDArray[np.int32]]:
        distances, indices = self._neighbours.nearest(tokens, COMPARED, _LIKENESS)
        weights = np.exp((distances[:, :1] - distances) / np.float32(CLOSENESS * UNIT))
        weights *= np.sqrt(self._neighbours.counts[indices])
        weights = (weights / weights.sum(1, keepdims=True)).astype(np.float32)[:, None]
        flows, likes = spread(tokens), self._grids[indices]
        usual = indices[np.arange(len(tokens)), weights[:, 0].argmax(1)]
        differs = (weights @ _difference(flows[:, None], likes))[:, 0]
        varies = (weights @ _difference(self._grids[usual][:, None], likes))[:, 0]
        # A field that like flows lack follows from some other difference, which is the cause.
        comparable = np.where(self._grids[usual] == FAR, 0.3, 1)
        rarity = self._rarity[np.arange(f.POSITIONS), flows]
        # The floor leaves the rarest fields to speak for a flow that training saw, but seldom.
        oddness = (differs * (1 - varies / 2) + 0.01) * comparable * rarity * _EMPHASIS
        return np.where(flows == FAR, 0, oddness).astype(np.float32), self._neighbours.values[usual]


class Explainer:
    """Compares heads with heads, and windows with windows."""

    def __init__(self, neighbours: Neighbours) -> None:
        self.grid_version, self._complete = neighbours.grid_version, neighbours.complete
        kinds = {False: neighbours.of_heads, True: neighbours.of_windows}
        self._normal = {later: _Normal(kind) for later, kind in kinds.items() if len(kind.counts)}

    def oddness(self, tokens: Grids) -> tuple[Floats, NDArray[np.int32]]:
        """How odd each field is, and its usual value: [flow, position]. 0 with no normal window."""
        oddness, usual = np.zeros(tokens.shape, np.float32), np.zeros(tokens.shape, np.int32)
        is_unknown, tokens = tokens == f.UNKNOWN, self._complete(tokens)
        for later, normal in self._normal.items():
            if (rows := f.are_windows(tokens) == later).any():
                oddness[rows], usual[rows] = normal.oddness(tokens[rows])
        oddness[f.are_windows(tokens), f.PACKETS] = oddness[is_unknown] = 0
        _credit_resets(tokens, oddness)
        return oddness, usual

    def measure(self, heads: Heads) -> tuple[Sheet, Grids]:
        sheets = grid.measure(heads, self.grid_version, with_unknown=True)
        return sheets, grid.tokens_of(sheets[..., VALUE])

    def reasons(self, heads: Heads) -> list[list[Reason]]:
        reasons, version = [], self.grid_version
        for start in range(0, len(heads), FLOWS_AT_ONCE):
            sheets, tokens = self.measure(heads.slice(start, start + FLOWS_AT_ONCE))
            first, repeats = distinct_rows(tokens)
            oddness, usual = self.oddness(tokens[first])
            oddness = oddness[repeats]
            for sheet, row, chosen in zip(sheets, repeats.tolist(), _oddest(oddness), strict=True):
                reasons.append([_word(sheet, at, usual[row, at], version) for at in chosen])
        return reasons


def _oddest(oddness: Floats) -> list[list[int]]:
    """Each flow's oddest positions, one for each field."""
    best = np.stack([group[oddness[:, group].argmax(1)] for group in _GROUPS], axis=1)
    strength = np.take_along_axis(oddness, best, 1)
    for column, group in enumerate(_GROUPS):
        if _IS_BYTE[group[0]]:  # a run of odd bytes says more than one
            strength[:, column] = np.linalg.norm(oddness[:, group], BYTE_NORM, axis=1)
    order = np.argsort(-strength, axis=1, kind="stable")[:, :MAX_REASONS]
    best, strength = np.take_along_axis(best, order, 1), np.take_along_axis(strength, order, 1)
    counts = ((strength > 0) & (strength >= WEAKEST_SHARE * strength[:, :1])).sum(1)
    return [row[:count] for row, count in zip(best.tolist(), counts.tolist(), strict=True)]


def _word(sheet: Sheet, position: int, usual: int, version: int) -> Reason:
    later = sheet[f.PACKETS, VALUE] == f.WINDOW_MARK
    name = f.name_at(position, later, version)
    if name == "dest_port" and sheet[f.SOURCE_PORT, VALUE] == MISSING:
        name = "icmp_type"
    elif name == "tcp_flags" and position > f.COLUMNS and _is_refusal(sheet, position):
        name = "refusal"
    elif name == "first_word" and sheet[f.APPLICATION, VALUE] == DHCP:
        name = "dhcp_parameters"
    words, cell = WORDS[name], sheet[position].tolist()
    value = words.value(cell[VALUE]) if words.value else ""
    called = NAME_IN.get(sheet[f.APPLICATION, VALUE], "name")
    text = words.odd.format(value, name=called, offset=cell[START])
    tokens = f.TOKENS[f.SCALES[position]]
    if usual == MISSING:
        text += "; like flows have none"
    elif words.value and tokens[usual] != tokens[cell[VALUE]]:
        text += f"; usually {words.value(int(usual))}"
    elif words.value:
        text += "; rare on this network"
    packet = cell[PACKET] + 1
    place = f"packet {packet}"
    if later:
        in_packet = position < HEAD_PACKETS * f.COLUMNS
        place = f"{place} of a later window" if in_packet else "in a later window"
    return Reason(packet=packet, field=words.field or name, text=f"{place}, {text}")
