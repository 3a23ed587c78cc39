"""Compiling a user's function with Numba, inside a `cfunc` that reports its exceptions."""

from __future__ import annotations

import re
from typing import Any
from unittest import mock

import numba
import numpy as np
from llvmlite import binding
from numba import types
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

from numflow.backends import user_functions
from numflow.backends.cpu.llvm import machine_code
from numflow.backends.cpu.llvm.written_jit import COUNTING, MOST_ROUNDS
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
    for i in range(out.size):  # A reshape would need Numba's runtime.
        out.flat[i] = 0
    try:
        function({names}, out)
    except Exception:
        return 1
    return 0

def entry(table):
    words = carray(pointer(table), {words}, np.int64)
    return attempt({arrays})
"""
_ENVIRONMENT = re.compile(r"^(@\S*NumbaEnv\S*) = .*$", re.MULTILINE)


def _array(address: str, shape: str, dtype: np.dtype[Any]) -> str:
    return f"carray(pointer({address}), {shape}, np.{dtype.name.replace('bool', 'bool_')})"


def compile_function(variant: Variant, copy: user_functions.Copied) -> Any:
    """The compiled function, for Python to call."""
    jit = numba.njit(error_model="numpy", boundscheck=True)
    inputs = user_functions.argument_types(variant, types)
    try:
        function = user_functions.rebuilt(copy.py_func, jit)
        with mock.patch.object(numba.config, "BOUNDSCHECK", None):
            function.compile(inputs)
        function.disable_compile()
        user_functions.check_result(variant, function.overloads[inputs].signature.return_type)
    except Exception as error:  # Not all that Numba raises is a NumbaError.
        raise user_functions.refusal(variant, "the CPU", error) from None
    return function


def compile_entry(variant: Variant, function: Any, slot_bytes: int, suspect: Any) -> Any:
    """A `cfunc` around the compiled `function`, for kernels to call.

    `slot_bytes` and `suspect` are the calling convention, which `user_call.py` describes.
    """
    inputs, word = user_functions.argument_types(variant, types), types.int64
    scope = {"np": np, "carray": numba.carray, "pointer": as_pointer, "__name__": __name__}
    scope |= {"result": variant.result.type, "suspect": suspect, "function": function}
    names = [f"x{i}" for i in range(len(variant.inputs))]
    if variant.ranks is None:
        text, signature = _scalar_entry(variant, names, slot_bytes), types.void(word, word)
    else:
        text, signature = _array_entry(variant, variant.ranks, names), word(word)
    exec(text, scope)
    scope["attempt"] = numba.njit([inputs])(scope["attempt"])
    return numba.cfunc(signature)(scope["entry"])


def portable(entry: Any, symbol: str) -> tuple[list[str], bytes] | None:
    """The symbols that the `cfunc` `entry` needs, and its object code, which defines `symbol`.

    `None` if the code holds an address or an object of this process, as it does for a large array.
    """
    text = _ENVIRONMENT.sub(r"\1 = external global ptr", entry.inspect_llvm())
    if "numba.dynamic.globals" in text:
        return None
    # References need counting only in a function that allocates.
    for source in COUNTING.sub("", text), text:
        module = binding.parse_assembly(source)
        module.get_function(entry.native_name).name = symbol
        for _ in range(MOST_ROUNDS):
            machine_code.optimize(module, symbol)
            needed = [
                x.name for x in (*module.functions, *module.global_variables) if x.is_declaration
            ]
            if not any(name.startswith(("NRT_", "numba_")) for name in needed):
                break
        if not any(name.startswith("NRT_") for name in needed):
            break
    # `powi` becomes a call of a function that only Numba's own process is sure to have.
    if any("NumbaEnv" in name or name.startswith("llvm.powi") for name in needed):
        return None
    return [name for name in needed if not name.startswith("llvm.")], machine_code.emit(module)


def load_runtime() -> None:
    """Defines the symbols of Numba's helpers and of its allocator."""
    rtsys.initialize(cpu_target.target_context)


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
