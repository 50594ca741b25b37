"""Sums up a window, which starts in the middle of a stream."""

from __future__ import annotations

from oddflow.models.encoding import fields as f
from oddflow.models.encoding.sheet import MISSING, START, STOP, VALUE, Sheet, put
from oddflow.traffic.jit import inline


@inline
def summarise(sheet: Sheet, packets: int) -> None:
    """Fields that do not depend on where in an exchange the window happens to begin."""
    put(sheet, f.PACKETS, f.WINDOW_MARK, 0, 0, 0)
    total = 0
    for side in range(2):
        position, largest = f.SERVER_CONTENT if side else f.CLIENT_CONTENT, 0
        for packet in range(packets):
            row = packet * f.COLUMNS
            if sheet[row + f.DIRECTION, VALUE] == side:
                size, content = sheet[row + f.SIZE, VALUE], sheet[row + f.CONTENT]
                total += size
                if size > largest and content[VALUE] != MISSING:
                    largest = size
                    put(sheet, position, content[VALUE], packet, content[START], content[STOP])
    put(sheet, f.MEAN_SIZE, total // max(packets, 1), 0, 0, 0)
