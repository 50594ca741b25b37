"""Addresses and subnets as people type them, and the home network. This imports nothing heavy."""

from __future__ import annotations

import re
import socket
from collections.abc import Sequence
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network

from oddflow.settings import SettingsError

Network = IPv4Network | IPv6Network
KeyRange = tuple[bytes, bytes]

PRIVATE = (
    "10.0.0.0/8, 172.16.0.0/12, 192.168.0.0/16, 100.64.0.0/10, 169.254.0.0/16, 127.0.0.0/8, "
    "fc00::/7, fe80::/10, ::1"
)
# Multicast, broadcast, link-local addresses and "no address yet" are at home on any network.
ON_THE_LINK = [
    ip_network(text)
    for text in ("224.0.0.0/4", "255.255.255.255", "0.0.0.0", "ff00::/8", "fe80::/10", "::")
]
_EVERYTHING = [ip_network("0.0.0.0/0"), ip_network("::/0")]
_DIRECTIONS = {
    (False, True): "inbound",
    (True, False): "outbound",
    (True, True): "internal",
    (False, False): "external",
}


def subnet(text: str) -> Network:
    """A bare address is a subnet of one. Host bits and a zone, as in fe80::1%eth0, are dropped."""
    try:
        return ip_network(re.sub(r"%[^/]*", "", text.strip()), strict=False)
    except ValueError:
        raise SettingsError(f"{text!r} is not an address or a subnet") from None


def address_key(text: str) -> bytes:
    """The IP version and 16 bytes, which sort so that a subnet is one range."""
    if ":" in text:
        return b"\6" + socket.inet_pton(socket.AF_INET6, text)
    return b"\4" + socket.inet_pton(socket.AF_INET, text).ljust(16, b"\0")


def key_range(network: Network) -> KeyRange:
    return address_key(str(network[0])), address_key(str(network[-1]))


class HomeNet:
    def __init__(self, texts: Sequence[str] | None = None) -> None:
        """Each text is a list such as `10.0.0.0/8, fd00::/8`, or `[10.0.0.0/8,![10.1.0.0/16]]`."""
        self.texts = list(texts or [])
        self.inside: list[Network] = []
        self.outside: list[Network] = []
        try:
            self._read(" ".join(texts or []).strip() or PRIVATE)
        except SettingsError as error:
            raise SettingsError(f"--home-net: {error}") from None
        if not self.inside:
            self.inside = _EVERYTHING

    def _read(self, text: str) -> None:
        negated, open_lists = False, [False]
        for word in re.findall(r"""[\[\]!]|[^\[\]!\s,;"']+""", text):
            if word == "!":
                negated = not negated
                continue
            excluded, negated = negated != open_lists[-1], False
            if word == "[":
                open_lists.append(excluded)
            elif word != "]":
                networks = _EVERYTHING if word.lower() == "any" else [subnet(word)]
                (self.outside if excluded else self.inside).extend(networks)
            elif len(open_lists) > 1:
                open_lists.pop()
            else:
                raise SettingsError("a ] has no [")
        if len(open_lists) > 1:
            raise SettingsError("a [ has no ]")
        if not self.inside and not self.outside:
            raise SettingsError("it names no subnet")

    def __contains__(self, text: str) -> bool:
        key = ip_address(text)
        inside = _holds(self.inside, key) and not _holds(self.outside, key)
        return inside or _holds(ON_THE_LINK, key)

    def direction(self, src_ip: str, dest_ip: str) -> str:
        return _DIRECTIONS[src_ip in self, dest_ip in self]


def _holds(networks: Sequence[Network], address: object) -> bool:
    return any(address in network for network in networks)
