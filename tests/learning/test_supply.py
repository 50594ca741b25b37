"""`--model`, and which of several models a worker uses."""

import shutil
import time
from dataclasses import replace

import pytest

from oddflow.errors import ModelError
from oddflow.models import folder
from oddflow.service.bus import Message, Queue
from oddflow.service.bus.memory import MemoryBus
from oddflow.service.bus.messages import decode_reply, encode_batch
from oddflow.service.bus.redis import RedisBus
from oddflow.service.bus.registry import Catalogue
from oddflow.service.bus.workers import Fleet, ready_workers
from oddflow.service.metrics import Metrics
from oddflow.service.worker.loader import ModelSupply
from tests.learning.sidecar import PATIENCE, real_worker, sidecar
from tests.learning.tap import damage
from tests.service.doubles import gateway_on, heads_from, sample
from tests.service.processes import wait_until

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
    monkeypatch.setattr("oddflow.service.worker.watch.SETTLE_SECONDS", PATIENCE)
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
        assert Catalogue(bus).contents(third)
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
            ModelSupply(bus, Metrics(bus), given.with_name("typo"), "cpu", False)


def test_a_batch_that_was_cut_for_the_earlier_model_is_scored_by_it(
    given, write_model, monkeypatch
):
    def describe(contents, model, describe=folder.describe):
        card = describe(contents, model)
        return replace(card, snap_bytes=1600) if card.trained_on.get("name") == "wide" else card

    def scored_by(snap_bytes):
        body = encode_batch(heads_from([1]), snap_bytes, time.time())
        bus.put(Queue.UPLOAD, Message("ticket", "inbox", body))
        return decode_reply(wait_until(lambda: bus.replies("inbox"))[0]).header.model

    monkeypatch.setattr(folder, "describe", describe)
    narrow = write_model(given, "narrow")
    with real_worker(bus := MemoryBus(), given):
        wait_for_model(bus, narrow)
        wait_for_model(bus, wide := write_model(given, "wide"))
        assert (scored_by(512), scored_by(1600)) == (narrow, wide)
        assert (Fleet.on(bus).least_snap_bytes, Fleet.on(bus).snap_bytes) == (512, 1600)


def test_a_worker_that_starts_before_redis_never_scores_with_the_starter(
    own_redis, state, given, write_model, trainer, monkeypatch
):
    monkeypatch.setattr("oddflow.service.worker.loader.GATEWAY_SECONDS", PATIENCE)
    with sidecar(state, learn_flows=200) as service:
        service.sees(200)
        service.runs(learned := trainer.gives("learned"))
    own_redis.stop()
    bus = RedisBus(own_redis.url, lease=1)
    with real_worker(bus) as (metrics, first):
        own_redis.start()
        bus.put(Queue.UPLOAD, Message("ticket", "inbox", encode_batch(heads_from([1]), 512, 0)))
        with gateway_on(bus, state):
            (reply,) = wait_until(lambda: bus.replies("inbox"), PATIENCE)
    assert decode_reply(reply).header.model == learned != first
    assert sample(metrics, "model_swaps_total") == 0


def test_a_gateway_with_a_new_state_folder_takes_over_the_models(tmp_path, given, write_model):
    bus = MemoryBus(lease=2)
    first = write_model(given, "first")
    with sidecar(tmp_path / "one", given, bus) as service:
        service.runs(second := write_model(given, "second"))
        service.post("rollback")
        (tmp_path / "two").mkdir()
        with gateway_on(bus, tmp_path / "two") as standby:
            assert standby.http.get("/model").json()["learning"] is None
            assert standby.http.post("/model/rollback").status_code == 503
    with gateway_on(bus, tmp_path / "two") as front:
        wait_until(lambda: front.http.get("/learning").json().get("current"), PATIENCE)
    kept = [folder.read(tmp_path / "two/models" / role)[0].id for role in ("current", "previous")]
    assert kept == [first, second]
