"""A network interface as a tap's source, through going down and being made again."""

from __future__ import annotations

import secrets
import time
import zlib
from collections.abc import Iterator

from oddflow.errors import OddflowError
from oddflow.service.bus import Bus
from oddflow.service.bus.memory import MemoryBus
from oddflow.service.capture.device import Device
from oddflow.service.capture.ring import BLOCK_SECONDS, BLOCKS_AT_ONCE, Ring
from oddflow.service.capture.source import STEP_SECONDS, Source
from oddflow.service.runtime import ErrorLog, log
from oddflow.traffic.containers import NS_PER_SECOND
from oddflow.traffic.heads import Heads
from oddflow.traffic.stream import FlowStream

CHECK_SECONDS = 0.25
# For link headers, tags and tunnels before the innermost IP header.
WRAPPING_BYTES = 448
# Kept of each frame. Names are read from whole hellos, which an offload may join into one frame.
FRAME_BYTES = 4096 + WRAPPING_BYTES
# The kernel has handed over every packet that is this old.
HANDED_OVER_SECONDS = 2.5 * BLOCK_SECONDS
_TOKEN_SETTING = "fanout"


class Interface(Source):
    def __init__(self, name: str, filter_text: str | None) -> None:
        super().__init__()
        self.name = name
        self._filter = filter_text
        self._ring: Ring | None = None
        self._token: bytes | None = None  # common to the taps on a bus; empty if there can be none
        self._ring_token: bytes | None = None
        self._missed = 0
        self._check_due = 0.0
        self._errors = ErrorLog(f"capturing on {name}")
        self._told_of_offload = False

    def meet(self, bus: Bus) -> None:
        """The token comes from the bus, because one Redis has many addresses, and the reverse."""
        if isinstance(bus, MemoryBus):
            self._token = b""
        else:
            ours = self._token or secrets.token_hex().encode()
            self._token = bus.set_default(_TOKEN_SETTING, ours)

    def open(self) -> None:
        token = self._token
        if token is None:
            return
        try:
            device = Device.find(self.name)
            group = zlib.crc32(token + f"{device.index} {self._filter}".encode()) if token else None
            self._ring = Ring(device, device.program(self._filter, FRAME_BYTES), group)
        except (OSError, OddflowError) as error:
            self._errors.report(error)
            return
        self._ring_token, self._missed = token, device.missed()
        self._note(device)

    def step(self, stream: FlowStream) -> Iterator[Heads]:
        if time.monotonic() > self._check_due:
            yield from self._check(stream)
            self._check_due = time.monotonic() + CHECK_SECONDS
        # Read before the wait: were this thread held up after it, unread packets would be older.
        now_ns = time.time_ns()
        if self._ring is None:
            time.sleep(STEP_SECONDS)
        elif self._ring.wait(STEP_SECONDS):
            yield from self._read(self._ring, stream)
            return
        yield from stream.advance(now_ns - round(HANDED_OVER_SECONDS * NS_PER_SECOND))

    def finish(self, stream: FlowStream) -> Iterator[Heads]:
        yield from self._close(stream)
        yield from stream.finish()

    def _read(self, source: Ring, stream: FlowStream) -> Iterator[Heads]:
        with source.frames() as frames:
            yield from stream.feed_frames(source.data, frames)
            largest = int(frames["length"].max(initial=0))
        if not self._told_of_offload and largest > source.device.mtu + WRAPPING_BYTES:
            self._told_of_offload = True
            log.info("offloads join packets on %s, so a model must be learned there", self.name)

    def _check(self, stream: FlowStream) -> Iterator[Heads]:
        if self._ring and not (self._ring.attached and self._ring_token == self._token):
            yield from self._close(stream)
        if self._ring is None:
            self.open()
            return
        self.dropped["kernel"] += self._ring.take_drops()
        try:
            device = Device.find(self.name)
        except OSError:  # it went a moment ago, and the next check closes the ring
            return
        missed = device.missed()
        self.dropped["interface"] += max(missed - self._missed, 0)
        self._missed = missed
        self._note(device)

    def _note(self, device: Device) -> None:
        if not device.up:
            self._errors.report(OSError("the interface is down"))
        elif not self.up:
            log.info("capturing on %s", self.name)
            self._errors = ErrorLog(f"capturing on {self.name}")
        self.up = device.up

    def _close(self, stream: FlowStream) -> Iterator[Heads]:
        self.up = False
        if last := self._ring:
            time.sleep(HANDED_OVER_SECONDS)
            for _ in range(0, last.ready_blocks(), BLOCKS_AT_ONCE):
                yield from self._read(last, stream)
            self.dropped["kernel"] += last.take_drops()
            self._ring = None
            last.close()
