"""One disentangled Mamba layer: lines 5 to 19 of the paper's Algorithm 1."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from oddflow.models.disenmamba.config import NORM_EPSILON, VIEWS, DisenMambaConfig
from oddflow.models.disenmamba.mamba import MambaBlock

STANDARDISE_EPSILON = 1e-5


class Representations(NamedTuple):
    """What a layer computes on the way. A branch that an ablation removes is None."""

    views: Tensor  # [views, ..., width], every view back in flow order
    shared: Tensor | None  # as views
    private: Tensor | None  # as views
    fused: Tensor  # [..., width]


def to_view(h: Tensor, view: int) -> Tensor:
    """[batch, packets, length, width] as the sequence that a view scans (section 3.2.2).

    The flow view reads packet after packet; the packet view reads one offset across all packets.
    """
    sequence = (h.transpose(1, 2) if "packet" in VIEWS[view] else h).flatten(1, 2)
    return sequence.flip(1) if "reversed" in VIEWS[view] else sequence


def from_view(sequence: Tensor, view: int, packets: int) -> Tensor:
    if "reversed" in VIEWS[view]:
        sequence = sequence.flip(1)
    if "packet" in VIEWS[view]:
        return torch.unflatten(sequence, 1, (-1, packets)).transpose(1, 2)
    return torch.unflatten(sequence, 1, (packets, -1))


def _standardise(h: Tensor) -> Tensor:
    """Equation 9. The floor keeps the root's slope finite on a batch of identical flows."""
    centred = h - h.mean(-2, keepdim=True)
    variance = centred.square().sum(-2, keepdim=True) / (h.shape[-2] - 1)
    return centred / (variance.clamp_min(STANDARDISE_EPSILON**4).sqrt() + STANDARDISE_EPSILON)


def cross_covariance(first: Tensor, second: Tensor) -> Tensor:
    """Equation 8, for [..., batch, width] matrices."""
    covariance = _standardise(first).mT @ _standardise(second) / (first.shape[-2] - 1)
    return covariance.square().sum((-2, -1))


class DisentangledLayer(nn.Module):
    def __init__(self, config: DisenMambaConfig) -> None:
        super().__init__()
        self.config = config
        width, views, ablation = config.width, config.views, config.ablation
        self.scan_norm = nn.RMSNorm(width, NORM_EPSILON) if config.residual else nn.Identity()
        self.blocks = nn.ModuleList(MambaBlock(config) for _ in range(views))

        plain = ablation in ("unidirectional", "summation")
        self.has_shared = not plain and ablation != "no_shared"
        self.has_private = not plain and ablation != "no_private"
        if self.has_shared:
            self.shared = _matrix(width, width)
        if self.has_private:
            if ablation == "no_low_rank":
                self.private = _matrix(views, width, width)
            else:
                self.private_down = _matrix(views, width, config.rank)
                self.private_up = _matrix(views, config.rank, width)
            self.private_fusion = _matrix(views * width, width)

        self.norm = nn.LayerNorm(width, NORM_EPSILON)
        # The paper's two Conv1D, with kernels of one token.
        self.widen = nn.Linear(width, config.feed_forward)
        self.narrow = nn.Linear(config.feed_forward, width)

    def forward(self, h: Tensor, mamba_ssm: bool = False) -> tuple[Tensor, Representations]:
        """[batch, packets, length, width] to the same shape."""
        normal = self.scan_norm(h)
        views = [  # Equation 3.
            from_view(block(to_view(normal, view), mamba_ssm), view, h.shape[1])
            for view, block in enumerate(self.blocks)
        ]
        parts = self.disentangle(torch.stack(views))
        fused = h + parts.fused if self.config.residual else parts.fused
        output = self.narrow(self.widen(self.norm(fused)).relu())
        return fused + output if self.config.residual else output, parts

    def disentangle(self, views: Tensor) -> Representations:
        """Equations 4 to 6 on [views, ..., width]. They are linear, and act on each token alone."""
        shared = views @ self.shared if self.has_shared else None  # Equation 4.
        if not self.has_private:
            return Representations(
                views, shared, None, (views if shared is None else shared).sum(0)
            )

        rest = views
        if shared is not None and self.config.ablation != "no_disentangle":
            rest = views - self._stop_gradient(shared)
        rows = rest.flatten(1, -2)
        if self.config.ablation == "no_low_rank":
            private = (rows @ self.private).view_as(views)
        else:
            private = (rows @ self.private_down @ self.private_up).view_as(views)  # Equation 5.

        fused = torch.cat(private.unbind(), dim=-1) @ self.private_fusion  # Equation 6.
        if shared is not None:
            fused = fused + shared.sum(0)
        return Representations(views, shared, private, fused)

    def disentanglement_loss(self, embeddings: Tensor) -> Tensor:
        """This layer's share of equation 7, from each view's mean token: [views, batch, width]."""
        _, shared, private, _ = self.disentangle(embeddings)
        dropped = self.config.ablation in ("no_disentangle", "no_disentanglement_loss")
        if dropped or shared is None or private is None or embeddings.shape[1] < 2:
            return embeddings.new_zeros(())
        return cross_covariance(self._stop_gradient(shared), private).mean()

    def _stop_gradient(self, shared: Tensor) -> Tensor:
        return shared if self.config.ablation == "no_stop_gradient" else shared.detach()


def _matrix(*shape: int) -> nn.Parameter:
    """[..., inputs, outputs], drawn as nn.Linear draws its weight."""
    bound = shape[-2] ** -0.5
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))
