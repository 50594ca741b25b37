"""Logs as people really have them: in other spellings, damaged, large and out of order."""

import bz2
import gzip
import json
import lzma
import random
from contextlib import suppress

import pytest
import zstandard

from oddflow.errors import CaptureError
from oddflow.flow_json import flow_dicts
from oddflow.inputs import InputReader
from oddflow.logs import naming, reader, sorting
from oddflow.traffic.options import TrafficOptions
from tests.logs.writing import (
    SERVER,
    conn,
    event,
    flow,
    iso,
    json_log,
    line,
    read,
    read_with_notes,
    tsv,
    uploads,
)
from tests.packets import connection, ethernet, pcap

ROWS = [conn("C1", 0.25, service="ssl,smtp"), conn("C2", 1, duration=None), conn("C3", 2)]
CLEAN = tsv(ROWS)
BARE = CLEAN[CLEAN.index(b"ts\t") : CLEAN.index(b"#close")]


def timed(spell):
    return [row | {"ts": spell(row["ts"] - ROWS[1]["ts"] + 1)} for row in ROWS]


def nested(row):
    ends = {name[3:]: value for name, value in row.items() if name.startswith("id.")}
    return {"id": ends, **{name: row[name] for name in row if not name.startswith("id.")}}


SAME = {
    "gzip": gzip.compress(CLEAN),
    "zstd": zstandard.compress(CLEAN),
    "bzip2": bz2.compress(CLEAN),
    "xz": lzma.compress(CLEAN),
    "windows": CLEAN.replace(b"\n", b"\r\n\r\n").decode().encode("utf-8-sig"),
    "powershell": json_log(ROWS).decode().encode("utf-16"),
    "old mac": BARE.replace(b"\n", b"\r"),
    "typed names": BARE.replace(b"id.orig_h", b"ID.Orig_H "),
    "typed values": CLEAN.replace(b"\tSF", b"\t sf").replace(b"tcp", b"TCP "),
    "padded rows": CLEAN.replace(b"4000\n", b"4000\t\n"),
    "commas after lines": json_log(ROWS).replace(b"}\n", b"},\n"),
    "no last newline": BARE.rstrip(),
    "spreadsheet": BARE.replace(b"ssl,smtp", b'"ssl,smtp"').replace(b"\t", b","),
    "other columns": tsv([{"label": '"x', **dict(reversed(row.items()))} for row in ROWS]),
    "joined": tsv(ROWS[:1]) + json_log(ROWS[1:2]) + tsv([dict(reversed(ROWS[2].items()))]),
    "iso": json_log(timed(lambda at: iso(at, "%Y-%m-%dT%H:%M:%S.%fZ"))),
    "zone": tsv(timed(lambda at: iso(at + 7200, "%Y-%m-%d %H:%M:%S.%f+02:00"))),
    "no zone": tsv(timed(lambda at: iso(at, "%Y-%m-%dT%H:%M:%S.%f"))),
    "milliseconds": json_log([row | {"ts": int(row["ts"] * 1000)} for row in ROWS]),
    "underscores": json_log(ROWS).replace(b'"id.', b'"id_'),
    "nested": json_log(map(nested, ROWS)),
    "numbers as text": json_log([row | {"orig_pkts": "6"} for row in ROWS]),
}


@pytest.mark.parametrize("name", SAME)
def test_another_spelling_gives_the_same_records(name):
    assert read(SAME[name]).equals(read(CLEAN))


def test_only_the_time_and_the_ends_are_needed():
    needed = "ts", "id.orig_h", "id.orig_p", "id.resp_h", "id.resp_p", "proto"
    records = read(tsv([{name: row[name] for name in needed} for row in ROWS]))
    assert records["flow_id"].n_unique() == 3 and records["bytes_toserver"].sum() == 0
    with pytest.raises(CaptureError, match=r"log0: line 7: it has no id\.resp_h; no line gave"):
        read(CLEAN.replace(b"id.resp_h", b"server"))


@pytest.mark.parametrize(("value", "how"), [(ROWS, "'.[]'"), (ROWS[0], ".")])
def test_json_that_is_spread_over_lines_is_refused_with_the_cure(value, how):
    with pytest.raises(CaptureError) as refusal:
        list(InputReader(uploads(json.dumps(value, indent=2).encode()), TrafficOptions()))
    assert str(refusal.value).endswith(f"one record on each line: convert it with jq -c {how}")


def test_a_stray_quotation_mark_or_a_start_like_zlibs_costs_only_its_line():
    for old, new in (b",tcp,", b',"t"cp,'), (b"1700000000.25", b"x^"):
        records, notes = read_with_notes(SAME["spreadsheet"].replace(old, new, 1))
        assert (len(records), notes[0]) == (2, "1 bad line left out")


