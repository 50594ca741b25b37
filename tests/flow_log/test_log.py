import errno
import os
import shutil
import stat
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from oddflow.addresses import subnet
from oddflow.service.bus.messages import Origin
from oddflow.service.monitor.flow_log import log as log_module
from oddflow.service.monitor.flow_log import rows, segments
from oddflow.settings import SettingsError
from tests.flow_log.traffic import START, Log, records
from tests.service.doubles import heads_from, sample, scored_from

# What version 1 wrote. These files never change.
VERSION_1 = Path(__file__).with_name("version1")


def scored(*ports):
    """Each flow's ID is its port."""
    heads = heads_from(ports)
    heads.flows["start_ns"] = START * 10**9
    return replace(scored_from(heads), sensor="eth1")


def noise(first, count, **columns):
    """Flows that do not compress."""
    rng = np.random.default_rng(first)
    sizes = {
        name: rng.integers(1 << 60, size=count) for name in ("bytes_toserver", "pkts_toserver")
    }
    return {"flow_id": first + np.arange(count), **sizes, **columns}


@pytest.mark.parametrize("flushes_between", [0, 1, 5])
@pytest.mark.parametrize("score_first", [True, False])
def test_a_flow_is_one_row_however_its_score_and_records_come(
    tmp_path, score_first, flushes_between
):
    log = Log(tmp_path)
    steps = [
        lambda: log.add_scores(scored(1042)),
        lambda: log.add_records(records(flow_id=[1042], part=1, bytes_toserver=9000)),
        lambda: log.add_records(records(flow_id=[1042], state="open")),
    ]
    for step in steps if score_first else steps[::-1]:
        step()
        for _ in range(flushes_between):
            log.flush()
    log.flush(last=True)
    for _ in ("in several files", "merged"):
        flows, total = log.find()
        assert total == 1
        assert flows.select("score", "anomalous", "bytes_toserver", "state", "sensor").rows() == [
            (pytest.approx(4.2), True, 9000, "closed", "eth1")
        ]
        log.now += 60
        log.compact()
    assert len(log.files()) == 1


def test_a_flow_whose_record_never_comes_is_kept_and_an_upload_is_not(tmp_path):
    log = Log(tmp_path)
    log.add_scores(scored(1001))
    log.add_scores(replace(scored(1002), origin=Origin.UPLOAD))
    log.add_records(records(Origin.UPLOAD, flow_id=[1002]))
    for _ in range(3):
        log.flush()
    assert log.ids() == [1001]


def test_files_are_private_and_plain_parquet_wherever_the_folder_is(tmp_path):
    (state := tmp_path / "it's [a] *state=1?").mkdir()
    log = Log(state)
    log.write(flow_id=[1], name="example.com")
    [path] = log.files()
    assert [stat.S_IMODE(one.stat().st_mode) for one in (log.folder, path)] == [0o700, 0o600]
    assert pl.read_parquet(path.read_bytes())["name"].to_list() == ["example.com"]
    assert log.ids(name="example.com") == [1]


def test_pages_neither_repeat_nor_skip_a_flow_that_lies_in_many_files(tmp_path):
    log = Log(tmp_path)
    for part in range(6):
        log.write(flow_id=range(10), at=range(10), part=part)
    pages = [log.find(limit=3, offset=offset) for offset in range(0, 12, 3)]
    assert {total for _, total in pages} == {10}
    flows = pl.concat(page for page, _ in pages)
    assert flows.select("flow_id", "part").rows() == [(n, 5) for n in range(9, -1, -1)]


def test_what_is_too_old_goes(tmp_path):
    log = Log(tmp_path, flow_log_days=2)
    for day in range(4):
        log.write(86_400 - 1, flow_id=[day])
    log.compact()
    assert log.ids() == [2, 3]


def test_the_oldest_go_first_when_the_log_is_full(tmp_path):
    log = Log(tmp_path, flow_log_mib=1, flow_log_days=1000)
    for day in range(40):
        log.write(86_400, **noise(day * 2000, 2000, at=day * 86_400))
        log.compact()
    kept = log.ids(limit=10**5)
    assert kept[0] > 0 and kept == list(range(kept[0], 80_000))
    assert 0.9 * 2**20 < sum(path.stat().st_size for path in log.files()) <= 2**20


