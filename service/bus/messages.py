"""What travels on the bus: a fixed prefix, a JSON header, then the parts that it lists.

The kernels check no bounds, so nothing that is read here is trusted until it is checked.
"""

from __future__ import annotations

import io
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from oddflow.errors import OddflowError
from oddflow.models.presets import PRESETS
from oddflow.models.results import DETECTORS, UNJUDGED, Results
from oddflow.traffic.heads import Heads
from oddflow.traffic.storage import (
    flows_from_bytes,
    flows_to_bytes,
    heads_from_bytes,
    heads_to_bytes,
)

if TYPE_CHECKING:
    import polars as pl

VERSION = 2
# Every producer keeps this much of each packet, so any model can score any batch.
SNAP_BYTES = max(preset.snap_bytes for preset in PRESETS.values())
_MAGIC = b"oddf"
_PREFIX = struct.Struct("<4sHII")  # magic, version, a word that only version 1 used, header length
# Packets are ten times the size of results, so of a large batch only so many normal flows bring
# theirs, unless the baseline asks for more.
ALWAYS_WITH_PACKETS = 256
HIGHEST_WITH_PACKETS = 8  # for the console, which shows them before any flow can be anomalous


class MessageError(OddflowError):
    """A message is damaged, or comes from a newer oddflow."""


class Origin(StrEnum):
    TAP = "tap"  # an interface, a live pipe or a followed folder; only these feed the baseline
    FILE = "file"  # captures that a capture worker was given
    UPLOAD = "upload"  # a request, or a stream that its client left


@dataclass(frozen=True)
class HeadBatch:
    """From a producer to a worker."""

    heads: Heads
    origin: Origin
    sent_at: float  # Unix time
    false_alarm_rate: float | None = None  # a request's own
    sensor: str = ""


@dataclass(frozen=True)
class Reply:
    """From a worker to the producer of an upload or a file."""

    model: str
    results: Results


@dataclass(frozen=True)
class _MonitorBatch:
    batch_id: str  # the same when a batch comes twice

    @property
    def producer(self) -> str:
        """The same for all the batches of one tap, run of files or abandoned stream."""
        return self.batch_id.partition("-")[0]


@dataclass(frozen=True)
class ScoredBatch(_MonitorBatch):
    """From a worker to the monitor."""

    model: str
    origin: Origin
    false_alarm_rate: float | None  # None if raw thresholds judged the flows
    results: Results  # of every head in the batch
    rows: NDArray[np.intp]  # ascending: the results whose packets came along
    heads: Heads  # one for each of `rows`
    sensor: str = ""

    @staticmethod
    def without_packets(batch_id: str, model: str, origin: Origin, results: Results) -> ScoredBatch:
        no_rows = np.zeros(0, np.intp)
        return ScoredBatch(batch_id, model, origin, None, results, no_rows, Heads.empty())


@dataclass(frozen=True)
class RecordBatch(_MonitorBatch):
    """From a producer to the monitor. One with no records still moves the monitor's clock."""

    origin: Origin
    sensor: str
    records: pl.DataFrame  # with `oddflow.records.SCHEMA`
    time_ns: int = 0  # the packet time that the producer has reached
    ended: bool = False  # its input is over


Content = HeadBatch | Reply | ScoredBatch | RecordBatch
_Kind = TypeVar("_Kind", bound=Content)


class _Header(BaseModel, extra="forbid"):
    """Each kind sets the fields that it has."""

    kind: Literal["heads", "reply", "scored", "records"]
    sizes: list[NonNegativeInt] = []  # of the parts
    batch_id: str = ""
    origin: Origin = Origin.UPLOAD
    sensor: str = ""
    sent_at: float = Field(default=0, allow_inf_nan=False)
    false_alarm_rate: float | None = Field(default=None, gt=0, lt=1)
    model: str = ""
    reasons: dict[NonNegativeInt, list[dict[str, Any]]] = {}
    time_ns: int = 0
    ended: bool = False
    checksum: int = 0  # of the records, since Arrow's reader trusts them


def encode(content: Content) -> bytes:
    fields = {name: value for name, value in vars(content).items() if name in _Header.model_fields}
    match content:
        case HeadBatch():
            kind, parts = "heads", [heads_to_bytes(content.heads)]
        case Reply():
            kind, parts = "reply", _result_parts(content.results)
            fields["reasons"] = content.results.reasons
        case ScoredBatch():
            kind, parts = "scored", _result_parts(content.results)
            parts += [content.rows.astype("<u4").tobytes(), heads_to_bytes(content.heads)]
            fields["reasons"] = content.results.reasons
        case RecordBatch():
            kind, parts = "records", [_records_to_bytes(content.records)]
            fields["checksum"] = zlib.crc32(parts[0])
    header = _Header.model_validate(fields | {"kind": kind, "sizes": [*map(len, parts)]})
    text = header.model_dump_json(exclude_defaults=True).encode()
    return b"".join([_PREFIX.pack(_MAGIC, VERSION, 0, len(text)), text, *parts])


