"""How the kernels that read packets are compiled, and the few machine operations that they need.

Kernels read a capture only through the readers here, which give 0 for any field that is not
wholly inside the array. So a wrong length on the wire cannot reach other memory.
"""

import sys
from collections.abc import Callable
from typing import Any, TypeAlias, cast

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from oddflow.compiling import Function, cached

Bytes: TypeAlias = NDArray[np.uint8]
Record: TypeAlias = Any  # one element of a structured array; kernels use fields as attributes
Records: TypeAlias = NDArray[Any]

# Kernels allocate nothing, so they do without reference counts, which would cost two atomic
# operations for each array in each call.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_WORD = ir.IntType(64)


def kernel(function: Function) -> Function:
    """Compile a function that Python calls."""
    return cached(**_OPTIONS)(function)


def inline(function: Function) -> Function:
    """Compile a function that only kernels call. A record that it returns is a copy."""
    return cast(Function, njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function))


def _span(context: Any, builder: Any, kind: Any, array: Any, at: Any, size: Any) -> tuple[Any, Any]:
    """The address of `array[at]`, and whether `size` bytes from there are inside the array."""
    fields = context.make_array(kind)(context, builder, array)
    inside = builder.and_(
        builder.icmp_signed(">=", builder.or_(at, size), _WORD(0)),
        builder.icmp_signed("<=", builder.add(at, size), fields.nitems),
    )
    return builder.gep(fields.data, [at]), inside


def _reader(size: int, order: str) -> Callable[[Bytes, int], int]:
    def read(_: Any, data: Any, at: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            array, offset = args
            address, inside = _span(context, builder, signature.args[0], array, offset, _WORD(size))
            outside = builder.block
            with builder.if_then(inside, likely=True):
                pointer = builder.bitcast(address, ir.IntType(8 * size).as_pointer())
                value = builder.load(pointer, align=1)
                if size > 1 and order != sys.byteorder:
                    value = builder.bswap(value)
                value, loaded = builder.zext(value, _WORD), builder.block
            result = builder.phi(_WORD)
            result.add_incoming(_WORD(0), outside)
            result.add_incoming(value, loaded)
            return result

        return types.int64(data, types.int64), emit

    return cast(Callable[[Bytes, int], int], intrinsic(read))


u8 = _reader(1, "big")
be16, be32 = _reader(2, "big"), _reader(4, "big")
le16, le32, le64 = _reader(2, "little"), _reader(4, "little"), _reader(8, "little")


@intrinsic
def _copy(_: Any, target: Any, to: Any, source: Any, at: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        into, fits = _span(context, builder, signature.args[0], args[0], args[1], args[4])
        start, inside = _span(context, builder, signature.args[2], args[2], args[3], args[4])
        with builder.if_then(builder.not_(builder.and_(fits, inside)), likely=False):
            context.call_conv.return_user_exc(builder, IndexError, ("copy out of bounds",))
        cgutils.raw_memcpy(builder, into, start, args[4], 1)

    return types.void(target, types.int64, source, types.int64, types.int64), emit


@intrinsic
def _mix(_: Any, left: Any, right: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        wide = ir.IntType(128)
        product = builder.mul(builder.zext(args[0], wide), builder.zext(args[1], wide))
        return builder.trunc(builder.xor(product, builder.lshr(product, wide(64))), _WORD)

    return types.int64(types.int64, types.int64), emit


@intrinsic
def _prefetch(_: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, args[0]).data
        address = builder.bitcast(builder.gep(data, [args[1]]), cgutils.voidptr_t)
        flag = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, flag, flag, flag])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for line in range(0, context.get_abi_sizeof(data.type.pointee), 64):
            builder.call(hint, [builder.gep(address, [_WORD(line)]), flag(0), flag(3), flag(1)])

    return types.void(array, types.int64), emit


copy: Callable[[Bytes, int, Bytes, int, int], None] = _copy  # target, to, source, at, size
mix: Callable[[int, int], int] = _mix  # the two halves of the 128-bit product, xor-ed
prefetch: Callable[[Records, int], None] = _prefetch  # harmless for an index out of range

_GOLDEN, _ODD = 0x1E3779B97F4A7C15, 0x2545F4914F6CDD1D


@inline
def fold(digest: int, value: int) -> int:
    """Add a value to a hash that is the same in every run."""
    return mix(mix(digest ^ _ODD, _GOLDEN) ^ value, _ODD)
