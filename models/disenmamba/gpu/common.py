"""What the Triton kernels share: sizes, addressing, activations and norms."""

from dataclasses import astuple, dataclass
from functools import cached_property

import triton
import triton.language as tl

from oddflow.models.disenmamba import config

# Triton's interpreter runs kernels on NumPy, where there is no PTX.
COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)
NORM_EPSILON = tl.constexpr(config.NORM_EPSILON)
LOG2_E = tl.constexpr(1.4426950408889634)
LARGEST_HALF = tl.constexpr(65504.0)


@dataclass(frozen=True)
class Sizes:
    """Compile-time constants. Each distinct value compiles its own kernels."""

    packets: int
    length: int
    tokens: int
    patch: int
    views: int
    width: int
    inner: int
    conv: int
    state: int
    rank: int  # of the step's projection
    selection: int  # B, C and the low-rank step, padded to whole 16-byte loads
    selection_block: int  # the same, padded to a power of two
    feed_forward: int
    residual: bool
    fixed_decay: bool

    @cached_property
    def constants(self) -> "Sizes":
        """What a kernel takes: Triton accepts no plain integer in a shape."""
        return Sizes(*map(tl.constexpr, astuple(self))) if COMPILED else self


@triton.jit
def _transpose(index: tl.tensor, columns: tl.constexpr, rows: tl.constexpr) -> tl.tensor:
    unsigned = index.to(tl.uint32)  # Its division is cheaper.
    return (unsigned % columns * rows + unsigned // columns).to(tl.int32)


@triton.jit
def token_at(view: tl.tensor, step: tl.tensor, s: tl.constexpr) -> tl.tensor:
    """The token that a view reads at a step. Views are numbered as in config.VIEWS."""
    step = tl.where(view >= 2, s.tokens - 1 - step, step)
    return tl.where(view % 2 == 1, _transpose(step, s.packets, s.length), step)


@triton.jit
def step_of(view: tl.tensor, token: tl.tensor, s: tl.constexpr) -> tl.tensor:
    step = tl.where(view % 2 == 1, _transpose(token, s.length, s.packets), token)
    return tl.where(view >= 2, s.tokens - 1 - step, step)


@triton.jit
def locate(tile: tl.tensor, s: tl.constexpr, rows: tl.constexpr) -> tl.tensor:
    """A tile's flow, its positions in that flow, and which of those exist."""
    per_flow: tl.constexpr = (s.tokens + rows - 1) // rows
    at = tile % per_flow * rows + tl.arange(0, rows)
    return tl.cast(tile // per_flow, tl.int64), at, (at < s.tokens) | (s.tokens % rows == 0)


@triton.jit
def cells(
    base: tl.tensor, sequence: tl.tensor, at: tl.tensor, s: tl.constexpr, width: tl.constexpr
) -> tl.tensor:
    """Pointers to rows `at` of one sequence in [sequences, tokens, width]."""
    return (
        base + sequence * (s.tokens * width) + (at[:, None] * width + tl.arange(0, width)[None, :])
    )


@triton.jit
def matrix(
    base: tl.tensor, index: tl.tensor, rows: tl.constexpr, columns: tl.constexpr
) -> tl.tensor:
    """Pointers to one matrix in [matrices, rows, columns]."""
    offsets = tl.arange(0, rows)[:, None] * columns + tl.arange(0, columns)[None, :]
    return base + index * (rows * columns) + offsets


@triton.jit
def transposed(
    base: tl.tensor, index: tl.tensor, rows: tl.constexpr, columns: tl.constexpr
) -> tl.tensor:
    """The transpose of one matrix in [matrices, rows, columns]."""
    return tl.trans(tl.load(matrix(base, index, rows, columns)))


@triton.jit
def narrowed(x: tl.tensor, like: tl.tensor) -> tl.tensor:
    """x in the type that `like` points to. Half precision saturates, and never becomes infinite."""
    if like.dtype.element_ty != tl.float16:
        result = x
    elif COMPILED:
        result = tl.inline_asm_elementwise(
            "cvt.rn.satfinite.f16x2.f32 $0, $2, $1;", "=r,r,r", [x], tl.float16, True, 2
        )
    else:
        result = tl.clamp(x, -LARGEST_HALF, LARGEST_HALF).to(tl.float16)
    return result


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return tl.fdiv(1.0, 1.0 + tl.exp2(tl.minimum(x * -LOG2_E, 64.0)))


@triton.jit
def silu(x: tl.tensor, like: tl.tensor) -> tl.tensor:
    """x * sigmoid(x), as exact as the type that `like` points to."""
    if COMPILED and like.dtype.element_ty == tl.float16:
        half = 0.5 * x
        tanh = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=r,r", [half], tl.float32, True, 1
        )
        result = half * tanh + half
    else:
        result = x * sigmoid(x)
    return result


@triton.jit
def silu_slope(x: tl.tensor) -> tl.tensor:
    share = sigmoid(x)
    return share + x * share * (1.0 - share)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """To a relative 1e-5. A polynomial for log(1 + x) spares the unit that takes exponentials."""
    small = tl.exp2(tl.abs(x) * -LOG2_E)
    ratio = -0.0233356 * small + 0.09986385
    ratio = (ratio * small - 0.2088314) * small + 0.3247576
    ratio = (ratio * small - 0.4993025) * small + 0.9999903
    return ratio * small + tl.maximum(x, 0.0)


@triton.jit
def normalise(x: tl.tensor, centre: tl.constexpr) -> tl.tensor:
    """Layer norm of each row if `centre`, else RMS norm; and the scale that it applied."""
    if centre:
        x -= tl.sum(x, 1, keep_dims=True) * (1.0 / x.shape[1])
    scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) * (1.0 / x.shape[1]) + NORM_EPSILON)
    return x * scale, scale


@triton.jit
def normalise_backward(
    normal: tl.tensor, scale: tl.tensor, d: tl.tensor, centre: tl.constexpr
) -> tl.tensor:
    rest = d - normal * (tl.sum(d * normal, 1, keep_dims=True) * (1.0 / d.shape[1]))
    if centre:
        rest -= tl.sum(d, 1, keep_dims=True) * (1.0 / d.shape[1])
    return rest * scale
