"""The loss of each network on a batch of encoded normal flows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from oddflow.models.disenmamba.network import DisenMamba
from oddflow.models.encoding import fields
from oddflow.models.freeup.network import FreeUp
from oddflow.models.presets import Preset
from oddflow.models.scoring import HALVES, IGNORED, hide, leading_bytes, telling_absences

Tokens = NDArray[Any]
Objective = Callable[[Tokens, np.random.Generator], Tensor]

NOISE_SHARE = 0.1
SWAP_SHARE = 0.3
# How often DisenMamba is asked for a hidden field, so that it learns best those that count most.
ASKED_SHARE = np.sqrt(fields.IMPORTANCE / fields.IMPORTANCE.max())


def disenmamba_objective(network: DisenMamba, preset: Preset) -> Objective:
    device, absences = network.position.device, telling_absences(preset.disenmamba)

    def masked(tokens: Tokens, rng: np.random.Generator) -> Tensor:
        masks = HALVES[np.arange(len(tokens)) % len(HALVES)]
        shown, targets = hide(tokens, masks, absences)
        asked = rng.random(tokens.shape) < ASKED_SHARE
        targets = np.where(asked.reshape(targets.shape), targets, IGNORED)
        return network.masked_loss(*(torch.tensor(x, device=device) for x in (shown, targets)))

    def reconstruct(tokens: Tokens, rng: np.random.Generator) -> Tensor:
        return network.loss(torch.tensor(leading_bytes(tokens, preset), device=device))

    return masked if preset.has_fields else reconstruct


def freeup_objective(network: FreeUp, preset: Preset) -> Objective:
    device = network.filter.device

    def loss(tokens: Tokens, rng: np.random.Generator) -> Tensor:
        # Made to repair fields, the autoencoders cannot learn to copy an odd flow faithfully.
        shown = torch.tensor(_corrupt(tokens, rng), device=device) if preset.has_fields else None
        return network.loss(torch.tensor(tokens, device=device), shown)

    return loss


def _corrupt(tokens: Tokens, rng: np.random.Generator) -> Tokens:
    noisy = np.where(rng.random(tokens.shape) < NOISE_SHARE, rng.permutation(tokens), tokens)
    donors = rng.permutation(tokens)
    swapped = (rng.random(tokens.shape) < SWAP_SHARE)[:, fields.FIRST_OF_ITS_KIND]
    return np.where(swapped & (donors != fields.ABSENT) & (tokens != fields.ABSENT), donors, noisy)
