"""A sheet holds one flow's measured values, and the bytes that each was read from."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from oddflow.models.encoding.fields import MAX_VALUE
from oddflow.traffic.jit import Bytes, inline

Sheet = NDArray[np.int32]  # [position, (VALUE, PACKET, START, STOP)]
VALUE, PACKET, START, STOP = range(4)
MISSING = -1


@inline
def put(sheet: Sheet, position: int, value: int, packet: int, start: int, stop: int) -> None:
    sheet[position, VALUE] = min(value, MAX_VALUE)
    sheet[position, PACKET] = packet
    sheet[position, START] = start
    sheet[position, STOP] = stop


@inline
def copy_bytes(sheet: Sheet, position: int, count: int, packet: int, data: Bytes, at: int) -> None:
    for index in range(min(count, len(data) - at)):
        put(sheet, position + index, data[at + index], packet, at + index, at + index + 1)


@inline
def mix(digest: int, value: int) -> int:
    """Folds one more value into a 16-bit digest."""
    return (digest * 31421 + value + 1) % 65521


@inline
def lower(byte: int) -> int:
    return byte + 32 if 65 <= byte <= 90 else byte


@inline
def digest_text(data: Bytes, start: int, stop: int) -> int:
    """A digest that ignores letter case and digits, so that it outlives version numbers."""
    digest = 0
    for at in range(start, stop):
        if not 48 <= data[at] <= 57:
            digest = mix(digest, lower(data[at]))
    return digest
