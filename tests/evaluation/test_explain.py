import json
import subprocess

import numpy as np
import pytest

from oddflow.captures import CaptureReader
from oddflow.cli.heatmap import heat_map, show_packets
from oddflow.dissection import pcap_of, wireshark_filter
from oddflow.traffic.heads import Heads
from oddflow.traffic.options import TrafficOptions


@pytest.fixture
def scored(oddflow, trained_model):
    def score(capture):
        lines = oddflow("score", capture, "--model", trained_model, "--json")[1].splitlines()
        heads = [flow for flow in map(json.loads, lines) if not flow["window"]]
        return sorted(heads, key=lambda flow: flow["score"])

    return score


def test_a_changed_ttl_is_the_hottest_byte(
    oddflow, scored, trained_model, captures, tmp_path, program
):
    program("tshark")
    heads = Heads.concat(list(CaptureReader([captures / "ordinary.pcap"], TrafficOptions(600))))
    lookups = (heads.flows["ip_version"] == 4) & (heads.flows["dest_port"] == 53)
    head = heads.take(np.flatnonzero(lookups)[:1])
    head.data[8] = 37
    (capture := tmp_path / "ttl.pcap").write_bytes(pcap_of(head))
    [flow] = scored(capture)
    command = ("explain", capture, "--flow", flow["flow_id"], "--model", trained_model)
    record = json.loads(oddflow(*command, "--json")[1])
    assert (record["score"], record["anomalous"]) == (flow["score"], flow["anomalous"])
    assert record["reasons"][0]["text"] == "packet 1, TTL 37; usually 64"
    packet = record["head"][0]
    assert [packet["fields"][0][key] for key in ("field", "start", "stop")] == ["ttl", 8, 9]
    assert "Time to Live: 37" in packet["layers"][0]["fields"]
    assert " 25#11 " in oddflow(*command)[1]


def test_a_normal_flow_is_explained_without_tshark(
    oddflow, scored, trained_model, captures, monkeypatch
):
    capture = captures / "ordinary.pcap"
    flow = scored(capture)[0]
    monkeypatch.setenv("PATH", "")
    status, output, notes = oddflow(
        "explain", capture, "--flow", flow["flow_id"], "--model", trained_model
    )
    assert status == 0
    assert "tshark is not installed" in notes
    for part in ("not anomalous", "   packet ", "Wireshark filter: ", "  0000  "):
        assert part in output


def test_starter_weights_say_how_to_train_and_a_wrong_id_is_named(oddflow, captures, monkeypatch):
    monkeypatch.setenv("PATH", "")
    capture = captures / "probe.pcap"
    flow = json.loads(oddflow("flows", capture, "--json")[1].splitlines()[0])
    _, output, notes = oddflow("explain", capture, "--flow", flow["flow_id"], "--json")
    record = json.loads(output)
    assert (record["anomalous"], record["reasons"]) == (None, [])
    assert bytes.fromhex(record["head"][0]["bytes"])[12:16] == bytes([192, 0, 2, 66])
    assert "oddflow train" in notes
    status, _, notes = oddflow("explain", capture, "--flow", 2**70)
    assert status == 1
    assert f"no flow has the ID {2**70}" in notes


def test_wireshark_finds_each_kind_of_flow_by_its_filter(program, captures):
    capture = captures / "ordinary.pcap"
    heads = Heads.concat(list(CaptureReader([capture], TrafficOptions())))
    kinds = {
        (f["ip_version"], f["proto"] == 17, f["proto"] == 6): row
        for row, f in enumerate(heads.flows)
    }
    assert len(kinds) >= 4
    for row in kinds.values():
        command = [
            program("tshark"),
            "-nr",
            capture,
            "-Y",
            wireshark_filter(heads.slice(row, row + 1)),
        ]
        times = subprocess.check_output([*command, "-Tfields", "-eframe.time_epoch"], text=True)
        found = {int(time.replace(".", "")) for time in times.split()}
        assert found >= set(heads.packets["time_ns"][row, : heads.flows["packets"][row]].tolist())
        assert len(found) < 100


def packet(data, fields=(), layers=None):
    common = {"packet": 1, "from": "client", "length": len(data), "bytes": data.hex()}
    keys = ("field", "start", "stop", "oddness")
    return common | {"fields": [dict(zip(keys, f, strict=True)) for f in fields], "layers": layers}


def test_heat_is_marked_without_colour_and_cold_rows_are_skipped():
    fields = [("ttl", 1, 2, 10), ("gap", 0, 0, 6), ("name", 112, 114, 3), ("tos", 2, 3, 0.5)]
    _, title, *rows = (line.plain for line in heat_map([packet(b"A" * 114, fields)], True))
    assert title.endswith("114 bytes  ttl#  gap*  name+")
    assert rows[0].startswith("  0000  41 41#41 41 ")
    assert [row.split() for row in rows[4:]] == [["..."], ["0070", "41+41+", "AA"]]


def test_bytes_from_the_wire_stay_text(capsys):
    text = "[red]x[/b]:smile:\x1b[2J\n\u202e"
    show_packets([packet(text.encode(), layers=[{"name": "http", "fields": [text]}])], True)
    output = capsys.readouterr().out
    assert output.replace("\n", "").isprintable()
    assert "[red]x[/b]:smile:\\x1b[2J\\n\\u202e" in output
