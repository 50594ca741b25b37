"""Cuts whole heads short, as a tap sees them before they are over."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from oddflow.models.encoding import fields as f
from oddflow.models.encoding import grid
from oddflow.traffic.heads import HEAD_PACKETS, PACKET, PROVISIONAL, Heads
from oddflow.traffic.options import PROVISIONAL_SECONDS
from oddflow.traffic.protocols import FIN, RST, SYN

_PLACES = np.arange(HEAD_PACKETS)


def cut(heads: Heads, counts: NDArray[np.intp]) -> Heads:
    """Each head's first `counts` packets."""
    kept = counts[:, None] > _PLACES
    flows, packets = heads.flows.copy(), heads.packets.copy()
    flows["packets"], flows["stage"] = counts, PROVISIONAL
    packets[~kept] = np.zeros((), PACKET)
    data = heads.data[np.repeat(kept.ravel(), heads.packets["stored"].ravel())]
    return Heads(flows, packets, data)


def beginnings(heads: Heads) -> Heads:
    """Every head, cut after each of its packets but the last."""
    rows, counts = np.nonzero(heads.flows["packets"][:, None] > _PLACES + 1)
    return cut(heads.take(rows), counts + 1)


def as_provisional(heads: Heads) -> Heads:
    """The provisional heads that a tap would have emitted before these final ones."""
    whole = heads.flows["packets"]
    age_ns = heads.packets["time_ns"] - heads.flows["start_ns"][:, None]
    counts = ((age_ns < PROVISIONAL_SECONDS * 1e9) & (whole[:, None] > _PLACES)).sum(1)
    over = (counts == whole) & ((whole == HEAD_PACKETS) | _closed(heads))
    return cut(heads, counts).where(~over)


def _closed(heads: Heads) -> NDArray[np.bool_]:
    """Whether a TCP head ends with its connection, as far as its flags show."""
    rows = grid.encode(heads)[:, : HEAD_PACKETS * f.COLUMNS].reshape(-1, HEAD_PACKETS, f.COLUMNS)
    flags = rows[..., f.TCP_FLAGS] % f.ABSENT
    last = flags[np.arange(len(heads)), heads.flows["packets"] - 1]
    fins = [((flags & FIN != 0) & (rows[..., f.DIRECTION] == side)).any(1) for side in (0, 1)]
    # A refused SYN may be sent again, so its head stays open.
    refused = (flags & SYN).any(1) & ((flags == 0) | (flags & (SYN | RST) != 0)).all(1)
    closed: NDArray[np.bool_] = np.where(
        last & RST, ~refused, fins[0] & fins[1] & (last & FIN == 0)
    )
    return closed
