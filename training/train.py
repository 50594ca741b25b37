"""From a sample of normal flows to a model folder."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from oddflow.models import folder
from oddflow.models.disenmamba.network import DisenMamba
from oddflow.models.freeup.network import FreeUp
from oddflow.models.presets import Preset
from oddflow.traffic.heads import Heads
from oddflow.training.calibrate import calibrate
from oddflow.training.checkpoint import Checkpoint
from oddflow.training.export import export
from oddflow.training.fit import WINDOW_SHARE, Fit
from oddflow.training.objectives import disenmamba_objective, freeup_objective
from oddflow.training.recipes import RECIPES
from oddflow.training.sample import Sample

LONG_SECONDS = 1800


@dataclass(frozen=True)
class Watcher:
    """Hears how training goes."""

    note: Callable[[str], None] = lambda text: None
    progress: Callable[[str, int, int], None] = lambda network, step, steps: None


def _training_sets(sample: Sample, preset: Preset) -> tuple[Heads, Heads]:
    """What the networks learn, and what tells them when to stop."""
    split, windows = sample.split, sample.window_split
    if not preset.has_fields:  # raw bytes cannot show that they are a window, and most are noise
        return split.learned, split.held_out
    if windows is None:
        return sample.learned, split.held_out
    most = round(len(split.held_out) * WINDOW_SHARE / (1 - WINDOW_SHARE))
    rows = np.random.default_rng(0).permutation(len(windows.held_out))[:most]
    return sample.learned, Heads.concat([split.held_out, windows.held_out.take(rows)])


class Trainer:
    """`effort` scales the number of steps. `device` is what `choose_device` gave."""

    def __init__(
        self, sample: Sample, preset: Preset, seed: int = 0, device: str = "cpu", effort: float = 1
    ) -> None:
        self._sample, self._preset, self._seed, self._device = sample, preset, seed, device
        learned, held_out = map(preset.encode, _training_sets(sample, preset))
        torch.manual_seed(seed)
        self.disenmamba = DisenMamba(preset.disenmamba, threads=torch.get_num_threads()).to(device)
        torch.manual_seed(seed)
        self.freeup = FreeUp(preset.freeup).to(device)
        if preset.freeup.dense:
            self.freeup.centre_on(torch.tensor(learned[:: 1 + len(learned) // 2048], device=device))
        recipes = RECIPES[preset.name]
        parts = {
            "disenmamba": (self.disenmamba, disenmamba_objective(self.disenmamba, preset)),
            "freeup": (self.freeup, freeup_objective(self.freeup, preset)),
        }
        self.fits = {
            name: Fit(name, *part, recipes[name], learned, held_out, seed, effort)
            for name, part in parts.items()
        }
        self._run = hashlib.sha256(repr((preset, recipes, seed, effort)).encode())
        self._run.update(learned.data)
        self._run.update(held_out.data)

    def train(self, out: Path, watcher: Watcher, with_neighbours: bool = True) -> None:
        """Writes the model to `out`, where it also keeps the checkpoint until then."""
        folder.prepare(out)
        checkpoint = Checkpoint(out / folder.CHECKPOINT, self._run.hexdigest()[:16])
        if checkpoint:
            watcher.note("Resuming the training that was interrupted.")
        if self._device == "cpu" and self._preset.name == "paper":
            self._say_if_long(watcher)
        trained_on: dict[str, Any] = {**self._sample.describe(), "seed": self._seed}
        if with_neighbours:
            trained_on["learned_spans"] = self._sample.split.learned_spans
        for name, fit in self.fits.items():
            trained_on[name] = fit.run(checkpoint, partial(watcher.progress, name))
        networks = export(self._preset, self.disenmamba, self.freeup)
        fitted = calibrate(networks, self._sample, self._device, with_neighbours)
        profiles = self._sample.profiles if with_neighbours else None  # both tell of one network
        folder.write(out, folder.Contents(networks, *fitted, trained_on, profiles))
        checkpoint.remove()

    def _say_if_long(self, watcher: Watcher) -> None:
        seconds = sum(fit.seconds_needed() for fit in self.fits.values())
        if seconds > LONG_SECONDS:
            hours = seconds / 3600
            length = f"{hours / 24:.1f} days" if hours >= 24 else f"{hours:.1f} hours"
            watcher.note(
                f"Training the paper preset may take {length} on this CPU. "
                "A GPU, or the default preset, takes minutes. An interrupted run resumes."
            )
