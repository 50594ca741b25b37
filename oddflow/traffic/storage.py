"""The one form in which heads are stored and sent: an array for each field, found by its name.

A field that an earlier release did not have reads as zero. The kernels check no bounds, so reading
raises ValueError for anything that would mislead them.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors import numpy as safetensors

from oddflow.traffic.heads import FLOW, HEAD_PACKETS, PACKET, Heads
from oddflow.traffic.names.namer import with_labels
from oddflow.traffic.names.protocols import APP_PROTOS

Arrays: TypeAlias = dict[str, NDArray[Any]]
Flows: TypeAlias = NDArray[np.void]

# Queued batches of version 1 hold flows as they lay in memory. PACKET has not changed.
FLOW_V1 = np.dtype(
    [
        *[("flow_id", "<u8"), ("start_ns", "<i8"), ("src_ip", "u1", 16), ("dest_ip", "u1", 16)],
        *[(name, "<u2") for name in ("src_port", "dest_port", "window")],
        *[(name, "u1") for name in ("ip_version", "proto", "packets", "stage")],
        *[("vlan", "<u2", 2), ("answered", "u1"), ("tunnel_id", "<u4")],
    ],
    align=True,
)


def upgrade_flows(old: Flows) -> Flows:
    """FLOW_V1 as FLOW. A flow may have had two heads, and the caller chooses by `stage`."""
    return flows_from_arrays(_columns("flows", old))


def flows_to_arrays(flows: Flows) -> Arrays:
    return _columns("flows", flows)


def flows_from_arrays(arrays: Mapping[str, NDArray[Any]]) -> Flows:
    _require("flows/flow_id" in arrays, "no flows")
    flows = _records("flows", arrays, np.zeros(arrays["flows/flow_id"].size, FLOW))
    version, count = flows["ip_version"], flows["packets"]
    _require(((version == 4) | (version == 6)).all(), "an unknown IP version")
    _require(((count >= 1) & (count <= HEAD_PACKETS)).all(), "a flow with a wrong packet count")
    flows["app_proto"][flows["app_proto"] >= len(APP_PROTOS)] = 0  # a later release knows it
    return flows


def heads_to_arrays(heads: Heads) -> Arrays:
    data = np.ascontiguousarray(heads.data)
    return _columns("flows", heads.flows) | _columns("packets", heads.packets) | {"data": data}


def heads_from_arrays(arrays: Mapping[str, NDArray[Any]]) -> Heads:
    flows = flows_from_arrays(arrays)
    packets = _records("packets", arrays, np.zeros((len(flows), HEAD_PACKETS), PACKET))
    _require("data" in arrays, "no packets")
    heads = Heads(flows, packets, arrays["data"].astype(np.uint8).ravel())
    check_packets(heads)
    return heads if "flows/app_proto" in arrays else with_labels(heads)


def check_packets(heads: Heads) -> None:
    packets = heads.packets
    unused = np.arange(HEAD_PACKETS) >= heads.flows["packets"][:, None]
    _require(not (unused & (packets["stored"] > 0)).any(), "bytes in an unused packet slot")
    _require(heads.offsets[-1] == len(heads.data), "packet lengths that do not match its bytes")
    _require((packets["transport_at"] <= packets["payload_at"]).all(), "offsets out of order")
    _require((packets["from_server"] <= 1).all(), "an unknown direction")


def flows_to_bytes(flows: Flows) -> bytes:
    return bytes(safetensors.save(flows_to_arrays(flows)))


def flows_from_bytes(packed: bytes | memoryview) -> Flows:
    return flows_from_arrays(_load(packed))


def heads_to_bytes(heads: Heads) -> bytes:
    return bytes(safetensors.save(heads_to_arrays(heads)))


def heads_from_bytes(packed: bytes | memoryview) -> Heads:
    return heads_from_arrays(_load(packed))


def _load(packed: bytes | memoryview) -> Arrays:
    try:
        return dict(safetensors.load(bytes(packed)))
    except (SafetensorError, KeyError):  # the second is for a type that NumPy lacks
        raise ValueError("damaged arrays") from None


def _columns(group: str, records: NDArray[np.void]) -> Arrays:
    """Text becomes rows of bytes, as wide as the longest."""
    columns: Arrays = {}
    for name in records.dtype.names or ():
        column = records[name]
        if column.dtype.kind == "S":
            width = np.strings.str_len(column).max(initial=1)
            column = column.astype(f"S{width}").view(np.uint8).reshape(len(column), width)
        columns[f"{group}/{name}"] = np.ascontiguousarray(column)
    return columns


def _records(
    group: str, arrays: Mapping[str, NDArray[Any]], records: NDArray[np.void]
) -> NDArray[np.void]:
    for name in records.dtype.names or ():
        field, column = records[name], arrays.get(f"{group}/{name}")
        if column is None:
            continue
        if field.dtype.kind == "S" and column.dtype == np.uint8 and column.ndim == 2:
            _require(column.max(initial=0) < 0x80, "a name that is not ASCII")
            column = np.ascontiguousarray(column).view(f"S{column.shape[1]}").ravel()
        fits = column.shape == field.shape and np.can_cast(column.dtype, field.dtype)
        _require(fits, f"a {name} of the wrong size or type")
        field[...] = column
    return records


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(fault)
