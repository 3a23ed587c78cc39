"""Compiling a user's function with numba-cuda, with checked indices and reported exceptions.

A device function returns a status beside its result: 0, or the number of the exception that it
raised. A kernel would drop that status and return, so kernels call the function through an
intrinsic that hands it to them.
"""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from numflow.backends import user_functions
from numflow.backends.cuda.codegen import (
    jit,  # It knows how to import numba-cuda, so it comes first.
)
from numflow.graph.dtypes import BOOL
from numflow.ops.control.custom import Variant

# isort: split
from numba import cuda
from numba.cuda import types
from numba.cuda.core.callconv import CUDACallConv
from numba.cuda.extending import intrinsic
from numba.cuda.np.numpy_support import carray
from numba.cuda.target import CUDATargetContext

_ANY_GPU = 7, 5  # The result is LLVM IR, which each kernel compiles for its own GPU.
_FIRST_EXCEPTION = 2**16  # Above the numbers in code that numba-cuda has compiled on its own.


class _Numbering:
    """Numbers exceptions alike in all functions and processes. numba-cuda starts each from 1."""

    def __init__(self, exceptions: dict[int, Any]) -> None:
        self._exceptions = exceptions

    def _add_exception(self, kind: Any, arguments: Any, location: Any) -> int:
        exception = kind or RuntimeError, arguments or ()
        number = _FIRST_EXCEPTION + zlib.crc32(repr(exception).encode()) // 4
        self._exceptions[number] = exception
        return number


@contextlib.contextmanager
def _checked_compiler(exceptions: dict[int, Any]) -> Iterator[None]:
    """numba-cuda can check indices, but its target turns that off, and there is no option."""
    with (
        jit.compiling_for(_ANY_GPU),
        mock.patch.object(CUDATargetContext, "enable_boundscheck", True),
        mock.patch.object(CUDACallConv, "_make_call_helper", return_value=_Numbering(exceptions)),
    ):
        yield


def define(
    symbol: str, variant: Variant, copy: user_functions.Copied, exceptions: dict[int, Any]
) -> None:
    """Lets kernels write `result, status = symbol(tuple of arguments)`.

    The class and arguments of each exception that the function can raise go into `exceptions`.
    """
    device_function = cuda.jit(device=True, debug=False, opt=True)
    try:
        with _checked_compiler(exceptions):
            function = user_functions.rebuilt(copy.py_func, device_function)
            compiled = function.compile_device(user_functions.argument_types(variant, types))
            compiled.library.get_asm_strs(cc=_ANY_GPU)  # So that NVVM's errors name the op too.
        user_functions.check_result(variant, compiled.signature.return_type)
    except Exception as error:
        raise user_functions.refusal(variant, "CUDA", error) from None
    result = types.boolean if variant.result == BOOL else getattr(types, variant.result.name)
    caller = _caller(compiled, result if variant.ranks is None else types.none)
    jit.NAMES.update({symbol: caller, "carray": carray})


def _caller(compiled: Any, result: Any) -> Any:
    own, pair = compiled.signature, types.Tuple([result, types.int64])

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        arguments = [
            context.cast(builder, builder.extract_value(values[0], i), given, own.args[i])
            for i, given in enumerate(signature.args[0])
        ]
        context.add_linking_libs([compiled.library])
        status, value = compiled.fndesc.call_conv.call_internal_no_propagate(
            builder, compiled.fndesc, own, arguments
        )
        number = builder.select(status.is_error, status.code, status.code.type(0))
        value = context.cast(builder, value, own.return_type, result)
        number = context.cast(builder, number, types.int32, types.int64)
        return context.make_tuple(builder, pair, [value, number])

    return intrinsic(lambda context, arguments: (pair(arguments), emit))
