"""What the flow table tells the namer, in the order in which it happened."""

import numpy as np

# A flow's first event is OPEN and its last is END, after which its slot is free.
OPEN, PAYLOAD, HEAD, RECORD, END = range(5)
# So many payloads are shown of each direction, and all of them on the ports below. A TCP client may
# send its hello in small segments.
MAX_PAYLOADS, MAX_TCP_CLIENT_PAYLOADS = 12, 48
DNS_PORT, DHCP_PORTS = 53, (67, 68)
ALWAYS_SHOWN = (DNS_PORT, *DHCP_PORTS, 5353, 5355)  # with multicast DNS and LLMNR

EVENT = np.dtype(
    [
        ("flow_id", "i8"),
        ("time_ns", "i8"),  # never goes back
        ("src_ip", "u1", 16),  # the client; IPv4 fills the first 4 bytes
        ("dest_ip", "u1", 16),
        ("slot", "u4"),  # the flow's place in the table, which a later flow takes over
        ("src_port", "u2"),
        ("dest_port", "u2"),
        ("ip_version", "u1"),
        ("proto", "u1"),
        ("kind", "u1"),
        ("midstream", "u1"),
        # HEAD: a head or a later window was emitted.
        ("row", "u4"),  # its place in the batch
        # PAYLOAD: a TCP or UDP packet has data. It comes before the head that it completes.
        ("at", "i8"),  # the data is data[at : at + size]
        ("size", "u4"),
        ("length", "u4"),  # of the data on the wire
        ("sequence", "u4"),  # TCP: of its first byte
        ("start", "u4"),  # and of the client's first byte in the flow, unless `midstream`
        ("from_server", "u1"),
        ("number", "u1"),  # among the payloads of its direction, up to 255
        # RECORD: a flow record was made.
        ("last", "u1"),
    ],
    align=True,
)
