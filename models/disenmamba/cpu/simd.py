"""A vector of 16 floats for numba, on LLVM's portable vector type.

LLVM maps it to one AVX-512 register, two AVX2 registers or four NEON registers. Spelling the
vectors out keeps accumulators in registers and fixes the order of every sum, so a flow's result
cannot depend on where it lies in memory. Loads and stores check no bounds, and need arrays whose
last axis is contiguous.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model
from numpy.typing import NDArray

from oddflow.compiling import cached

Floats = NDArray[np.float32]

LANES = 16
LOG2_E = math.log2(math.e)

FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTEGERS = ir.VectorType(ir.IntType(32), LANES)
_MANTISSA_BITS = 23
# Adding this leaves a float's nearest integer in the low bits of the sum.
_ROUNDER = 1.5 * 2**_MANTISSA_BITS

# Kernels allocate nothing, so they do without numba's reference counts, whose atomic updates on
# shared weights would make threads fight for cache lines.
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
kernel = cached(**_OPTIONS)
# For functions that only kernels call. Without a Python wrapper they compile far faster.
routine = njit(no_cpython_wrapper=True, **_OPTIONS)


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(name="oddflow_float32x16")


_VECTOR = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(_INTEGERS, lanes))


def widen(context: Any, builder: Any, numba_type: Any, value: Any) -> Any:
    if numba_type == _VECTOR:
        return value
    scalar = context.cast(builder, value, numba_type, types.float32)
    first = builder.insert_element(FLOATS(ir.Undefined), scalar, ir.IntType(32)(0))
    return _shuffle(builder, first, first, [0] * LANES)


def _lanewise(build: Callable[..., Any]) -> Any:
    """Make `build(builder, *vectors)` callable from numba, with scalars spread over the lanes."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(signature.args, values, strict=True)
        return build(builder, *(widen(context, builder, *pair) for pair in pairs))

    by_arity = (
        lambda _, a: (_VECTOR(a), generate),
        lambda _, a, b: (_VECTOR(a, b), generate),
        lambda _, a, b, c: (_VECTOR(a, b, c), generate),
    )
    return intrinsic(by_arity[build.__code__.co_argcount - 2])


def _define(method: str, *operators: Any) -> None:
    apply = _lanewise(lambda builder, a, b: getattr(builder, method)(a, b, flags=("contract",)))
    for each in operators:
        overload(each)(lambda a, b: (lambda a, b: apply(a, b)) if _VECTOR in (a, b) else None)


_define("fadd", operator.add, operator.iadd)
_define("fsub", operator.sub, operator.isub)
_define("fmul", operator.mul, operator.imul)
_define("fdiv", operator.truediv)


def _all(value: float) -> Any:
    return FLOATS([float(np.float32(value))] * LANES)


