"""A bounded, even sample of the flows in some captures."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from oddflow.models.folder import Arrays
from oddflow.traffic.heads import Heads
from oddflow.training import holdout


@dataclass(frozen=True)
class Sample:
    heads: Heads  # in order of time
    flows_seen: int
    learned_before: Sequence[holdout.Span] = ()  # by the networks that are to be calibrated
    habits: Arrays | None = None  # learned from every flow seen, and not from the sample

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

        for batch in batches:
            heads = batch.where(batch.flows["window"] == 0)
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

    @cached_property
    def split(self) -> holdout.Split:
        return holdout.split(self.heads, self.learned_before)
