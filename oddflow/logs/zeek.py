"""Zeek's conn log -> flow records, and its dns, ssl, quic, http and dhcp logs -> their details."""

import numpy as np
import polars as pl

from oddflow.logs import columns as c
from oddflow.logs.columns import Field, Kind
from oddflow.traffic.protocols import ICMP, ICMP_COUNTERPART, ICMPV6, TCP, WITH_PORTS

# Where Suricata has another word for one of Zeek's services.
_APP_PROTOS = {
    "ssl": "tls",
    "krb": "krb5",
    "krb_tcp": "krb5",
    "dce_rpc": "dcerpc",
    "dnp3_tcp": "dnp3",
    "dnp3_udp": "dnp3",
    "ldap_tcp": "ldap",
    "ldap_udp": "ldap",
    "postgresql": "pgsql",
    "rdpeudp": "rdp",
}
# Zeek lists every analyser that took part. These ride on another protocol, or carry it.
_SECONDARY = ("ssl", "dtls", "dce_rpc", "krb", "krb_tcp", "gssapi", "ntlm", "websocket")
_NETBIOS_PORT = 137
_LIKE_DNS = {_NETBIOS_PORT: None, 5353: "mdns", 5355: "llmnr"}  # Zeek calls these "dns" too
_RESET = ["REJ", "RSTO", "RSTR", "RSTOS0", "RSTRH"]
_UNANSWERED = ["S0", "REJ", "RSTOS0", "SH"]
_NO_OPENING = ["OTH", "RSTRH", "SHR"]
_STATES = {*_RESET, *_UNANSWERED, *_NO_OPENING, "SF", "S1", "S2", "S3"}
_MAX_UID_BYTES = 128  # Zeek's have 19 at most


def _app_proto(services: str) -> str | None:
    """A leading minus marks an analyser that gave up."""
    listed = map(str.strip, services.lower().split(","))
    names = [name for name in listed if name and not name.startswith("-")]
    rank = {name: place for place, name in enumerate(_SECONDARY)}
    name = min(names, key=lambda name: (rank.get(name, -1), name), default=None)
    return name and _APP_PROTOS.get(name, name)[: c.MAX_NAME]


def _state(text: pl.Expr) -> pl.Expr:
    def known(name: str) -> str | None:
        return state if (state := name.strip().upper()) in _STATES else None

    return c.by_value(text, known, pl.String)


def _flow_ids(uids: pl.Series) -> pl.Series:
    """A hash of the uid that is the same in every run. Polars' own changes between versions."""
    longest = min(uids.str.len_bytes().to_numpy().max(initial=0), _MAX_UID_BYTES)
    padded = (uids + "\0" * (longest + 8)).cast(pl.Binary)
    digest = np.zeros(len(uids), np.uint64)
    for at in range(0, longest, 8):
        word = padded.bin.slice(at, 8).bin.reinterpret(dtype=pl.UInt64).to_numpy()
        for _ in range(2):  # which leaves 0 as it is, so the longest uid has no say
            word = word * (0x9E3779B97F4A7C15 + 2 * at)
            word ^= word >> 32
        digest += word
    return pl.Series(digest >> 11)


def _flow_id(uid: pl.Expr) -> pl.Expr:
    return uid.map_batches(_flow_ids, pl.UInt64)


def _conn(rows: pl.DataFrame) -> pl.DataFrame:
    col = pl.col
    if rows["uid"].has_nulls():
        parts = "ts", "id.orig_p", "id.resp_p", "proto", "id.orig_h", "id.resp_h"
        stand_in = pl.concat_str(parts, separator=" ")
        rows = rows.with_columns(col("uid").fill_null(stand_in))
    is_ipv6 = col("id.orig_h").str.contains(":", literal=True)
    rows = rows.with_columns(
        proto=pl.when(col("ip_proto") < 256)
        .then("ip_proto")
        .when((col("proto") == ICMP) & is_ipv6)
        .then(ICMPV6)
        .otherwise("proto"),
        end=col("ts") + col("duration").fill_null(0),
        app_proto=c.by_value(col("service"), _app_proto, pl.String),
    )
    proto, state, history = col("proto"), col("conn_state"), col("history")
    is_icmp = proto.is_in([ICMP, ICMPV6])
    has_ports = proto.is_in(WITH_PORTS)
    # For a request or a reply, Zeek gives the type of its counterpart in place of the code.
    counterparts = pl.lit(pl.Series(ICMP_COUNTERPART.ravel()))
    counterpart = counterparts.gather((proto == ICMPV6) * 256 + col("id.orig_p") % 256)
    like_dns = col("id.resp_p").replace_strict(_LIKE_DNS, default="dns", return_dtype=pl.String)
    return rows.select(
        time_ns="end",
        flow_id=_flow_id(col("uid")),
        state=pl.when(state.is_in(_RESET))
        .then(pl.lit("reset"))
        .when((state == "SF") & (proto == TCP))
        .then(pl.lit("closed"))
        .otherwise(pl.lit("timeout")),
        start_ns="ts",
        end_ns="end",
        proto=proto,
        src_ip="id.orig_h",
        src_port=pl.when(has_ports | is_icmp).then("id.orig_p").otherwise(0),
        dest_ip="id.resp_h",
        dest_port=pl.when(has_ports | (is_icmp & (counterpart < 0))).then("id.resp_p").otherwise(0),
        # In `history`, small letters are the responder's, and "r" is its reset.
        answered=pl.coalesce(
            history.str.contains("[a-qs-z]"),
            pl.when(state.is_in(_UNANSWERED)).then(False),
            col("resp_pkts") > 0,
            state != "OTH",
            col("resp_bytes") > 0,
            False,
        ),
        midstream=(proto == TCP)
        & pl.coalesce(~history.str.contains("[SsHh]"), state.is_in(_NO_OPENING), False),
        pkts_toserver=col("orig_pkts").fill_null(0),
        pkts_toclient=col("resp_pkts").fill_null(0),
        bytes_toserver=pl.coalesce("orig_ip_bytes", "orig_bytes", 0),
        bytes_toclient=pl.coalesce("resp_ip_bytes", "resp_bytes", 0),
        vlan="vlan",
        inner_vlan="inner_vlan",
        app_proto=pl.when(col("app_proto") == "dns").then(like_dns).otherwise("app_proto"),
    )


