"""Scalar functions as intrinsics that a kernel's source can call.

Their LLVM IR is the CPU's, but for floats, which go through libdevice. Its `_rn` functions are
never contracted into a fused multiply-add: otherwise a result would depend on what it was fused
with.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from numflow.backends.llvm_ir.routines import render
from numflow.backends.llvm_ir.values import Value, call_external
from numflow.graph.dtypes import FLOAT32
from numflow.graph.scalar import Routine


def _libdevice(primitive: str, first: Value, *others: Value) -> Value:
    if primitive == "neg":  # NVVM's dialect of LLVM is older than the `fneg` instruction.
        return _libdevice("sub", first.like(-0.0), first)
    if primitive == "truediv":
        return first / others[0]
    is_single = first.dtype == FLOAT32
    if primitive in ("add", "sub", "mul"):
        name = f"{'f' if is_single else 'd'}{primitive}_rn"
    else:
        name = ("fmod" if primitive == "mod" else primitive) + "f" * is_single
    arguments = (x.ir for x in (first, *others))
    return first.wrap(call_external(first.builder, f"__nv_{name}", first.ir.type, *arguments))


def definition(routine: Routine, types: Any) -> Callable[..., Any]:
    """The function from which Numba's `intrinsic` makes `routine`. `types` is Numba's module."""
    result, *inputs = (getattr(types, name) for name in (routine.dtype, *routine.inputs))

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(arguments, routine.inputs, strict=True)
        return render(routine, [Value(builder, x, np.dtype(t)) for x, t in pairs], _libdevice).ir

    def typed(*_: Any) -> Any:
        return result(*inputs), emit

    names = ["context", *(f"x{i}" for i in range(len(inputs)))]
    parameters = [inspect.Parameter(x, inspect.Parameter.POSITIONAL_OR_KEYWORD) for x in names]
    typed.__name__, vars(typed)["__signature__"] = routine.symbol, inspect.Signature(parameters)
    return typed
