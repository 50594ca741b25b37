"""The embedding and the two heads, for inference."""

import triton
import triton.language as tl

from oddflow.models.disenmamba import config
from oddflow.models.disenmamba.gpu.common import (
    LOG2_E,
    cells,
    locate,
    matrix,
    normalise,
    transposed,
)
from oddflow.models.disenmamba.gpu.dense import store_tokens

BYTE_VALUES = tl.constexpr(config.BYTE_VALUES)
CLASSES = tl.constexpr(config.CLASSES)
TOKENS = tl.constexpr(config.TOKENS)
EMBEDDING_TAPS = tl.constexpr(config.EMBEDDING_TAPS)
COSINE_EPSILON = tl.constexpr(config.COSINE_EPSILON)


@triton.jit
def _magnitudes(tokens: tl.tensor, flow: tl.tensor, at: tl.tensor, s: tl.constexpr) -> tl.tensor:
    values = tl.load(tokens + flow * s.tokens + at, (at >= 0) & (at < s.tokens), 0).to(tl.int32)
    return (values % BYTE_VALUES).to(tl.float32) * (1.0 / (BYTE_VALUES - 1))


@triton.jit
def embed_kernel(
    tokens: tl.tensor,
    embedding: tl.tensor,
    position: tl.tensor,
    h: tl.tensor,
    normal: tl.tensor,
    s: tl.constexpr,
    rows: tl.constexpr,
    masked: tl.constexpr,
) -> None:
    flow, at, valid = locate(tl.program_id(0), s, rows)
    x = tl.load(cells(position, 0, at, s, s.width), valid[:, None], 0.0)
    if masked:
        for place in tl.static_range(s.patch):
            values = tl.load(tokens + (flow * s.tokens + at) * s.patch + place, valid, 0)
            # The host cannot check tokens without waiting for the GPU.
            known = tl.minimum(tl.maximum(values.to(tl.int32), 0), TOKENS - 1)
            x += tl.load(cells(embedding, 0, known + place * TOKENS, s, s.width))
    else:
        for tap in tl.static_range(EMBEDDING_TAPS):
            seen = _magnitudes(tokens, flow, at + (tap - EMBEDDING_TAPS // 2), s)
            x += seen[:, None] * tl.load(matrix(embedding, tap, 1, s.width))
    store_tokens(x, h, normal, flow, at, valid, s)


@triton.jit
def cosine_kernel(
    tokens: tl.tensor,
    h: tl.tensor,
    decoder: tl.tensor,
    bias: tl.tensor,
    scores: tl.tensor,
    s: tl.constexpr,
    rows: tl.constexpr,
) -> None:
    """Equation 12 for one flow, summed in double precision."""
    flow = tl.program_id(0).to(tl.int64)
    weights = tl.load(matrix(decoder, 0, 1, s.width))
    product = tl.zeros((rows,), tl.float64)
    original_square, rebuilt_square = tl.zeros_like(product), tl.zeros_like(product)
    for start in range(0, s.tokens, rows):
        at = start + tl.arange(0, rows)
        x = tl.load(cells(h, flow, at, s, s.width), (at < s.tokens)[:, None], 0.0)
        rebuilt = tl.where(at < s.tokens, tl.sum(x * weights, 1) + tl.load(bias), 0.0).to(
            tl.float64
        )
        original = _magnitudes(tokens, flow, at, s).to(tl.float64)
        product += original * rebuilt
        original_square += original * original
        rebuilt_square += rebuilt * rebuilt
    norms = tl.maximum(tl.sqrt(tl.sum(original_square)), COSINE_EPSILON)
    norms *= tl.maximum(tl.sqrt(tl.sum(rebuilt_square)), COSINE_EPSILON)
    tl.store(scores + flow, 1.0 - tl.sum(product) / norms)


@triton.jit(do_not_specialize=["tiles"])
def surprise_kernel(
    h: tl.tensor,
    targets: tl.tensor,
    by_class: tl.tensor,
    bias: tl.tensor,
    nll: tl.tensor,
    entropy: tl.tensor,
    tiles: tl.tensor,
    s: tl.constexpr,
    rows: tl.constexpr,
    classes: tl.constexpr,
) -> None:
    """A running softmax over `classes` bytes at a time, for one place in every patch.

    `by_class` is [patch, CLASSES, width]. It and `bias` are scaled by log2(e), so that the logits
    are in bits.
    """
    place = tl.program_id(1)
    by_class += place * (CLASSES * s.width)
    bias += place * CLASSES
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        flow, at, valid = locate(tile, s, rows)
        x, _ = normalise(
            tl.load(cells(h, flow, at, s, s.width), valid[:, None], 0.0).to(tl.float32), False
        )
        cell = (flow * s.tokens + at) * s.patch + place
        target = tl.load(targets + cell, valid, -1).to(tl.int32)
        known = tl.minimum(tl.maximum(target, 0), BYTE_VALUES)
        wanted = tl.sum(x * tl.load(cells(by_class, 0, known, s, s.width)), 1) + tl.load(
            bias + known
        )

        # The one class past the bytes, ABSENT, starts the sums.
        top = tl.sum(x * tl.load(matrix(by_class, BYTE_VALUES, 1, s.width)), 1) + tl.load(
            bias + BYTE_VALUES
        )
        partition, weighted = tl.full((rows,), 1.0, tl.float32), tl.zeros((rows,), tl.float32)
        for part in tl.static_range(BYTE_VALUES // classes):
            weights = transposed(by_class, part, classes, s.width)
            logits = tl.dot(x.to(weights.dtype), weights) + tl.load(matrix(bias, part, 1, classes))
            new_top = tl.maximum(top, tl.max(logits, 1))
            logits -= new_top[:, None]
            odds, shrink = tl.exp2(logits), tl.exp2(top - new_top)
            weighted = (weighted + partition * (top - new_top)) * shrink + tl.sum(odds * logits, 1)
            partition, top = partition * shrink + tl.sum(odds, 1), new_top
        bits = tl.log2(partition)
        surprise = tl.maximum(bits + top - wanted, 0.0) * (1.0 / LOG2_E)
        tl.store(nll + cell, tl.where(target >= 0, surprise, 0.0), valid)
        expected = (bits - weighted / partition) * (1.0 / LOG2_E)
        tl.store(entropy + cell, tl.where(target >= 0, expected, 0.0), valid)
