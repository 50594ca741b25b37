"""FreeUp in float32 torch. Equation numbers are the paper's."""

from __future__ import annotations

from functools import reduce

import torch
from torch import Tensor, nn

from oddflow.models.encoding.fields import IMPORTANCE
from oddflow.models.freeup.autoencoder import Convolutional, Dense
from oddflow.models.freeup.config import SCORE_ABLATIONS, FreeUpConfig
from oddflow.models.freeup.evidence import Evidence

TOKENS = 257  # a byte, or ABSENT
EVIDENCE_BOTTLENECK = 16
COMPLEMENT = {"low": "high", "high": "low"}


def gaussian_filter(side: int, cutoff: float) -> Tensor:
    """The matrix G for which G x G' is the low band of equations 1 to 5.

    A Gaussian factors into one filter along each axis, and each is a circular convolution.
    """
    frequency = torch.fft.fftfreq(side, 1 / side, dtype=torch.float64)
    taps = torch.fft.ifft(torch.exp(-(frequency**2) / (2 * cutoff**2))).real
    index = torch.arange(side)
    matrix: Tensor = taps[(index[:, None] - index) % side].float()
    return matrix


def bit_planes() -> Tensor:
    """Each token's pixels, [token, 9]: whether it is present, then its Gray code."""
    token = torch.arange(TOKENS)
    gray = token ^ token >> 1
    bits = gray[:, None] >> torch.arange(8) & 1
    return torch.cat([torch.ones(TOKENS, 1), bits], 1) * (token < TOKENS - 1)[:, None]


