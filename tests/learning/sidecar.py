"""`oddflow serve` in this process, with real models and a stand-in for the training process."""

import sys
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from oddflow.service.bus.archive import Archive
from oddflow.service.bus.memory import MemoryBus
from oddflow.service.metrics import Metrics
from oddflow.service.monitor.learning.options import LearningOptions
from oddflow.service.monitor.learning.training_set import Trial
from oddflow.service.roles import working
from oddflow.service.worker.loader import Loader
from oddflow.service.worker.loop import ScoringWorker
from tests.learning.tap import HOUR, flows_at, judged
from tests.service.doubles import Front, gateway_on
from tests.service.processes import wait_until

PATIENCE = 90
# It waits for a model folder or an error to be left at its first argument, and passes that on.
_TRAINER = """
import os, sys, time
print('{"progress": 0.5}', flush=True)
while not os.path.exists(sys.argv[1]):
    time.sleep(0.02)
os.rename(sys.argv[1], result := sys.argv[2] + "/model")
sys.exit(open(result).read() if os.path.isfile(result) else 0)
"""


class Trainer:
    def __init__(self, folder, write_model):
        self._draft, self._result = folder / "draft", folder / "result"
        self._write_model = write_model
        self.command = [sys.executable, "-S", "-c", _TRAINER, self._result]

    def gives(self, name, **networks):
        model = self._write_model(self._draft, name, **networks)
        self._draft.rename(self._result)
        return model

    def fails(self, error):
        self._draft.write_text(error)
        self._draft.rename(self._result)


@contextmanager
def real_worker(bus, folder=None):
    """Yields its metrics, and the ID of the model that it started with."""
    metrics = Metrics(bus)
    loader = Loader(bus, metrics, folder, "cpu", False)
    first = loader.model.card.id
    with working(ScoringWorker(bus, loader, 0.001, metrics), threading.Event()):
        yield metrics, first


@dataclass
class Sidecar:
    front: Front
    worker: Metrics
    first_model: str

    def learning(self):
        return self.front.http.get("/learning").json()

    def until(self, condition):
        return wait_until(lambda: condition(status := self.learning()) and status, PATIENCE)

    def state_becomes(self, state):
        return self.until(lambda status: status["state"] == state)

    def runs(self, model):
        """Waits until the workers and the gateway agree on it."""

        def agreed():
            reply = self.front.http.get("/model").json()
            used = {worker["model"] for worker in reply.get("workers", [])}
            return used == {model} == {self.kept()[0]}

        return wait_until(agreed, PATIENCE)

    def kept(self):
        status = self.learning()
        return [(status[role] or {}).get("id") for role in ("current", "previous", "candidate")]

    def keeps_candidate(self, folder, current, counts):
        """As if it had been tried against `current`, with those counts on each set of flows."""
        sets = dict.fromkeys(("unseen", "confirmed", "marked_normal"), counts)
        trial = Trial(current=current, false_alarm_rate=0.001, **sets)
        with self.front.gateway.monitor.control.changing() as registry:
            registry.add_trained(Archive.read(folder), trial, activate=False)

    def post(self, path):
        return self.front.http.post(f"/model/{path}").status_code

    def sees(self, flows, hour=0, dest_port=0, **options):
        batch = judged(flows_at(hour * HOUR, HOUR, flows, dest_port=dest_port), **options)
        self.front.gateway.monitor.learner.add_scores(batch)


@contextmanager
def sidecar(state, folder=None, bus=None, **options):
    bus = bus or MemoryBus()
    state.mkdir(exist_ok=True)
    with ExitStack() as stack:
        started = []

        def start_worker(monitor):
            if folder is None:
                with monitor.control.changing() as registry:
                    registry.remove_given()
            started.extend(stack.enter_context(real_worker(bus, folder)))

        learning = LearningOptions(**options)
        front = stack.enter_context(
            gateway_on(bus, state, learning=learning, before_running=start_worker)
        )
        yield Sidecar(front, *started)
