"""A bounded, even sample of the flows in some captures, and its split for training."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from oddflow.errors import ModelError
from oddflow.traffic.heads import Heads

FEWEST_FLOWS = 100
BLOCKS = 50
HOLD_OUT_EVERY = 5


@dataclass(frozen=True)
class Sample:
    heads: Heads  # in order of time
    flows_seen: int

    @staticmethod
    def draw(batches: Iterable[Heads], limit: int, seed: int = 0) -> Sample:
        """Every flow has the same chance, and memory holds little more than `limit` flows."""
        rng = np.random.default_rng(seed)
        kept, tickets = [Heads.empty()], [np.zeros(0)]
        held = seen = 0
        bar = 1.0  # the highest ticket that can still win

        def trim() -> float:
            everyone = np.concatenate(tickets)
            winners = np.sort(np.argsort(everyone)[:limit])
            kept[:], tickets[:] = [Heads.concat(kept).take(winners)], [everyone[winners]]
            return float(tickets[0].max(initial=0))

        for heads in batches:
            drawn = rng.random(len(heads))
            rows = np.flatnonzero(drawn < bar)
            kept.append(heads.take(rows))
            tickets.append(drawn[rows])
            seen, held = seen + len(heads), held + len(rows)
            if held > limit + limit // 4:
                bar, held = trim(), limit
        trim()
        return Sample(kept[0].take(np.argsort(kept[0].flows["start_ns"], kind="stable")), seen)

    def describe(self) -> dict[str, int]:
        """What a model's card says of its training data. Times are Unix seconds."""
        first, last = (int(time) // 10**9 for time in self.heads.flows["start_ns"][[0, -1]])
        return {"flows": len(self.heads), "of_flows": self.flows_seen, "from": first, "to": last}

    def split(self) -> tuple[Heads, Heads]:
        """Flows to learn from, and flows held out for early stopping and calibration.

        Whole blocks of time are held out, from across the sample. Flows that come together are
        alike, so holding out single flows would promise fewer false alarms than new traffic gives.
        """
        count = len(self.heads)
        if count < FEWEST_FLOWS:
            raise ModelError(
                f"too few flows: found {count}, and a model needs at least {FEWEST_FLOWS} "
                "(several thousand is better)"
            )
        held = np.arange(count) * BLOCKS // count % HOLD_OUT_EVERY == HOLD_OUT_EVERY // 2
        return self.heads.take(np.flatnonzero(~held)), self.heads.take(np.flatnonzero(held))
