"""From the tap's flows to a model in use, and on to the next."""

import errno
import json

import numpy as np
import pytest

from oddflow.behaviour.baseline import Baseline
from oddflow.models import folder
from oddflow.service.bus.control import ControlReader, Quota
from oddflow.service.bus.members import backlog_quota
from oddflow.service.bus.memory import MemoryBus
from oddflow.service.monitor.feedback import Feedback
from oddflow.service.monitor.incidents import IncidentManager
from oddflow.service.monitor.learning.training_job import PLAN, TRAINING_SET
from oddflow.service.monitor.learning.training_set import TrainingSet
from oddflow.settings import SettingsError
from tests.learning.sidecar import PATIENCE, sidecar
from tests.learning.tap import confirmed, damage, flows_at, recorded
from tests.service.doubles import capture_from, gateway_on, sample
from tests.service.processes import wait_until


def test_it_learns_trains_and_switches_over_by_itself(state, trainer, caplog):
    caplog.set_level("INFO", "oddflow")
    bus = MemoryBus()
    with sidecar(state, bus=bus, learn_flows=1000) as service:
        http, metrics = service.front.http, service.front.metrics
        assert http.post("/score", content=capture_from(range(1, 50))).status_code == 200
        http.put("/thresholds", json={"false_alarm_rate": 0.01, "thresholds": {"score": 2}})
        assert [service.post(path) for path in ("train", "activate", "rollback")] == [409] * 3
        assert (service.learning()["state"], service.learning()["flows"]) == ("waiting", 0)
        assert ControlReader(bus).read().sampled_share == 1

        service.sees(600)
        assert service.state_becomes("learning")["progress"] == 0.6
        wait_until(lambda: "600 of 1,000 flows" in caplog.text)
        assert backlog_quota(bus).flows == 400
        assert sample(metrics, "learning_progress") == 0.6
        assert sample(metrics, "baseline_flows") == 600
        assert sample(metrics, "learning_state", state="learning") == 1

        service.sees(400, hour=1)
        service.until(lambda status: (status["state"], status["progress"]) == ("training", 0.5))
        assert len(TrainingSet.read(state / "training" / TRAINING_SET).heads) == 1000
        assert service.post("train") == 409
        wait_until(lambda: backlog_quota(bus) == Quota())
        service.runs(model := trainer.gives("first"))
        assert service.state_becomes("watching")["error"] is None
        assert http.get("/thresholds").json() == {"false_alarm_rate": 0.01, "thresholds": {}}
        assert backlog_quota(bus) is None
        assert sample(service.worker, "model_swaps_total") == 1
        assert sample(service.worker, "model_info") == sample(
            service.worker, "model_info", model=model
        )
        assert service.front.gateway.monitor.archives.contents(model).trained_on["name"] == "first"
    assert folder.read(state / "models" / "current")[0].id == model
    assert not (state / "training").exists()
    with sidecar(state) as service:
        assert (service.first_model, service.learning()["state"]) == (model, "watching")
        assert service.learning()["flows"] == 1000


def test_a_failed_training_is_shown_and_tried_again(state, trainer):
    with sidecar(state, learn_flows=200) as service:
        trainer.fails("out of memory")
        service.sees(200)
        assert service.until(lambda status: status["error"])["error"] == "out of memory"
        service.until(lambda status: (status["state"], status["progress"]) == ("training", 0.5))
        assert json.loads((state / "training" / PLAN).read_text())["seed"] == 1
        service.runs(trainer.gives("second try"))
        assert service.state_becomes("watching")["error"] is None


def test_a_candidate_waits_to_be_activated_and_can_be_rolled_back(
    state, trainer, tmp_path, write_model, monkeypatch
):
    marked = flows_at(0, 1, 1, dest_port=7)
    feedback = Feedback(marked, [confirmed(9)])
    monkeypatch.setattr(IncidentManager, "feedback", lambda _: feedback)
    given = write_model(tmp_path / "given", "given")
    with sidecar(state, tmp_path / "given", learn_flows=200) as service:
        service.sees(1100, dest_port=9 * (np.arange(1100) < 100))
        assert service.until(lambda status: status["flows"])["state"] == "watching"
        assert service.post("train") == 202
        flows = TrainingSet.read(state / "training" / TRAINING_SET)
        assert (len(flows.heads), len(flows.confirmed)) == (900 + 10, 100)
    with sidecar(state, tmp_path / "given") as service:  # the training is taken up again
        second = trainer.gives("second")
        service.state_becomes("watching")
        assert service.kept() == [given, None, second] and service.runs(given)
        assert service.post(f"activate?model={'0' * 16}") == 409
        assert [service.post(f"activate?model={second}") for _ in range(2)] == [200, 200]
        assert service.kept() == [second, given, None] and service.runs(second)
        assert service.post("train?activate=true") == 202
        service.runs(third := trainer.gives("third"))
        assert service.post(f"rollback?model={given}") == 409
        assert [service.post(f"rollback?model={second}") for _ in range(2)] == [200, 200]
        assert service.kept() == [second, third, None] and service.runs(second)
    kept = {path.name for path in (state / "models").iterdir()}
    assert kept == {second, third, "current", "previous", "models.json"}


def test_a_trial_is_marked_stale_when_the_rate_or_the_model_changes(
    state, quick, tmp_path, write_model
):
    given = write_model(tmp_path / "given", "given")
    write_model(tmp_path / "candidate", "candidate")
    none = {"flows": 0, "by_current": 0, "by_candidate": 0}
    with sidecar(state, tmp_path / "given") as service:

        def stale():
            return service.learning()["candidate"]["trial"]["stale"]

        service.keeps_candidate(tmp_path / "candidate", given, none)
        assert not stale()
        service.front.http.put("/thresholds", json={"false_alarm_rate": 0.01})
        assert stale() and service.learning()["drift"]["false_alarm_rate"] == 0.01
        service.front.http.delete("/thresholds")
        assert not stale()
        service.runs(write_model(tmp_path / "given", "another"))
        assert stale()


