"""The packets of incidents' examples: held until one wants them, and packed to be stored."""

from __future__ import annotations

from itertools import repeat

from oddflow.incidents.incident import Incident
from oddflow.traffic.heads import Heads
from oddflow.traffic.names.credentials import mask_credentials
from oddflow.traffic.storage import heads_to_bytes

FlowKey = tuple[int, int]  # a flow's ID and window

MAX_HELD_BYTES = 32 << 20
_BYTES_A_HEAD = 800  # beside its packets' own bytes
_BYTES_A_BATCH = 1000


def flow_keys(heads: Heads) -> list[FlowKey]:
    return list(zip(heads.flows["flow_id"].tolist(), heads.flows["window"].tolist(), strict=True))


def example_keys(incident: Incident) -> list[FlowKey]:
    return [(example["flow_id"], example.get("window", 0)) for example in incident.examples]


class RecentHeads:
    """A flow becomes an example some time after it was scored. The older half goes at once."""

    def __init__(self) -> None:
        self._newer: dict[FlowKey, tuple[Heads, int]] = {}
        self._older: dict[FlowKey, tuple[Heads, int]] = {}
        self._bytes = 0

    def add(self, heads: Heads) -> None:
        if not len(heads):
            return
        self._bytes += len(heads.data) + _BYTES_A_HEAD * len(heads) + _BYTES_A_BATCH
        self._newer.update(
            zip(flow_keys(heads), zip(repeat(heads), range(len(heads))), strict=True)
        )
        if self._bytes > MAX_HELD_BYTES // 2:
            self._older, self._newer, self._bytes = self._newer, {}, 0

    def get(self, key: FlowKey) -> Heads | None:
        if not (place := self._newer.get(key) or self._older.get(key)):
            return None
        heads, row = place
        return heads.slice(row, row + 1)


def pack_head(head: Heads) -> bytes:
    return heads_to_bytes(mask_credentials(head))