def _at_least(builder: Any, value: Any, floor: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", floor, value), floor, value)


def _at_most(builder: Any, value: Any, ceiling: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", ceiling, value), ceiling, value)


def _polynomial(builder: Any, x: Any, coefficients: tuple[float, ...]) -> Any:
    result = _all(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        product = builder.fmul(result, x, flags=("contract",))
        result = builder.fadd(product, _all(coefficient), flags=("contract",))
    return result


def _exp2(builder: Any, x: Any) -> Any:
    """2**x for x <= 0, to 2e-7. It stops at 2**-60, far from the slow subnormal numbers."""
    x = _at_least(builder, x, _all(-60))
    rounded = builder.fadd(x, _all(_ROUNDER))
    fraction = builder.fsub(x, builder.fsub(rounded, _all(_ROUNDER)))
    power = _polynomial(builder, fraction, EXP2)
    shift = _INTEGERS([_MANTISSA_BITS] * LANES)
    exponent = builder.shl(builder.bitcast(rounded, _INTEGERS), shift)
    return builder.bitcast(builder.add(builder.bitcast(power, _INTEGERS), exponent), FLOATS)


def _exp_of_minus_size(builder: Any, x: Any) -> Any:
    """exp(-|x|), which never overflows."""
    size = builder.and_(builder.bitcast(x, _INTEGERS), _INTEGERS([2**31 - 1] * LANES))
    return _exp2(builder, builder.fmul(builder.bitcast(size, FLOATS), _all(-LOG2_E)))


def _if_positive(builder: Any, test: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", test, _all(0)), then, otherwise)


def _sigmoid(builder: Any, x: Any) -> Any:
    small = _exp_of_minus_size(builder, x)
    return builder.fdiv(_if_positive(builder, x, _all(1), small), builder.fadd(small, _all(1)))


def _softplus(builder: Any, x: Any) -> Any:
    small = _exp_of_minus_size(builder, x)
    logarithm = builder.fmul(small, _polynomial(builder, small, LOG1P_OVER_X))
    return builder.fadd(_at_least(builder, x, _all(0)), logarithm)


# Least-squares fits at Chebyshev nodes: 2**x on [-1/2, 1/2], and log(1 + x) / x on [0, 1].
EXP2 = (1.0, 0.693146856, 0.24022238, 0.0555089295, 0.00967169794, 0.00132186725)
LOG1P_OVER_X = (
    0.99999981,
    -0.499974494,
    0.332761766,
    -0.244996117,
    0.17757024,
    -0.107853679,
    0.0442141923,
    -0.00857467621,
)

spread = _lanewise(lambda builder, x: x)
maximum = _lanewise(_at_least)
if_positive = _lanewise(_if_positive)
exp2 = _lanewise(_exp2)
sigmoid = _lanewise(_sigmoid)
softplus = _lanewise(_softplus)


def _across(combine: Callable[..., Any]) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = values[0]
        for distance in (8, 4, 2, 1):
            other = _shuffle(builder, vector, vector, [lane ^ distance for lane in range(LANES)])
            vector = combine(builder, vector, other)
        return builder.extract_element(vector, ir.IntType(32)(0))

    return intrinsic(lambda _, vector: (types.float32(vector), generate))


total = _across(lambda builder, a, b: builder.fadd(a, b))
largest = _across(_at_least)


def _address(context: Any, builder: Any, kinds: Any, values: Any) -> Any:
    """The address of array[row, column], from the types and values of those three."""
    array = context.make_array(kinds[0])(context, builder, values[0])
    row, column = (context.cast(builder, values[i], kinds[i], types.intp) for i in (1, 2))
    offset = builder.mul(row, builder.extract_value(array.strides, 0))
    start = builder.gep(builder.bitcast(array.data, cgutils.voidptr_t), [offset])
    return builder.gep(builder.bitcast(start, ir.FloatType().as_pointer()), [column])


def vector_address(context: Any, builder: Any, kinds: Any, values: Any) -> Any:
    return builder.bitcast(_address(context, builder, kinds, values), FLOATS.as_pointer())


@intrinsic
def load(_: Any, array: Any, row: Any, column: Any) -> Any:
    """array[row, column : column + LANES]."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(vector_address(context, builder, signature.args, values), align=4)

    return _VECTOR(array, row, column), generate


@intrinsic
def repeat(_: Any, array: Any, row: Any, column: Any) -> Any:
    """array[row, column] in every lane."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        scalar = builder.load(_address(context, builder, signature.args, values))
        return widen(context, builder, types.float32, scalar)

    return _VECTOR(array, row, column), generate


@intrinsic
def store(_: Any, array: Any, row: Any, column: Any, vector: Any) -> Any:
    """array[row, column : column + LANES] = vector."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[3], vector_address(context, builder, signature.args, values), align=4)

    return types.none(array, row, column, vector), generate


@intrinsic
def accumulate(_: Any, array: Any, row: Any, column: Any, vector: Any) -> Any:
    """array[row, column : column + LANES] += vector."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = vector_address(context, builder, signature.args, values)
        result = builder.fadd(builder.load(address, align=4), values[3], flags=("contract",))
        builder.store(result, address, align=4)

    return types.none(array, row, column, vector), generate


@intrinsic
def totals(_: Any, array: Any, row: Any, column: Any) -> Any:
    """The sums of LANES vectors, from array[row, column] downwards, as one vector."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = []
        for offset in range(LANES):
            at = (values[0], builder.add(values[1], values[1].type(offset)), values[2])
            vectors.append(
                builder.load(vector_address(context, builder, signature.args, at), align=4)
            )
        evens, odds = (list(range(first, 2 * LANES, 2)) for first in (0, 1))
        while len(vectors) > 1:
            vectors = [
                builder.fadd(_shuffle(builder, a, b, evens), _shuffle(builder, a, b, odds))
                for a, b in zip(vectors[::2], vectors[1::2], strict=True)
            ]
        return vectors[0]

    return _VECTOR(array, row, column), generate
