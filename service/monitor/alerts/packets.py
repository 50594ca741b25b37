"""One head as bytes for the history. Fields go by name, so a later layout can read them."""

from __future__ import annotations

from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from oddflow.traffic.heads import FLOW, HEAD_PACKETS, PACKET, Heads


def pack_head(head: Heads) -> bytes:
    fields = [_by_name(head.flows), _by_name(head.packets)]
    return orjson.dumps(fields, option=orjson.OPT_APPEND_NEWLINE) + head.data.tobytes()


def unpack_head(packed: bytes) -> Heads:
    """Raises ValueError if the bytes do not add up, because the kernels check no bounds."""
    text, data = packed.split(b"\n", 1)
    arrays = np.zeros(1, FLOW), np.zeros((1, HEAD_PACKETS), PACKET)
    for array, fields in zip(arrays, orjson.loads(text), strict=True):
        for name in fields.keys() & set(array.dtype.names or ()):
            array[name] = fields[name]
    head = Heads(*arrays, np.frombuffer(data, np.uint8).copy())
    if head.offsets[-1] != len(data) or head.flows["packets"][0] > HEAD_PACKETS:
        raise ValueError("stored packets do not match their lengths")
    return head


def _by_name(array: NDArray[Any]) -> dict[str, Any]:
    return {name: array[name].tolist() for name in array.dtype.names or ()}
