"""The embedding and every layer, one flow at a time, forward and backward."""

from typing import NamedTuple

import numpy as np

from oddflow.models.disenmamba.config import BYTE_VALUES, EMBEDDING_TAPS, TOKENS
from oddflow.models.disenmamba.cpu.block import Transposed, block_backward, block_forward, one_block
from oddflow.models.disenmamba.cpu.dense import (
    ADD,
    LAYER_NORM,
    RMS_NORM,
    SET,
    clear,
    copy,
    matmul,
    normalise,
    normalise_backward,
)
from oddflow.models.disenmamba.cpu.memory import (
    CHUNK,
    BlockGradients,
    BlockWork,
    FlowWork,
    Indices,
    RowWork,
    Tokens,
    Trace,
)
from oddflow.models.disenmamba.cpu.simd import (
    LANES,
    Floats,
    accumulate,
    if_positive,
    kernel,
    load,
    maximum,
    routine,
    spread,
    store,
)
from oddflow.models.disenmamba.fold import Blocks, Ends, FeedForwards


class Switches(NamedTuple):
    masked: bool
    residual: bool
    fixed_decay: bool


@routine
def magnitude(tokens: Tokens, t: int) -> np.float32:
    """A byte in [0, 1]. ABSENT and the convolution's padding are zero."""
    return np.float32(tokens[t] % BYTE_VALUES / (BYTE_VALUES - 1) if 0 <= t < len(tokens) else 0)


@routine
def _embed(ends: Ends, tokens: Tokens, masked: bool, h: Floats) -> None:
    patch = len(tokens) // len(h)
    for t in range(len(h)):
        for column in range(0, h.shape[1], LANES):
            x = load(ends.position, t, column)
            if masked:
                for place in range(patch):
                    x += load(ends.embedding, place * TOKENS + tokens[t * patch + place], column)
            else:
                for k in range(EMBEDDING_TAPS):
                    x += load(ends.embedding, k, column) * magnitude(
                        tokens, t + k - EMBEDDING_TAPS // 2
                    )
            store(h, t, column, x)


