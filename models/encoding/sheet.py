"""A sheet holds one flow's measured values, and the bytes that each was read from."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from oddflow.models.encoding.fields import MAX_VALUE

Bytes = NDArray[np.uint8]
Sheet = NDArray[np.int32]  # [position, (VALUE, PACKET, START, STOP)]
VALUE, PACKET, START, STOP = range(4)
MISSING = -1

# These functions allocate nothing, so they can do without numba's costly reference counting.
kernel: Any = njit(cache=True, nogil=True, _nrt=False)


@kernel
def put(sheet: Sheet, position: int, value: int, packet: int, start: int, stop: int) -> None:
    sheet[position, VALUE] = min(value, MAX_VALUE)
    sheet[position, PACKET] = packet
    sheet[position, START] = start
    sheet[position, STOP] = stop


@kernel
def u16(data: Bytes, at: int) -> int:
    return int(np.int64(data[at]) << 8 | np.int64(data[at + 1]))


@kernel
def mix(digest: int, value: int) -> int:
    """Folds one more value into a 16-bit digest."""
    return (digest * 31421 + value + 1) % 65521


@kernel
def lower(byte: int) -> int:
    return byte + 32 if 65 <= byte <= 90 else byte


@kernel
def digest_text(data: Bytes, start: int, stop: int) -> int:
    """A digest that ignores letter case and digits, so that it outlives version numbers."""
    digest = 0
    for at in range(start, stop):
        if not 48 <= data[at] <= 57:
            digest = mix(digest, lower(data[at]))
    return digest
