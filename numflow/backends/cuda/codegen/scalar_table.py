"""The scalar table as expressions.

Numba widens integer arithmetic to 64 bits, and float32 with any literal to float64, so each result
and literal is cast. Floats are added and multiplied by libdevice's `_rn` functions, which are never
contracted: otherwise a result would depend on what it was fused with.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from numflow.backends.cuda.codegen import user_call
from numflow.backends.cuda.codegen.source import SourceBuilder
from numflow.graph.dtypes import BOOL, FLOAT32, DType
from numflow.ops.control import custom

_LIBDEVICE = ("floor", "ceil", "sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf")
_COMPARISONS = {"equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<="}
_COMPARISONS |= {"greater": ">", "greater_equal": ">="}

# In a template, T is the dtype of the last argument, and f is the suffix of its functions.
_ANY = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _COMPARISONS.items()},
    "copy": "{0}",
    "where": "select({0}, {1}, {2})",
    "sign": "select({0} > {T}(0), {T}(1), select({0} < {T}(0), {T}({T}(0) - {T}(1)), {0}))",
    "relu": "select({0} <= {T}(0), {T}(0), {0})",
}
_FLOAT = _ANY | {
    **{name: f"libdevice.{name}{{f}}({{0}})" for name in _LIBDEVICE},
    "negative": "-{0}",
    "abs": "libdevice.fabs{f}({0})",
    "square": "{multiply}({0}, {0})",
    "sigmoid": "{T}(1) / {add}({T}(1), libdevice.exp{f}(-{0}))",
    "add": "{add}({0}, {1})",
    "subtract": "{add}({0}, -{1})",
    "multiply": "{multiply}({0}, {1})",
    "multiply_add": "libdevice.fma{f}({0}, {1}, {2})",
    "chain": "select(({0} == {T}(0)) | ({1} == {T}(0)), {T}(0), {multiply}({0}, {1}))",
    "divide": "{0} / {1}",
    "power": "libdevice.pow{f}({0}, {1})",
    "maximum": "select(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "minimum": "select(({0} < {1}) | ({0} != {0}), {0}, {1})",
    "isnan": "{0} != {0}",
    "isinf": "libdevice.fabs{f}({0}) == {T}(inf)",
    "isfinite": "libdevice.fabs{f}({0}) < {T}(inf)",
}
_INTEGER = _ANY | {
    "negative": "{T}(-int64({0}))",
    "abs": "{T}(abs(int64({0})))",
    "floor": "{0}",
    "ceil": "{0}",
    "square": "{T}({0} * {0})",
    "add": "{T}({0} + {1})",
    "subtract": "{T}({0} - {1})",
    "multiply": "{T}({0} * {1})",
    "multiply_add": "{T}({0} * {1} + {2})",
    "floor_divide": "{T}(floor_divide(int64({0}), int64({1})))",
    "remainder": "{T}(remainder(int64({0}), int64({1})))",
    "power": "{T}(power(int64({0}), int64({1})))",
    "maximum": "select({0} > {1}, {0}, {1})",
    "minimum": "select({0} < {1}, {0}, {1})",
    "invert": "{T}(~{0})",
    "bitwise_and": "{T}({0} & {1})",
    "bitwise_or": "{T}({0} | {1})",
    "bitwise_xor": "{T}({0} ^ {1})",
    "threefry": "threefry({0}, {1})",
    "shuffle": "shuffle({0}, {1}, {2}, {3}, {4})",
}
_BOOL = _INTEGER | {
    **dict.fromkeys(("abs", "sign", "square", "relu"), "{0}"),
    **dict.fromkeys(("add", "maximum", "bitwise_or"), "{0} | {1}"),
    **dict.fromkeys(("multiply", "minimum", "bitwise_and"), "{0} & {1}"),
    "bitwise_xor": "{0} ^ {1}",
    "invert": "{0} ^ True",
}
_BY_KIND = {"f": _FLOAT, "i": _INTEGER, "u": _INTEGER, "b": _BOOL}


def _fill(template: str, dtype: DType, *arguments: str) -> str:
    suffix, prefix = ("f", "f") if dtype == FLOAT32 else ("", "d")
    add, multiply = f"libdevice.{prefix}add_rn", f"libdevice.{prefix}mul_rn"
    name = "boolean" if dtype == BOOL else dtype.name
    return template.format(*arguments, T=name, f=suffix, add=add, multiply=multiply)


def apply(function: str, dtype: DType, *arguments: str) -> str:
    """An expression for a function that takes one line. `arguments` are names."""
    return _fill(_BY_KIND[dtype.kind][function], dtype, *arguments)


def _cast(x: str, given: DType, dtype: DType) -> str:
    if dtype == BOOL:
        return x if given == BOOL else f"{x} != {given}(0)"
    if given.kind != "f" or dtype.kind == "f":
        return f"{dtype}({x})"
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max  # It saturates, and NaN is 0.
    return (
        f"{dtype}({high}) if {x} >= {given}({float(high)}) else {dtype}({x}) if {x} > "
        f"{given}({float(low)}) else {dtype}({low + 1} - 1) if {x} == {x} else {dtype}(0)"
    )


def _divide_floats(source: SourceBuilder, function: str, dtype: DType, a: str, b: str) -> str:
    """As in NumPy: the quotient rounds down, and the remainder has the divisor's sign."""
    rest = source.let(_fill("libdevice.fmod{f}({0}, {1})", dtype, a, b))
    overshot = _fill("({0} != {T}(0)) & (({0} < {T}(0)) != ({1} < {T}(0)))", dtype, rest, b)
    if function == "remainder":
        return _fill("select({2}, {add}({0}, {1}), {0})", dtype, rest, b, overshot)
    whole = "{add}({add}({0}, -{2}) / {1}, select({3}, {T}(-1), {T}(0)))"
    template = f"select({{1}} == {{T}}(0), {{0}} / {{1}}, libdevice.rint{{f}}({whole}))"
    return _fill(template, dtype, a, b, rest, overshot)


def evaluate(
    source: SourceBuilder, function: str, dtype: DType, given: DType, arguments: Sequence[str]
) -> str:
    """The name of the function's result, of `dtype`. The last argument is of dtype `given`."""
    if function in custom.VARIANTS:
        return user_call.evaluate(source, function, arguments)
    if function == "cast":
        return source.let(_cast(arguments[0], given, dtype))
    if function == "unit_interval":
        count = 2 ** np.finfo(dtype).nmant
        return source.let(f"{dtype}({arguments[0]} & {count - 1}) * {dtype}({1 / count})")
    if function in ("floor_divide", "remainder") and given.kind == "f":
        return source.let(_divide_floats(source, function, given, *arguments))
    return source.let(apply(function, given, *arguments))
