"""The flow table's totals and the namer's columns, as a frame of flow records."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from oddflow.records import SCHEMA, STATES
from oddflow.traffic.jit import Bytes, Records
from oddflow.traffic.records import address_texts

_EMPTY = SCHEMA.to_frame()
_STATES = pl.Series(STATES, dtype=SCHEMA["state"])
_OCTETS = pl.Series([str(octet) for octet in range(256)])
_DOTTED = _OCTETS + "."


def _addresses(addresses: Bytes, versions: Bytes) -> pl.Series:
    first, second, third, last = np.ascontiguousarray(addresses[:, :4].T, np.uint32)
    texts: pl.Series = _DOTTED[first] + _DOTTED[second] + _DOTTED[third] + _OCTETS[last]
    if len(long := np.flatnonzero(versions == 6)):
        texts.scatter(long, address_texts(addresses[long], versions[long]))
    return texts


def _unless_zero(numbers: Records) -> pl.Series:
    return pl.Series(numbers).scatter(np.flatnonzero(numbers == 0), None)


def to_frame(totals: Records, names: Mapping[str, pl.Series]) -> pl.DataFrame:
    if not len(totals):
        return _EMPTY.clone()
    columns = {
        "flow_id": pl.Series(totals["flow_id"].astype(np.uint64)),
        "state": _STATES[totals["state"].astype(np.uint32)],
        "src_ip": _addresses(totals["src_ip"], totals["ip_version"]),
        "dest_ip": _addresses(totals["dest_ip"], totals["ip_version"]),
        "vlan": _unless_zero(totals["vlan"][:, 0].copy()),
        "inner_vlan": _unless_zero(totals["vlan"][:, 1].copy()),
        "tunnel_id": _unless_zero(totals["tunnel_id"].copy()),
        "burst_jitter": pl.Series(totals["burst_jitter"].copy(), nan_to_null=True),
        **names,
    }
    for name in SCHEMA.keys() - columns.keys():
        known = name in (totals.dtype.names or ())
        columns[name] = pl.Series(totals[name].copy()) if known else _EMPTY[name].clear(len(totals))
    return pl.DataFrame({name: columns[name] for name in SCHEMA})
