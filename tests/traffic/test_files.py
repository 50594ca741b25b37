import gzip
import os
import struct
import sys
from itertools import pairwise

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from oddflow.captures import CaptureReader
from oddflow.errors import CaptureError, LimitError
from oddflow.traffic.heads import Heads
from oddflow.traffic.options import TrafficOptions
from tests.traffic import shorthand as p
from tests.traffic.reading import read

PIECES = p.fragments(p.udp_segment(bytes(99), 5, 6), 40)
PACKETS = list(enumerate([*p.connection([b"ask", bytes(500)]), p.udp(), *PIECES[::-1], p.udp()]))
PLAIN = p.pcap(PACKETS)
SKIPPABLE = struct.pack("<II", 0x184D2A50, 3) + b"abc"
FORMATS = {
    "pcap": p.pcap,
    "big-endian pcap": lambda frames: p.pcap(frames, order=">", nano=True),
    "pcapng": p.pcapng,
    "big-endian pcapng": lambda frames: p.pcapng(frames, order=">"),
}
PACKINGS = {
    "plain": bytes,
    "gzip": gzip.compress,
    "zstd": zstandard.compress,
    "two members": lambda data: gzip.compress(data[:21]) + gzip.compress(data[21:]) + bytes(5),
    "two frames": lambda data: SKIPPABLE + b"".join(map(zstandard.compress, (data[:9], data[9:]))),
}


@given(st.data())
def test_files_of_any_kinds_joined_and_cut_anywhere_give_the_same_flows(data):
    ends = sorted(data.draw(st.lists(st.integers(0, len(PACKETS)), max_size=3)))
    joined = b""
    for start, stop in pairwise([0, *ends, len(PACKETS)]):
        write = FORMATS[data.draw(st.sampled_from(list(FORMATS)))]
        joined += PACKINGS[data.draw(st.sampled_from(list(PACKINGS)))](write(PACKETS[start:stop]))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(joined)), max_size=8)))
    assert read(*(joined[a:b] for a, b in pairwise([0, *cuts, len(joined)]))) == read(PLAIN)


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("form", FORMATS)
def test_byte_by_byte(form, packing):
    data = FORMATS[form](PACKETS[:4]) + PACKINGS[packing](FORMATS[form](PACKETS[4:]))
    assert read(*(data[at : at + 1] for at in range(len(data)))) == read(PLAIN)


@pytest.mark.parametrize("seconds", [0x00088B1F, 0x0A0D0D0A, 0xA1B2C3D4])
def test_a_time_that_looks_like_a_magic_number(seconds):
    result = read(p.pcap([(seconds - p.START, p.udp())]))
    assert result.column("time_ns") == [seconds * 10**9]


@pytest.mark.parametrize(
    ("resolution", "ticks"), [(3, 1500), (12, 15 * 10**11), (0x80 | 20, 3 << 19), (19, 15 * 10**18)]
)
def test_clock_units_and_offsets(resolution, ticks):
    capture = p.section() + p.interface(101, resolution, 100) + p.packet_block(p.udp(), ticks)
    assert read(capture).column("time_ns") == [101_500_000_000]


def test_a_packet_on_an_unknown_interface_is_counted():
    assert read(p.section() + p.packet_block(p.udp(), 1)).summary.skipped == {"bad_record": 1}


@pytest.mark.parametrize("data", [b"", p.pcap([]), p.pcapng([]), gzip.compress(b"")])
def test_an_empty_capture_is_an_empty_result(data):
    result = read(data)
    assert (result.sizes, result.summary.notes) == ([], ())


@pytest.mark.parametrize("data", [b"x", b"some text", bytes(99), gzip.compress(b"some text")])
def test_what_is_no_capture_is_refused(data):
    with pytest.raises(CaptureError, match="not a capture"):
        read(data)


