"""The two presets: what each reads of a flow, and the sizes of its networks."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from numpy.typing import NDArray

from oddflow.errors import ModelError
from oddflow.models.disenmamba import config as disenmamba_config
from oddflow.models.disenmamba.config import DisenMambaConfig
from oddflow.models.encoding import fields, grid, raw
from oddflow.models.freeup import config as freeup_config
from oddflow.models.freeup.config import FreeUpConfig
from oddflow.traffic.heads import Heads

# Each ablation, and the network that it changes.
ABLATIONS: dict[str, str] = {
    **dict.fromkeys(disenmamba_config.ABLATIONS, "disenmamba"),
    **dict.fromkeys(freeup_config.ABLATIONS, "freeup"),
}


@dataclass(frozen=True)
class Preset:
    name: str
    encoding: str  # "fields2", "bytes", or "fields" in a model of the grid's version 1
    disenmamba: DisenMambaConfig
    freeup: FreeUpConfig

    @property
    def has_fields(self) -> bool:
        """Only the field grid has a neighbour detector."""
        return self.encoding != "bytes"

    @property
    def grid_version(self) -> int:
        """Of the grid that the neighbours read, and the networks too if they read fields."""
        return 1 if self.encoding == "fields" else fields.VERSION

    @property
    def snap_bytes(self) -> int:
        return grid.SNAP_BYTES if self.has_fields else raw.SNAP_BYTES

    @property
    def encode(self) -> Callable[[Heads], NDArray[Any]]:
        """Heads to one row of tokens for each flow, which every detector reads."""
        return partial(grid.encode, version=self.grid_version) if self.has_fields else raw.encode

    def ablated(self, names: Iterable[str]) -> Preset:
        configs = {"disenmamba": self.disenmamba, "freeup": self.freeup}
        changed: dict[str, Any] = {}
        for name in names:
            if name not in ABLATIONS:
                raise ModelError(f"no ablation is called {name!r}: try {', '.join(ABLATIONS)}")
            network = ABLATIONS[name]
            if network in changed:
                raise ModelError(f"{network} takes one ablation at a time")
            changed[network] = replace(configs[network], ablation=name)  # type: ignore[type-var]
        return replace(self, **changed)


PATCH = 8  # fields in one of DisenMamba's tokens

PRESETS = {
    "default": Preset(
        "default",
        "fields2",
        DisenMambaConfig(
            packets=fields.ROWS,
            length=fields.COLUMNS // PATCH,
            patch=PATCH,
            predicts_all_absences=False,
            layers=2,
            state=8,
            expand=1,
            feed_forward=64,
            residual=True,
            fixed_decay=True,
            objective="masked",
            disentangle_weight=0.01,
        ),
        FreeUpConfig(
            image="fields",
            dense=True,
            channels=9,
            side=fields.ROWS,
            latent=64,
            cutoff=2.0,
            frequency_weight=0.1,
            nll_weight=1e-3,
            penalty_weight=1e-5,
        ),
    ),
    "paper": Preset("paper", "bytes", DisenMambaConfig(), FreeUpConfig()),
}
