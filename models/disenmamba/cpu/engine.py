"""Inference on a CPU, without torch."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from oddflow.models.disenmamba.config import DisenMambaConfig
from oddflow.models.disenmamba.cpu import heads, memory
from oddflow.models.disenmamba.cpu.memory import Tokens
from oddflow.models.disenmamba.cpu.passes import Classifier, Encoder, checked
from oddflow.models.disenmamba.cpu.simd import Floats
from oddflow.models.disenmamba.fold import fold
from oddflow.models.threads import in_parts, usable_cores

# Tokens that a thread encodes in one call. This bounds its memory, whatever the batch.
GROUP_TOKENS = 8192


class CpuEngine:
    """Scores tokens of shape [batch, packets, length * patch], as the torch network does.

    A flow's result is the same to the bit in any batch. Several threads may share an engine.
    """

    def __init__(
        self, weights: Mapping[str, Floats], config: DisenMambaConfig, threads: int | None = None
    ) -> None:
        self.config = config
        self.threads = threads or usable_cores()
        folded = fold(weights, config)
        self._encoder = Encoder(config, folded.blocks, folded.feed_forwards, folded.ends)
        self._ends = folded.ends
        self._classifier = Classifier(folded.ends.head, folded.ends.head_bias)

    def score(self, tokens: NDArray[np.integer]) -> Floats:
        """Each flow's cosine distance from its reconstruction: [batch]."""
        self.config.check_input("reconstruct", tokens.shape)
        flows, scores = checked(tokens), np.empty(len(tokens), np.float32)
        decoder, bias = memory.padded(self._ends.head[0].T), float(self._ends.head_bias.item())
        self._encode(
            flows, lambda at, h: heads.cosine_distance(decoder, bias, h, flows[at], scores[at])
        )
        return scores

    def surprise(
        self, shown: NDArray[np.integer], targets: NDArray[np.integer]
    ) -> tuple[Floats, Floats]:
        """Each target's negative log-likelihood and predicted entropy; 0 where targets < 0."""
        self.config.check_input("masked", shown.shape, targets.shape)
        wanted = checked(targets, targets=True)
        nll, entropy = np.zeros((2, *targets.shape), np.float32)
        self._encode(
            checked(shown),
            lambda at, h: self._classifier.forward(h, wanted[at], nll[at], entropy[at]),
        )
        return nll, entropy

    def _encode(self, tokens: Tokens, finish: Callable[[slice, Floats], None]) -> None:
        count = tokens.shape[1] // self.config.patch
        group = max(1, GROUP_TOKENS // count)

        def work(part: slice) -> None:
            trace = memory.trace(self.config, min(group, part.stop - part.start), count)
            for start in range(part.start, part.stop, group):
                at = slice(start, min(start + group, part.stop))
                self._encoder.forward(tokens[at], trace)
                finish(at, trace.output[: at.stop - at.start])

        in_parts(work, len(tokens), self.threads)