GOOD = tsv([conn("C9")]).splitlines()[-2]


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (GOOD[:40], "it has 5 fields, not 15"),
        (GOOD + GOOD, "it has 29 fields, not 15"),
        (b"\xff\xfe", "it has 1 fields, not 15"),
        (GOOD.replace(b"443", b"70000"), "id.resp_p cannot be '70000'"),
        (GOOD.replace(b"10.0.0.5", b"10.0.0.256"), "id.orig_h cannot be '10.0.0.256'"),
        (GOOD.replace(b"10.0.0.5", b"-"), "it has no id.orig_h"),
        (GOOD.replace(b"1700000000", b"nan"), "ts cannot be 'nan'"),
        (GOOD.replace(b"1700000000", b"01/02/2024"), "ts cannot be '01/02/2024'"),
        (GOOD.replace(b"1700000000", b"#N/A"), "ts cannot be '#N/A'"),
        (GOOD.replace(b"SF", b"fine"), "conn_state cannot be 'fine'"),
        (GOOD.replace(b"1.500000", b"inf"), "duration cannot be 'inf'"),
        (json_log([conn()])[:-9], "it is not valid JSON"),
        (json_log([conn()])[:30], "it is not a whole line of Zeek's or Suricata's"),
        (json_log([conn(orig_pkts=[1])]).strip(), "orig_pkts cannot be '[1]'"),
        (b'{"conn_state":' + b"[" * 10**5 + b"]" * 10**5 + b"}", "it is not valid JSON"),
        (json_log([flow(dest_ip="x")]).strip(), "dest_ip cannot be 'x'"),
    ],
    ids=range(16),
)
def test_a_bad_line_is_named_and_costs_only_itself(text, why):
    lines = [*tsv(ROWS[:2]).splitlines(), json_log(ROWS[2:])]
    lines.insert(7, text)
    records, notes = read_with_notes(b"\n".join(lines))
    assert notes == ["1 bad line left out", f"log0: line 8: {why}"]
    assert records.equals(read(CLEAN))


def test_a_damaged_file_costs_only_its_rest():
    cut, wrong = (
        gzip.compress(tsv(ROWS[:1]))[:-4],
        gzip.compress(tsv(ROWS[1:2])) + b"\x1f\x8b\x08\xff",
    )
    records, notes = read_with_notes(cut, wrong, tsv(ROWS[2:]))
    assert records.equals(read(CLEAN))
    assert "log0: it is cut off" in notes[0] and "log1: the compressed data is damaged" in notes[1]


def test_an_empty_conn_log_is_an_empty_result_and_other_logs_are_refused():
    assert read(tsv([])).is_empty()
    for other in tsv([line(query="a")], "dns"), json_log([event("alert")]):
        with pytest.raises(CaptureError, match="no flows; those are in Zeek's conn log"):
            read(other)


def test_logs_larger_than_memory_are_sorted_and_named_as_small_ones(monkeypatch):
    rng = random.Random(0)
    rows = [conn(f"C{n}", rng.uniform(0, 9000), duration=rng.expovariate(0.01)) for n in range(300)]
    names = [line(row["uid"], server_name=row["uid"]) | {"ts": row["ts"]} for row in rows[::2]]
    lookups = [line("x", 90 * n, port=53, query=f"q{n}", answers=[SERVER]) for n in range(100)]
    logs = tsv(rows[:150]), json_log(rows[150:]) + b"bad\n", tsv(names, "ssl"), tsv(lookups, "dns")
    whole = read_with_notes(*logs)
    assert whole[0]["time_ns"].is_sorted() and whole[0]["name"].null_count() == 0
    sizes = {"RUN_ROWS": 40, "PAGE_ROWS": 10, "BATCH_ROWS": 40}
    for name, size in sizes.items():
        monkeypatch.setattr(sorting, name, size)
    monkeypatch.setattr("oddflow.logs.lines.BLOCK_CHARS", 4000)
    monkeypatch.setattr(naming, "MAX_DETAILS", 100)
    monkeypatch.setattr(naming, "MAX_ANSWERS", 80)
    monkeypatch.setattr(
        reader,
        "read_chunks",
        lambda file, *_: (
            data[at : at + 999] for data in file.chunks() for at in range(0, len(data), 999)
        ),
    )
    records, notes = read_with_notes(*logs)
    assert records.equals(whole[0]) and notes == whole[1]


def test_damaged_files_can_be_skipped_unless_nothing_is_left():
    capture = pcap([ethernet(packet) for packet in connection(1000)]) + b"\xff" * 99
    bad = [b"no capture at all", b"", tsv([line()], "dns")]
    inputs = InputReader(uploads(*bad, capture), TrafficOptions(), skip_damaged=True)
    assert sum(len(records) for _, records in inputs) == 1
    notes = sorted(inputs.summary().notes)
    causes = "or a log of Zeek's", "it is empty", "no flows", "damaged"
    for number, (note, cause) in enumerate(zip(notes, causes, strict=True)):
        assert note.startswith(f"log{number}: ") and cause in note
    with pytest.raises(CaptureError, match="log0: not a capture"):
        list(InputReader(uploads(*bad[:2]), TrafficOptions(), skip_damaged=True))


def mangled(chance):
    """A log of every kind of line, with some bytes changed, repeated or left out."""
    lookup = line(query="a.example", answers=[SERVER], rcode=0)
    reply = {"type": "answer", "rrname": "a.example", "answers": [{"rdata": SERVER}]}
    events = [flow(vlan=[1]), event("dns", body=reply), event("tls", body={"sni": "a.example"})]
    lease = line(uids=["C1"], assigned_addr=SERVER, mac="0:1")
    parts = [CLEAN, SAME["spreadsheet"], tsv([lookup], "dns"), tsv([lease], "dhcp")]
    parts += [json_log([*ROWS, lookup, lease]), json_log(events)]
    text = bytearray(b"".join(chance.sample(parts, 2)))
    for _ in range(chance.randint(1, 12)):
        at, marks = chance.randrange(len(text)), b'\t\n\0\xff",:{}[]#-\\.e9 '
        other = chance.randrange(len(text))
        new = bytes([chance.choice(marks)]), b"", b"null", b"1e400", text[other : other + 30]
        text[at : at + chance.choice([0, 1, 1, 9])] = chance.choice(new)
    return bytes(text)


def test_a_mangled_log_gives_whole_records_or_a_refusal():
    chance, flows = random.Random(0), 0
    for _ in range(60):
        with suppress(CaptureError):
            records, _ = read_with_notes(mangled(chance))
            assert records[:, :"bytes_toclient"].null_count().sum_horizontal().item() == 0
            flows += len(flow_dicts(records))
    assert flows > 60
