"""The history outlasts damage, and stays within its limits."""

import shutil
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

import orjson
import pytest

from oddflow.errors import OddflowError
from oddflow.service.bus.memory import MemoryBus
from oddflow.service.metrics import Metrics
from oddflow.service.monitor import store
from oddflow.service.monitor.packets import flow_keys, pack_head
from oddflow.service.monitor.search import Search
from oddflow.service.monitor.store import Changes, IncidentStore
from oddflow.traffic.heads import PACKET
from oddflow.traffic.storage import FLOW_V1
from tests.alerts.scenes import DAY, PASSWORD, probes, requests, stored_incident
from tests.packets import START, heads_of
from tests.service.doubles import sample

VERSION_1 = Path(__file__).parents[1] / "formats" / "1" / "state" / "alerts.sqlite"


@contextmanager
def opened(state, days=0):
    metrics = Metrics(MemoryBus())
    history = IncidentStore(state, metrics, lambda: START + days * DAY)
    with history.opened():
        yield history, metrics


def save(state, *kinds):
    """An incident with one example for each dictionary of fields, numbered from 1."""
    [key] = flow_keys(head := heads_of(probes([1])))
    examples, changes = [{"flow_id": key[0], "window": key[1]}], Changes()
    for number, fields in enumerate(kinds, 1):
        changes.incidents[number] = stored_incident(number, examples=examples, **fields)
        changes.packets[number, key] = pack_head(head)
    with opened(state) as (history, _):
        history.save(changes)
    return len(pack_head(head))


def with_packets(state, days=0):
    with opened(state, days) as (history, _):
        return {each.id: len(history.packets(each.id)) for each in history.search(Search())[0]}


def execute(state, *statement):
    with closing(sqlite3.connect(state / "alerts.sqlite")) as connection, connection:
        return connection.execute(*statement).fetchall()


def test_a_row_that_cannot_be_read_is_skipped_and_counted(tmp_path):
    save(tmp_path, {}, {"verdict": "normal"})
    execute(tmp_path, """UPDATE bodies SET body = replace(body, '"summary"', '"s"') WHERE id = 1""")
    with opened(tmp_path) as (history, metrics):
        found, total = history.search(Search())
        assert [each.verdict for each in found] == ["normal"] and total == 1 and not history.get(1)
        assert sample(metrics, "history_unreadable_total") == 1


def test_the_upgrade_masks_old_packets_and_keeps_a_row_that_it_cannot_read(tmp_path):
    shutil.copy(VERSION_1, tmp_path)
    head = heads_of(requests(1))
    flow = {name: head.flows[name].tolist() for name in FLOW_V1.names if name != "stage"}
    fields = orjson.dumps([flow, {name: head.packets[name].tolist() for name in PACKET.names}])
    execute(tmp_path, "UPDATE packets SET head = ?", [fields + b"\n" + head.data.tobytes()])
    execute(tmp_path, "INSERT INTO incidents (id) VALUES (1)")
    execute(tmp_path, """INSERT INTO bodies VALUES (1, '{"renamed": 1}')""")
    assert PASSWORD in (tmp_path / "alerts.sqlite").read_bytes()
    with opened(tmp_path) as (history, metrics):
        assert history.search(Search())[1] == sample(metrics, "history_unreadable_total") == 1
    [file] = tmp_path.iterdir()
    assert PASSWORD not in (kept := file.read_bytes()) and b"GET /" in kept and b"renamed" in kept


@pytest.mark.parametrize("kept_bytes", [0, 8192])
def test_a_damaged_history_is_kept_aside_and_a_new_one_begun(tmp_path, caplog, kept_bytes):
    save(tmp_path, {}, {})
    path = tmp_path / "alerts.sqlite"
    path.write_bytes(damaged := path.read_bytes()[:kept_bytes].ljust(path.stat().st_size, b"x"))
    save(tmp_path, {})
    assert with_packets(tmp_path) == {1: 1}
    [aside] = tmp_path.glob("alerts.sqlite.damaged-*")
    assert aside.read_bytes() == damaged and str(aside) in caplog.text


def test_a_history_from_a_newer_version_is_refused_untouched(tmp_path):
    execute(tmp_path, "PRAGMA user_version = 3")
    before = (tmp_path / "alerts.sqlite").read_bytes()
    with pytest.raises(OddflowError, match="newer"), opened(tmp_path):
        pass
    assert (tmp_path / "alerts.sqlite").read_bytes() == before


def test_packets_and_incidents_expire_and_what_matters_goes_last(tmp_path):
    save(tmp_path, {}, {"alerted": True}, {"verdict": "normal"})
    assert with_packets(tmp_path, 6) == {1: 1, 2: 1, 3: 1}
    assert with_packets(tmp_path, 8) == {1: 0, 2: 0, 3: 1}
    assert with_packets(tmp_path, 31) == {2: 0, 3: 1}
    assert with_packets(tmp_path, 366) == {}


def test_the_history_is_bounded_in_size(tmp_path, monkeypatch):
    size = save(tmp_path, {"alerted": True}, *[{}] * 25)
    monkeypatch.setattr(store, "MAX_INCIDENTS", 10)
    monkeypatch.setattr(store, "MAX_PACKET_BYTES", 4 * size)
    left = with_packets(tmp_path)
    assert len(left) == 10 and left[1] and sum(left.values()) == 4
