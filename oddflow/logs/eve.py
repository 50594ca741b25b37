"""Suricata's flow events -> records, and its dns, tls, quic, http and dhcp events -> details."""

from collections.abc import Callable

import polars as pl

from oddflow.logs import columns as c
from oddflow.logs.columns import Field, Kind
from oddflow.traffic.protocols import ACK, FIN, ICMP, ICMPV6, RST, SYN, TCP

_ENDS = {"shutdown": "end_of_input", "forced": "evicted"}
_DNS_PORT = 53


def _flow_id(number: pl.Expr) -> pl.Expr:
    """Suricata's own, which has at most 53 bits in all versions but a few."""
    return number.cast(pl.UInt64, strict=False) % (1 << 53)


def _flags(text: pl.Expr) -> pl.Expr:
    return text.str.to_integer(base=16, strict=False)


def _flow(rows: pl.DataFrame) -> pl.DataFrame:
    col = pl.col
    flags, replies = col("tcp.tcp_flags"), col("tcp.tcp_flags_tc")
    is_icmp = col("proto").is_in([ICMP, ICMPV6])
    end = pl.max_horizontal("flow.start", "flow.end")
    only_resets = ((replies & RST) != 0) & ((replies & ~(RST | ACK)) == 0)
    return rows.select(
        time_ns=end,
        flow_id="flow_id",
        state=pl.when((flags & RST) != 0)
        .then(pl.lit("reset"))
        .when((col("tcp.tcp_flags_ts") & replies & FIN) != 0)
        .then(pl.lit("closed"))
        .otherwise(col("flow.reason").replace_strict(_ENDS, default="timeout")),
        start_ns="flow.start",
        end_ns=end,
        proto="proto",
        src_ip="src_ip",
        src_port=pl.coalesce(pl.when(is_icmp).then("icmp_type"), "src_port", 0),
        dest_ip="dest_ip",
        dest_port=pl.coalesce(pl.when(is_icmp).then("icmp_code"), "dest_port", 0),
        answered=((col("flow.pkts_toclient") > 0) & ~only_resets.fill_null(False)).fill_null(False),
        midstream=((col("proto") == TCP) & ((flags & SYN) == 0)).fill_null(False),
        **{name: col(f"flow.{name}").fill_null(0) for name in _TOTALS},
        vlan=c.whole(0xFFFF)(col("vlan").list.get(0, null_on_oob=True)),
        inner_vlan=c.whole(0xFFFF)(col("vlan").list.get(1, null_on_oob=True)),
        app_proto=pl.when(~col("app_proto").is_in(["failed", "unknown"])).then("app_proto"),
    )


def _details(rows: pl.DataFrame, **columns: pl.Expr) -> pl.DataFrame:
    return rows.select(time_ns="timestamp", flow_id="flow_id", **columns)


def _dns(rows: pl.DataFrame) -> pl.DataFrame:
    """Version 1 of this event has a line for each answer, and version 3 a list of questions."""
    col = pl.col
    question = col("dns.queries").list.first().struct.field("rrname")
    is_reply = col("dns.type").is_in(["answer", "response"])
    grouped = (col(f"dns.grouped.{kind}").fill_null([]) for kind in ("A", "AAAA"))
    return _details(
        rows,
        name=c.domain(pl.coalesce(question, "dns.rrname")),
        dns_rcode=pl.when(is_reply).then(col("dns.rcode").replace_strict(c.RCODES, default=None)),
        client=pl.when(col("src_port") == _DNS_PORT).then("dest_ip").otherwise("src_ip"),
        answers=pl.coalesce(
            col("dns.answers").list.eval(pl.element().struct.field("rdata")),
            pl.concat_list(*grouped, "dns.rdata"),
        ),
    )


def _hello(event: str) -> Kind:
    def convert(rows: pl.DataFrame) -> pl.DataFrame:
        return _details(rows, name=c.domain(pl.col(f"{event}.sni")), ja4=pl.col(f"{event}.ja4"))

    return _detail(event, {f"{event}.sni": c.TEXT, f"{event}.ja4": c.TEXT}, convert)


def _http(rows: pl.DataFrame) -> pl.DataFrame:
    return _details(rows, name=c.http_host(pl.col("http.hostname")))


def _dhcp(rows: pl.DataFrame) -> pl.DataFrame:
    ip = c.first_address("dhcp.assigned_ip", "dhcp.client_ip")
    return _details(rows, **c.lease(ip, pl.col("dhcp.client_mac"), pl.col("dhcp.hostname")))


def _marker(event: str) -> str:
    return rf'"event_type"\s*:\s*"{event}"'


def _detail(
    event: str, fields: dict[str, Field], convert: Callable[[pl.DataFrame], pl.DataFrame]
) -> Kind:
    return Kind(_marker(event), {"timestamp": c.TIME, "flow_id": _FLOW_ID, **fields}, convert)


_FLOW_ID = Field(_flow_id, pl.UInt64, required=True)
_TOTALS = "pkts_toserver", "pkts_toclient", "bytes_toserver", "bytes_toclient"

KINDS = (
    Kind(
        _marker("flow"),
        {
            "flow_id": _FLOW_ID,
            "flow.start": c.TIME,
            "flow.end": Field(c.time_ns),
            "proto": c.PROTOCOL,
            **dict.fromkeys(["src_ip", "dest_ip"], c.ENDPOINT),
            **dict.fromkeys(["src_port", "dest_port"], c.PORT),
            **dict.fromkeys(["icmp_type", "icmp_code"], c.BYTE),
            **dict.fromkeys(["app_proto", "flow.reason"], c.TEXT),
            **{f"flow.{name}": c.COUNT for name in _TOTALS},
            **{f"tcp.tcp_flags{side}": Field(_flags) for side in ("", "_ts", "_tc")},
            "vlan": c.TEXTS,
        },
        _flow,
        gives_flows=True,
    ),
    _detail(
        "dns",
        {
            **dict.fromkeys(["src_ip", "dest_ip"], c.ADDRESS),
            "src_port": c.PORT,
            **dict.fromkeys(["dns.type", "dns.rrname", "dns.rcode", "dns.rdata"], c.TEXT),
            **dict.fromkeys(["dns.grouped.A", "dns.grouped.AAAA"], c.TEXTS),
            "dns.queries": Field(dtype=pl.List(pl.Struct({"rrname": pl.String}))),
            "dns.answers": Field(dtype=pl.List(pl.Struct({"rdata": pl.String}))),
        },
        _dns,
    ),
    _hello("tls"),
    _hello("quic"),
    _detail("http", {"http.hostname": c.TEXT}, _http),
    _detail(
        "dhcp",
        {
            **dict.fromkeys(["dhcp.assigned_ip", "dhcp.client_ip"], c.ADDRESS),
            **dict.fromkeys(["dhcp.client_mac", "dhcp.hostname"], c.TEXT),
        },
        _dhcp,
    ),
)
