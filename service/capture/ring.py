"""A packet socket with a TPACKET_V3 ring: the kernel fills blocks, and we read them in place.

The layouts are those of Linux's include/uapi/linux/if_packet.h.
"""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import select
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from oddflow.service.capture import bpf
from oddflow.service.capture.device import ANY, LOOPBACK_HARDWARE, Device
from oddflow.traffic import jit
from oddflow.traffic.containers import NS_PER_SECOND
from oddflow.traffic.decode import FRAME
from oddflow.traffic.jit import Bytes, Records, be16, kernel, u8
from oddflow.traffic.links import ETHERNET, LINK, VLAN_TAGS, ethertype

BLOCK_BYTES = 1 << 19
BLOCKS = 256
BLOCKS_AT_ONCE = 16  # so that Python's share of the work shrinks as the load grows
# A block that is not full is handed over after this long. So on a quiet link the ring outlasts a
# pause of BLOCKS times this.
BLOCK_SECONDS = 0.05

_SOL_PACKET, _SO_ATTACH_FILTER = 263, 26
_ADD_MEMBERSHIP, _RX_RING, _STATISTICS, _VERSION, _FANOUT, _FANOUT_DATA = 1, 5, 6, 10, 18, 22
_V3, _PROMISCUOUS, _FANOUT_BY_PROGRAM, _EVERY_PROTOCOL = 2, 1, 6, 3
_FRAME_BYTES = 2048  # version 3 packs frames tightly, but still checks this
_GROUP_TRIES = 4
# Offsets in a block's header, and in a packet's, which a sockaddr_ll follows.
_BLOCK_STATUS, _BLOCK_PACKETS, _BLOCK_FIRST = 8, 12, 16
_NEXT, _SECONDS, _NANOSECONDS, _CAPTURED, _LENGTH, _STATUS, _MAC, _NETWORK = *range(0, 28, 4), 26
_TAG, _PROTOCOL, _INDEX, _HARDWARE, _PACKET_TYPE, _HEADER_BYTES = 32, 50, 52, 56, 58, 68
_KERNEL_OWNS, _USER_OWNS, _HAD_TAG, _OUTGOING = 0, 1, 1 << 4, 4
_TAG_BYTES, _ETHERTYPE_AT = 4, 12

_u16, _u32 = (jit.le16, jit.le32) if sys.byteorder == "little" else (jit.be16, jit.be32)


@kernel
def walk(ring: Bytes, block: int, ethernet: bool, frames: Records) -> int:
    """Fills `frames` from the block that starts at `block`, and returns how many there are."""
    count, at = 0, block + _u32(ring, block + _BLOCK_FIRST)
    for _ in range(min(_u32(ring, block + _BLOCK_PACKETS), len(frames))):
        header, at = at, at + _u32(ring, at + _NEXT)
        loopback = _u16(ring, header + _HARDWARE) == LOOPBACK_HARDWARE
        if loopback and u8(ring, header + _PACKET_TYPE) == _OUTGOING:
            continue  # it is seen again on its way in
        start = header + _u16(ring, header + _MAC)
        protocol = be16(ring, header + _PROTOCOL)
        layer, moved = ETHERNET if ethernet else ethertype(protocol), 0
        if _u32(ring, header + _STATUS) & _HAD_TAG:
            # The kernel took the outer tag off. It goes back just before the EtherType, over the
            # end of a MAC address or into padding, and the frame is read from there.
            layer, moved = VLAN_TAGS[0], _ETHERTYPE_AT - 2 if ethernet else -_TAG_BYTES
            tag = _u32(ring, header + _TAG)
            ring[start + moved], ring[start + moved + 1] = tag >> 8 & 0xFF, tag & 0xFF
            if not ethernet:
                ring[start - 2], ring[start - 1] = protocol >> 8, protocol & 0xFF
        frame = frames[count]
        seconds = _u32(ring, header + _SECONDS)
        frame.time_ns = seconds * NS_PER_SECOND + _u32(ring, header + _NANOSECONDS)
        frame.at, frame.link_type = start + moved, layer - LINK
        frame.captured = max(_u32(ring, header + _CAPTURED) - moved, 0)
        frame.length = max(_u32(ring, header + _LENGTH) - moved, 0)
        frame.interface = _u32(ring, header + _INDEX)
        count += 1
    return count


