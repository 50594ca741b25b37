"""Lets a parser return a slice of the bytes that it was given."""

from typing import cast

from numba import njit

from oddflow.compiling import Function


def returns_view(function: Function) -> Function:
    """Like `jit.inline`, under which numba refuses to return a slice.

    It allows one with reference counts on. A kernel's arrays have no count, so none is touched.
    """
    options = {"_nrt": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    return cast(Function, njit(forceinline=True, no_cpython_wrapper=True, **options)(function))
