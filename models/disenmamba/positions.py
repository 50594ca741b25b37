"""Fixed positional embeddings."""

import numpy as np
from numpy.typing import NDArray

LONGEST_WAVELENGTH = 10_000.0


def sine_cosine(positions: int, width: int) -> NDArray[np.float32]:
    """The Transformer's embedding, [positions, width]: sines in even columns, cosines in odd."""
    angles = np.outer(np.arange(positions), LONGEST_WAVELENGTH ** (-np.arange(0, width, 2) / width))
    table = np.stack([np.sin(angles), np.cos(angles)], axis=-1)
    return table.reshape(positions, width).astype(np.float32)
