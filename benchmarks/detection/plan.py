"""Which runs each mode needs, and where their results are kept."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oddflow.models.freeup.config import SCORE_ABLATIONS
from oddflow.models.presets import ABLATIONS

Result = dict[str, Any]

MODES = ("main", "dirty", "ablations")
HALVES = ("study", "published")
# Each network in full, then its ablations, and the network that each variant trains.
VARIANTS = {
    variant: network
    for network in dict.fromkeys(ABLATIONS.values())
    for variant in (network, *(name for name in ABLATIONS if ABLATIONS[name] == network))
}


@dataclass(frozen=True)
class Run:
    kind: str  # "main", "dirty", or one of VARIANTS
    preset: str
    effort: float
    set: str
    seed: int

    @property
    def name(self) -> str:
        return f"{self.kind}-{self.preset}-effort{self.effort:g}-{self.set}-seed{self.seed}"

    def result_in(self, work: Path) -> Path:
        return work / "results" / f"{self.name}.json"

    def model_in(self, work: Path) -> Path:
        return work / "models" / self.name


def plan(
    modes: list[str], preset: str, effort: float, sets: list[str], seeds: list[int]
) -> list[Run]:
    """Seed by seed, so that a command which is cut short leaves whole tables."""
    needs = {
        "main": ["main"],
        "dirty": ["main", "dirty"],
        "ablations": [variant for variant in VARIANTS if variant not in SCORE_ABLATIONS],
    }
    kinds = dict.fromkeys(kind for mode in modes for kind in needs[mode])
    runs = (Run(kind, preset, effort, s, seed) for seed in seeds for kind in kinds for s in sets)
    return list(dict.fromkeys(runs))


def results_in(
    work: Path, preset: str, effort: float, sets: list[str] | None, seeds: list[int]
) -> list[Result]:
    stored = (json.loads(path.read_bytes()) for path in sorted(work.glob("results/*.json")))
    return [
        result
        for result in stored
        if (result["preset"], result["effort"]) == (preset, effort)
        and result["seed"] in seeds
        and (not sets or result["set"] in sets)
    ]