def test_a_flood_pushes_out_neither_the_day_before_nor_the_flows_beside_it(tmp_path):
    log = Log(tmp_path, flow_log_mib=1)
    for hour in range(24):
        log.write(3600, **noise(hour * 100, 100, at=hour * 3600))
    for step in range(12):
        at = 86_400 + 2 * step
        log.add_records(records(flow_id=[10_000 + step], at=at, src_ip="10.0.0.2"))
        sources = [f"203.{step}.{n >> 8}.{n & 255}" for n in range(10_000)]
        flood = {"src_ip": sources, "dest_ip": "10.0.0.80", "answered": False}
        log.write(**noise((step + 1) * 10**6, 10_000, at=at, **flood))
        log.compact()
    assert sample(log.metrics, "flow_log_bytes") <= 2**20
    assert log.find(ip=subnet("10.0.0.1"))[1] == 2400
    assert log.find(ip=subnet("10.0.0.2"))[1] == 12
    kept = log.find(ip=subnet("10.0.0.80"))[1]
    assert 0 < kept == 120_000 - sample(log.metrics, "flow_log_dropped_total", reason="flood")


def test_a_crash_in_a_write_or_a_merge_leaves_each_flow_once(tmp_path):
    log = Log(tmp_path)
    for number in range(3):
        log.write(flow_id=[number])
    before = {path: path.read_bytes() for path in log.files()}
    log.now += 60
    log.compact()
    [merged] = log.files()
    for path, content in before.items():  # as if they were not deleted yet
        path.write_bytes(content)
    (log.folder / ".5-5.parquet.77").write_bytes(b"PAR1")
    assert Log(tmp_path).ids() == [0, 1, 2] and log.files() == [merged]


@pytest.mark.parametrize("restart", [True, False])
@pytest.mark.parametrize("damage", ["cut", "overwritten", "deleted"])
def test_a_damaged_file_costs_only_its_own_flows(tmp_path, damage, restart):
    log = Log(tmp_path)
    for number in range(3):
        log.write(flow_id=[number])
    path = log.files()[1]
    content = path.read_bytes()
    path.write_bytes(content[:100] if damage == "cut" else content[:4] + bytes(500) + content[504:])
    if damage == "deleted":
        path.unlink()
    assert (Log(tmp_path) if restart else log).ids() == [0, 2]


def test_a_full_disk_is_counted_and_the_log_goes_on(tmp_path, monkeypatch):
    def refuse(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    log = Log(tmp_path)
    with monkeypatch.context() as full, pytest.raises(OSError):
        full.setattr(os, "fsync", refuse)
        log.write(flow_id=[1, 2])
    log.write(flow_id=[3])
    assert log.ids() == [3] and len(log.files()) == 1
    assert sample(log.metrics, "flow_log_dropped_total", reason="disk") == 2


def test_the_log_leaves_room_on_the_disk_for_alerts(tmp_path, monkeypatch):
    log = Log(tmp_path)
    for day in range(3):
        log.write(86_400, flow_id=[day], at=day * 86_400)
    disk = shutil.disk_usage(tmp_path)._replace(total=10**7, free=10**6 - 100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    log.compact()
    assert 0 not in log.ids()


def test_what_waits_to_be_written_is_capped(tmp_path, monkeypatch):
    monkeypatch.setattr(log_module, "MAX_WAITING_ROWS", 2)
    log = Log(tmp_path)
    log.add_records(records(flow_id=[1, 2, 3]))
    log.write(flow_id=[4])
    assert log.ids() == [1, 2, 3]
    assert sample(log.metrics, "flow_log_dropped_total", reason="overload") == 1


def test_a_size_of_0_keeps_nothing(tmp_path):
    Log(tmp_path).write(flow_id=[1])
    log = Log(tmp_path, flow_log_mib=0)
    log.write(flow_id=[2])
    log.compact()
    assert log.files() == []


def test_version_1_opens_whole(tmp_path):
    shutil.copytree(VERSION_1, tmp_path / "flows")
    log = Log(tmp_path)
    log.write(flow_id=[9], at=5)
    log.now += 60
    log.compact()
    flows, _ = log.find()
    assert flows.select("flow_id", "src_ip", "name", "bytes_toserver", "score").rows() == [
        (9, "10.0.0.1", None, 500, None),
        (7, "2001:db8::1", None, 700, None),
        (1050, "10.0.0.1", "www.example.com", 500, 5.0),
    ]
    assert log.ids(name="example.com") == [1050] and log.ids(ip=subnet("2001:db8::/32")) == [7]


def test_a_later_version_is_refused_and_left_alone(tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(segments, "FORMAT_VERSION", rows.FORMAT_VERSION + 1)
        (log := Log(tmp_path)).write(flow_id=[1])
    with pytest.raises(SettingsError, match="newer oddflow"):
        Log(tmp_path)
    assert len(log.files()) == 1
