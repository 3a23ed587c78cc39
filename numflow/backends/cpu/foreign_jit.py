"""Compiling a user's function with Numba, inside a `cfunc` that reports its exceptions."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

from numflow.backends import callees
from numflow.backends.cpu.code import WORD
from numflow.graph import dtypes
from numflow.ops.custom import Variant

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


def _pointer(context: Any, address: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), lower


def _array(address: str, shape: str, dtype: np.dtype[Any]) -> str:
    return f"carray(pointer({address}), {shape}, np.{dtype.name.replace('bool', 'bool_')})"


def compile_variant(variant: Variant) -> Any:
    """A `cfunc` that `foreign.py` can call."""
    jit = numba.njit(error_model="numpy", boundscheck=True)
    scope = {"np": np, "carray": numba.carray, "pointer": intrinsic(_pointer), "__name__": __name__}
    try:
        scope["function"] = function = callees.rebuilt(variant.function, jit)
        text, signature, attempt = (_scalar if variant.ranks is None else _arrays)(variant, scope)
        exec(text, scope)
        function.disable_compile()
        scope["attempt"] = numba.njit([attempt])(scope["attempt"])
        return numba.cfunc(signature)(scope["entry"])
    except Exception as error:  # Not all that Numba raises is a NumbaError.
        raise callees.refusal(variant, "the CPU", error) from None


def _returned(function: Any, inputs: tuple[Any, ...]) -> Any:
    function.compile(inputs)
    return function.overloads[inputs].signature.return_type


def _scalar(variant: Variant, scope: dict[str, Any]) -> tuple[str, Any, Any]:
    inputs = tuple(map(numba.from_dtype, variant.inputs))
    returned = _returned(scope["function"], inputs)
    if not isinstance(returned, types.Float | types.Integer | types.Boolean):
        raise TypeError(f"it must return one real number, not {returned}.")
    if not dtypes.casts_within_kind(np.dtype(str(returned)), variant.result):
        raise TypeError(f"it returns {returned}, not {variant.result}; cast, or give it a dtype.")
    scope |= {"result": variant.result.type, "suspect": variant.suspect}
    names = [f"x{i}" for i in range(len(inputs))]
    kinds = enumerate((*variant.inputs, variant.result, dtypes.BOOL))
    text = _SCALAR.format(
        names=", ".join(names),
        arrays=", ".join(_array(f"space + lanes * {i * WORD}", "lanes", t) for i, t in kinds),
        elements=", ".join(f"{name}[i]" for name in names),
    )
    return text, types.void(types.int64, types.int64), inputs


def _arrays(variant: Variant, scope: dict[str, Any]) -> tuple[str, Any, Any]:
    assert variant.ranks is not None
    kinds, arrays, at = [], [], 0
    for dtype, rank in zip((*variant.inputs, variant.result), variant.ranks, strict=True):
        is_input = len(kinds) < len(variant.inputs)
        kinds.append(types.Array(numba.from_dtype(dtype), rank, "C", readonly=is_input))
        shape = "".join(f"words[{at + 1 + axis}], " for axis in range(rank))
        arrays.append(_array(f"words[{at}]", f"({shape})", dtype))
        at += 1 + rank
    if (returned := _returned(scope["function"], tuple(kinds))) != types.none:
        raise TypeError(f"it must fill its last argument and return nothing, not {returned}.")
    names = ", ".join(f"x{i}" for i in range(len(variant.inputs)))
    text = _ARRAY.format(names=names, words=at, arrays=", ".join(arrays))
    return text, types.int64(types.int64), tuple(kinds)
