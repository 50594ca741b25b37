"""Scores flows with one torch network, which needs no export, calibration or model folder."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from oddflow.errors import ModelError
from oddflow.models.cache import distinct_rows
from oddflow.models.presets import Preset
from oddflow.models.scoring import NetworkScores
from oddflow.models.torch_networks import in_batches
from oddflow.traffic.heads import Heads

NETWORKS = ("disenmamba", "freeup")


@torch.no_grad()
def raw_scores(preset: Preset, name: str, network: nn.Module, heads: Heads) -> NDArray[Any]:
    """Each distinct head is scored once, so that rounding cannot break a tie."""
    tensor = partial(torch.tensor, device=next(network.parameters()).device)
    # Only the half of NetworkScores that belongs to this network is called.
    score = getattr(NetworkScores(preset, network, network, tensor), name)
    tokens = preset.encode(heads)
    first, repeats = distinct_rows(tokens)
    batches = in_batches(tensor(tokens[first]))
    scores: NDArray[Any] = torch.cat([score(batch) for batch in batches]).cpu().numpy()[repeats]
    if not np.isfinite(scores).all():
        raise ModelError(f"{name} gives scores that are not finite: try another seed")
    return scores
