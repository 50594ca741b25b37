"""`--model`, and which of several models a worker uses."""

import shutil
import time
from contextlib import ExitStack

import pytest

from oddflow.errors import ModelError
from oddflow.models import folder
from oddflow.service.bus import Message, Queue
from oddflow.service.bus.archive import Archives
from oddflow.service.bus.members import ready_workers
from oddflow.service.bus.memory import MemoryBus
from oddflow.service.bus.messages import HeadBatch, Origin, Reply, decode, encode
from oddflow.service.bus.redis import RedisBus
from oddflow.service.metrics import Metrics
from oddflow.service.worker.loader import Loader
from tests.learning.sidecar import PATIENCE, real_worker, sidecar
from tests.learning.tap import damage
from tests.service.doubles import gateway_on, heads_from, sample
from tests.service.processes import wait_until
from tests.service.redis_server import replies

pytestmark = pytest.mark.usefixtures("quick")


@pytest.fixture
def given(tmp_path):
    return tmp_path / "given"


def wait_for_model(bus, model):
    wait_until(lambda: {worker.model for worker in ready_workers(bus)} == {model}, PATIENCE)


def test_the_latest_act_wins_and_a_restart_is_none(state, given, write_model):
    def restart(path):
        with sidecar(state, path) as service:
            return service.first_model, *service.kept()[:2]

    first = write_model(given, "first")
    with sidecar(state, given) as service:
        service.runs(second := write_model(given, "second"))
        assert service.post("rollback") == 200 and service.runs(first)
    assert restart(given) == (first, first, second)
    third = write_model(given, "third")
    assert restart(given) == (third, third, first)
    assert restart(None) == (folder.read(folder.STARTER)[0].id, None, third)
    assert restart(given) == (third, third, None)


def test_without_the_option_the_learned_model_comes_back(state, given, write_model, trainer):
    with sidecar(state, learn_flows=200) as service:
        service.sees(200)
        service.runs(learned := trainer.gives("learned"))
    model = write_model(given, "given")
    for path, expected in ((given, model), (None, learned)):
        with sidecar(state, path) as service:
            assert service.first_model == expected and service.runs(expected)


def test_a_swapped_link_and_a_slow_copy_are_followed(given, tmp_path, write_model, monkeypatch):
    monkeypatch.setattr("oddflow.service.worker.loader.SETTLE_SECONDS", PATIENCE)
    first, second, third = (write_model(tmp_path / name, name) for name in "abc")
    given.symlink_to("a")
    with real_worker(bus := MemoryBus(), given) as (metrics, _):
        wait_for_model(bus, first)
        (tmp_path / "link").symlink_to("b")
        (tmp_path / "link").replace(given)
        wait_for_model(bus, second)
        shutil.rmtree(tmp_path / "b")
        (tmp_path / "b").mkdir()
        for file in sorted((tmp_path / "c").iterdir(), key=lambda file: file.suffix != ".json"):
            for length in (100, None):
                (given / file.name).write_bytes(file.read_bytes()[:length])
                time.sleep(0.03)  # so that the worker is likely to see each part
        wait_for_model(bus, third)
        assert Archives(bus).contents(third)
    assert sample(metrics, "model_swaps_total") == 2
    assert sample(metrics, "models_refused_total") == 0


def test_a_damaged_folder_is_refused_and_the_old_model_goes_on(state, given, write_model):
    first = write_model(given, "first")
    with sidecar(state, given) as service:
        damage(given / "model.json")
        assert "model.json is damaged" in service.until(lambda s: s["refused"])["refused"][0]
        assert sample(service.worker, "models_refused_total") == 1 and service.runs(first)
    with sidecar(state, given) as service:
        assert service.first_model == first and service.learning()["refused"]
        shutil.rmtree(given)
        unfit = write_model(given, "unfit", freeup_onnx=b"no network")
        service.until(lambda status: f"{unfit} does not run" in status["refused"][-1])
        assert service.kept() == [first, None, None]
        service.runs(write_model(given, "second"))
        service.until(lambda status: not status["refused"])
        bus = service.front.gateway.bus
        with pytest.raises(ModelError, match="not a model folder"):
            Loader(bus, Metrics(bus), given.with_name("typo"), "cpu", False)


def test_a_worker_that_starts_before_redis_never_scores_with_the_starter(
    own_redis, state, given, write_model, trainer, monkeypatch
):
    monkeypatch.setattr("oddflow.service.worker.loader.MONITOR_SECONDS", PATIENCE)
    with sidecar(state, learn_flows=200) as service:
        service.sees(200)
        service.runs(learned := trainer.gives("learned"))
    own_redis.stop()
    bus = RedisBus(own_redis.url, lease=1)
    with real_worker(bus) as (metrics, first):
        own_redis.start()
        bus.put(
            Queue.UPLOAD,
            Message("id", "inbox", encode(HeadBatch(heads_from([1]), Origin.UPLOAD, 0))),
        )
        with gateway_on(bus, state):
            (reply,) = wait_until(lambda: replies(bus, "inbox"), PATIENCE)
    assert decode(reply, Reply).model == learned != first
    assert sample(metrics, "model_swaps_total") == 0


def test_a_gateway_that_is_asked_to_take_over_keeps_the_models_and_thresholds(
    redis_url, tmp_path, given, write_model
):
    bus = RedisBus(redis_url, lease=1)
    first = write_model(given, "first")
    with sidecar(tmp_path / "one", given, bus) as service:
        service.runs(second := write_model(given, "second"))
        service.post("rollback")
        raw = service.front.http.put("/thresholds", json={"thresholds": {"score": 7}}).json()
        (tmp_path / "two").mkdir()
        with gateway_on(bus, tmp_path / "two") as other:
            assert other.http.get("/model").json()["learning"] is None
            assert "/monitor/takeover" in other.http.post("/model/rollback").json()["detail"]
            assert other.http.post("/monitor/takeover").status_code == 204
            wait_until(lambda: service.front.http.get("/learning").status_code == 503)
            assert other.http.get("/thresholds").json() == raw
    kept = [folder.read(tmp_path / "two/models" / role)[0].id for role in ("current", "previous")]
    assert kept == [first, second]


def test_a_restart_of_the_one_worker_with_the_option_is_no_removal(
    state, given, write_model, monkeypatch
):
    monkeypatch.setattr("oddflow.service.monitor.registry.REMOVAL_SECONDS", 0.1)
    model, bus = write_model(given, "given"), MemoryBus(lease=1)
    state.mkdir()
    with gateway_on(bus, state) as front:

        def current():
            return (front.http.get("/learning").json()["current"] or {}).get("id")

        with ExitStack() as with_option:
            with_option.enter_context(real_worker(bus, given))
            wait_until(current)
            with real_worker(bus) as (_, first):
                wait_until(lambda: len(front.gateway.monitor.control.workers) == 2)
                with_option.close()
                time.sleep(0.5)
                assert current() == first == model
        with real_worker(bus):
            wait_for_model(bus, folder.read(folder.STARTER)[0].id)
