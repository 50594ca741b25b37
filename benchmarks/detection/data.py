"""A labelled set: its flows, the two halves of its test files, and a dirty training sample."""

import sys
import zlib
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.detection.plan import HALVES
from oddflow.captures import CaptureReader
from oddflow.traffic.heads import Heads
from oddflow.traffic.options import TrafficOptions
from oddflow.training.evaluation.compare import Columns, Evaluation, compare
from oddflow.training.sample import Sample

SUFFIX = ".pcap.gz"
PLANTED_SHARE = 0.01


def halves_of(flows: NDArray[Any]) -> NDArray[np.int64]:
    """Each flow's index in HALVES. It follows from the endpoints, whichever opened the flow."""

    def half(flow: np.void) -> int:
        ends = (flow[f"{s}_ip"].tobytes() + flow[f"{s}_port"].tobytes() for s in ("src", "dest"))
        return zlib.crc32(b"".join(sorted(ends))) % 2

    return np.array([half(flow) for flow in flows], np.int64)


class LabelledSet:
    def __init__(self, folder: Path, snap_bytes: int) -> None:
        self._folder, self._options = folder, TrafficOptions(snap_bytes=snap_bytes, windows=False)

    def _read(self, path: Path) -> Heads:
        return Sample.draw(CaptureReader([path], self._options), sys.maxsize).heads

    @cached_property
    def training(self) -> Sample:
        heads = self._read(self._folder / f"train{SUFFIX}")
        return Sample(heads, len(heads))

    @cached_property
    def normal(self) -> Heads:
        return self._read(self._folder / f"normal{SUFFIX}")

    @cached_property
    def classes(self) -> dict[str, Heads]:
        paths = sorted(self._folder.glob(f"anomalous/*{SUFFIX}"))
        return {path.name.removesuffix(SUFFIX): self._read(path) for path in paths}

    def test_flows(self) -> Heads:
        return Heads.concat([self.normal, *self.classes.values()])

    def compare(
        self, scores: Columns, with_thresholds: Collection[str] = ()
    ) -> dict[str, Evaluation]:
        """Each half's evaluation, from the scores of `test_flows`."""
        files = [self.normal, *self.classes.values()]
        file = np.repeat(np.arange(len(files)), [len(heads) for heads in files])
        halves = np.concatenate([halves_of(heads.flows) for heads in files])
        evaluations = {}
        for index, half in enumerate(HALVES):
            masks = [(file == number) & (halves == index) for number in range(len(files))]
            normal, *others = ({name: s[mask] for name, s in scores.items()} for mask in masks)
            named = zip(self.classes, others, masks[1:], strict=True)
            classes = {name: columns for name, columns, mask in named if mask.any()}
            evaluations[half] = compare(normal, classes, with_thresholds)
        return evaluations

    def plant(self, seed: int) -> dict[str, Heads]:
        """Moves study flows of every other class into training, and returns them.

        The seed chooses the classes, so that two seeds plant every class between them.
        """
        rng, clean = np.random.default_rng(seed), self.training.heads
        names = list(self.classes)[seed % min(2, len(self.classes)) :: 2]
        total = max(round(PLANTED_SHARE * len(clean)), len(names))
        planted = {}
        for name, share in zip(names, np.array_split(np.arange(total), len(names)), strict=True):
            heads = self.classes[name]
            study = np.flatnonzero(halves_of(heads.flows) == HALVES.index("study"))
            rows = rng.permutation(study)[: min(len(share), len(study) // 2)]
            planted[name] = heads.take(rows)
            planted[name].flows["start_ns"] = rng.choice(clean.flows["start_ns"], len(rows))
            self.classes[name] = heads.take(np.setdiff1d(np.arange(len(heads)), rows))
        dirty = Heads.concat([clean, *planted.values()])
        in_time = dirty.take(np.argsort(dirty.flows["start_ns"], kind="stable"))
        self.training = Sample(in_time, len(in_time))
        return planted
