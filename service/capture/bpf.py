"""Classic BPF programs: the user's filter, and the one that shares packets among workers."""

from __future__ import annotations

import ctypes
import ctypes.util
import socket
import struct
from contextlib import ExitStack
from functools import cache

from oddflow.settings import SettingsError

# libpcap's names for link types. Its number for raw IP is not the one that files have.
DLT_ETHERNET, DLT_RAW = 1, 12
_ERROR_BYTES = 256
_UNKNOWN_NETMASK = 0xFFFFFFFF

_INSTRUCTION = struct.Struct("HBBI")  # operation, jump if true, jump if false, constant
_LOAD_HALF, _LOAD_HALF_AT_X, _LOAD_WORD_AT_X = 0x28, 0x48, 0x40
_SET_X, _X_FROM_MEMORY, _STORE, _A_TO_X, _X_TO_A = 0x01, 0x61, 0x02, 0x07, 0x87
_ADD, _ADD_X, _MULTIPLY, _SHIFT_RIGHT = 0x04, 0x0C, 0x24, 0x74
_JUMP_IF_EQUAL, _RETURN, _RETURN_A = 0x15, 0x06, 0x16
# Linux reads these offsets as the packet's EtherType, its network header and its link header.
_PROTOCOL, _NETWORK, _LINK = -0x1000, -0x100000, -0x200000
_MAX_TAGS = 3
_GOLDEN = 0x9E3779B1


class _Program(ctypes.Structure):
    _fields_ = (("length", ctypes.c_uint), ("instructions", ctypes.c_void_p))


def attach(sock: socket.socket, level: int, option: int, program: bytes) -> None:
    instructions = ctypes.create_string_buffer(program)
    length = len(program) // _INSTRUCTION.size
    sock.setsockopt(level, option, struct.pack("HP", length, ctypes.addressof(instructions)))


def keep_all(snap_bytes: int) -> bytes:
    return _step(_RETURN, snap_bytes)


def compile_filter(text: str, link: int, snap_bytes: int, interface: str | None = None) -> bytes:
    """Only with `interface`, which must be up, does `vlan` see tags that the kernel took off."""
    pcap = _libpcap()
    with ExitStack() as stack:
        if interface is None:
            handle = ctypes.c_void_p(pcap.pcap_open_dead(link, snap_bytes))
        else:
            error = ctypes.create_string_buffer(_ERROR_BYTES)
            name = interface.encode()
            handle = ctypes.c_void_p(pcap.pcap_open_live(name, snap_bytes, 0, 0, error))
            if not handle:
                raise OSError(error.value.decode(errors="replace"))
        stack.callback(pcap.pcap_close, handle)
        program, netmask = _Program(), ctypes.c_uint(_UNKNOWN_NETMASK)
        if pcap.pcap_compile(handle, ctypes.byref(program), text.encode(), 1, netmask):
            raise SettingsError(f"--filter: {pcap.pcap_geterr(handle).decode(errors='replace')}")
        stack.callback(pcap.pcap_freecode, ctypes.byref(program))
        return ctypes.string_at(program.instructions, program.length * _INSTRUCTION.size)


def pair_hash(ethernet: bool) -> bytes:
    """Hashes a packet's two addresses, in either order.

    The kernel's own hash takes in the ports too, which parts fragments from their flow.
    """
    # X is where the next header starts, and A is its EtherType.
    kind, start = (_LINK + 12, _LINK + 14) if ethernet else (_PROTOCOL, _NETWORK)
    steps = [_step(_SET_X, start), _step(_LOAD_HALF, kind)]
    past_tag = [_step(_X_TO_A), _step(_ADD, 4), _step(_A_TO_X), _step(_LOAD_HALF_AT_X, -2)]
    for _ in range(_MAX_TAGS):
        steps += [_step(_JUMP_IF_EQUAL, 0x88A8, true=1)]
        steps += [_step(_JUMP_IF_EQUAL, 0x8100, false=len(past_tag)), *past_tag]
    for ethertype, addresses in ((0x0800, range(12, 20, 4)), (0x86DD, range(8, 40, 4))):
        hashing = _hash_words(addresses)
        steps += [_step(_JUMP_IF_EQUAL, ethertype, false=len(hashing)), *hashing]
    return b"".join([*steps, _step(_RETURN, 0)])


def _hash_words(offsets: range) -> list[bytes]:
    steps = []
    for place, offset in enumerate(offsets):
        steps += [_step(_LOAD_WORD_AT_X, offset), _step(_STORE, place)]
    for place in range(len(offsets) - 1):  # the last word is still in A
        steps += [_step(_X_FROM_MEMORY, place), _step(_ADD_X)]
    return [*steps, _step(_MULTIPLY, _GOLDEN), _step(_SHIFT_RIGHT, 16), _step(_RETURN_A)]


def _step(operation: int, constant: int = 0, true: int = 0, false: int = 0) -> bytes:
    return _INSTRUCTION.pack(operation, true, false, constant & 0xFFFFFFFF)


@cache
def _libpcap() -> ctypes.CDLL:
    name = ctypes.util.find_library("pcap")
    if name is None:
        raise SettingsError("--filter needs libpcap: install it, as libpcap0.8 or libpcap")
    pcap = ctypes.CDLL(name)
    pcap.pcap_open_dead.restype = pcap.pcap_open_live.restype = ctypes.c_void_p
    pcap.pcap_geterr.restype = ctypes.c_char_p
    return pcap
