"""From the last layer's output to surprises or a cosine distance."""

import math

import numpy as np

from oddflow.models.disenmamba.config import COSINE_EPSILON
from oddflow.models.disenmamba.cpu.dense import (
    ADD,
    RMS_NORM,
    SET,
    matmul,
    normalise,
    normalise_backward,
)
from oddflow.models.disenmamba.cpu.encoder import magnitude
from oddflow.models.disenmamba.cpu.memory import CHUNK, Indices, RowWork, Tokens
from oddflow.models.disenmamba.cpu.simd import (
    LANES,
    LOG2_E,
    Floats,
    accumulate,
    exp2,
    kernel,
    largest,
    load,
    maximum,
    routine,
    spread,
    store,
    total,
)

# The bias of the columns that pad the classes to whole vectors.
IMPOSSIBLE_LOGIT = -1e4


@routine
def _predict(head: Floats, bias: Floats, h: Floats, asked: Indices, rows: RowWork) -> None:
    """Put logits, less their largest, in rows.hidden, and their exp in rows.d_hidden."""
    for t in range(len(asked)):
        for column in range(0, h.shape[1], LANES):
            store(rows.normal, t, column, load(h, asked[t], column))
    normalise(rows.normal, rows.normal, rows.scales, len(asked), RMS_NORM)
    matmul(rows.normal, head, rows.hidden, len(asked), SET)
    for t in range(len(asked)):
        top = spread(-np.inf)
        for column in range(0, head.shape[1], LANES):
            top = maximum(load(rows.hidden, t, column) + load(bias, 0, column), top)
        top = spread(largest(top))
        for column in range(0, head.shape[1], LANES):
            logit = load(rows.hidden, t, column) + load(bias, 0, column) - top
            store(rows.hidden, t, column, logit)
            store(rows.d_hidden, t, column, exp2(logit * LOG2_E))


@kernel
def surprise(
    head: Floats,
    bias: Floats,
    h: Floats,
    targets: Tokens,
    asked: Indices,
    place: int,
    rows: RowWork,
    nll: Floats,
    entropy: Floats,
) -> None:
    """Fill nll and entropy at [asked, place]. They are [tokens, patch], and h [tokens, width]."""
    for start in range(0, len(asked), CHUNK):
        chunk = asked[start : start + CHUNK]
        _predict(head, bias, h, chunk, rows)
        for t in range(len(chunk)):
            odds, weighted = spread(0.0), spread(0.0)
            for column in range(0, head.shape[1], LANES):
                odds += load(rows.d_hidden, t, column)
                weighted += load(rows.d_hidden, t, column) * load(rows.hidden, t, column)
            partition = total(odds)
            log_partition = math.log(partition)
            nll[chunk[t], place] = log_partition - rows.hidden[t, targets[chunk[t], place]]
            entropy[chunk[t], place] = log_partition - total(weighted) / partition


@kernel
def nll_backward(
    head: Floats,
    bias: Floats,
    head_transposed: Floats,
    h: Floats,
    targets: Tokens,
    asked: Indices,
    place: int,
    rows: RowWork,
    d_nll: Floats,
    d_h: Floats,
    d_head: Floats,
    d_bias: Floats,
) -> None:
    """Add to rows `asked` of d_h, and to the gradients of the head and its bias."""
    width, classes = head.shape
    for start in range(0, len(asked), CHUNK):
        chunk = asked[start : start + CHUNK]
        count = len(chunk)
        _predict(head, bias, h, chunk, rows)
        for t in range(count):
            odds = spread(0.0)
            for column in range(0, classes, LANES):
                odds += load(rows.d_hidden, t, column)
            weight, target = d_nll[chunk[t], place], targets[chunk[t], place]
            scale = weight / total(odds)
            for column in range(0, classes, LANES):
                d_logit = load(rows.d_hidden, t, column) * scale
                store(rows.d_hidden, t, column, d_logit)
            rows.d_hidden[t, target] -= weight
        for t in range(count):
            for column in range(0, classes, LANES):
                accumulate(d_bias, 0, column, load(rows.d_hidden, t, column))
        matmul(rows.normal[:count].T, rows.d_hidden, d_head, width, ADD)
        matmul(rows.d_hidden, head_transposed, rows.d_normal, count, SET)
        normalise_backward(rows.normal, rows.scales, rows.d_normal, count, RMS_NORM)
        for t in range(count):
            for column in range(0, width, LANES):
                accumulate(d_h, chunk[t], column, load(rows.d_normal, t, column))


@kernel
def cosine_distance(
    decoder: Floats, bias: float, h: Floats, tokens: Tokens, scores: Floats
) -> None:
    """Equation 12 for each flow, summed in double precision. `decoder` is [1, width]."""
    for i in range(len(tokens)):
        flow, product, original_square, rebuilt_square = h[i], 0.0, 0.0, 0.0
        for t in range(len(flow)):
            sums = spread(0.0)
            for column in range(0, flow.shape[1], LANES):
                sums += load(flow, t, column) * load(decoder, 0, column)
            original, rebuilt = np.float64(magnitude(tokens[i], t)), total(sums) + bias
            product += original * rebuilt
            original_square += original * original
            rebuilt_square += rebuilt * rebuilt
        norms = max(math.sqrt(original_square), COSINE_EPSILON) * max(
            math.sqrt(rebuilt_square), COSINE_EPSILON
        )
        scores[i] = 1 - product / norms
