"""Small logs, written as Zeek and Suricata write them, and read back."""

import json
from datetime import UTC, datetime

import polars as pl

from oddflow.chunks import Upload
from oddflow.logs.reader import LogReader
from oddflow.records import SCHEMA
from oddflow.traffic.options import TrafficOptions

START = 1_700_000_000
CLIENT, SERVER, RESOLVER = "10.0.0.5", "198.51.100.7", "10.0.0.1"


def line(uid="C1", at=0, client=CLIENT, server=SERVER, port=443, **fields):
    ends = {"id.orig_h": client, "id.orig_p": 40000, "id.resp_h": server, "id.resp_p": port}
    return {"ts": START + at, "uid": uid, **ends, **fields}


def conn(uid="C1", at=0, **fields):
    usual = {"proto": "tcp", "service": None, "duration": 1.5, "conn_state": "SF"}
    usual |= {"history": "ShADadFf", "orig_pkts": 6, "orig_ip_bytes": 700}
    usual |= {"resp_pkts": 5, "resp_ip_bytes": 4000}
    return line(uid, at, **usual | fields)


def _cell(value):
    if isinstance(value, list):
        return ",".join(value) or "(empty)"
    return "-" if value is None else f"{value:.6f}" if isinstance(value, float) else str(value)


def tsv(rows, path="conn"):
    names = list(dict.fromkeys(name for row in rows or [conn()] for name in row))
    header = ["#separator \\x09", "#set_separator\t,", "#empty_field\t(empty)", "#unset_field\t-"]
    header += [f"#path\t{path}", "\t".join(["#fields", *names])]
    lines = ["\t".join(_cell(row.get(name)) for name in names) for row in rows]
    return "\n".join([*header, *lines, "#close\t2023-11-14-23-00-00", ""]).encode()


def json_log(rows, path=""):
    present = ({name: value for name, value in row.items() if value is not None} for row in rows)
    return "".join(json.dumps(row, separators=",:") + "\n" for row in present).encode()


def iso(at, layout="%Y-%m-%dT%H:%M:%S.%f+0000"):
    return datetime.fromtimestamp(START + at, UTC).strftime(layout)


def event(kind, flow_id=1, at=0, body=None, **fields):
    ends = {"src_ip": CLIENT, "src_port": 40000, "dest_ip": SERVER, "dest_port": 443}
    top = {"timestamp": iso(at), "flow_id": flow_id, "event_type": kind, **ends, "proto": "TCP"}
    return {**top, kind: body or {}, **fields}


def flow(flow_id=1, at=0, flags=("1b", "1b"), replies=5, reason="timeout", **fields):
    body = {"pkts_toserver": 6, "pkts_toclient": replies, "bytes_toserver": 700}
    body |= {"bytes_toclient": 800 * replies, "start": iso(at), "end": iso(at + 1.5)}
    if flags:
        both = f"{int(flags[0], 16) | int(flags[1], 16):02x}"
        fields["tcp"] = {"tcp_flags": both, "tcp_flags_ts": flags[0], "tcp_flags_tc": flags[1]}
    return event("flow", flow_id, at + 60, body | {"reason": reason}, **fields)


def uploads(*files):
    return [Upload(f"log{at}", lambda data=data: [data]) for at, data in enumerate(files)]


def read_with_notes(*files):
    reader = LogReader(uploads(*files), TrafficOptions())
    return pl.concat([SCHEMA.to_frame(), *reader.read()]), reader.notes


def read(*files):
    records, notes = read_with_notes(*files)
    assert notes == []
    return records