class FreeUp(nn.Module):
    """Takes a row of integer tokens for each flow: every byte of its image, or its fields."""

    def __init__(self, config: FreeUpConfig) -> None:
        super().__init__()
        self.config = config
        self.filter: Tensor
        self.planes: Tensor
        self.register_buffer("filter", gaussian_filter(config.side, config.cutoff), False)
        self.register_buffer("planes", bit_planes(), False)
        if config.dense:
            self.centre: Tensor
            self.scale: Tensor
            self.register_buffer("centre", torch.zeros(config.channels, config.side, config.side))
            self.register_buffer("scale", torch.tensor(IMPORTANCE).view(config.side, -1).sqrt())
        autoencoder = Dense if config.dense else Convolutional
        self.autoencoders = nn.ModuleList(autoencoder(config) for _ in config.bands)
        self.heads = nn.ModuleList(self._head() for _ in config.bands)

    def _head(self) -> nn.Module:
        side = self.config.side
        pixels = self.config.channels * side * side
        if self.config.image == "bytes":
            return nn.Sequential(nn.Flatten(), nn.Linear(pixels, 3), nn.Unflatten(1, (3, 1, 1, 1)))
        return nn.Sequential(
            nn.Flatten(),
            nn.Linear(pixels, EVIDENCE_BOTTLENECK),
            nn.LeakyReLU(),
            nn.Linear(EVIDENCE_BOTTLENECK, 3 * side * side),
            nn.Unflatten(1, (3, 1, side, side)),
        )

    def centre_on(self, tokens: Tensor) -> None:
        """Takes some of the training flows, before training."""
        self.centre.copy_(self._pixels(tokens).mean(0))

    def image(self, tokens: Tensor) -> Tensor:
        """[batch, channels, side, side], from 0 to 1 unless it is centred and scaled."""
        pixels = self._pixels(tokens)
        return (pixels - self.centre) * self.scale if self.config.dense else pixels

    def _pixels(self, tokens: Tensor) -> Tensor:
        if self.config.image == "bytes":
            pixels = tokens.to(self.filter.dtype) / 255
        else:
            pixels = self.planes[tokens.long()].mT
        return pixels.reshape(-1, self.config.channels, self.config.side, self.config.side)

    def bands(self, x: Tensor) -> dict[str, Tensor]:
        """Equations 1 to 5. The high-pass filter is one minus the low-pass one."""
        # As two large products. G @ x would be a small one for each channel of each flow.
        low = ((x @ self.filter.T).mT.contiguous() @ self.filter.T).mT
        return {"low": low, "high": x - low, "full": x}

    def branches(self, x: Tensor, shown: Tensor | None = None) -> list[Evidence]:
        """Equations 6 and 7, and each band's evidence. The autoencoders read `shown` if given.

        The Fourier transform is linear, so the sums are taken in the image.
        """
        branches, bands = [], self.bands(x)
        inputs = bands if shown is None else self.bands(shown)
        for name, autoencoder, head in zip(
            self.config.bands, self.autoencoders, self.heads, strict=True
        ):
            rebuilt = autoencoder(inputs[name])
            if name in COMPLEMENT:
                rebuilt = bands[COMPLEMENT[name]] + rebuilt
            seen = rebuilt.detach() if self.config.dense else rebuilt
            branches.append(Evidence.from_head(rebuilt, head(seen)))
        return branches

    def loss(self, tokens: Tensor, shown: Tensor | None = None) -> Tensor:
        """Equation 17, with every norm a mean over pixels. `shown` is a corrupted `tokens`."""
        x = self.image(tokens)
        branches = self.branches(x, None if shown is None else self.image(shown))
        terms = list(zip(self.config.bands, branches, strict=True))
        if self.config.dense:
            return torch.stack([self._squared_loss(x, *term) for term in terms]).sum()
        if len(branches) > 1:
            terms.append(("full", reduce(Evidence.fuse, branches)))
        return torch.stack([self._branch_loss(x, *term) for term in terms]).sum()

    def _branch_loss(self, x: Tensor, band: str, evidence: Evidence) -> Tensor:
        """Equations 8 and 16."""
        config = self.config
        error = x - evidence.mean
        loss = error.abs().mean()
        if config.ablation != "no_frequency_loss":
            spectrum = torch.fft.fft2(self.bands(error)[band])
            loss = loss + config.frequency_weight * spectrum.abs().mean()
        loss = loss + config.nll_weight * evidence.nll(x).mean()
        return loss + config.penalty_weight * evidence.penalty(x).mean()

    def _squared_loss(self, x: Tensor, band: str, evidence: Evidence) -> Tensor:
        """Equation 8 with squared errors. Absolute ones would leave every rarer bit at its median.

        The likelihood trains only the evidence: it would have the autoencoder polish the easy
        fields and give up on the rest.
        """
        config, error = self.config, x - evidence.mean
        loss = error.square().mean()
        if config.ablation != "no_frequency_loss":  # Parseval's theorem spares the transform
            loss = loss + config.frequency_weight * self.bands(error)[band].square().mean()
        fixed = evidence._replace(mean=evidence.mean.detach())
        loss = loss + config.nll_weight * fixed.nll(x).mean()
        return loss + config.penalty_weight * fixed.penalty(x).mean()

    def forward(self, tokens: Tensor) -> Tensor:
        """Bytes: equation 18, [batch, 1]. Fields: each one's error, [batch, side * side]."""
        x = self.image(tokens)
        branches = self.branches(x)
        ablation = self.config.ablation
        if ablation not in SCORE_ABLATIONS:
            fusion = self._score(x, reduce(Evidence.fuse, branches))
            if not self.config.dense:
                return fusion
            # A branch is given the other band, with whatever is odd in it. So where the fusion
            # trusts one branch, it misses what only the other could see.
            return sum((self._score(x, branch) for branch in branches), fusion)
        low, high = (self._score(x, branch) for branch in branches)
        fused = {"low_branch": low, "high_branch": high, "product_fusion": low * high}
        return fused.get(ablation, (low + high) / 2)

    def _score(self, x: Tensor, evidence: Evidence) -> Tensor:
        if self.config.image == "bytes":
            return evidence.uncertainty().flatten(1)
        errors = (x - evidence.mean).square().mean(1)
        return (errors / self.scale.square() if self.config.dense else errors.sqrt()).flatten(1)
