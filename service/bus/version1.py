"""Reads the batches that version 1 left in Redis. Its provisional heads are left out."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, NonNegativeInt

from oddflow.models.results import DETECTORS
from oddflow.rows import take_results
from oddflow.service.bus.messages import (
    HeadBatch,
    Origin,
    ScoredBatch,
    results_from,
    rows_from,
    split,
)
from oddflow.traffic.heads import HEAD_PACKETS, PACKET, Heads
from oddflow.traffic.names.namer import with_labels
from oddflow.traffic.storage import FLOW_V1, check_packets, upgrade_flows

_PROVISIONAL = 1
_HEADER_LENGTH = slice(10, 14)  # in the prefix of the results, which were a message of their own
_PACKETS_BYTES = HEAD_PACKETS * PACKET.itemsize


class _Header(BaseModel):
    origin: Origin
    false_alarm_rate: float | None = Field(gt=0, lt=1)
    data_bytes: NonNegativeInt
    flows: NonNegativeInt = 0  # a batch of heads had these two,
    sent_at: float = Field(default=0, allow_inf_nan=False)
    heads: NonNegativeInt = 0  # and a scored batch these
    results_bytes: NonNegativeInt = 0


class _ResultsHeader(BaseModel):
    ticket: str
    model: str
    flows: NonNegativeInt
    reasons: dict[NonNegativeInt, list[dict[str, Any]]]


def decode(text: bytes, rest: memoryview) -> HeadBatch | ScoredBatch:
    """Raises ValueError if it is damaged."""
    header = _Header.model_validate_json(text)
    if header.results_bytes:
        return _scored_batch(header, rest)
    sizes = header.flows * FLOW_V1.itemsize, header.flows * _PACKETS_BYTES, header.data_bytes
    part, packets, data = split(rest, sizes)
    flows, final = _flows(part)
    heads = _heads(flows, packets, data).where(final)
    return HeadBatch(heads, header.origin, header.sent_at, header.false_alarm_rate)


def _scored_batch(header: _Header, rest: memoryview) -> ScoredBatch:
    sizes = header.results_bytes, 4 * header.heads, header.heads * _PACKETS_BYTES, header.data_bytes
    inner, row_part, packets, data = split(rest, sizes)
    end = _HEADER_LENGTH.stop + int.from_bytes(inner[_HEADER_LENGTH], "little")
    about = _ResultsHeader.model_validate_json(bytes(inner[_HEADER_LENGTH.stop : end]))
    widths = FLOW_V1.itemsize, 4, 4 * len(DETECTORS), 1
    part, *columns = split(inner[end:], [about.flows * width for width in widths])
    flows, final = _flows(part)
    results = results_from(flows, columns, about.reasons)
    rows = rows_from(row_part, results)
    return ScoredBatch(
        about.ticket,
        about.model,
        header.origin,
        header.false_alarm_rate,
        take_results(results, np.flatnonzero(final)),
        (np.cumsum(final, dtype=np.intp) - 1)[rows[final[rows]]],
        _heads(flows[rows], packets, data).where(final[rows]),
    )


def _flows(part: memoryview) -> tuple[NDArray[np.void], NDArray[np.bool_]]:
    old = np.frombuffer(part, FLOW_V1)
    return upgrade_flows(old), old["stage"] != _PROVISIONAL


def _heads(flows: NDArray[np.void], packets: memoryview, data: memoryview) -> Heads:
    table = np.frombuffer(packets, PACKET).reshape(len(flows), HEAD_PACKETS)
    heads = Heads(flows, table.copy(), np.frombuffer(data, np.uint8).copy())
    check_packets(heads)
    return with_labels(heads)
