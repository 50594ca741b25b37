"""Trains one network: batches, the optimiser, early stopping and checkpoints."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from oddflow.errors import ModelError
from oddflow.models.cache import distinct_rows
from oddflow.models.encoding.fields import are_windows
from oddflow.training.checkpoint import Checkpoint, Tensors
from oddflow.training.objectives import Objective, Tokens
from oddflow.training.recipes import Recipe

SECONDS_BETWEEN_SAVES = 10
MAX_CHECKED_FLOWS = 1024
WINDOW_SHARE = 0.25  # of the draws, at most: heads repeat and windows seldom do


@dataclass
class _Progress:
    step: int = 0
    best_step: int = 0
    best_loss: float = math.inf
    stale_checks: int = 0


class Fit:
    """Every random choice follows from the seed and the step, so resuming changes nothing."""

    def __init__(
        self,
        name: str,
        network: nn.Module,
        objective: Objective,
        recipe: Recipe,
        tokens: Tokens,
        held_out: Tokens,
        seed: int,
        effort: float,
    ) -> None:
        self.name, self.network = name, network
        self._objective, self._recipe, self._seed = objective, recipe, seed
        self._chances: NDArray[np.float64] | None
        self._tokens, self._chances = _distinct(tokens) if recipe.step_bounds else (tokens, None)
        self._held_out = np.random.default_rng(seed).permutation(held_out)[:MAX_CHECKED_FLOWS]
        self.steps = recipe.steps(len(self._tokens), effort)
        self._check_every = math.ceil(self.steps / recipe.checks(effort))
        betas = (0.9, 0.98) if recipe.step_bounds else (0.9, 0.999)
        self._trained = [weight for weight in network.parameters() if weight.requires_grad]
        self._optimiser = torch.optim.Adam(self._trained, betas=betas, fused=True)
        self._progress = _Progress()
        self._best: Tensors = {}

    def seconds_needed(self) -> float:
        """An estimate from a few flows, if training does not stop early."""
        flows, rng = self._tokens[:8], np.random.default_rng(0)
        self._objective(flows, rng).backward()  # compiles the kernels
        start = time.perf_counter()
        self._objective(flows, rng).backward()
        return (time.perf_counter() - start) / len(flows) * self._recipe.batch * self.steps

    def run(
        self, checkpoint: Checkpoint | None, on_step: Callable[[int, int], None]
    ) -> dict[str, int]:
        """Leaves the network with the weights that did best on the held-out flows."""
        if checkpoint:
            self._restore(checkpoint)
        progress, saved = self._progress, time.monotonic()
        while not self._finished():
            with _torch_threads(self._recipe.torch_threads):
                self._step()
                if progress.step % self._check_every == 0 or progress.step == self.steps:
                    self._check()
            due = time.monotonic() - saved > SECONDS_BETWEEN_SAVES
            if checkpoint is not None and (due or self._finished()):
                self._save(checkpoint)
                saved = time.monotonic()
            on_step(progress.step, progress.step if self._finished() else self.steps)
        if not self._best:
            raise ModelError(f"training {self.name} diverged: try another --seed")
        self.network.load_state_dict(self._best)
        return {"steps": progress.step, "best_step": progress.best_step}

    def _finished(self) -> bool:
        progress = self._progress
        return progress.step >= self.steps or progress.stale_checks >= self._recipe.patience

    def _step(self) -> None:
        step = self._progress.step
        rng = np.random.default_rng([self._seed, 1, step])
        self._optimiser.param_groups[0]["lr"] = self._recipe.rate_at(step, self.steps)
        self._optimiser.zero_grad()
        self._objective(self._tokens[self._rows(step, rng)], rng).backward()
        if self._recipe.step_bounds:
            nn.utils.clip_grad_norm_(self._trained, 1.0, foreach=True)
        self._optimiser.step()
        self._progress.step += 1

    def _rows(self, step: int, rng: np.random.Generator) -> NDArray[np.intp]:
        count, batch = len(self._tokens), self._recipe.batch
        if self._chances is not None:
            return rng.choice(count, batch, p=self._chances)
        epoch, turn = divmod(step, math.ceil(count / batch))
        order = np.random.default_rng([self._seed, 2, epoch]).permutation(count)
        return order.take(np.arange(turn * batch, (turn + 1) * batch), mode="wrap")

    @torch.no_grad()
    def _check(self) -> None:
        rng, progress = np.random.default_rng(self._seed), self._progress
        batches = np.array_split(self._held_out, max(len(self._held_out) // self._recipe.batch, 1))
        loss = float(np.mean([self._objective(batch, rng).item() for batch in batches]))
        progress.stale_checks += 1
        if loss < progress.best_loss:
            progress.best_loss, progress.best_step, progress.stale_checks = loss, progress.step, 0
            self._best = {key: value.clone() for key, value in self.network.state_dict().items()}

    def _save(self, checkpoint: Checkpoint) -> None:
        progress = torch.tensor(list(vars(self._progress).values()), dtype=torch.float64)
        moments = self._optimiser.state_dict()["state"]
        checkpoint.save(
            {
                f"{self.name}/progress": {"values": progress},
                f"{self.name}/weights": self.network.state_dict(),
                f"{self.name}/best": self._best,
                **{f"{self.name}/adam/{index}": state for index, state in moments.items()},
            }
        )

    def _restore(self, checkpoint: Checkpoint) -> None:
        if not (stored := checkpoint.get(f"{self.name}/progress")):
            return
        step, best_step, best_loss, stale_checks = stored["values"].tolist()
        self._progress = _Progress(int(step), int(best_step), best_loss, int(stale_checks))
        self.network.load_state_dict(checkpoint.get(f"{self.name}/weights"))
        self._best = checkpoint.get(f"{self.name}/best")
        state = self._optimiser.state_dict()
        for index in state["param_groups"][0]["params"]:
            if moments := checkpoint.get(f"{self.name}/adam/{index}"):
                state["state"][index] = moments
        self._optimiser.load_state_dict(state)


@contextmanager
def _torch_threads(count: int | None) -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(count or threads)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _distinct(tokens: Tokens) -> tuple[Tokens, NDArray[np.float64]]:
    """Each distinct head and its chance to be drawn: a busy service must not drown the rest."""
    first, repeats = distinct_rows(tokens)
    order = np.argsort(first)  # fingerprints are salted, so their own order is not repeatable
    weights = np.sqrt(np.bincount(repeats)[order])
    distinct = tokens[first[order]]
    if (later := are_windows(distinct)).any():
        most = weights[~later].sum() * WINDOW_SHARE / (1 - WINDOW_SHARE)
        weights[later] *= min(most / weights[later].sum(), 1)
    return distinct, weights / weights.sum()
