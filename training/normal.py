"""Reading the traffic that a model learns from, without the attacks that are plain to see."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from oddflow.addresses import HomeNet
from oddflow.behaviour.baseline import Baseline, to_arrays
from oddflow.errors import ModelError
from oddflow.incidents.review import Review, review
from oddflow.inputs import Batch
from oddflow.traffic.heads import Heads
from oddflow.training.sample import Sample


def read_normal(
    batches: Iterable[Batch], home: HomeNet, limit: int, seed: int = 0
) -> tuple[Sample, Review]:
    """The networks get a sample of the heads, and the profiles come from every record."""
    baseline = Baseline(home)

    def heads_only() -> Iterator[Heads]:
        for heads, records in batches:
            baseline.add(records)
            yield heads

    sample = Sample.draw(heads_only(), limit, seed)
    reviewed = review(baseline.observed())
    if reviewed.observed.contacts.is_empty():
        besides = ", apart from attacks" * bool(reviewed.left_out)
        raise ModelError(f"the input has no flows to learn from{besides}")
    kept = sample.heads.where(~reviewed.excludes(sample.heads.flows))
    return Sample(kept, sample.flows_seen, profiles=to_arrays(reviewed.observed)), reviewed
