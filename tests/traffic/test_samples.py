from pathlib import Path

from tests.traffic.reading import read

SAMPLES = Path(__file__).parents[2] / "samples"
ODD_HOST = "192.0.2.66"


def test_only_the_suspect_capture_has_the_odd_host():
    for name, odd, fewest in ("normal", 0, 2000), ("suspect", 12, 150):
        result = read((SAMPLES / f"{name}.pcap.gz").read_bytes())
        assert sum(record["src_ip"] == ODD_HOST for record in result.records) == odd
        assert result.summary.flows > fewest
        assert not result.summary.notes
