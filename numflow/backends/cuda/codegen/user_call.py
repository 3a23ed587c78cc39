"""Calling a user's function from a kernel. A kernel that does is never cached on disk."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from numflow.backends.cuda.codegen.source import KernelSource, SourceBuilder, stored_as
from numflow.compiler.plan import Value, View
from numflow.graph.dtypes import BOOL
from numflow.ops.control import custom

# The class and arguments of each exception that users' functions can raise, by its status.
EXCEPTIONS: dict[int, tuple[type[BaseException], tuple[Any, ...]]] = {}

_PREFIX = "users_function_"


def is_in(kernel: KernelSource) -> bool:
    return _PREFIX in kernel.text


def exception(check: Value, status: int) -> BaseException | None:
    """The exception that failed `check`, if that is a custom op's, and quoted `status`."""
    is_custom = any(x.op.name in custom.VARIANTS for x in (check, *check.inputs[:1]))
    if not (is_custom and status in EXCEPTIONS):
        return None
    kind, arguments = EXCEPTIONS[status]
    return kind(*arguments)


def _call(code: SourceBuilder, variant: custom.Variant, arguments: Sequence[str]) -> str:
    """The name of the pair of the function's result and its status, which is 0 unless it raised."""
    from numflow.backends.cuda.codegen import jit, user_jit  # Only now is Numba needed.

    symbol = _PREFIX + hashlib.sha256(variant.name.encode()).hexdigest()[:32]
    if symbol not in jit.NAMES:
        user_jit.define(symbol, variant, EXCEPTIONS)
    return code.let(f"{symbol}(({', '.join(arguments)},))")


def _suspect(variant: custom.Variant) -> str:
    """What a scalar function yields if it raises. It may yield that without raising too."""
    if (dtype := variant.result) == BOOL:
        return "True"
    return f"{dtype}({'nan' if dtype.kind == 'f' else np.iinfo(dtype).max})"


def evaluate(code: SourceBuilder, function: str, arguments: Sequence[str]) -> str:
    """The name of a scalar function's result, or of whether it gave a result without raising."""
    variant = custom.VARIANTS[function]
    if not function.endswith(custom.RETURNS):
        pair = _call(code, variant, arguments)
        return code.let(f"select({pair}[1] == 0, {pair}[0], {_suspect(variant)})")
    (y, *inputs), status = arguments, code.name()
    code.line(f"{status} = int64(0)")
    with code.under(f"if ({y} != {y}) | ({y} == {_suspect(variant)})"):
        code.line(f"{status} = {_call(code, variant, inputs)}[1]")
    code.statuses[ok := code.let(f"{status} == 0")] = status
    return ok


def call(code: SourceBuilder, function: str, views: Sequence[View]) -> str:
    """Calls an array function, on one thread, and returns the name of its status."""

    def array(view: View) -> str:
        sizes = "".join(f"{code.number(size)}, " for size in view.shape)
        dense = f"carray({code.element(view, '0').removesuffix('[0]')}, ({sizes}))"
        return dense if view.dtype == stored_as(view.dtype) else f"{dense}.view(boolean)"

    return code.let(f"{_call(code, custom.VARIANTS[function], [*map(array, views)])}[1]")
