"""What a host detector reports. Importing this loads no kernel."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

HOST_DETECTORS = ("fan_out", "rate", "beacon")


@dataclass(frozen=True)
class HostFinding:
    """Behaviour that goes on is reported again now and then, with the flows since the last time.

    The four fields of the subject say what its flows share, and are None where they differ.
    At least one address is given.
    """

    detector: str
    score: float  # on the flows' scale: 3 is just past the habit, 6 well past, 10 or more blatant
    text: str  # what the host did, and what it usually does
    src_ip: str | None
    dest_ip: str | None
    proto: int | None
    dest_port: int | None
    flows: int  # since the last report; in the first, all that led to it
    first_ns: int
    last_ns: int
    examples: NDArray[np.void]  # FLOW: one to a few of the latest
