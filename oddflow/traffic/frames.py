"""The flow table's totals, and the flows of heads, as frames of flow records."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from oddflow.records import SCHEMA, STATES
from oddflow.traffic.jit import Bytes, Records
from oddflow.traffic.names.protocols import APP_PROTOS
from oddflow.traffic.records import address_texts

_EMPTY = SCHEMA.to_frame()
_STATES = pl.Series(STATES, dtype=SCHEMA["state"])
_APP_PROTOS = pl.Series(APP_PROTOS, dtype=pl.String)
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


def _texts(padded: Records) -> pl.Series:
    """Null where a text is empty."""
    rows = np.flatnonzero(padded.astype("S1"))
    texts = pl.Series(padded[rows].tolist(), dtype=pl.Binary).cast(pl.String)
    return texts.clear(len(padded)).scatter(rows, texts)


def from_totals(totals: Records, names: Mapping[str, pl.Series]) -> pl.DataFrame:
    if not len(totals):
        return _EMPTY.clone()
    return _frame(
        totals,
        state=_STATES[totals["state"].astype(np.uint32)],
        burst_jitter=pl.Series(totals["burst_jitter"].copy(), nan_to_null=True),
        **names,
    )


def from_flows(flows: Records) -> pl.DataFrame:
    """FLOWs have no counts, and each ends at its start."""
    start_ns = pl.Series(flows["start_ns"].copy())
    return _frame(
        flows,
        time_ns=start_ns,
        end_ns=start_ns,
        app_proto=_APP_PROTOS[flows["app_proto"].astype(np.uint32)],
        name=_texts(flows["name"]),
        ja4=_texts(flows["ja4"]),
    )


def _frame(rows: Records, **columns: pl.Series) -> pl.DataFrame:
    """The other columns come from the fields of their names, or are null."""
    columns |= {
        "src_ip": _addresses(rows["src_ip"], rows["ip_version"]),
        "dest_ip": _addresses(rows["dest_ip"], rows["ip_version"]),
        "vlan": _unless_zero(rows["vlan"][:, 0].copy()),
        "inner_vlan": _unless_zero(rows["vlan"][:, 1].copy()),
        "tunnel_id": _unless_zero(rows["tunnel_id"].copy()),
    }
    for name in SCHEMA.keys() - columns.keys():
        if name in (rows.dtype.names or ()):
            columns[name] = pl.Series(rows[name].copy()).cast(SCHEMA[name])
        else:
            columns[name] = _EMPTY[name].clear(len(rows))
    return pl.DataFrame({name: columns[name] for name in SCHEMA})
