"""All that a model can say of one flow."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from oddflow.display_filter import wireshark_filter
from oddflow.dissection import packet_bytes
from oddflow.errors import CaptureError
from oddflow.models.encoding.fields import name_at
from oddflow.models.model import Model
from oddflow.models.reasons import Explainer
from oddflow.models.results import Thresholds
from oddflow.output import SCORE_DECIMALS, Record, result_records
from oddflow.traffic.heads import Heads

WHOLE_PACKETS = 0xFFFF
# Whole packets need more room than a model's share of them, or heads would end earlier than they
# did when they were scored.
POOL_BYTES = 1 << 30


def find_flow(batches: Iterable[Heads], flow_id: int, window: int = 0) -> Heads:
    seen = False
    for heads in batches:
        rows = np.flatnonzero(heads.flows["flow_id"] == flow_id)
        seen |= len(rows) > 0
        if len(rows := rows[heads.flows["window"][rows] == window]):
            return heads.take(rows[:1])
    if seen:
        raise CaptureError(f"flow {flow_id} has no window {window}")
    raise CaptureError(
        f"no flow has the ID {flow_id}: give the same captures that it was listed or scored from"
    )


def explanation(
    model: Model, head: Heads, thresholds: Thresholds, capture: Iterable[Heads] = ()
) -> Record:
    """The flow's result, with reasons whatever the verdict, and the packets of its `head`."""
    [record] = result_records(model.judge(head, thresholds))
    return record | head_explanation(head, model.explainer, capture)


def head_explanation(
    head: Heads, explainer: Explainer | None, capture: Iterable[Heads] = ()
) -> Record:
    """What needs no network: packets, a filter and, with an explainer, reasons and odd fields."""
    packets: list[Record] = [
        {
            "packet": index + 1,
            "from": "server" if packet["from_server"] else "client",
            "length": int(packet["length"]),
            "bytes": data.hex(),
            "fields": [],
            "layers": None,
        }
        for index, (packet, data) in enumerate(packet_bytes(head))
    ]
    record: Record = {"wireshark_filter": wireshark_filter(head, capture), "head": packets}
    if explainer:
        [record["reasons"]] = explainer.reasons(head)
        for index, field in _fields(explainer, head):
            packets[index]["fields"].append(field)
    return record


def _fields(explainer: Explainer, head: Heads) -> Iterable[tuple[int, Record]]:
    """Each measured field and its packet, oddest first. One such as a time gap has no bytes."""
    sheets, tokens = explainer.measure(head)
    oddness, sheet = explainer.oddness(tokens)[0][0], sheets[0].tolist()
    for position in np.argsort(-oddness, kind="stable").tolist():
        value, packet, start, stop = sheet[position]
        if value >= 0:
            name = name_at(position, head.flows["window"][0] > 0, explainer.grid_version)
            odd = round(float(oddness[position]), SCORE_DECIMALS)
            yield packet, {"field": name, "start": start, "stop": stop, "oddness": odd}
