"""The store, retries and background loops that every role shares."""

import errno
import threading
import time

import pytest
from pydantic import BaseModel

from oddflow.service import runtime
from oddflow.service.bus import UnavailableError
from oddflow.service.bus.memory import MemoryBus
from oddflow.service.metrics import Metrics
from oddflow.service.runtime import bugs, repeating, retry
from oddflow.service.state import DamagedError, JsonStore
from oddflow.settings import SettingsError
from tests.service.doubles import sample
from tests.service.processes import wait_until


class Size(BaseModel):
    bits: int


@pytest.fixture
def metrics():
    return Metrics(MemoryBus())


@pytest.fixture
def store(tmp_path, metrics):
    migrations = {1: lambda old: {"bits": 8 * old["bytes"]}}
    return JsonStore(tmp_path / "new" / "size.json", Size, metrics, "size", migrations)


def test_a_value_is_private_and_an_old_one_is_migrated(store):
    assert store.load() is None
    store.save(Size(bits=3))
    assert (store.load().bits, store.path.stat().st_mode & 0o777) == (3, 0o600)
    store.path.write_text('{"bytes": 2}')
    assert store.load().bits == 16


@pytest.mark.parametrize("text", ["", "{", "[]", "{}", '{"format_version": "2"}'])
def test_damage_and_a_newer_version_are_told_apart(store, text):
    store.save(Size(bits=3))
    store.path.write_text(text)
    with pytest.raises(DamagedError, match=r"size\.json"):
        store.load()
    store.path.write_text('{"format_version": 3}')
    with pytest.raises(SettingsError, match="newer oddflow"):
        store.load()


def test_a_full_disk_raises_is_counted_and_leaves_the_old_value(store, metrics, monkeypatch):
    def no_room(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    store.save(Size(bits=3))
    monkeypatch.setattr("os.fsync", no_room)
    with pytest.raises(OSError, match="No space"):
        store.save(Size(bits=4))
    assert (store.load().bits, sample(metrics, "write_errors_total", what="size")) == (3, 1)
    assert list(store.path.parent.iterdir()) == [store.path]


def failing(*errors):
    left = list(errors)

    def step():
        if left:
            raise left.pop(0)
        return "done"

    return step


def test_only_an_outage_is_retried_and_only_while_there_is_time():
    away, stopped = UnavailableError("away"), threading.Event()
    stopped.set()
    assert retry(failing(away, away), max_pause=0.001) == "done"
    for limits in ({"seconds": 0}, {"stop": stopped}):
        with pytest.raises(UnavailableError):
            retry(failing(away), **limits)
    with pytest.raises(KeyError):
        retry(failing(KeyError()))


def test_a_bug_is_counted_and_fails_the_probes_but_an_outage_does_not(metrics, monkeypatch):
    monkeypatch.setattr(runtime, "RETRY_SECONDS", 0.01)
    before = sample(metrics, "internal_errors_total")
    with repeating("waiting", failing(UnavailableError("away"), OSError()), 0.01):
        time.sleep(0.1)
        bugs.check()
    with repeating("dividing", lambda: 1 / 0, 0):
        wait_until(lambda: sample(metrics, "internal_errors_total") > before + 2)
        bugs.check(runtime.LASTING_BUG_SECONDS)
        with pytest.raises(UnavailableError, match="background task"):
            bugs.check(0.01)
    bugs.check()
