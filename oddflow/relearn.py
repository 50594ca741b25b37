"""The process in which a running service trains: `python -m oddflow.relearn FOLDER DEVICE`.

The folder holds the training set and the plan, and gets the model. Each line of output is a
Report. The process ends when its standard input closes, so it does not outlive the service.
"""

from __future__ import annotations

import os
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from oddflow.errors import OddflowError

if TYPE_CHECKING:
    from oddflow.service.monitor.learning.training_job import Plan, Report
    from oddflow.service.monitor.learning.training_set import TrainingSet

NICENESS = 10
# Where each network's training starts and ends in the whole. Calibration takes the rest.
PARTS = {"disenmamba": (0.05, 0.6), "freeup": (0.6, 0.9)}


def main(folder: Path, device: str) -> int:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    _lower_priority()  # before the imports, which are work too, and start threads of their own

    from oddflow.models.devices import choose_device
    from oddflow.models.folder import MANIFEST
    from oddflow.service.monitor.learning import training_job as job
    from oddflow.service.monitor.learning.training_set import TrainingSet

    try:
        device = choose_device(device)
        plan = job.Plan.model_validate_json((folder / job.PLAN).read_bytes())
        flows = TrainingSet.read(folder / job.TRAINING_SET)
        if not (folder / job.MODEL / MANIFEST).exists():  # or only the trial was interrupted
            _train(folder / job.MODEL, plan, flows, device)
        if (folder / job.CURRENT).exists():
            _compare(folder, plan, flows, device)
    except (OddflowError, OSError) as error:
        _say(job.Report(error=str(error)))
        return 1
    return 0


def _end_with_parent() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(1)


def _lower_priority() -> None:
    """Scoring goes first, both for the processor and when memory runs out."""
    if os.name == "posix":
        os.nice(NICENESS)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _train(out: Path, plan: Plan, flows: TrainingSet, device: str) -> None:
    from oddflow.models.presets import PRESETS
    from oddflow.service.monitor.learning.training_job import Report
    from oddflow.training.sample import Sample
    from oddflow.training.train import Trainer, Watcher

    said = 0.0

    def progress(network: str, step: int, steps: int) -> None:
        nonlocal said
        start, end = PARTS[network]
        if (done := round(start + (end - start) * step / steps, 2)) > said:
            _say(Report(progress=(said := done)))

    sample = Sample(flows.heads, flows.flows_seen, profiles=flows.profiles)
    trainer = Trainer(sample, PRESETS["default"], plan.seed, device, plan.effort)
    trainer.train(out, Watcher(lambda text: _say(Report(note=text)), progress))


def _compare(folder: Path, plan: Plan, flows: TrainingSet, device: str) -> None:
    from oddflow.files import replace_file
    from oddflow.models.model import load
    from oddflow.models.results import Thresholds
    from oddflow.service.monitor.learning.training_job import CURRENT, MODEL, TRIAL
    from oddflow.service.monitor.learning.training_set import Flagged, Trial
    from oddflow.traffic.heads import Heads

    models = [load(folder / name, device) for name in (CURRENT, MODEL)]
    thresholds = Thresholds(plan.false_alarm_rate)

    def flagged(heads: Heads) -> Flagged:
        current, candidate = (
            int((model.judge(heads, thresholds).anomalous == 1).sum()) if len(heads) else 0
            for model in models
        )
        return Flagged(flows=len(heads), by_current=current, by_candidate=candidate)

    trial = Trial(
        current=models[0].card.id,
        false_alarm_rate=plan.false_alarm_rate,
        unseen=flagged(flows.unseen),
        confirmed=flagged(flows.confirmed),
        marked_normal=flagged(flows.marked_normal),
    )
    replace_file(folder / TRIAL, trial.model_dump_json().encode())


def _say(report: Report) -> None:
    print(report.model_dump_json(), flush=True)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2]))
