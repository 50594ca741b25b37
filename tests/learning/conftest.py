from dataclasses import replace

import pytest

from oddflow.models import folder
from tests.learning.sidecar import Trainer
from tests.service.conftest import bus, make_bus, own_redis, redis_url, shared_redis  # noqa: F401


@pytest.fixture(scope="session")
def write_model(trained_model):
    """Writes a model that differs from the trained one in name only, and returns its ID."""
    contents = folder.read(trained_model)[1]

    def write(path, name, **networks):
        named = replace(
            contents,
            trained_on={**contents.trained_on, "name": name},
            networks=replace(contents.networks, **networks),
        )
        folder.write(path, named)
        return folder.read(path)[0].id

    return write


@pytest.fixture
def quick(monkeypatch):
    """Shortens the pauses of the roles that run in this process."""
    for name, seconds in {
        "monitor.control.STEP_SECONDS": 0.03,
        "monitor.learning.learner.STEP_SECONDS": 0.03,
        "monitor.learning.learner.RECORDS_SECONDS": 0.05,
        "monitor.learning.training_job.MIN_PAUSE_SECONDS": 0.5,
        "monitor.loop.WAIT_SECONDS": 0.02,
        "worker.loader.POLL_SECONDS": 0.03,
        "worker.loader.MONITOR_SECONDS": 0.2,
        "worker.loader.SETTLE_SECONDS": 0.2,
        "worker.loop.IDLE_SECONDS": 0.02,
    }.items():
        monkeypatch.setattr(f"oddflow.service.{name}", seconds)


@pytest.fixture
def trainer(quick, tmp_path, write_model, monkeypatch):
    trainer = Trainer(tmp_path, write_model)
    monkeypatch.setattr("oddflow.service.monitor.learning.training_job.COMMAND", trainer.command)
    return trainer


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"
