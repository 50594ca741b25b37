"""An analyst's words for each field. No text here ever holds bytes from a payload."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from oddflow.models.encoding.fields import MAX_VALUE
from oddflow.traffic.names.protocols import APP_PROTOS, DNS, HTTP, QUIC, TLS
from oddflow.traffic.records import PROTOCOL_NAMES

Format = Callable[[int], str]


@dataclass(frozen=True)
class Words:
    """`odd` takes the flow's value. Without a format, the value is a digest or a payload byte."""

    odd: str
    value: Format | None = str
    field: str | None = None  # what a reason calls the field, if not by its own name


def _one_of(*names: str) -> Format:
    return lambda value: names[value]


def _named(names: Mapping[int, str], otherwise: Format = str) -> Format:
    return lambda value: names.get(value) or otherwise(value)


def _flags(names: Sequence[str]) -> Format:
    return lambda value: "+".join(n for i, n in enumerate(names) if value >> i & 1) or "none"


def _clipped(value: int) -> str:
    return f"{value} or more" if value == MAX_VALUE else str(value)


def _application(value: int) -> str:
    return (APP_PROTOS[value] or "").upper() or "an unknown protocol"


def _alpn(ends: int) -> str:
    known = {b"00": "nothing", b"h1": "HTTP/1.1", b"h2": "HTTP/2", b"h3": "HTTP/3"}
    return known.get(ends.to_bytes(2), "another protocol")


_content = _one_of("text", "mostly text", "binary", "random-looking")
_hex: Format = "{:#06x}".format
_DNS_TYPES = {
    1: "A", 2: "NS", 5: "CNAME", 6: "SOA", 10: "NULL", 12: "PTR", 15: "MX", 16: "TXT", 25: "KEY",
    28: "AAAA", 33: "SRV", 65: "HTTPS", 252: "AXFR", 255: "ANY",
}  # fmt: skip
_DNS_CODES = {0: "NOERROR", 1: "FORMERR", 2: "SERVFAIL", 3: "NXDOMAIN", 4: "NOTIMP", 5: "REFUSED"}
_TLS_VERSIONS = {0x300: "SSL 3.0", **{0x301 + minor: f"TLS 1.{minor}" for minor in range(4)}}
_IP_FLAGS = ("more fragments", "don't fragment", "reserved", "later fragment", "extra headers")
_TCP_FLAGS = ("FIN", "SYN", "RST", "PSH", "ACK", "URG", "ECE", "CWR")

# {name} stands for what a host name is called in the flow's application.
NAME_IN = {
    DNS: "DNS name",
    TLS: "TLS server name",
    HTTP: "HTTP host name",
    QUIC: "QUIC server name",
}
WORDS = {
    "direction": Words("sent by the {}", _one_of("client", "server")),
    "size": Words("payload size {} bytes", _clipped),
    "gap": Words("{} ms after the packet before", _clipped),
    "ttl": Words("TTL {}"),
    "tos": Words("traffic class {}", "{:#04x}".format),
    "ip_flags": Words("IP flags: {}", _flags(_IP_FLAGS)),
    "tcp_flags": Words("TCP flags {}", _flags(_TCP_FLAGS)),
    "refusal": Words("connection refused (TCP flags {})", _flags(_TCP_FLAGS), "tcp_flags"),
    "tcp_window": Words("TCP window {}"),
    "tcp_options": Words("unusual set of TCP options", None),
    "tcp_mss": Words("TCP maximum segment size {}"),
    "tcp_window_scale": Words("TCP window scale {}"),
    "tcp_sequence": Words("TCP segment {}", _one_of("in order", "sent again", "out of order")),
    "content": Words("payload is {}", _content, "payload"),
    "client_content": Words("the client's data is {}", _content, "payload"),
    "server_content": Words("the server's data is {}", _content, "payload"),
    "mean_size": Words("typical payload size {} bytes", _clipped, "size"),
    "payload": Words("unusual payload bytes at offset {offset} of the IP packet", None),
    "protocol": Words("IP protocol {}", _one_of(*PROTOCOL_NAMES)),
    "ip_version": Words("IP version {}"),
    "dest_port": Words("destination port {}"),
    "icmp_type": Words("ICMP type/code {}", lambda value: f"{value >> 8}/{value & 0xFF}"),
    "src_port": Words("source port {}", _one_of("above 1023", "same as destination", "below 1024")),
    "application": Words("payload is {}", _application, "payload"),
    "first_word": Words("request that starts with an unusual word", None, "payload"),
    "dhcp_parameters": Words("DHCP client asks for an unusual list of options", None, "payload"),
    "packets": Words("packets seen: {}"),
    "replies": Words("packets from the server: {}"),
    "name_length": Words("{name} {} bytes long"),
    "name_labels": Words("{name} with {} labels"),
    "name_longest_label": Words("{name} with a label {} bytes long"),
    "name_digits": Words("{name} with {} digits"),
    "name_consonants": Words("{name} with {} consonants in a row"),
    "name_odd_characters": Words("{name} with {} characters that host names do not use"),
    "name_suffix": Words("{name} with an unusual last label", None),
    "name_domain": Words("{name} in an unusual domain", None),
    "name": Words("unusual {name}", None),
    "dns_type": Words("DNS query type {}", _named(_DNS_TYPES)),
    "dns_additional": Words("DNS query with {} additional records"),
    "dns_rcode": Words("DNS reply code {}", _named(_DNS_CODES)),
    "dns_answers": Words("DNS reply with {} answers"),
    "dns_authorities": Words("DNS reply with {} authority records"),
    "tls_version": Words("client offers {}", _named(_TLS_VERSIONS, _hex)),
    "tls_cipher_count": Words("TLS client offers {} cipher suites"),
    "tls_ciphers": Words("unusual list of TLS cipher suites", None),
    "tls_alpn": Words("TLS client asks for {}", _alpn),
    "tls_first_cipher": Words("TLS client prefers cipher suite {}", _hex),
    "tls_session": Words("TLS session ID {} bytes long"),
    "tls_chosen_cipher": Words("TLS server chose cipher suite {}", _hex),
    "http_path_length": Words("HTTP path {} bytes long"),
    "http_version": Words("HTTP version {}", lambda digit: f"1.{digit & 0x0F}"),
    "http_headers": Words("unusual order of HTTP headers", None),
    "http_user_agent": Words("unusual HTTP User-Agent", None),
    "http_status": Words("HTTP status {}"),
}
