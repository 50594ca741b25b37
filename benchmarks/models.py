"""Whole models, FreeUp and the neighbours beside their peers: python -m benchmarks.models.

On a CPU everything runs on one core. Flows come from --capture. For the rows on distinct flows,
their payload sizes and first TTL are drawn afresh, so that the score cache never helps.
"""

import argparse
import os
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import numba
import numpy as np
import torch
from sklearn.neighbors import NearestNeighbors
from threadpoolctl import threadpool_limits

from benchmarks.timing import Rate, Row, measure, print_table
from oddflow.captures import CaptureReader
from oddflow.models import engines
from oddflow.models.cache import distinct_rows
from oddflow.models.disenmamba.network import DisenMamba
from oddflow.models.freeup.network import FreeUp
from oddflow.models.freeup.runtime import OnnxFreeUp
from oddflow.models.model import Model, load
from oddflow.models.neighbours.search import NEAREST, Neighbours
from oddflow.models.presets import PRESETS
from oddflow.models.results import Thresholds
from oddflow.traffic.heads import Heads
from oddflow.traffic.options import TrafficOptions
from oddflow.training.export import export
from oddflow.training.sample import Sample

SAMPLE = Path(__file__).parent.parent / "samples" / "normal.pcap.gz"
FLOWS = {"cpu": 2000, "cuda": 200_000}
FREEUP_BATCHES = {"cpu": (64,), "cuda": (512, 2048)}
NO_ALERTS = Thresholds(raw={"score": np.inf})


def drawn(heads: Heads, count: int, distinct: bool, seed: int = 0) -> Heads:
    rng = np.random.default_rng(seed)
    chosen = heads.take(rng.integers(len(heads), size=count))
    if distinct:
        sizes = chosen.packets["payload"]
        sizes[:] = np.where(chosen.packets["length"], 2 ** rng.uniform(0, 16, sizes.shape), 0)
        ttl = chosen.offsets[:-1] + np.where(chosen.flows["ip_version"] == 4, 8, 7)
        chosen.data[ttl] = rng.integers(1, 256, count)
    return chosen


def default_rows(model: Model, heads: Heads) -> Iterator[Row]:
    count, device = FLOWS[model.device], model.device

    def judge(flows: Heads, thresholds: Thresholds) -> None:
        model.raw_scores.forget()
        model.judge(flows, thresholds)

    distinct = drawn(heads, count, distinct=True)
    share = len(distinct_rows(model.engines.encode(distinct))[0]) / count
    work = partial(judge, distinct, NO_ALERTS)
    yield (
        "`default`, all detectors, distinct flows",
        scaled(measure(work, count, device), share),
        None,
    )
    repeats = drawn(heads, FLOWS["cuda"], distinct=False)
    work = partial(model.judge, repeats, NO_ALERTS)
    yield "`default`, heads that are in the cache", measure(work, len(repeats), device), None
    work = partial(model.judge, repeats.slice(0, 10_000), Thresholds(raw={"score": -1}))
    yield "`default`, the same, with reasons for all", measure(work, 10_000, device), None


def scaled(rate: Rate, distinct_share: float) -> Rate:
    """Counts only the heads that really were distinct."""
    return rate._replace(flows_per_second=rate.flows_per_second * distinct_share)


def neighbour_rows(heads: Heads) -> Iterator[Row]:
    """A full set of grids, and queries that have no exact match: the worst case."""
    neighbours = Neighbours.fit(drawn(heads, 20_000, distinct=True, seed=1))
    queries = PRESETS["default"].encode(drawn(heads, 5000, distinct=True))
    peer = NearestNeighbors(n_neighbors=NEAREST).fit(neighbours.grids.astype(np.float32))
    yield (
        f"Neighbours among {len(neighbours.grids):,} grids, beside scikit-learn",
        measure(partial(neighbours.score, queries), len(queries), "cpu"),
        measure(partial(peer.kneighbors, queries.astype(np.float32)), len(queries), "cpu"),
    )


@torch.no_grad()
def paper_rows(device: str) -> Iterator[Row]:
    preset = PRESETS["paper"]
    freeup = FreeUp(preset.freeup)
    networks = export(preset, DisenMamba(preset.disenmamba), freeup)
    both = engines.build(networks, None, device).networks
    one = partial(both, networks.probes["tokens"][:1])
    yield (
        "`paper`, one flow through both networks",
        measure(one, 1, device, "from host memory"),
        None,
    )

    def best(network: object, batches: tuple[int, ...] = FREEUP_BATCHES[device]) -> Rate:
        assert callable(network)
        shape = networks.probes["tokens"].shape[1]
        inputs = [torch.randint(256, (n, shape), dtype=torch.uint8, device=device) for n in batches]
        return max(measure(partial(network, batch), len(batch), device) for batch in inputs)

    eager = best(freeup.to(device))
    if device == "cpu":
        runtime = OnnxFreeUp(networks.freeup_onnx)
        yield "FreeUp, `paper`, beside eager", best(lambda batch: runtime(batch.numpy())), eager
        return
    from oddflow.models.cuda import half_freeup

    yield "FreeUp, `paper`, beside eager", best(half_freeup(networks, device)), eager


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True, help="a trained `default` model")
    parser.add_argument("--capture", type=Path, default=SAMPLE)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    if args.device == "cpu":
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        numba.config.NUMBA_NUM_THREADS = 1
        torch.set_num_threads(1)
        threadpool_limits(1)
    model = load(args.model, args.device)
    reader = CaptureReader([args.capture], TrafficOptions(snap_bytes=model.card.snap_bytes))
    heads = Sample.draw(reader, 50_000).flows
    on_cpu = neighbour_rows(heads) if args.device == "cpu" else ()
    rows = [default_rows(model, heads), on_cpu, paper_rows(args.device)]
    print_table(chain(*rows), args.device)


if __name__ == "__main__":
    main()
