"""Captures from other projects' test suites, against what tshark and Corelight find in them."""

import json

from tests.traffic.reading import read

NUMBERS = {"TCP": 6, "UDP": 17}


def test_every_capture_gives_the_flows_in_the_manifest(shared):
    for entry in json.loads((shared / "captures/manifest.json").read_text())["files"]:
        name, expected = entry["file"], entry["expected"]
        data = (shared / "captures" / name).read_bytes()
        result = read(data, tzsp_ports=(37008, 31337))
        tuples = {
            (
                NUMBERS[r["proto"]],
                *sorted([(r["src_ip"], r["src_port"]), (r["dest_ip"], r["dest_port"])]),
            )
            for r in result.records
            if r["proto"] in NUMBERS
        }
        pairs = {frozenset((r["src_ip"], r["dest_ip"])) for r in result.records if "icmp_type" in r}
        assert tuples == {(f[0], *sorted([(*f[1:3],), (*f[3:],)])) for f in expected["flows"]}, name
        assert pairs == {frozenset(pair[1:]) for pair in expected["icmp_pairs"]}, name
        assert result.summary.packets == expected["frames"], name
        chunks = [data[at : at + 97] for at in range(0, len(data), 97)]
        assert read(*chunks, tzsp_ports=(37008, 31337)) == result, name


def test_community_ids_match_the_baseline(shared):
    baseline = json.loads((shared / "captures/community-id/baseline_deflt.json").read_text())
    records = read((shared / "captures/communityid-combined.pcap.gz").read_bytes()).records
    assert {r["community_id"] for r in records} == {entry["communityid"] for entry in baseline}
