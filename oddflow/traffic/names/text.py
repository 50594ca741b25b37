"""Turns names from the wire into printable, lower-case ASCII, and keeps them while they are used.

Any other byte, and the backslash, is written `\\xNN`, as Zeek does.
"""

from functools import cache

import numpy as np

from oddflow.traffic.jit import Bytes, Record, Records, copy, inline, u8
from oddflow.traffic.names.views import returns_view

MAX_NAME = 253  # a longer one loses its start, since its end says whose it is
SCRATCH_BYTES = 4 * 256  # the longest name, all escaped
DOT, BACKSLASH, X, SPACE, COLON, CR, LF = b".\\x :\r\n"

# A kept text is a chain of cells, of which the first counts its users. Index 0 means none.
CELL_BYTES = 55
CELL = np.dtype([("next", "i4"), ("users", "i4"), ("size", "u1"), ("text", "u1", CELL_BYTES)])
MAX_CELLS = 1 << 21  # two for each flow of a full table; with none left, a name is not kept
POOL_FIELDS = [("cells_made", "i8"), ("cells_used", "i8"), ("free_cell", "i8")]


def constant(text: bytes) -> Bytes:
    return np.frombuffer(text, np.uint8).copy()


def with_bytes(records: Records) -> Records:
    """A view in which each text field is an array of bytes, which a kernel can read and write."""
    return records.view(_with_bytes(records.dtype))


@cache
def _with_bytes(kind: np.dtype[np.void]) -> np.dtype[np.void]:
    assert kind.fields
    parts, offsets = zip(*kind.fields.values(), strict=True)
    formats = [("u1", part.itemsize) if part.kind == "S" else part for part in parts]
    layout = {"names": kind.names, "formats": formats, "offsets": offsets}
    return np.dtype({**layout, "itemsize": kind.itemsize})  # type: ignore[no-any-return,call-overload]


_HEX = constant(b"0123456789abcdef")


@inline
def lower(byte: int) -> int:
    return byte + 32 if 65 <= byte <= 90 else byte


@inline
def find(data: Bytes, at: int, stop: int, byte: int) -> int:
    """The byte's first place from `at`, or `stop`."""
    while at < stop and u8(data, at) != byte:
        at += 1
    return at


@inline
def starts_with(data: Bytes, at: int, text: Bytes) -> bool:
    """`text` is in lower case, and `data` may be in either."""
    matched = 0
    while matched < len(text) and lower(u8(data, at + matched)) == text[matched]:
        matched += 1
    return matched == len(text)


@inline
def append(out: Bytes, size: int, raw: Bytes, is_label: bool) -> int:
    """Adds `raw` to `out[:size]`, and returns the new size. In a DNS label, a dot is escaped."""
    for at in range(len(raw)):
        byte = lower(u8(raw, at))
        if SPACE <= byte < 127 and byte != BACKSLASH and not (is_label and byte == DOT):
            out[size] = byte
            size += 1
        else:
            out[size], out[size + 1] = BACKSLASH, X
            out[size + 2], out[size + 3] = _HEX[byte >> 4], _HEX[byte & 15]
            size += 4
    return size


@returns_view
def finish(out: Bytes, size: int) -> Bytes:
    size -= u8(out, size - 1) == DOT
    return out[max(size - MAX_NAME, 0) : size]


@returns_view
def dotted(out: Bytes, raw: Bytes) -> Bytes:
    """The text of a name that the wire writes with dots. It lies in `out`."""
    return finish(out, append(out, 0, raw[max(len(raw) - MAX_NAME - 1, 0) :], False))


@inline
def keep(pool: Record, cells: Records, text: Bytes) -> int:
    """Returns the handle of a copy with one user."""
    count, first = (len(text) + CELL_BYTES - 1) // CELL_BYTES, 0
    if pool.cells_used + count >= len(cells):
        return 0
    pool.cells_used += count
    for at in range((count - 1) * CELL_BYTES, -1, -CELL_BYTES):
        index = pool.free_cell
        if index:
            pool.free_cell = cells[index].next
        else:
            pool.cells_made += 1
            index = pool.cells_made
        cell, size = cells[index], min(len(text) - at, CELL_BYTES)
        cell.next, cell.users, cell.size = first, 1, size
        copy(cell.text, 0, text, at, size)
        first = index
    return first


@inline
def share(cells: Records, handle: int) -> int:
    cells[handle].users += handle != 0
    return handle


@inline
def release(pool: Record, cells: Records, handle: int) -> None:
    cells[handle].users -= handle != 0
    if cells[handle].users:
        return
    while handle:
        following = cells[handle].next
        cells[handle].next, pool.free_cell = pool.free_cell, handle
        pool.cells_used -= 1
        handle = following


@inline
def write(cells: Records, handle: int, out: Bytes, at: int) -> int:
    """Copies a kept text to `out[at:]`, and returns where it ends."""
    while handle:
        cell = cells[handle]
        size = 0 + cell.size
        copy(out, at, cell.text, 0, size)
        at, handle = at + size, cell.next
    return at
