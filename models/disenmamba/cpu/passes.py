"""The CPU kernels behind NumPy arrays. Each call runs on the calling thread, without the GIL."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from oddflow.models.disenmamba.config import CLASSES, TOKENS, DisenMambaConfig
from oddflow.models.disenmamba.cpu import encoder, heads, memory
from oddflow.models.disenmamba.cpu.block import Transposed
from oddflow.models.disenmamba.cpu.memory import Tokens, Trace, padded, zeros_like
from oddflow.models.disenmamba.cpu.simd import Floats
from oddflow.models.disenmamba.fold import Blocks, Ends, FeedForwards


def checked(values: NDArray[np.integer], *, targets: bool = False) -> Tokens:
    """[flows, tokens] as the kernels take it. They index tables with it, and check nothing."""
    limit = CLASSES if targets else TOKENS
    if values.size and (values.max() >= limit or (values.min() < 0 and not targets)):
        raise ValueError(
            f"targets must be under {limit}" if targets else f"tokens must be from 0 to {limit - 1}"
        )
    flows, packets, length = values.shape
    return np.require(values, np.int16, ["C", "W"]).reshape(flows, packets * length)


class Encoder:
    """The embedding and the layers."""

    def __init__(
        self, config: DisenMambaConfig, blocks: Blocks, feed_forwards: FeedForwards, ends: Ends
    ) -> None:
        self.config = config
        self.blocks = Blocks(*map(padded, blocks))
        self.feed_forwards = FeedForwards(*map(padded, feed_forwards))
        self.ends = Ends(*map(padded, ends))
        self.switches = encoder.Switches(
            config.objective == "masked", config.residual, config.fixed_decay
        )

    def forward(self, tokens: Tokens, trace: Trace) -> None:
        orders, work, rows, flow = self._workspace(tokens)
        encoder.encode(
            self.blocks,
            self.feed_forwards,
            self.ends,
            self.switches,
            tokens,
            orders,
            work,
            rows,
            flow,
            trace,
        )

    def transposed(self, fuse_backward: Floats) -> Transposed:
        blocks, (widen, _, narrow, _) = self.blocks, self.feed_forwards
        matrices = (blocks.project, blocks.select, fuse_backward, widen, narrow)
        return Transposed(*(padded(matrix.mT) for matrix in matrices))

    def backward(
        self, back: Transposed, tokens: Tokens, trace: Trace, d_output: Floats, d_sums: Floats
    ) -> list[Floats]:
        """The gradients of the blocks, the feed-forward networks and the ends, still padded."""
        orders, work, rows, flow = self._workspace(tokens)
        d_blocks, d_ends = Blocks(*zeros_like(self.blocks)), Ends(*zeros_like(self.ends))
        d_feed_forwards = FeedForwards(*zeros_like(self.feed_forwards))
        encoder.encode_backward(
            self.blocks, self.feed_forwards, back, self.switches, tokens, orders, work,
            memory.block_gradients(self.config, work), rows, flow, trace, d_output, d_sums,
            d_blocks, d_feed_forwards, d_ends,
        )  # fmt: skip
        return [*d_blocks, *d_feed_forwards, *d_ends]

    def _workspace(
        self, tokens: Tokens
    ) -> tuple[memory.Indices, memory.BlockWork, memory.RowWork, memory.FlowWork]:
        config, count = self.config, tokens.shape[1] // self.config.patch
        return (
            memory.orders(count // config.length, config.length, config.views),
            memory.block_work(config),
            memory.row_work(config.width, config.feed_forward),
            memory.flow_work(count, config.width),
        )


class Classifier:
    """A masked network's heads. h is [flows, tokens, width], the rest [flows, tokens * patch]."""

    def __init__(self, head: Floats, bias: Floats) -> None:
        self.head, self.bias = padded(head), padded(bias, heads.IMPOSSIBLE_LOGIT)

    def forward(self, h: Floats, targets: Tokens, nll: Floats, entropy: Floats) -> None:
        """Fill nll and entropy where targets >= 0."""
        results = [array.reshape(-1, len(self.head)) for array in (nll, entropy)]
        for place, rows in enumerate(self._rows(h, targets)):
            heads.surprise(self.head[place], self.bias[place], *rows, *results)

    def backward(self, h: Floats, targets: Tokens, d_nll: Floats, d_h: Floats) -> list[Floats]:
        """Fill d_h, and return the padded gradients of the heads and their biases."""
        d_h.fill(0)
        d_head, d_bias = zeros_like([self.head, self.bias])
        back, d_nll = padded(self.head.mT), d_nll.ravel().reshape(-1, len(self.head))
        for place, rows in enumerate(self._rows(h, targets)):
            heads.nll_backward(
                self.head[place], self.bias[place], back[place], *rows, d_nll,
                d_h.reshape(-1, h.shape[-1]), d_head[place], d_bias[place],
            )  # fmt: skip
        return [d_head, d_bias]

    def _rows(
        self, h: Floats, targets: Tokens
    ) -> Iterator[tuple[Floats, Tokens, memory.Indices, int, memory.RowWork]]:
        """What a kernel takes, for each place in a patch."""
        patch, width, classes = self.head.shape
        h, targets = h.reshape(-1, width), targets.reshape(-1, patch)
        work = memory.row_work(width, classes)
        for place in range(patch):
            yield h, targets, np.flatnonzero(targets[:, place] >= 0).astype(np.int32), place, work
