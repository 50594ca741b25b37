"""Flow records as the JSON of `oddflow flows --json`, whether they come from captures or logs."""

from __future__ import annotations

from io import BytesIO
from typing import Any

import numpy as np
import orjson
import polars as pl

from oddflow.subnets import key_bytes
from oddflow.traffic.community_id import TUPLE, community_ids
from oddflow.traffic.protocols import ICMP, ICMPV6, WITH_PORTS
from oddflow.traffic.records import PROTOCOL_NAMES

_PROTOCOLS = pl.Series(PROTOCOL_NAMES.tolist())
_COUNTS = "pkts_toserver", "pkts_toclient", "bytes_toserver", "bytes_toclient"


def flow_lines(records: pl.DataFrame) -> bytes:
    """A line for each record. Ports, `vlan`, `tunnel_id` and `midstream` may be absent."""
    proto, start, vlan = pl.col("proto"), pl.col("start_ns"), pl.col("vlan")
    has_ports, is_icmp = proto.is_in(WITH_PORTS), proto.is_in((ICMP, ICMPV6))
    seconds = pl.from_epoch(start, "ns").dt.to_string("iso:strict").str.head(26)
    always = pl.struct(
        "flow_id",
        pl.lit(_community_ids(records)).alias("community_id"),
        pl.lit(0).alias("window"),
        "app_proto",
        "name",
        "ja4",
        (((pl.col("end_ns") - start + 500) // 1000) / 1e6).round(6).alias("duration"),
        *_COUNTS,
        "state",
    )
    tags = pl.concat_str(vlan, "inner_vlan", separator=",", ignore_nulls=True)
    line = pl.concat_str(
        pl.format(
            '{{"timestamp":"{}+0000","proto":"{}"', seconds, pl.lit(_PROTOCOLS).gather(proto)
        ),
        pl.format(',"src_ip":"{}"', "src_ip"),
        pl.when(has_ports).then(pl.format(',"src_port":{}', "src_port")),
        pl.format(',"dest_ip":"{}"', "dest_ip"),
        pl.when(has_ports).then(pl.format(',"dest_port":{}', "dest_port")),
        pl.when(is_icmp).then(pl.format(',"icmp_type":{},"icmp_code":{}', "src_port", "dest_port")),
        pl.when(vlan.is_not_null()).then(pl.format(',"vlan":[{}]', tags)),
        pl.format(',"tunnel_id":{}', "tunnel_id"),
        pl.when("midstream").then(pl.lit(',"midstream":true')),
        pl.lit(","),
        always.struct.json_encode().str.slice(1),
        ignore_nulls=True,
    )
    lines = BytesIO()
    records.select(line).write_csv(lines, include_header=False, quote_style="never")
    return lines.getvalue()


def flow_dicts(records: pl.DataFrame) -> list[dict[str, Any]]:
    """The same, as a dictionary for each record."""
    return [orjson.loads(line) for line in flow_lines(records).splitlines()]


def _community_ids(records: pl.DataFrame) -> pl.Series:
    tuples = np.zeros(len(records), TUPLE)
    for name in "src_ip", "dest_ip":
        texts = records[name].unique()
        rows = records[name].cast(pl.Enum(texts)).to_physical().to_numpy()
        keys = key_bytes(texts)[rows]
        tuples["ip_version"], tuples[name] = keys[:, 0], keys[:, 1:]
    for name in "src_port", "dest_port", "proto":
        tuples[name] = records[name].fill_null(0).to_numpy()
    return pl.Series(community_ids(tuples), dtype=pl.String)
