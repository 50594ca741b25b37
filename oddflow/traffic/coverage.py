"""Notices traffic that was captured in part: in one direction only, or with packets cut short."""

import numpy as np

from oddflow.traffic.jit import Records, kernel
from oddflow.traffic.reasons import TRUNCATED

MIN_CUT_PACKETS = 10
MAX_ONE_WAY_SHARE = 0.5
ONE_WAY_WARNING = "most connections are seen in one direction only; mirror both"

# How many packets were cut short, and the most bytes that any had from its IP header on.
CUTS = np.dtype([("cut", "i8"), ("longest", "i8")])


@kernel
def count_cuts(packets: Records, cuts: Records) -> None:
    seen = cuts[0]
    for number in range(len(packets)):
        packet = packets[number]
        if packet.skip:
            seen.cut += packet.skip == TRUNCATED
        else:
            # A tunnel packet in fragments has only the bytes of its first.
            seen.cut += packet.captured < packet.length and not packet.carrier
            seen.longest = max(seen.longest, packet.captured)


def cut_warning(cuts: Records, needed_bytes: int) -> str | None:
    """A snap length cuts every long packet, so one that is long enough clears the capture."""
    cut, longest = cuts.item()
    if cut < MIN_CUT_PACKETS or longest >= needed_bytes:
        return None
    return (
        f"packets are cut to {longest} bytes from the IP header on, and the model reads "
        f"{needed_bytes}; raise the snap length"
    )


def one_way_warning(connections: int, one_way: int) -> str | None:
    """Of TCP connections that were seen from their handshake to their first data.

    Data proves that the handshake was completed, which no scan or flood does for a silent peer.
    """
    return ONE_WAY_WARNING if one_way > MAX_ONE_WAY_SHARE * connections else None
