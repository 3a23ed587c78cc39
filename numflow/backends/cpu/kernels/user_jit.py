"""Compiling a user's function with Numba, inside a `cfunc` that reports its exceptions."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from numba import types

from numflow.backends import user_functions
from numflow.backends.cpu.written.intrinsics import as_pointer
from numflow.graph import dtypes
from numflow.ops.control.custom import Variant

# A cfunc would print an exception and carry on.
_SCALAR = """
def attempt({names}):
    try:
        return result(function({names})), False
    except Exception:
        return result(suspect), True

def entry(lanes, space):
    {names}, out, raised = {arrays}
    for i in range(lanes):
        out[i], raised[i] = attempt({elements})
"""
_ARRAY = """
def attempt({names}, out):
    out.reshape(-1)[:] = 0
    try:
        function({names}, out)
    except Exception:
        return 1
    return 0

def entry(table):
    words = carray(pointer(table), {words}, np.int64)
    return attempt({arrays})
"""


def _array(address: str, shape: str, dtype: np.dtype[Any]) -> str:
    return f"carray(pointer({address}), {shape}, np.{dtype.name.replace('bool', 'bool_')})"


def compile_variant(variant: Variant, slot_bytes: int, suspect: Any) -> tuple[Any, Any]:
    """The compiled function, for Python to call, and a `cfunc` around it for kernels.

    `slot_bytes` and `suspect` are the calling convention, which `user_call.py` describes.
    """
    jit = numba.njit(error_model="numpy", boundscheck=True)
    inputs, word = user_functions.argument_types(variant, types), types.int64
    scope = {"np": np, "carray": numba.carray, "pointer": as_pointer, "__name__": __name__}
    scope |= {"result": variant.result.type, "suspect": suspect}
    names = [f"x{i}" for i in range(len(variant.inputs))]
    if variant.ranks is None:
        text, signature = _scalar_entry(variant, names, slot_bytes), types.void(word, word)
    else:
        text, signature = _array_entry(variant, variant.ranks, names), word(word)
    exec(text, scope)
    try:
        scope["function"] = function = user_functions.rebuilt(variant.function, jit)
        function.compile(inputs)
        function.disable_compile()
        user_functions.check_result(variant, function.overloads[inputs].signature.return_type)
        scope["attempt"] = numba.njit([inputs])(scope["attempt"])
        return function, numba.cfunc(signature)(scope["entry"])
    except Exception as error:  # Not all that Numba raises is a NumbaError.
        raise user_functions.refusal(variant, "the CPU", error) from None


def _scalar_entry(variant: Variant, names: list[str], slot_bytes: int) -> str:
    kinds = enumerate((*variant.inputs, variant.result, dtypes.BOOL))
    return _SCALAR.format(
        names=", ".join(names),
        arrays=", ".join(_array(f"space + {i * slot_bytes}", "lanes", t) for i, t in kinds),
        elements=", ".join(f"{name}[i]" for name in names),
    )


def _array_entry(variant: Variant, ranks: tuple[int, ...], names: list[str]) -> str:
    arrays, at = [], 0
    for dtype, rank in zip((*variant.inputs, variant.result), ranks, strict=True):
        shape = "".join(f"words[{at + 1 + axis}], " for axis in range(rank))
        arrays.append(_array(f"words[{at}]", f"({shape})", dtype))
        at += 1 + rank
    return _ARRAY.format(names=", ".join(names), words=at, arrays=", ".join(arrays))