@routine
def _embed_backward(d_ends: Ends, tokens: Tokens, masked: bool, d_h: Floats) -> None:
    patch = len(tokens) // len(d_h)
    for t in range(len(d_h)):
        for column in range(0, d_h.shape[1], LANES):
            d_x = load(d_h, t, column)
            accumulate(d_ends.position, t, column, d_x)
            if masked:
                for place in range(patch):
                    row = place * TOKENS + tokens[t * patch + place]
                    accumulate(d_ends.embedding, row, column, d_x)
            else:
                for k in range(EMBEDDING_TAPS):
                    accumulate(
                        d_ends.embedding,
                        k,
                        column,
                        d_x * magnitude(tokens, t + k - EMBEDDING_TAPS // 2),
                    )


@routine
def _widen(widen: Floats, bias: Floats, fused: Floats, rows: RowWork) -> None:
    normalise(fused, rows.normal, rows.scales, len(fused), LAYER_NORM)
    matmul(rows.normal, widen, rows.hidden, len(fused), SET)
    for t in range(len(fused)):
        for column in range(0, widen.shape[1], LANES):
            x = load(rows.hidden, t, column) + load(bias, 0, column)
            store(rows.hidden, t, column, maximum(x, 0.0))


@routine
def _feed_forward(
    w: FeedForwards, layer: int, fused: Floats, residual: bool, rows: RowWork, output: Floats
) -> None:
    bias = w.narrow_bias[layer]
    for t in range(len(fused)):
        for column in range(0, fused.shape[1], LANES):
            kept = load(fused, t, column) if residual else spread(0.0)
            store(output, t, column, kept + load(bias, 0, column))
    for start in range(0, len(fused), CHUNK):
        chunk = fused[start : start + CHUNK]
        _widen(w.widen[layer], w.widen_bias[layer], chunk, rows)
        matmul(rows.hidden, w.narrow[layer], output[start:], len(chunk), ADD)


@routine
def _feed_forward_backward(
    w: FeedForwards,
    d_w: FeedForwards,
    back: Transposed,
    layer: int,
    fused: Floats,
    residual: bool,
    rows: RowWork,
    d_h: Floats,
) -> None:
    """Turn d_h from the gradient of the layer's output into that of `fused`."""
    width, hidden = w.widen[layer].shape
    d_widen_bias, d_narrow_bias = d_w.widen_bias[layer], d_w.narrow_bias[layer]
    for start in range(0, len(fused), CHUNK):
        chunk, d_chunk = fused[start : start + CHUNK], d_h[start : start + CHUNK]
        count = len(chunk)
        _widen(w.widen[layer], w.widen_bias[layer], chunk, rows)
        matmul(rows.hidden[:count].T, d_chunk, d_w.narrow[layer], hidden, ADD)
        matmul(d_chunk, back.narrow[layer], rows.d_hidden, count, SET)
        for t in range(count):
            for column in range(0, width, LANES):
                accumulate(d_narrow_bias, 0, column, load(d_chunk, t, column))
            for column in range(0, hidden, LANES):
                d_x = if_positive(load(rows.hidden, t, column), load(rows.d_hidden, t, column), 0.0)
                store(rows.d_hidden, t, column, d_x)
                accumulate(d_widen_bias, 0, column, d_x)
        matmul(rows.normal[:count].T, rows.d_hidden, d_w.widen[layer], width, ADD)
        matmul(rows.d_hidden, back.widen[layer], rows.d_normal, count, SET)
        normalise_backward(rows.normal, rows.scales, rows.d_normal, count, LAYER_NORM)
        copy(rows.d_normal, d_chunk, count, residual)


@kernel
def encode(
    blocks: Blocks,
    feed_forwards: FeedForwards,
    ends: Ends,
    switches: Switches,
    tokens: Tokens,
    orders: Indices,
    work: BlockWork,
    rows: RowWork,
    flow: FlowWork,
    trace: Trace,
) -> None:
    """Fill `trace` for tokens of shape [flows, tokens * patch]."""
    layers, (views, count) = len(feed_forwards.widen), orders.shape
    for i in range(len(tokens)):
        _embed(ends, tokens[i], switches.masked, trace.inputs[i, 0])
        for layer in range(layers):
            normal, fused = trace.inputs[i, layer], trace.fused[i, layer]
            if switches.residual:
                copy(normal, fused, count, SET)
                normalise(normal, flow.normal, flow.scales, count, RMS_NORM)
                normal = flow.normal
            else:
                clear(fused)
            for view in range(views):
                index = layer * views + view
                block_forward(
                    one_block(blocks, index), normal, orders[view], switches.fixed_decay, work,
                    trace.states[i, index], trace.sums[i, index], fused,
                )  # fmt: skip
            output = trace.inputs[i, layer + 1] if layer + 1 < layers else trace.output[i]
            _feed_forward(feed_forwards, layer, fused, switches.residual, rows, output)


@kernel
def encode_backward(
    blocks: Blocks,
    feed_forwards: FeedForwards,
    back: Transposed,
    switches: Switches,
    tokens: Tokens,
    orders: Indices,
    work: BlockWork,
    d_work: BlockGradients,
    rows: RowWork,
    flow: FlowWork,
    trace: Trace,
    d_output: Floats,
    d_sums: Floats,
    d_blocks: Blocks,
    d_feed_forwards: FeedForwards,
    d_ends: Ends,
) -> None:
    """Add the weights' gradients, given those of trace.output and trace.sums."""
    layers, (views, count) = len(feed_forwards.widen), orders.shape
    for i in range(len(tokens)):
        copy(d_output[i], flow.d_h, count, SET)
        for layer in range(layers - 1, -1, -1):
            _feed_forward_backward(
                feed_forwards, d_feed_forwards, back, layer, trace.fused[i, layer],
                switches.residual, rows, flow.d_h,
            )  # fmt: skip
            normal = trace.inputs[i, layer]
            if switches.residual:
                normalise(normal, flow.normal, flow.scales, count, RMS_NORM)
                normal = flow.normal
            clear(flow.d_normal)
            for view in range(views):
                index = layer * views + view
                block_backward(
                    one_block(blocks, index), one_block(d_blocks, index), back, index, normal,
                    orders[view], switches.fixed_decay, work, d_work, trace.states[i, index],
                    d_sums[i, index], flow.d_h, flow.d_normal,
                )  # fmt: skip
            if switches.residual:
                normalise_backward(normal, flow.scales, flow.d_normal, count, RMS_NORM)
            copy(flow.d_normal, flow.d_h, count, switches.residual)
        _embed_backward(d_ends, tokens[i], switches.masked, flow.d_h)
