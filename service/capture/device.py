"""What Linux says of a network interface. This imports nothing heavy, so faults show at once."""

from __future__ import annotations

import socket
import struct
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from oddflow.service.capture import bpf
from oddflow.settings import SettingsError

ANY = "any"
ETHERNET_HARDWARE, LOOPBACK_HARDWARE = 1, 772
_GET_FLAGS, _GET_HARDWARE, _GET_MTU = 0x8913, 0x8927, 0x8921
_UP_AND_RUNNING = 0x41
_NAME_BYTES, _REQUEST_BYTES = 16, 40
# Packets that the card had no room for. rx_dropped also counts those that nobody wanted.
_MISSED = ("rx_missed_errors", "rx_fifo_errors")


@dataclass(frozen=True)
class Device:
    name: str
    index: int  # 0 for `any`
    ethernet: bool  # any other is read from its network header on
    up: bool
    mtu: int

    @staticmethod
    def find(name: str) -> Device:
        """Raises OSError if there is none."""
        if name == ANY:
            return Device(name, 0, ethernet=False, up=True, mtu=sys.maxsize)
        index = socket.if_nametoindex(name)
        name = socket.if_indextoname(index)  # it may have several
        ethernet = _ask(name, _GET_HARDWARE, "H") in (ETHERNET_HARDWARE, LOOPBACK_HARDWARE)
        up = _ask(name, _GET_FLAGS, "H") & _UP_AND_RUNNING == _UP_AND_RUNNING
        return Device(name, index, ethernet, up, _ask(name, _GET_MTU, "i"))

    def missed(self) -> int:
        """Packets that it has lost since it was made, or 0 if that cannot be told."""
        folder = Path("/sys/class/net", self.name, "statistics")
        with suppress(OSError):
            return sum(int((folder / counter).read_text()) for counter in _MISSED)
        return 0

    def program(self, text: str | None, snap_bytes: int) -> bytes:
        """The socket's filter, which also says how much of a frame to keep."""
        if not text:
            return bpf.keep_all(snap_bytes)
        if self.ethernet:
            return bpf.compile_filter(text, bpf.DLT_ETHERNET, snap_bytes, self.name)
        return bpf.compile_filter(text, bpf.DLT_RAW, snap_bytes)


def check_interface(name: str, filter_text: str | None) -> None:
    """Refuse now what waiting cannot mend."""
    if sys.platform != "linux":
        raise SettingsError(
            "--interface needs Linux. Here, use a pipe: tcpdump -U -w - -i IF | oddflow serve -"
        )
    try:
        device = Device.find(name)
    except OSError:
        known = ", ".join(known for _, known in socket.if_nameindex())
        raise SettingsError(f"there is no interface {name!r}; there are: {known}") from None
    try:
        socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0).close()
    except PermissionError:
        raise SettingsError(
            f"capturing on {name} needs CAP_NET_RAW. Grant it with AmbientCapabilities=CAP_NET_RAW"
            " in systemd or --cap-add NET_RAW in Docker, or run as root"
        ) from None
    try:
        device.program(filter_text, 1)
    except OSError:  # it is down
        bpf.compile_filter(filter_text or "", bpf.DLT_ETHERNET, 1)


def _ask(name: str, request: int, kind: str) -> int:
    import fcntl  # Windows has none

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        reply = fcntl.ioctl(probe, request, name.encode().ljust(_REQUEST_BYTES, b"\0"))
    value: int = struct.unpack_from(kind, reply, _NAME_BYTES)[0]
    return value
