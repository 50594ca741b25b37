"""A sheet holds one flow's measured values, and the bytes that each was read from."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from oddflow.models.encoding import fields as f
from oddflow.traffic.jit import Bytes, inline
from oddflow.traffic.names.credentials import STAND_INS
from oddflow.traffic.names.text import lower

Sheet = NDArray[np.int32]  # [position, (VALUE, PACKET, START, STOP)]
VALUE, PACKET, START, STOP = range(4)
MISSING, UNCAPTURED = -1, -2  # values: the flow has no such field, or may have had one


@inline
def clear(sheet: Sheet) -> None:
    for position in range(f.POSITIONS):
        sheet[position, VALUE] = MISSING


@inline
def to_tokens(sheet: Sheet, table: Bytes, uncaptured: int, tokens: NDArray[np.int16]) -> None:
    for position in range(f.POSITIONS):
        value = sheet[position, VALUE]
        if value < 0:
            tokens[position] = f.ABSENT if value == MISSING else uncaptured
        else:
            tokens[position] = table[f.SCALES[position], value]


@inline
def put(sheet: Sheet, position: int, value: int, packet: int, start: int, stop: int) -> None:
    sheet[position, VALUE] = min(value, f.MAX_VALUE)
    sheet[position, PACKET] = packet
    sheet[position, START] = start
    sheet[position, STOP] = stop


@inline
def put_kinds(sheet: Sheet, position: int, count: int, packet: int, data: Bytes, at: int) -> None:
    """Only the kind of each byte, so that no payload can be read back from a model."""
    for place in range(at, min(at + count, len(data))):
        put(sheet, position + place - at, STAND_INS[data[place]], packet, place, place + 1)


@inline
def mix(digest: int, value: int) -> int:
    """Folds one more value into a 16-bit digest."""
    return (digest * 31421 + value + 1) % 65521


@inline
def digest_text(data: Bytes, start: int, stop: int) -> int:
    """A digest that ignores letter case and digits, so that it outlives version numbers."""
    digest = 0
    for at in range(start, stop):
        if not 48 <= data[at] <= 57:
            digest = mix(digest, lower(data[at]))
    return digest
