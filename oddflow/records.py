"""Flow records: who talked to whom, under what name, for how long, and how much each side sent.

Captures and logs both give these, in batches. A batch is a Polars frame with `SCHEMA`.
"""

from __future__ import annotations

import polars as pl

# A flow's state at the time of a record. Its last record has any state but "open".
STATES = ("open", "closed", "reset", "timeout", "evicted", "end_of_input")

SCHEMA = pl.Schema(
    {
        "time_ns": pl.Int64(),  # the packet time at which the record was made
        "flow_id": pl.UInt64(),
        "part": pl.UInt32(),  # 0 for a flow's first record, then one more for each
        "state": pl.Enum(STATES),
        "start_ns": pl.Int64(),
        "end_ns": pl.Int64(),  # of its latest packet
        "proto": pl.UInt8(),
        "src_ip": pl.String(),  # the side that opened the flow
        "src_port": pl.UInt16(),  # ICMP: the type
        "dest_ip": pl.String(),
        "dest_port": pl.UInt16(),  # ICMP: the code
        "answered": pl.Boolean(),  # the server has sent more than a reset, or accepted the SYN
        "midstream": pl.Boolean(),  # its opening was not seen, so its ends may be swapped
        # For the whole flow so far. Bytes count from the IP header.
        "pkts_toserver": pl.Int64(),
        "pkts_toclient": pl.Int64(),
        "bytes_toserver": pl.Int64(),
        "bytes_toclient": pl.Int64(),
        # The rest is null where it is unknown.
        "vlan": pl.UInt16(),  # the outermost tag
        "inner_vlan": pl.UInt16(),
        "tunnel_id": pl.UInt32(),
        "bursts": pl.UInt32(),  # times that the client sent after a pause; keep-alives do not count
        "burst_jitter": pl.Float32(),  # the mean change from one pause to the next, over their mean
        "app_proto": pl.String(),  # in Suricata's words
        "name": pl.String(),  # in lower case, with no dot at its end
        "ja4": pl.String(),
        "dns_rcode": pl.UInt8(),
        "lease_ip": pl.String(),  # the address that a DHCP client holds or is given,
        "lease_mac": pl.String(),  # its hardware address,
        "lease_name": pl.String(),  # and the name that it calls itself
    }
)


def complete(records: pl.DataFrame) -> pl.DataFrame:
    """The columns of `SCHEMA`, in its order and types. Those that `records` lacks are null."""
    return records.select(
        (pl.col(name) if name in records.columns else pl.repeat(None, pl.len()))
        .cast(dtype)
        .alias(name)
        for name, dtype in SCHEMA.items()
    )
