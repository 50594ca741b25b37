"""Each detector's signature. Rules in a SIEM match on these, so they never change.

The IDs from 1000000 to 1999999 are for local rules. The categories are among Suricata's own.
"""

from typing import NamedTuple


class Signature(NamedTuple):
    id: int
    text: str
    category: str = "Potentially Bad Traffic"


_TROJAN, _HARMLESS = "A Network Trojan was detected", "Not Suspicious Traffic"
SIGNATURES = {
    "disenmamba": Signature(1_900_001, "anomalous flow"),
    "freeup": Signature(1_900_002, "anomalous flow"),
    "neighbours": Signature(1_900_003, "anomalous flow"),
    "fan_out": Signature(1_900_004, "scan or sweep", "Detection of a Network Scan"),
    "rate": Signature(1_900_005, "flood of connections", "Attempted Denial of Service"),
    "beacon": Signature(1_900_006, "regular connections"),
    "guessing": Signature(1_900_007, "password guessing", "Attempted User Privilege Gain"),
    "upload": Signature(1_900_008, "large upload", "Large Scale Information Leak"),
    "long_connection": Signature(1_900_009, "long connection"),
    "dns_tunnel": Signature(1_900_010, "DNS tunnel", _TROJAN),
    "dga": Signature(1_900_011, "generated domain names", _TROJAN),
    "relationship": Signature(1_900_012, "first use of an internal service"),
    "new_service": Signature(1_900_013, "service new to the network"),
    "new_destination": Signature(1_900_014, "destination new to the network"),
    "new_device": Signature(1_900_015, "new device"),
    "service_down": Signature(1_900_016, "service down", _HARMLESS),
    "internet_probing": Signature(1_900_017, "usual probing from the Internet", _HARMLESS),
    "start_up": Signature(1_900_018, "hosts starting up", _HARMLESS),
    "download": Signature(1_900_019, "large internal download", "Attempted Information Leak"),
}
DIGEST = Signature(1_900_099, "digest of incidents past the daily ceiling", "Misc activity")
