"""One run: train, score both halves of the test files, and write the result."""

import json
import resource
import time
from dataclasses import asdict
from pathlib import Path

from benchmarks.detection.data import LabelledSet
from benchmarks.detection.plan import VARIANTS, Result, Run
from oddflow.files import replace_file
from oddflow.models import folder
from oddflow.models.devices import choose_device
from oddflow.models.freeup.config import SCORE_ABLATIONS
from oddflow.models.freeup.network import FreeUp
from oddflow.models.model import load
from oddflow.models.presets import ABLATIONS, PRESETS
from oddflow.models.threads import usable_cores
from oddflow.training.evaluation.alone import raw_scores
from oddflow.training.evaluation.baselines import Baselines
from oddflow.training.evaluation.compare import Panel
from oddflow.training.outliers import least_like_the_rest
from oddflow.training.train import Trainer, Watcher

COST_FILE = "cost.json"
OUTLIERS_LISTED = 10  # as many as `oddflow train` shows


def make(run: Run, data: Path, work: Path, device: str) -> None:
    labelled, device = LabelledSet(data, PRESETS[run.preset].snap_bytes), choose_device(device)
    if run.kind in VARIANTS:
        result = _one_network(run, labelled, device)
    else:
        result = _whole_model(run, labelled, run.model_in(work), device)
    path = run.result_in(work)
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, json.dumps(asdict(run) | result).encode())


def _whole_model(run: Run, labelled: LabelledSet, out: Path, device: str) -> Result:
    planted = labelled.plant(run.seed) if run.kind == "dirty" else {}
    if not (out / folder.MANIFEST).exists():
        _train(run, labelled, out, device)
    model = load(out, device)
    panel, cost = Panel(model, Baselines.from_heads(labelled.training.heads)), out / COST_FILE
    result = {
        "model": model.card.id,
        "cost": json.loads(cost.read_bytes()) if cost.exists() else None,
        **labelled.compare(panel.score([labelled.test_flows()]), panel.with_thresholds),
    }
    if planted:
        ids = {int(flow_id) for heads in planted.values() for flow_id in heads.flows["flow_id"]}
        training = labelled.training.heads
        listed = least_like_the_rest(training, model.contents.neighbours, OUTLIERS_LISTED)
        result["planted"] = {name: len(heads) for name, heads in planted.items()}
        result["listed"] = [record["flow_id"] in ids for record in listed]
    return result


def _train(run: Run, labelled: LabelledSet, out: Path, device: str) -> None:
    resumed, start = (out / folder.CHECKPOINT).exists(), time.monotonic()
    trainer = Trainer(labelled.training, PRESETS[run.preset], run.seed, device, run.effort)
    trainer.train(out, Watcher())
    if not resumed:  # the time of a resumed run is only a part of its cost
        cost = {
            "seconds": time.monotonic() - start,
            "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
            "on": f"{usable_cores()}-core CPU" if device == "cpu" else "GPU",
        }
        replace_file(out / COST_FILE, json.dumps(cost).encode())


def _one_network(run: Run, labelled: LabelledSet, device: str) -> Result:
    """The full FreeUp also scores as each ablation that changes only its score."""
    name, full = VARIANTS[run.kind], PRESETS[run.preset]
    preset = full.ablated([run.kind] if run.kind in ABLATIONS else [])
    fit = Trainer(labelled.training, preset, run.seed, device, run.effort).fits[name]
    steps = fit.run(None, lambda step, steps: None)
    heads = labelled.test_flows()
    scores = {run.kind: raw_scores(preset, name, fit.network, heads)}
    for ablation in SCORE_ABLATIONS if run.kind == "freeup" else ():
        variant = full.ablated([ablation])
        network = FreeUp(variant.freeup).to(device)
        network.load_state_dict(fit.network.state_dict())
        scores[ablation] = raw_scores(variant, name, network, heads)
    return steps | labelled.compare(scores)