def decode(body: bytes, *kinds: type[_Kind]) -> _Kind:
    """Raises MessageError unless it is a sound message of one of these kinds."""
    try:
        content = _decode(body)
    except ValidationError:
        raise MessageError("a message has a damaged header") from None
    except ValueError as fault:
        raise MessageError(f"a message is damaged: {fault}") from None
    if not isinstance(content, kinds):
        raise MessageError("a message is of the wrong kind for its queue")
    return content


def _decode(body: bytes) -> Content:
    require(len(body) >= _PREFIX.size and body.startswith(_MAGIC), "no oddflow prefix")
    _, version, _, length = _PREFIX.unpack_from(body)
    end = _PREFIX.size + length
    text, rest = body[_PREFIX.size : end], memoryview(body)[end:]
    if version == 1:
        from oddflow.service.bus import version1

        return version1.decode(text, rest)
    if version != VERSION:
        raise MessageError("a message comes from another version of oddflow; run one everywhere")
    header = _Header.model_validate_json(text)
    match header.kind, split(rest, header.sizes):
        case "heads", [heads]:
            rate = header.false_alarm_rate
            batch = heads_from_bytes(heads)
            return HeadBatch(batch, header.origin, header.sent_at, rate, header.sensor)
        case "reply", [flows, *columns]:
            return Reply(
                header.model, results_from(flows_from_bytes(flows), columns, header.reasons)
            )
        case "scored", [flows, *columns, rows, heads]:
            results = results_from(flows_from_bytes(flows), columns, header.reasons)
            sample = heads_from_bytes(heads)
            chosen = rows_from(rows, results)
            ids = results.flows["flow_id"][chosen]
            require(np.array_equal(ids, sample.flows["flow_id"]), "packets of another flow")
            about = header.batch_id, header.model, header.origin, header.false_alarm_rate
            return ScoredBatch(*about, results, chosen, sample, header.sensor)
        case "records", [part] if zlib.crc32(part) == header.checksum:
            source = header.batch_id, header.origin, header.sensor
            return RecordBatch(*source, _records_from_bytes(part), header.time_ns, header.ended)
    raise ValueError("the wrong parts")


def split(rest: memoryview, sizes: Sequence[int]) -> list[memoryview]:
    require(sum(sizes) == len(rest), "the wrong length")
    return [rest[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]


def _result_parts(results: Results) -> list[bytes]:
    columns = (results.score, "<f4"), (results.scores, "<f4"), (results.anomalous, "i1")
    return [flows_to_bytes(results.flows), *(np.asarray(*column).tobytes() for column in columns)]


def results_from(flows: NDArray[np.void], columns: Sequence[memoryview], reasons: Any) -> Results:
    count = len(flows)
    layouts = ("<f4", [count]), ("<f4", [count, len(DETECTORS)]), ("i1", [count])
    score, scores, anomalous = (
        np.frombuffer(column, dtype).reshape(shape).copy()
        for column, (dtype, shape) in zip(columns, layouts, strict=True)
    )
    require(((anomalous >= UNJUDGED) & (anomalous <= 1)).all(), "an unknown verdict")
    require(all(row < count for row in reasons), "reasons for a flow that it lacks")
    return Results(flows, score, scores, anomalous, reasons)


def rows_from(part: memoryview, results: Results) -> NDArray[np.intp]:
    rows = np.frombuffer(part, "<u4").astype(np.intp)
    require((np.diff(rows, append=len(results)) > 0).all(), "packets for a flow that it lacks")
    return rows


def _records_to_bytes(records: pl.DataFrame) -> bytes:
    if records.is_empty():
        return b""
    records.write_ipc_stream(stream := io.BytesIO(), compression="lz4")
    return stream.getvalue()


def _records_from_bytes(part: memoryview) -> pl.DataFrame:
    import polars as pl  # here, since a worker never needs it

    from oddflow.records import SCHEMA, complete

    return complete(pl.read_ipc_stream(bytes(part))) if part else pl.DataFrame(schema=SCHEMA)


def require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def draws(flows: NDArray[np.void]) -> NDArray[np.float64]:
    """A uniform number from 0 to 1 for each flow and window, the same in every process.

    The flows with the lowest draws are therefore a fair sample.
    """
    mixed = flows["flow_id"] ^ flows["window"].astype(np.uint64) << np.uint64(48)
    for odd in (0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93):
        mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(odd)
    drawn: NDArray[np.float64] = (mixed >> np.uint64(11)) / 2.0**53
    return drawn


def rows_with_packets(results: Results, share: float) -> NDArray[np.intp]:
    """Every anomalous flow, the highest scores, and a fair sample of the rest."""
    drawn, later = draws(results.flows), results.flows["window"] > 0
    cutoffs = np.ones(len(results))
    for kind in (later, ~later):  # apart, or the few windows would be lost among the heads
        if kind.sum() > ALWAYS_WITH_PACKETS:
            lowest_left_out = np.partition(drawn[kind], ALWAYS_WITH_PACKETS)[ALWAYS_WITH_PACKETS]
            cutoffs[kind] = max(share, lowest_left_out)
    cutoffs[np.argsort(-results.score)[:HIGHEST_WITH_PACKETS]] = 1
    return np.flatnonzero((drawn < cutoffs) | (results.anomalous == 1))
