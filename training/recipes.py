"""How each preset's networks are trained."""

from __future__ import annotations

import math
from dataclasses import dataclass

WARM_UP_SHARE = 0.08


@dataclass(frozen=True)
class Recipe:
    learning_rate: float
    batch: int
    epochs: int
    patience: int  # checks of the held-out flows without a new best, before training stops
    # With bounds on the steps, an epoch counts each distinct head once, the learning rate rises
    # and falls, and gradients are clipped. Without, it is plain Adam, as in the papers.
    step_bounds: tuple[int, int] | None = None
    # torch's threads spin while they wait. Beside DisenMamba's own threads, or any other busy
    # process, that makes a step of many small operations tens of times slower. None uses them all.
    torch_threads: int | None = 1

    def steps(self, rows: int, effort: float) -> int:
        steps = self.epochs * math.ceil(rows / self.batch)
        if self.step_bounds:
            steps = min(max(steps, self.step_bounds[0]), self.step_bounds[1])
        return max(1, round(steps * effort))

    def checks(self, effort: float) -> int:
        return 10 if self.step_bounds else max(1, round(self.epochs * effort))

    def rate_at(self, step: int, steps: int) -> float:
        if not self.step_bounds:
            return self.learning_rate
        progress = (step + 0.5) / steps
        rise, fall = progress / WARM_UP_SHARE, (1 - progress) / (1 - WARM_UP_SHARE)
        return self.learning_rate * min(rise, fall)


RECIPES = {
    "default": {
        "disenmamba": Recipe(1e-2, batch=32, epochs=50, patience=4, step_bounds=(1200, 4000)),
        "freeup": Recipe(3e-3, batch=32, epochs=50, patience=4, step_bounds=(1500, 2500)),
    },
    "paper": {
        "disenmamba": Recipe(1e-4, batch=128, epochs=50, patience=5),
        "freeup": Recipe(1e-3, batch=128, epochs=60, patience=5, torch_threads=None),
    },
}