def test_a_model_of_logs_is_not_replaced_and_holds_up_no_backlog(state, trainer, tmp_path):
    (baseline := Baseline()).add(recorded(0, "10.0.0.1").records)
    folder.write_profiles(tmp_path / "given", baseline.to_arrays(), baseline.observed().describe())
    with sidecar(state, tmp_path / "given", bus := MemoryBus(), learn_flows=200) as service:
        service.sees(200)
        service.state_becomes("watching")
        wait_until(lambda: backlog_quota(bus) is None)
        assert service.post("train") == 202  # or 409, had a training begun by itself


def test_replacing_unasked_needs_its_option(state, trainer, tmp_path, write_model):
    write_model(tmp_path / "given", "given")
    with sidecar(state, tmp_path / "given", learn_flows=200, retrain_every="1s") as service:
        service.sees(200)
        service.runs(trainer.gives("second"))


def test_a_model_that_is_given_during_training_stays(state, trainer, tmp_path, write_model):
    with sidecar(state, learn_flows=200) as service:
        service.sees(200)
        service.until(lambda status: status["progress"] == 0.5)
    given = write_model(tmp_path / "given", "given")
    with sidecar(state, tmp_path / "given") as service:
        learned = trainer.gives("learned")
        service.state_becomes("watching")
        assert service.kept() == [given, None, learned]


def test_a_model_that_no_worker_can_run_is_taken_back(state, trainer, tmp_path, write_model):
    given = write_model(tmp_path / "given", "given")
    with sidecar(state, tmp_path / "given", learn_flows=200) as service:
        service.sees(200)
        assert service.post("train?activate=true") == 202
        unfit = trainer.gives("unfit", freeup_onnx=b"no network")
        wait_until(lambda: service.kept() == [given, unfit, None], PATIENCE)
        assert f"model {unfit} does not run" in service.learning()["refused"][0]
        assert sample(service.worker, "models_refused_total") == 1
        assert sample(service.worker, "model_swaps_total") == 0


def test_a_first_model_that_no_worker_can_run_is_a_failure(state, trainer):
    with sidecar(state, learn_flows=200) as service:
        service.sees(200)
        trainer.gives("unfit", freeup_onnx=b"no network")
        assert "No worker can run" in service.state_becomes("failed")["summary"]
        assert service.post("train?activate=true") == 202
        service.runs(trainer.gives("fit"))
        service.state_becomes("watching")


def test_a_damaged_current_model_gives_way_to_the_previous(state, trainer):
    with sidecar(state, learn_flows=200) as service:
        service.sees(200)
        service.runs(first := trainer.gives("first"))
        service.state_becomes("watching")
        service.post("train?activate=true")
        service.runs(trainer.gives("second"))
    damage(next((state / "models" / "current").glob("*.onnx")))
    (state / "models" / "models.json").write_text("{")
    with sidecar(state) as service:
        assert service.first_model == first and service.kept() == [first, None, None]
        assert "does not match its checksum" in service.learning()["refused"][0]
        assert sample(service.front.metrics, "models_refused_total") == 1
    assert (state / "models" / "refused" / "model.json").exists()


def test_models_that_a_newer_release_kept_are_left_alone(state):
    (state / "models").mkdir(parents=True)
    (state / "models" / "models.json").write_text('{"format_version": 99}')
    with pytest.raises(SettingsError, match="newer oddflow"), gateway_on(MemoryBus(), state):
        pass


def test_a_full_disk_is_counted_and_all_is_saved_later(state, trainer, monkeypatch):
    def no_room(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with sidecar(state, learn_flows=200) as service:

        def failed(what):
            return sample(service.front.metrics, "write_errors_total", what=what)

        with monkeypatch.context() as full:
            full.setattr("os.fsync", no_room)
            service.sees(200)
            assert "No space" in service.until(lambda status: status["error"])["error"]
            wait_until(lambda: failed("training") and failed("baseline"), PATIENCE)
        wait_until(lambda: (state / "training" / PLAN).exists(), PATIENCE)
        service.runs(first := trainer.gives("first"))
        service.state_becomes("watching")
        service.post("train")
        second = trainer.gives("second")
        service.state_becomes("watching")
        wait_until((state / "models" / "candidate").exists)
        with monkeypatch.context() as full:
            full.setattr("os.fsync", no_room)
            assert service.post("activate") == 507 and service.runs(first) and failed("models")
            put = service.front.http.put("/thresholds", json={"false_alarm_rate": 0.1})
            assert put.status_code == 507
        assert service.front.http.get("/thresholds").json()["false_alarm_rate"] == 0.001
        assert service.post("activate") == 200
    with sidecar(state) as service:
        assert service.kept() == [second, first, None] and service.learning()["flows"] == 200


def test_drift_is_reported_and_replaces_nothing(state, quick, tmp_path, write_model, caplog):
    given = write_model(tmp_path / "given", "given")
    with sidecar(state, tmp_path / "given") as service:
        for hour in range(25):
            service.sees(1000, hour, anomalous=np.arange(1000) < 20, model=given)
        status = service.until(lambda status: status["flows"] and status["drift"]["drifting"])
        wait_until(lambda: "drift: 2% of flows are flagged, where 0.1% was set" in caplog.text)
        assert (status["state"], status["drift"]["alarm_rate"]) == ("watching", 0.02)
        names = ("drift", "alarm_rate", "false_alarm_rate")
        wait_until(lambda: [sample(service.front.metrics, n) for n in names] == [1, 0.02, 0.001])