def test_a_cut_off_capture_says_where_it_stopped():
    result, last = read(PLAIN[:-5]), len(p.pcap(PACKETS[:-1]))
    assert result.summary.packets == len(PACKETS) - 1
    assert result.summary.notes == (
        f"the capture is cut off at byte {len(PLAIN) - 5:,}, in the record at byte {last:,}",
    )
    result = read(gzip.compress(PLAIN)[:-4])
    assert result.summary.packets == len(PACKETS)
    assert "cut off" in result.summary.notes[0]


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        (PLAIN + struct.pack("<4I", 1, 1, 1 << 31, 1 << 31), LimitError, "limit of 16,777,216"),
        (p.section() + struct.pack("<3I", 6, 1 << 31, 0), LimitError, "record at byte 28"),
        (p.pcapng(PACKETS)[:-1] + b"x", CaptureError, "damaged at byte"),
        (gzip.compress(PLAIN)[:-8] + bytes(8), CaptureError, "compressed data is damaged"),
        (gzip.compress(gzip.compress(PLAIN)), LimitError, "compressed twice"),
        (zstandard.compress(PLAIN + bytes(1 << 24)), LimitError, "unpacks to more than 100,000"),
    ],
    ids=range(6),
)
def test_damage_and_limits(data, error, message):
    with pytest.raises(error, match=message):
        read(data, max_decompressed_bytes=100_000)


def test_a_compression_bomb_is_refused_by_default():
    blocks = zstandard.compress(p.block(0xBAD, bytes(15 << 20)))
    with pytest.raises(LimitError, match="times its size"):
        read(zstandard.compress(p.section()) + blocks * 1000)


def read_paths(*paths):
    reader = CaptureReader(paths, TrafficOptions())
    return reader, Heads.concat(list(reader))


def test_a_folder_is_read_in_time_order_and_strays_are_reported(tmp_path):
    (tmp_path / "older").mkdir()
    (tmp_path / "older" / "z").write_bytes(gzip.compress(p.pcap(PACKETS[:3])))
    (tmp_path / "m.txt").write_bytes(p.pcapng(PACKETS[3:6]))
    (tmp_path / "a.pcap").write_bytes(p.pcap(PACKETS[6:]))
    (tmp_path / "read\x1bme").write_text("notes")
    reader, heads = read_paths(tmp_path)
    assert [path.name for path in reader.files] == ["z", "m.txt", "a.pcap"]
    assert heads.data.tobytes() == read(PLAIN).data
    (note,) = reader.summary().notes
    assert note.endswith(r"no capture: 'read\x1bme'")


@pytest.mark.parametrize("pack", [bytes, lambda data: gzip.compress(data, 0)])
def test_a_cut_off_file_does_not_spoil_the_next(tmp_path, pack):
    (tmp_path / "1").write_bytes(pack(p.pcap(PACKETS[:5]))[:-50])
    (tmp_path / "2").write_bytes(p.pcap(PACKETS[4:]))
    reader, heads = read_paths(tmp_path)
    assert heads.data.tobytes() == read(PLAIN).data
    assert reader.summary().notes[0].startswith(f"{tmp_path / '1'} is cut off")


def test_errors_name_the_file(tmp_path):
    (tmp_path / "text").write_text("some text")
    for name, message in (
        ("text", "text: not a capture"),
        ("gone", "gone: No such"),
        ("", "no file"),
    ):
        with pytest.raises(CaptureError, match=message):
            read_paths(tmp_path / name)


def test_the_flows_before_damage_come_out_before_the_error(tmp_path):
    (tmp_path / "damaged").write_bytes(p.pcap([p.udp()]) + b"\xff" * 99)
    batches = iter(CaptureReader([tmp_path / "damaged"], TrafficOptions()))
    assert len(next(batches)) == 1
    with pytest.raises(LimitError, match="damaged: the record at byte"):
        next(batches)


@pytest.mark.timeout(120)
def test_a_pipe_gives_heads_while_it_is_open(monkeypatch):
    reading, writing = os.pipe()
    with os.fdopen(reading) as stdin, os.fdopen(writing, "wb", 0) as pipe:
        monkeypatch.setattr(sys, "stdin", stdin)
        pipe.write(p.pcap(p.connection()))
        assert len(next(iter(CaptureReader(["-"], TrafficOptions())))) == 1
