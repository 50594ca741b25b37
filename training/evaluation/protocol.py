"""The papers' protocol: random training flows, a balanced test set, and several seeds."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from oddflow.errors import ModelError
from oddflow.models.presets import Preset
from oddflow.traffic.heads import Heads
from oddflow.training.evaluation.alone import raw_scores
from oddflow.training.evaluation.metrics import Metrics, separation
from oddflow.training.sample import Sample
from oddflow.training.train import LONG_SECONDS, Trainer, Watcher


@dataclass(frozen=True)
class Draw:
    seed: int
    training: Sample
    normal: Heads
    anomalous: Heads


@dataclass(frozen=True)
class Protocol:
    train_flows: int
    test_flows: int  # of each kind
    seeds: range

    def draws(self, normal: Iterable[Heads], anomalous: Iterable[Heads]) -> Iterator[Draw]:
        """The captures are read once, into pools that hold enough for every seed."""
        needed = self.train_flows + self.test_flows
        normal_pool = self._pool(normal, needed, "normal", "--train-flows or --test-flows")
        anomalous_pool = self._pool(anomalous, self.test_flows, "anomalous", "--test-flows")
        for seed in self.seeds:
            rng = np.random.default_rng(seed)
            rows = rng.choice(len(normal_pool), needed, replace=False)
            training = normal_pool.take(np.sort(rows[: self.train_flows]))  # in order of time
            yield Draw(
                seed,
                Sample(training, len(training)),
                normal_pool.take(rows[self.train_flows :]),
                anomalous_pool.take(
                    rng.choice(len(anomalous_pool), self.test_flows, replace=False)
                ),
            )

    def _pool(self, batches: Iterable[Heads], needed: int, kind: str, options: str) -> Heads:
        pool = Sample.draw(batches, needed * len(self.seeds)).flows
        if len(pool) < needed:
            raise ModelError(
                f"too few {kind} flows: found {len(pool):,}, and the protocol needs {needed:,}. "
                f"Give more captures, or lower {options}"
            )
        return pool


def trial(
    draw: Draw, preset: Preset, device: str, effort: float, watcher: Watcher
) -> dict[str, Metrics]:
    """Trains both networks on the draw's training flows, and tests each."""
    results = {}
    test = Heads.concat([draw.normal, draw.anomalous])
    for name, fit in Trainer(draw.training, preset, draw.seed, device, effort).fits.items():
        if device == "cpu" and (seconds := fit.seconds_needed()) > LONG_SECONDS:
            watcher.note(f"{name} may take {seconds / 3600:.1f} hours a seed on this CPU.")
        fit.run(None, partial(watcher.progress, name))
        scores = raw_scores(preset, name, fit.network, test)
        results[name] = separation(*np.split(scores, [len(draw.normal)]))
    return results