class Ring:
    """It goes on by itself when its interface comes up again, but not if that is made anew.

    Rings that are opened with the same `group` share the packets.
    """

    def __init__(self, device: Device, program: bytes, group: int | None) -> None:
        self.device = device
        kind = socket.SOCK_RAW if device.ethernet else socket.SOCK_DGRAM
        with ExitStack() as on_failure:
            # With protocol 0 nothing arrives before `bind`, so no packet gets past the filter.
            sock = self._socket = on_failure.enter_context(socket.socket(socket.AF_PACKET, kind, 0))
            bpf.attach(sock, socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)
            sock.setsockopt(_SOL_PACKET, _VERSION, _V3)
            size = BLOCKS * BLOCK_BYTES
            shape = BLOCK_BYTES, BLOCKS, _FRAME_BYTES, size // _FRAME_BYTES
            request = struct.pack("7I", *shape, round(BLOCK_SECONDS * 1000), 0, 0)
            sock.setsockopt(_SOL_PACKET, _RX_RING, request)
            memory = mmap.mmap(sock.fileno(), size)
            if device.name != ANY:
                request = struct.pack("iHH8x", device.index, _PROMISCUOUS, 0)
                sock.setsockopt(_SOL_PACKET, _ADD_MEMBERSHIP, request)
            _bind(sock, device.index)
            if group is not None:
                self._join(group)
            on_failure.pop_all()
        self._writable = np.frombuffer(memory, np.uint8)
        self.data = np.frombuffer(memoryview(memory).toreadonly(), np.uint8)
        self._statuses = self._writable.view(np.uint32)[_BLOCK_STATUS // 4 :: BLOCK_BYTES // 4]
        self._frames = np.empty(BLOCKS_AT_ONCE * BLOCK_BYTES // _HEADER_BYTES, FRAME)
        self._block = 0
        self._poll = select.poll()
        self._poll.register(sock, select.POLLIN)

    @property
    def attached(self) -> bool:
        """False once its interface is deleted, renamed or moved to another namespace."""
        return self.device.name in (ANY, self._socket.getsockname()[0])

    def ready_blocks(self) -> int:
        return int(np.count_nonzero(self._statuses & _USER_OWNS))

    def wait(self, seconds: float) -> bool:
        """Whether the next block is ready."""
        if not self._statuses[self._block] & _USER_OWNS and self._poll.poll(seconds * 1000):
            # An interface that goes down leaves an error, which wakes every poll until it is read.
            self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        return bool(self._statuses[self._block] & _USER_OWNS)

    @contextmanager
    def frames(self) -> Iterator[Records]:
        """Those of the next few blocks that are ready. They lie in `data` until the end."""
        taken: list[int] = []
        count = 0
        while len(taken) < BLOCKS_AT_ONCE and self._statuses[self._block] & _USER_OWNS:
            taken.append(self._block)
            start, self._block = self._block * BLOCK_BYTES, (self._block + 1) % BLOCKS
            count += walk(self._writable, start, self.device.ethernet, self._frames[count:])
        yield self._frames[:count]
        self._statuses[taken] = _KERNEL_OWNS

    def take_drops(self) -> int:
        """Packets that found the ring full, since the last call."""
        drops: int = struct.unpack("3I", self._socket.getsockopt(_SOL_PACKET, _STATISTICS, 12))[1]
        return drops

    def close(self) -> None:
        """The mapping keeps the socket alive, and goes with the last array that shows it."""
        del self._writable, self.data, self._statuses
        self._socket.close()

    def _join(self, group: int) -> None:
        for attempt in range(_GROUP_TRIES):
            request = struct.pack("I", _FANOUT_BY_PROGRAM << 16 | (group + attempt) & 0xFFFF)
            try:
                self._socket.setsockopt(_SOL_PACKET, _FANOUT, request)
                break
            except OSError as error:  # another program may have a group with this number
                if error.errno != errno.EINVAL or attempt == _GROUP_TRIES - 1:
                    raise
        bpf.attach(self._socket, _SOL_PACKET, _FANOUT_DATA, bpf.pair_hash(self.device.ethernet))


def _bind(sock: socket.socket, index: int) -> None:
    """Python binds by name only, and no name stands for every interface."""
    address = struct.pack("HHi12x", socket.AF_PACKET, socket.htons(_EVERY_PROTOCOL), index)
    if ctypes.CDLL(None, use_errno=True).bind(sock.fileno(), address, len(address)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def warm_up() -> None:
    walk(np.zeros(_HEADER_BYTES, np.uint8), 0, True, np.empty(1, FRAME))
