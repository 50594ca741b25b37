"""Several captures as one stream, and the formats that every reader knows."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile
from itertools import pairwise

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from oddflow import captures
from oddflow.captures import CaptureReader
from oddflow.chunks import Upload
from oddflow.errors import CaptureError, LimitError
from oddflow.traffic import compression
from oddflow.traffic.heads import Heads
from oddflow.traffic.merging import as_pcapng
from oddflow.traffic.options import TrafficOptions
from tests.packets import pcap
from tests.traffic import shorthand as p

PACKINGS = [bytes, gzip.compress, zstandard.compress, bz2.compress, lzma.compress]


def upload(data, cuts=()):
    return Upload("upload", lambda: [data[a:b] for a, b in pairwise([0, *cuts, len(data)])])


def packets_of(*inputs):
    frames = CaptureReader(inputs, TrafficOptions()).frames()
    return [
        data[at : at + size].tobytes()
        for data, batch in frames
        for at, size in batch[["at", "captured"]].tolist()
    ]


def numbered(times, first=0):
    return [(time, p.udp(b"%d" % number)) for number, time in enumerate(times, first)]


@pytest.mark.parametrize("pack", PACKINGS)
def test_every_compression_is_read_after_a_plain_capture_and_in_pieces(pack):
    frames = numbered(range(9))
    data = pack(p.pcap(frames[:3])) + p.pcap(frames[3:6]) + pack(p.pcapng(frames[6:]))
    assert packets_of(upload(data, range(0, len(data), 7))) == [frame for _, frame in frames]


@pytest.mark.parametrize("pack", [bz2.compress, lzma.compress])
def test_bzip2_and_xz_come_in_bounded_pieces_and_within_the_limit(pack):
    sizes = []
    with pytest.raises(LimitError, match="unpacks to more than 3,000,000"):
        sizes.extend(
            map(len, compression.Unpacker(3_000_000).feed(memoryview(pack(bytes(1 << 22)))))
        )
    assert max(sizes) <= 2 * compression.PIECE_BYTES < sum(sizes)
    with pytest.raises(CaptureError, match="compressed data is damaged"):
        packets_of(upload(pack(p.pcap([]))[:20] + bytes(range(99))))


def test_archives_and_logs_are_named_as_such():
    with zipfile.ZipFile(zipped := io.BytesIO(), "w") as archive:
        archive.writestr("a.pcap", p.pcap([]))
    with tarfile.open(fileobj=(tarred := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.pcap"))
    for data, message in {
        zipped.getvalue(): r"archive \(zip\): unpack it",
        tarred.getvalue(): r"archive \(tar\): unpack it",
        b"#separator \\x09\n": "the networks need packets",
    }.items():
        with pytest.raises(CaptureError, match=message):
            packets_of(upload(data))


def test_a_file_for_each_direction_gives_the_flows_of_one_file(tmp_path):
    packets = [packet for _ in range(3) for packet in p.connection([b"ask", b"answer"])]
    frames = [(at / 100, packet) for at, packet in enumerate(packets)]
    client = frames[0][1][12:16]
    (tmp_path / "in").write_bytes(p.pcap([f for f in frames if f[1][12:16] != client]))
    (tmp_path / "out").write_bytes(
        gzip.compress(p.pcapng([f for f in frames if f[1][12:16] == client]))
    )

    def heads_of(*inputs):
        heads = Heads.concat(list(CaptureReader(inputs, TrafficOptions())))
        return heads.packets.tolist(), heads.data.tobytes()

    whole = heads_of(upload(p.pcap(frames)))
    assert heads_of(tmp_path) == heads_of(tmp_path / "in", tmp_path / "out") == whole


@settings(max_examples=25)
@given(
    st.lists(st.lists(st.integers(0, 12), max_size=9).map(sorted), max_size=4), st.integers(30, 300)
)
def test_any_files_are_merged_alike_however_they_are_cut(files, step):
    files = sorted(
        (numbered(times, 100 * at) for at, times in enumerate(files) if times),
        key=lambda f: f[0][0],
    )
    merged = sorted((frame for file in files for frame in file), key=lambda frame: frame[0])
    uploads = [upload(data, range(0, len(data), step)) for data in map(p.pcap, files)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(captures, "FILE_READ_BYTES", 1)
        assert packets_of(*uploads) == [frame for _, frame in merged]


def test_one_wild_time_holds_back_nothing():
    first, second = numbered([0, 10**9, 2, 4]), numbered([1, 3, 5], 100)
    order = [first[0], second[0], first[1], first[2], second[1], first[3], second[2]]
    assert packets_of(upload(p.pcap(first)), upload(p.pcap(second))) == [f for _, f in order]


def test_more_overlapping_files_than_can_be_open_are_all_read_with_a_note(monkeypatch):
    monkeypatch.setattr(captures, "MAX_OPEN_FILES", 2)
    files = [upload(p.pcap(numbered([at, 9], 10 * at))) for at in range(3)]
    reader = CaptureReader(files, TrafficOptions())
    list(reader)
    assert reader.summary().packets == 6 and "files overlap" in reader.summary().notes[0]


def test_merged_captures_are_written_as_one_that_gives_the_same_frames():
    def frames_of(*files):
        uploads = [Upload("", lambda data=data: [data]) for data in files]
        return CaptureReader(uploads, TrafficOptions()).frames()

    def listed(batches):
        return [
            (time_ns, bytes(data[at : at + captured]), length, link_type)
            for data, frames in batches
            for time_ns, at, captured, length, link_type, _ in frames.tolist()
        ]

    first = pcap([(1, b"a"), (3, b"cut short")], snap=6) + bytes(16)
    files = first, pcap([(2.000000001, b"four")], 101, nano=True)
    merged = listed(frames_of(*files))
    assert len(merged) == 4
    assert listed(frames_of(b"".join(as_pcapng(frames_of(*files))))) == merged