def _details(rows: pl.DataFrame, **columns: pl.Expr | str) -> pl.DataFrame:
    return rows.select(time_ns="ts", flow_id=_flow_id(pl.col("uid")), **columns)


def _dns(rows: pl.DataFrame) -> pl.DataFrame:
    named = pl.col("rcode_name").replace_strict(c.RCODES, default=None, return_dtype=pl.Int64)
    return _details(
        rows.filter(pl.col("id.resp_p").ne_missing(_NETBIOS_PORT)),
        name=c.domain(pl.col("query")),
        dns_rcode=pl.coalesce("rcode", named),
        client="id.orig_h",
        answers="answers",
    )


def _tls(rows: pl.DataFrame) -> pl.DataFrame:
    return _details(rows, name=c.domain(pl.col("server_name")), ja4="ja4")


def _http(rows: pl.DataFrame) -> pl.DataFrame:
    return _details(rows, name=c.http_host(pl.col("host")))


def _dhcp(rows: pl.DataFrame) -> pl.DataFrame:
    ip = c.first_address("assigned_addr", "client_addr")
    each = rows.explode("uids").rename({"uids": "uid"}).drop_nulls("uid")
    return _details(each, **c.lease(ip, pl.col("mac"), pl.col("host_name")))


_DETAIL = {"ts": c.TIME, "uid": Field(required=True)}
_PORT = c.PORT._replace(required=True)

# By the name of the log. Zeek's JSON does not name it, so a field that only it has stands for it.
KINDS = {
    "conn": Kind(
        r'"(?:conn_state|orig_pkts|orig_ip_bytes|orig_bytes)"\s*:|"_path"\s*:\s*"conn"',
        {
            "ts": c.TIME,
            "uid": c.TEXT,
            "id.orig_h": c.ENDPOINT,
            "id.orig_p": _PORT,
            "id.resp_h": c.ENDPOINT,
            "id.resp_p": _PORT,
            "proto": c.PROTOCOL,
            "ip_proto": c.PORT,  # 65535 if it is unknown
            "duration": Field(c.seconds_ns, pl.Float64),
            "conn_state": Field(_state),
            **dict.fromkeys(["service", "history"], c.TEXT),
            **dict.fromkeys(["orig_pkts", "orig_ip_bytes", "orig_bytes"], c.COUNT),
            **dict.fromkeys(["resp_pkts", "resp_ip_bytes", "resp_bytes"], c.COUNT),
            **dict.fromkeys(["vlan", "inner_vlan"], c.PORT),
        },
        _conn,
        gives_flows=True,
    ),
    "dns": Kind(
        r'"query"\s*:',
        {
            **_DETAIL,
            "id.orig_h": c.ADDRESS,
            "id.resp_p": c.PORT,
            "query": c.TEXT,
            "rcode": c.BYTE,
            "rcode_name": c.TEXT,
            "answers": c.TEXTS,
        },
        _dns,
    ),
    "ssl": Kind(
        r'"(?:server_name|ja4)"\s*:', {**_DETAIL, "server_name": c.TEXT, "ja4": c.TEXT}, _tls
    ),
    "http": Kind(r'"(?:uri|trans_depth|method)"\s*:', {**_DETAIL, "host": c.TEXT}, _http),
    "dhcp": Kind(
        r'"(?:assigned_addr|msg_types)"\s*:',
        {
            "ts": c.TIME,
            "uids": c.TEXTS,
            "mac": c.TEXT,
            "host_name": c.TEXT,
            **dict.fromkeys(["assigned_addr", "client_addr"], c.ADDRESS),
        },
        _dhcp,
    ),
}
KINDS["quic"] = KINDS["ssl"]
