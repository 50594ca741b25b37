"""FreeUp's sizes and variants. Importing this does not import torch."""

from dataclasses import dataclass
from typing import Literal, get_args

# The rows of the paper's Table II, which change training, then of Table III, which change
# only the score.
Ablation = Literal[
    "no_high_branch",
    "no_low_branch",
    "no_decoupling",
    "no_frequency_loss",
    "low_branch",
    "high_branch",
    "product_fusion",
    "sum_fusion",
]
ABLATIONS: tuple[Ablation, ...] = get_args(Ablation)
SCORE_ABLATIONS = ABLATIONS[4:]


@dataclass(frozen=True)
class FreeUpConfig:
    """The defaults are the paper's (section V-A); width and latent give its 6.46M parameters."""

    # "bytes": a channel for each packet, evidence for the whole flow, and equation 18's score.
    # "fields": a channel for each bit of the field grid, and evidence and a score for each field.
    image: Literal["bytes", "fields"] = "bytes"
    # For fields: dense autoencoders with two layers of `latent` units, and squared errors.
    dense: bool = False
    channels: int = 8
    side: int = 40
    width: int = 40
    latent: int = 192
    cutoff: float = 5.0
    frequency_weight: float = 1e-2
    nll_weight: float = 1e-2
    penalty_weight: float = 1e-4
    ablation: Ablation | None = None

    @property
    def bands(self) -> tuple[str, ...]:
        """The bands that have an autoencoder."""
        only = {"no_high_branch": "low", "no_low_branch": "high", "no_decoupling": "full"}
        return (only[self.ablation],) if self.ablation in only else ("low", "high")
