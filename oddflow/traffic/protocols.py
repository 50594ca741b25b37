"""IP protocol numbers, and what ICMP types and ports say about who is asking whom."""

import numpy as np

HOP_BY_HOP, ICMP, IP_IN_IP, TCP, UDP, DCCP, IPV6_IN_IP, ROUTING = 0, 1, 4, 6, 17, 33, 41, 43
FRAGMENT, GRE, AH, ICMPV6, NO_NEXT_HEADER, DESTINATION_OPTIONS = 44, 47, 51, 58, 59, 60
ETHERIP, SCTP, UDP_LITE, MPLS_IN_IP, SHIM6, ETHERNET_IN_IP = 97, 132, 136, 137, 140, 143
WITH_PORTS = (TCP, UDP, SCTP, UDP_LITE, DCCP)

FIN, SYN, RST, ACK = 0x01, 0x02, 0x04, 0x10

# Requests and their replies, as Community ID pairs them. Row 0 is ICMP and row 1 is ICMPv6.
_ICMP_PAIRS = (
    ((8, 0), (10, 9), (13, 14), (15, 16), (17, 18)),
    ((128, 129), (130, 131), (133, 134), (135, 136), (139, 140), (144, 145)),
)
ICMP_COUNTERPART = np.full((2, 256), -1, np.int16)
ICMP_IS_REQUEST = np.zeros((2, 256), np.bool_)
for _row, _pairs in enumerate(_ICMP_PAIRS):
    for _request, _reply in _pairs:
        ICMP_COUNTERPART[_row, [_request, _reply]] = _reply, _request
        ICMP_IS_REQUEST[_row, _request] = True

# The lower a port's rank, the likelier that it is the server's.
KNOWN_SERVICE, PRIVILEGED, REGISTERED, EPHEMERAL = range(4)
_FTP_DATA = 20  # the one low port that opens connections
# fmt: off
_SERVICES = [
    21, 22, 23, 25, 53, 67, 69, 80, 88, 110, 111, 123, 135, 137, 139, 143, 161, 179, 389, 443, 445,
    465, 500, 502, 514, 547, 554, 587, 636, 853, 993, 995, 1194, 1433, 1521, 1723, 1812, 1813, 1883,
    1900, 2049, 3128, 3306, 3389, 3478, 4500, 5060, 5061, 5222, 5223, 5228, 5353, 5355, 5432, 5672,
    5683, 5900, 6379, 6443, 8000, 8080, 8443, 8883, 9092, 9200, 11211, 27017,
]
# fmt: on
PORT_RANK = np.full(1 << 16, EPHEMERAL, np.uint8)
PORT_RANK[1:32768] = REGISTERED
PORT_RANK[1:1024] = PRIVILEGED
PORT_RANK[_SERVICES] = KNOWN_SERVICE
PORT_RANK[_FTP_DATA] = EPHEMERAL + 1
