"""A user's function as a device function. A kernel that calls one is never cached on disk."""

from __future__ import annotations

import dis
import hashlib
from collections.abc import Sequence
from types import FunctionType
from typing import Any

from numflow.backends import callees
from numflow.backends.cuda.source import Kernel, Source, stored_as
from numflow.compiler.plan import View
from numflow.graph.dtypes import BOOL
from numflow.ops import custom

_PREFIX = "users_function_"


def is_in(kernel: Kernel) -> bool:
    return _PREFIX in kernel.text


def _symbol(variant: custom.Variant) -> str:
    """The function's name in kernels. It is compiled alone first, so that an error names it."""
    from numflow.backends.cuda import jit  # First: it knows how to import numba-cuda.

    # isort: split
    from numba import cuda
    from numba.cuda import types
    from numba.cuda.np.numpy_support import carray

    def as_device_function(function: FunctionType) -> Any:
        lines = (
            x for code in callees.code_in(function.__code__) for x in dis.get_instructions(code)
        )
        if any(line.opname == "RAISE_VARARGS" for line in lines):
            raise TypeError(f"{function.__name__} can raise, and a GPU could not report that.")
        return cuda.jit(device=True, debug=False)(function)

    symbol = _PREFIX + hashlib.sha256(variant.name.encode()).hexdigest()[:32]
    if symbol not in jit.NAMES:
        try:
            with jit.as_in_old_numpy():
                function = callees.rebuilt(variant.function, as_device_function)
                inputs = callees.argument_types(variant, types)
                _, returned = cuda.compile_ptx(function, inputs, device=True, cc=(7, 5))
            callees.check_result(variant, returned)
        except Exception as error:
            raise callees.refusal(variant, "CUDA", error) from None
        jit.NAMES.update({symbol: function, "carray": carray})
    return symbol


def evaluate(code: Source, function: str, arguments: Sequence[str]) -> str:
    if function.endswith(custom.RETURNS):
        return code.let("True")
    variant = custom.VARIANTS[function]
    value = f"{_symbol(variant)}({', '.join(arguments)})"
    return code.let(f"{value} != 0" if variant.result == BOOL else f"{variant.result}({value})")


def call(code: Source, function: str, views: Sequence[View]) -> None:
    """An array function, on one thread."""

    def array(view: View) -> str:
        sizes = "".join(f"{code.number(size)}, " for size in view.shape)
        dense = f"carray({code.element(view, '0').removesuffix('[0]')}, ({sizes}))"
        return dense if view.dtype == stored_as(view.dtype) else f"{dense}.view(boolean)"

    code.line(f"{_symbol(custom.VARIANTS[function])}({', '.join(map(array, views))})")
