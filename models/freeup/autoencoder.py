"""Each band's autoencoder: the paper's, with convolutions and attention, or a dense one."""

import torch
from torch import Tensor, nn

from oddflow.models.freeup.config import FreeUpConfig

SQUEEZE = 8
SPATIAL_KERNEL = 7


class Attention(nn.Module):
    """Scales the channels, then the places, each from their mean and their maximum."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        narrow = channels // SQUEEZE
        self.channel = nn.Sequential(
            nn.Linear(channels, narrow), nn.ReLU(), nn.Linear(narrow, channels)
        )
        self.spatial = nn.Conv2d(2, 1, SPATIAL_KERNEL, padding=SPATIAL_KERNEL // 2)

    def forward(self, x: Tensor) -> Tensor:
        gate = self.channel(x.mean((2, 3))) + self.channel(x.amax((2, 3)))
        x = x * gate.sigmoid()[:, :, None, None]
        summary = torch.cat([x.mean(1, keepdim=True), x.amax(1, keepdim=True)], 1)
        scaled: Tensor = x * self.spatial(summary).sigmoid()
        return scaled


class Convolutional(nn.Sequential):
    def __init__(self, config: FreeUpConfig) -> None:
        width, inner = config.width, (2 * config.width, config.side // 4, config.side // 4)
        flat = inner[0] * inner[1] * inner[2]
        super().__init__(
            nn.Conv2d(config.channels, width, 4, stride=2, padding=1),
            nn.LeakyReLU(),
            nn.Conv2d(width, 2 * width, 4, stride=2, padding=1),
            nn.LeakyReLU(),
            Attention(2 * width),
            nn.Flatten(),
            nn.Linear(flat, config.latent),
            nn.Linear(config.latent, flat),
            nn.LeakyReLU(),
            nn.Unflatten(1, inner),
            nn.ConvTranspose2d(2 * width, width, 4, stride=2, padding=1),
            nn.LeakyReLU(),
            nn.ConvTranspose2d(width, config.channels, 4, stride=2, padding=1),
        )


class Dense(nn.Sequential):
    """Each place of the field grid has its own meaning, which a convolution cannot know."""

    def __init__(self, config: FreeUpConfig) -> None:
        pixels = config.channels * config.side**2
        super().__init__(
            nn.Flatten(),
            nn.Linear(pixels, config.latent),
            nn.LeakyReLU(),
            nn.Linear(config.latent, config.latent),
            nn.LeakyReLU(),
            nn.Linear(config.latent, pixels),
            nn.Unflatten(1, (config.channels, config.side, config.side)),
        )
