"""The frames of several captures, such as one for each direction of a link, in order of time."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from oddflow.traffic.containers import INTERFACE_BLOCK, PACKET_BLOCK, SECTION_BLOCK
from oddflow.traffic.decode import NO_LINK
from oddflow.traffic.framing import TIME_RESOLUTION, Frames
from oddflow.traffic.jit import Records

MAX_OPEN_FILES = 64
NO_LIMIT = 1 << 62
MAX_LEAP_NS = 86_400 * 10**9


def merge_times(frames: Records) -> NDArray[np.int64]:
    """Times that never fall, and in which one wild time does not hold back the frames after it."""
    times = frames["time_ns"].copy()
    if len(times) > 1 and times[-1] - times[-2] > MAX_LEAP_NS:
        times[-1] = times[-2]
    return np.maximum.accumulate(np.minimum(times, np.append(times[1:], times[-1])))


class Cursor(ABC):
    """A capture that is being read."""

    def __init__(self) -> None:
        self.packets = 0  # that were taken
        self.batch: Frames | None = None  # read, and not yet taken
        self._times: NDArray[np.int64] | None = None

    @abstractmethod
    def read(self) -> Frames | None:
        """The next frames, valid until the next call. None if there are none now."""

    def ready(self) -> bool:
        if self.batch is None:
            self.batch, self._times = self.read(), None
        return self.batch is not None

    @property
    def times(self) -> NDArray[np.int64]:
        """Of the frames that are ready."""
        assert self.batch is not None
        if self._times is None:
            self._times = merge_times(self.batch[1])
        return self._times

    def take(self, count: int | None = None) -> Frames:
        assert self.batch is not None
        data, frames = self.batch
        if count is not None and count < len(frames):
            self._times, self.batch = self.times[count:], (data, frames[count:])
            frames = frames[:count]
        else:
            self.batch = None
        self.packets += len(frames)
        return data, frames


def horizon(cursors: Sequence[Cursor]) -> int:
    """The time up to which every one of these, which must be ready, has its frames at hand."""
    return min(int(cursor.times[-1]) for cursor in cursors)


def take_merged(cursors: Sequence[Cursor], most: int = NO_LIMIT, until: int = NO_LIMIT) -> Frames:
    """Frames up to the horizon and `until`. Those of one time are in the order of their cursors."""
    if len(cursors) == 1 and most == until == NO_LIMIT:
        return cursors[0].take()
    until, exhausted, times = min(until, horizon(cursors)), False, []
    for cursor in cursors:
        # A cursor whose frames end at the horizon may have more of that time, which go first.
        count = int(np.searchsorted(cursor.times, until, "left" if exhausted else "right"))
        exhausted |= count == len(cursor.times)
        times.append(cursor.times[:count])
    order = np.argsort(np.concatenate(times), kind="stable")[:most]
    owners = np.repeat(np.arange(len(cursors)), list(map(len, times)))[order]
    counts = np.bincount(owners).tolist()
    parts = [cursor.take(count) for cursor, count in zip(cursors, counts, strict=False) if count]
    if len(parts) == 1:
        return parts[0]
    data, frames = _joined(parts)
    return data, frames[np.argsort(np.argsort(order))]


def _joined(parts: Sequence[Frames]) -> Frames:
    pieces, moved, size = [], [], 0
    for data, frames in parts:
        start = int(frames["at"][0])
        pieces.append(data[start : int((frames["at"] + frames["captured"]).max())])
        moved.append(frames.copy())
        moved[-1]["at"] += size - start
        size += len(pieces[-1])
    joined = np.concatenate(pieces)
    joined.flags.writeable = False
    return joined, np.concatenate(moved, dtype=moved[0].dtype)


def as_pcapng(batches: Iterable[Frames]) -> Iterator[bytes]:
    """One capture that gives these frames again."""

    def block(kind: int, body: bytes) -> bytes:
        size = struct.pack("<I", 12 + (len(body) + 3) // 4 * 4)
        return b"".join((struct.pack("<I", kind), size, body, bytes(-len(body) % 4), size))

    yield block(SECTION_BLOCK, struct.pack("<IHHq", 0x1A2B3C4D, 1, 0, -1))
    numbers: dict[tuple[int, int], int] = {}
    for data, frames in batches:
        blocks, view = [], data.data
        for time_ns, at, captured, length, link_type, interface in frames.tolist():
            if link_type != NO_LINK and (link_type, interface) not in numbers:
                numbers[link_type, interface] = len(numbers)
                description = struct.pack("<HxxIHHB", link_type, 0, TIME_RESOLUTION, 1, 9)
                blocks.append(block(INTERFACE_BLOCK, description))
            number = numbers.get((link_type, interface), -1)
            header = struct.pack("<iiIII", number, *divmod(time_ns, 1 << 32), captured, length)
            blocks.append(block(PACKET_BLOCK, header + view[at : at + captured]))
        yield b"".join(blocks)
