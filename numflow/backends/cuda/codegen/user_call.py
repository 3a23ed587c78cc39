"""Calling a user's function from a kernel, into which it is compiled.

The kernel's source calls the function by a symbol that holds the function's key, so the kernel's
own key covers it. A kernel that calls a function without a key is not cached.
"""

from __future__ import annotations

import contextlib
import hashlib
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numflow.backends import function_keys, user_functions
from numflow.backends.cuda.codegen.source import KernelSource, SourceBuilder, stored_as
from numflow.compiler.plan import Value, View
from numflow.errors import InvalidArgumentError
from numflow.graph.dtypes import BOOL
from numflow.ops.control import custom

# The class and arguments of each exception that users' functions can raise, by its status.
EXCEPTIONS: dict[int, tuple[type[BaseException], tuple[Any, ...]]] = {}

_PREFIX = "users_function_"
_CHANGED = (
    "an array or a module that it reads has changed since the op was applied. Apply it again."
)


class _Function(NamedTuple):
    variant: custom.Variant
    copy: user_functions.Copied
    key: str | None

    @property
    def symbol(self) -> str:
        return _PREFIX + (self.key or hashlib.sha256(self.variant.name.encode()).hexdigest())[:40]

    def has_its_key(self) -> bool:
        return self.key is not None and function_keys.key_of(self.variant, self.copy) == self.key


_by_name: dict[str, _Function] = {}  # By their variant's name.
_by_symbol: dict[str, _Function] = {}
_defined: dict[str, bool] = {}  # For each compiled symbol, whether its key describes its code.


def _symbols(kernel: KernelSource) -> list[str]:
    return [*dict.fromkeys(re.findall(rf"{_PREFIX}\w+", kernel.text))]


def may_be_cached(kernel: KernelSource) -> bool:
    """Whether the kernel's source tells its code. Ask again after compiling it."""
    return all(_defined.get(x, _by_symbol[x].key is not None) for x in _symbols(kernel))


def define(kernel: KernelSource) -> None:
    """Compiles the functions that `kernel` calls, so that it can be compiled in turn."""
    for symbol in _symbols(kernel):
        _define(symbol)


def _define(symbol: str) -> None:
    if symbol not in _defined:
        from numflow.backends.cuda.codegen import user_jit  # Only now is Numba needed.

        variant, copy, _ = function = _by_symbol[symbol]
        if function.key and function_keys.key_of(variant, copy) not in (function.key, None):
            raise user_functions.refusal(variant, "CUDA", _CHANGED)
        user_jit.define(symbol, variant, copy, EXCEPTIONS)
        _defined[symbol] = function.has_its_key()


def exception(check: Value, status: int) -> BaseException | None:
    """The exception that failed `check`, if that is a custom op's, and quoted `status`."""
    variants = (custom.VARIANTS.get(x.op.name) for x in (check, *check.inputs[:1]))
    if (variant := next(filter(None, variants), None)) is None:
        return None
    with contextlib.suppress(InvalidArgumentError):  # The run's own failure matters more.
        _define(_by_name[variant.name].symbol)
    if status not in EXCEPTIONS:
        return None
    kind, arguments = EXCEPTIONS[status]
    return kind(*arguments)


def _call(code: SourceBuilder, variant: custom.Variant, arguments: Sequence[str]) -> str:
    """The name of the pair of the function's result and its status, which is 0 unless it raised."""
    if variant.name not in _by_name:
        copy = user_functions.copied(variant, "CUDA")
        function = _Function(variant, copy, function_keys.key_of(variant, copy))
        _by_name[variant.name] = _by_symbol[function.symbol] = function
    return code.let(f"{_by_name[variant.name].symbol}(({', '.join(arguments)},))")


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
