"""Half-precision inference on a GPU."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from oddflow.models.disenmamba.config import DisenMambaConfig
from oddflow.models.disenmamba.fold import fold
from oddflow.models.disenmamba.gpu import ends, layers, tuning
from oddflow.models.disenmamba.gpu.common import Sizes

# A batch is cut into parts whose scan input has at most this many values: 1 GiB of them.
PART_VALUES = 2**29
EMBED_ROWS = 128
COSINE_ROWS = 256


class GpuEngine:
    """Scores CUDA tensors of shape [batch, packets, length * patch], as the torch network does.

    It works on the current stream and never waits for the GPU, so a CUDA graph can capture it once
    a first call with that shape has compiled the kernels. Activations are stored in float16; sums,
    the scan's state and the results are float32.
    """

    def __init__(
        self,
        weights: Mapping[str, NDArray[np.float32]],
        config: DisenMambaConfig,
        device: torch.device | str = "cuda",
    ) -> None:
        self.config = config
        # Folded on the CPU, where no setting can lower the precision of a matrix product.
        folded = fold({name: torch.tensor(array) for name, array in weights.items()}, config, torch)
        packed = layers.Weights(*(x.to(device) for x in layers.pack(folded, config, torch.float16)))
        self._layers = [
            layers.Weights(*(x.clone() for x in packed.layer(i))) for i in range(config.layers)
        ]
        embedding, position, head, bias = folded.ends
        if config.objective == "masked":
            head, bias = (head * math.log2(math.e)).half(), bias * math.log2(math.e)
        self._embedding, self._position, self._head, self._bias = (
            x.contiguous().to(device) for x in (embedding, position, head.mT, bias)
        )

    def score(self, tokens: Tensor) -> Tensor:
        """Each flow's cosine distance from its reconstruction: [batch]."""
        self.config.check_input("reconstruct", tokens.shape)
        tokens = tokens.contiguous()
        scores: Tensor = self._bias.new_empty(len(tokens))
        with torch.cuda.device_of(scores):
            for part, h, s in self._encode(tokens):
                ends.cosine_kernel[(len(h),)](
                    tokens[part], h, self._head, self._bias, scores[part], s.constants, COSINE_ROWS
                )
        return scores

    def surprise(self, shown: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each target's negative log-likelihood and predicted entropy; 0 where targets < 0."""
        self.config.check_input("masked", shown.shape, targets.shape)
        targets = targets.contiguous()
        nll, entropy = (self._bias.new_empty(targets.shape) for _ in range(2))
        with torch.cuda.device_of(nll):
            for part, h, s in self._encode(shown.contiguous()):
                tiling = tuning.SURPRISE
                ends.surprise_kernel[tiling.programs(h, s.patch), s.patch](
                    h, targets[part], self._head, self._bias, nll[part], entropy[part],
                    tiling.tiles(h), s.constants, classes=tuning.SURPRISE_CLASSES, **tiling.options,
                )  # fmt: skip
        return nll, entropy

    def _encode(self, tokens: Tensor) -> Iterator[tuple[slice, Tensor, Sizes]]:
        """Each part of the batch, with the last layer's output for it."""
        s = layers.sizes(self.config, tokens.shape[1])
        values = len(tokens) * s.views * s.tokens * s.inner
        parts = min(len(tokens), math.ceil(values / PART_VALUES))
        for i in range(parts):
            part = slice(len(tokens) * i // parts, len(tokens) * (i + 1) // parts)
            h, normal = layers.token_arrays(self._layers[0].gate, part.stop - part.start, s)
            ends.embed_kernel[(len(h) * math.ceil(s.tokens / EMBED_ROWS),)](
                tokens[part], self._embedding, self._position, h, normal, s.constants, EMBED_ROWS,
                self.config.objective == "masked",
            )  # fmt: skip
            for weights in self._layers:
                h, normal = layers.infer(weights, h, normal, s)
            yield part, h, s
