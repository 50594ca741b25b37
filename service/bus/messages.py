"""What travels on the bus: a fixed prefix, a JSON header, then the arrays' bytes.

The kernels check no bounds, so nothing that is read here is trusted until it is checked.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from oddflow.errors import OddflowError
from oddflow.models.results import DETECTORS, UNJUDGED, Results
from oddflow.service.bus.findings import Findings, Origin
from oddflow.traffic.heads import FLOW, HEAD_PACKETS, PACKET, REVISED, Heads

VERSION = 1
# Changes with the arrays' layout, even if nobody remembers to raise the version.
_LAYOUT = zlib.crc32(repr((FLOW.descr, PACKET.descr, HEAD_PACKETS, DETECTORS)).encode())
_MAGIC = b"oddf"
_PREFIX = struct.Struct("<4sHII")  # magic, version, layout, length of the header

_Header = TypeVar("_Header", bound=BaseModel)


class MessageError(OddflowError):
    """A message is damaged, or comes from another version of oddflow."""


class BatchHeader(BaseModel):
    flows: NonNegativeInt
    data_bytes: NonNegativeInt
    snap_bytes: NonNegativeInt  # how much of each packet the producer kept
    sent_at: float = Field(allow_inf_nan=False)  # Unix time
    false_alarm_rate: float | None = Field(default=None, gt=0, lt=1)  # a request's own
    origin: Origin


class Receipt(BaseModel):
    ticket: str
    error: str = ""  # why the batch was set aside


class ReplyHeader(Receipt):
    model: str = ""
    flows: NonNegativeInt = 0
    reasons: dict[NonNegativeInt, list[dict[str, Any]]] = {}


class FindingsHeader(BaseModel):
    origin: Origin
    false_alarm_rate: float | None = Field(gt=0, lt=1)
    results_bytes: NonNegativeInt
    heads: NonNegativeInt
    data_bytes: NonNegativeInt


@dataclass(frozen=True)
class Batch:
    header: BatchHeader
    heads: Heads


@dataclass(frozen=True)
class Reply:
    header: ReplyHeader
    results: Results


def encode_batch(
    heads: Heads,
    snap_bytes: int,
    sent_at: float,
    false_alarm_rate: float | None = None,
    origin: Origin = Origin.UPLOAD,
) -> bytes:
    header = BatchHeader(
        flows=len(heads),
        data_bytes=len(heads.data),
        snap_bytes=snap_bytes,
        sent_at=sent_at,
        false_alarm_rate=false_alarm_rate,
        origin=origin,
    )
    return _pack(header, [heads.flows, heads.packets, heads.data])


def decode_batch(body: bytes) -> Batch:
    header, rest = _open(body, BatchHeader)
    count = header.flows
    flows, packets, data = _arrays(
        rest, [(FLOW, count), (PACKET, count * HEAD_PACKETS), (np.uint8, header.data_bytes)]
    )
    heads = Heads(flows, packets.reshape(count, HEAD_PACKETS), data)
    _check_flows(flows)
    _check_packets(heads)
    return Batch(header, heads)


def encode_results(ticket: str, model: str, results: Results) -> bytes:
    header = ReplyHeader.model_validate(
        {"ticket": ticket, "model": model, "flows": len(results), "reasons": results.reasons}
    )
    scores = [np.asarray(column, "<f4") for column in (results.score, results.scores)]
    return _pack(header, [results.flows, *scores, np.asarray(results.anomalous, np.int8)])


def encode_receipt(ticket: str, error: str = "") -> bytes:
    """A reply without results: to a tap, or for a batch that was set aside."""
    return _pack(ReplyHeader(ticket=ticket, error=error), [])


def decode_receipt(body: bytes) -> Receipt:
    """Of any reply."""
    return _open(body, Receipt)[0]


def decode_reply(body: bytes) -> Reply:
    header, rest = _open(body, ReplyHeader)
    count = header.flows
    flows, score, scores, anomalous = _arrays(
        rest, [(FLOW, count), ("<f4", count), ("<f4", count * len(DETECTORS)), (np.int8, count)]
    )
    _check_flows(flows)
    _require(((anomalous >= UNJUDGED) & (anomalous <= 1)).all(), "an unknown verdict")
    _require(all(row < count for row in header.reasons), "reasons for a flow that it lacks")
    reasons: Any = header.reasons
    scores = scores.reshape(count, len(DETECTORS))
    return Reply(header, Results(flows, score, scores, anomalous, reasons))


def encode_findings(findings: Findings) -> bytes:
    results, heads = (
        encode_results(findings.ticket, findings.model, findings.results),
        findings.heads,
    )
    header = FindingsHeader(
        origin=findings.origin,
        false_alarm_rate=findings.false_alarm_rate,
        results_bytes=len(results),
        heads=len(heads),
        data_bytes=len(heads.data),
    )
    rows = findings.rows.astype("<u4")
    return _pack(header, [np.frombuffer(results, np.uint8), rows, heads.packets, heads.data])


def decode_findings(body: bytes) -> Findings:
    header, rest = _open(body, FindingsHeader)
    reply, count = decode_reply(bytes(rest[: header.results_bytes])), header.heads
    rows, packets, data = _arrays(
        rest[header.results_bytes :],
        [("<u4", count), (PACKET, count * HEAD_PACKETS), (np.uint8, header.data_bytes)],
    )
    rows, results = rows.astype(np.intp), reply.results
    _require((np.diff(rows, append=len(results)) > 0).all(), "packets for a flow that it lacks")
    heads = Heads(results.flows.take(rows), packets.reshape(count, HEAD_PACKETS), data)
    _check_packets(heads)
    ticket, model = reply.header.ticket, reply.header.model
    return Findings(ticket, model, header.origin, header.false_alarm_rate, results, rows, heads)


def _pack(header: BaseModel, arrays: Sequence[NDArray[Any]]) -> bytes:
    text = header.model_dump_json().encode()
    buffers = [np.ascontiguousarray(array).reshape(-1).view(np.uint8).data for array in arrays]
    return b"".join([_PREFIX.pack(_MAGIC, VERSION, _LAYOUT, len(text)), text, *buffers])


def _open(body: bytes, kind: type[_Header]) -> tuple[_Header, memoryview]:
    _require(len(body) >= _PREFIX.size and body.startswith(_MAGIC), "no oddflow prefix")
    _, version, layout, length = _PREFIX.unpack_from(body)
    if (version, layout) != (VERSION, _LAYOUT):
        raise MessageError("a message comes from another version of oddflow; run one everywhere")
    end = _PREFIX.size + length
    try:
        return kind.model_validate_json(body[_PREFIX.size : end]), memoryview(body)[end:]
    except ValidationError:
        raise MessageError("a message has a damaged header") from None


def _arrays(rest: memoryview, shapes: Sequence[tuple[DTypeLike, int]]) -> list[NDArray[Any]]:
    sizes = [np.dtype(dtype).itemsize * count for dtype, count in shapes]
    _require(sum(sizes) == len(rest), "the wrong length")
    parts = np.split(np.frombuffer(rest, np.uint8), np.cumsum(sizes)[:-1])
    # A copy is aligned and writable. Numba would compile every kernel again for one that is not.
    return [part.copy().view(dtype) for part, (dtype, _) in zip(parts, shapes, strict=True)]


def _check_flows(flows: NDArray[np.void]) -> None:
    version, count = flows["ip_version"], flows["packets"]
    _require(((version == 4) | (version == 6)).all(), "an unknown IP version")
    _require(((count >= 1) & (count <= HEAD_PACKETS)).all(), "a flow with a wrong packet count")
    _require((flows["stage"] <= REVISED).all(), "an unknown stage")


def _check_packets(heads: Heads) -> None:
    packets = heads.packets
    unused = np.arange(HEAD_PACKETS) >= heads.flows["packets"][:, None]
    _require(not (unused & (packets["stored"] > 0)).any(), "bytes in an unused packet slot")
    _require(heads.offsets[-1] == len(heads.data), "packet lengths that do not match its bytes")
    _require((packets["transport_at"] <= packets["payload_at"]).all(), "offsets out of order")
    _require((packets["from_server"] <= 1).all(), "an unknown direction")


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise MessageError(f"a message has {fault}")
