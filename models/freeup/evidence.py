"""Normal inverse-gamma evidence about a reconstruction. Equation numbers are the paper's."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

FLOOR = 1e-4  # keeps v, alpha - 1 and beta away from zero, where the losses have poles


class Evidence(NamedTuple):
    """NIG(mean, v, alpha, beta).

    One v, alpha and beta stand for many pixels of the mean: a field's, or the whole flow's. So an
    error enters the equations as its mean over those pixels.
    """

    mean: Tensor
    v: Tensor
    alpha: Tensor
    beta: Tensor

    @staticmethod
    def from_head(mean: Tensor, raw: Tensor) -> Evidence:
        """`raw` has v, alpha and beta along its second axis, before their bounds are applied."""
        raw = raw.float()
        # ONNX Runtime's own Softplus is not vectorised, and would take half of all the time.
        softplus = torch.maximum(raw, raw.new_zeros(())) + torch.log(1 + torch.exp(-raw.abs()))
        v, alpha, beta = (softplus + FLOOR).unbind(1)
        return Evidence(mean, v, alpha + 1, beta)

    def fuse(self, other: Evidence) -> Evidence:
        """Equations 12 to 15."""
        v = self.v + other.v
        gap, share = other.mean - self.mean, other.v / v
        # Equation 15's two squares, each a multiple of the gap's.
        beta = self.beta + other.beta + self._pool(gap.square()) * (self.v * share / 2)
        return Evidence(self.mean + share * gap, v, self.alpha + other.alpha + 0.5, beta)

    def uncertainty(self) -> Tensor:
        """Equations 9 and 18: the variance of the mean."""
        return self.beta / (self.v * (self.alpha - 1))

    def nll(self, x: Tensor) -> Tensor:
        """Equation 10: the negative log-likelihood of a Student-t."""
        v, alpha, omega = self.v, self.alpha, 2 * self.beta * (1 + self.v)
        at_mean = 0.5 * torch.log(math.pi * omega / v) + alpha.lgamma() - (alpha + 0.5).lgamma()
        return at_mean + (alpha + 0.5) * torch.log1p(self._pool((x - self.mean) ** 2) * v / omega)

    def penalty(self, x: Tensor) -> Tensor:
        """Equation 11."""
        return self._pool((x - self.mean).abs()) * (2 * self.v + self.alpha)

    def _pool(self, pixels: Tensor) -> Tensor:
        axes = [axis for axis in range(1, self.v.dim()) if self.v.shape[axis] == 1]
        return pixels.mean(axes, keepdim=True) if axes else pixels
