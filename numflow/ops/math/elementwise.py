"""Elementwise functions: NumPy's names, broadcasting and promotion over the scalar table."""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np

from numflow.errors import InvalidArgumentError
from numflow.graph import context, dtypes
from numflow.graph.build import apply, blaming, checking
from numflow.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType
from numflow.graph.op import Kind, Op
from numflow.graph.shapes import Mismatch
from numflow.graph.tensor import Tensor
from numflow.ops import sources
from numflow.ops.math import scalars

IDENTITY = Op(
    "identity", Kind.COMPOSITE, lambda x: x, lambda x: x, lambda dy, y, i: dy, expand=lambda x: x
)
STOP_GRADIENT = Op("stop_gradient", Kind.COMPOSITE, lambda x: x, lambda x: x, expand=lambda x: x)

# The dtype kinds that a function works on. One that works on floats alone converts the others.
_FLOATS, _NUMBERS, _BITS, _ALL = "f", "fiu", "iub", "fiub"


class Unary(Protocol):
    def __call__(self, x: Any, *, name: str | None = None) -> Tensor: ...


class Binary(Protocol):
    def __call__(self, a: Any, b: Any, *, name: str | None = None) -> Tensor: ...


def _is_python_scalar(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, np.generic)


def promote(what: str, *values: Any, kinds: str = _ALL, exact: bool = False) -> list[Tensor]:
    """`values` as tensors of one dtype.

    Tensors and arrays promote as in NumPy. A Python scalar takes their dtype, unless it is of a
    higher kind: then integers become float32. With `exact`, for comparisons, they become a dtype
    that holds both sides.
    """
    graph = context.graph_of(values)
    weak = [value for value in values if _is_python_scalar(value)]
    items = [v if _is_python_scalar(v) else sources.as_tensor(v, graph) for v in values]
    tensors = [item for item in items if isinstance(item, Tensor)]
    if any(x.dtype.kind == "f" for x in tensors):  # A run-time size stands for a Python int.
        tensors = [x for x in tensors if x.op is not sources.SIZE]
    dtype = np.result_type(BOOL, *(x.dtype for x in tensors))
    if dtype.kind != "f":
        if any(isinstance(value, float) for value in weak) or (weak and kinds == _FLOATS):
            dtype = FLOAT64 if exact else FLOAT32
        elif kinds == _FLOATS:
            dtype = dtypes.floating(dtype)
        elif any(_outgrows(value, dtype, exact) for value in weak):
            dtype = INT64

    def convert(value: Any, item: Any) -> Tensor:
        if isinstance(item, Tensor):  # A list of Python floats must not pass through float32.
            with graph:
                return cast(value if isinstance(value, list | tuple) else item, dtype)
        blame = blaming(f"A scalar in {what}")
        try:
            value = float(value) if dtype.kind == "f" else value
        except OverflowError:
            raise InvalidArgumentError(blame(f"is too large for {dtype}")) from None
        return sources.hold(dtypes.convert(value, dtype, blame), graph)

    return list(map(convert, values, items))


def _outgrows(value: int, dtype: DType, exact: bool) -> bool:
    if dtype == BOOL:
        return not isinstance(value, bool)
    return exact and not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max


def _apply(op: Op, values: list[Any], kinds: str, compares: bool, name: str | None) -> Tensor:
    inputs = promote(op.name, *values, kinds=kinds, exact=compares)
    if inputs[0].dtype.kind not in kinds:
        with checking(op.name, name, *inputs):
            raise Mismatch(f"it is not defined for {inputs[0].dtype}; cast first")
    return apply(op, inputs, BOOL if compares else inputs[0].dtype, name)


def _publish(function: Any, name: str) -> None:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Elementwise `{name}`, with broadcasting."


def _unary(op: Op, kinds: str, *, compares: bool = False) -> Unary:
    def function(x: Any, *, name: str | None = None) -> Tensor:
        return _apply(op, [x], kinds, compares, name)

    _publish(function, op.name)
    return function


def _binary(op: Op, kinds: str, *, compares: bool = False) -> Binary:
    def function(a: Any, b: Any, *, name: str | None = None) -> Tensor:
        return _apply(op, [a, b], kinds, compares, name)

    _publish(function, op.name)
    return function


def _logical(public_name: str, op: Op) -> Binary:
    def function(a: Any, b: Any, *, name: str | None = None) -> Tensor:
        with context.graph_of([a, b]):
            return apply(op, [cast(a, BOOL), cast(b, BOOL)], BOOL, name)

    _publish(function, public_name)
    return function


negative = _unary(scalars.NEGATIVE, _NUMBERS)
abs = _unary(scalars.ABS, _NUMBERS)
sign = _unary(scalars.SIGN, _NUMBERS)
floor = _unary(scalars.FLOOR, _NUMBERS)
ceil = _unary(scalars.CEIL, _NUMBERS)
square = _unary(scalars.SQUARE, _NUMBERS)
relu = _unary(scalars.RELU, _NUMBERS)
sqrt = _unary(scalars.SQRT, _FLOATS)
exp = _unary(scalars.EXP, _FLOATS)
expm1 = _unary(scalars.EXPM1, _FLOATS)
log = _unary(scalars.LOG, _FLOATS)
log1p = _unary(scalars.LOG1P, _FLOATS)
sin = _unary(scalars.SIN, _FLOATS)
cos = _unary(scalars.COS, _FLOATS)
tanh = _unary(scalars.TANH, _FLOATS)
erf = _unary(scalars.ERF, _FLOATS)
sigmoid = _unary(scalars.SIGMOID, _FLOATS)
isnan = _unary(scalars.ISNAN, _FLOATS, compares=True)
isinf = _unary(scalars.ISINF, _FLOATS, compares=True)
isfinite = _unary(scalars.ISFINITE, _FLOATS, compares=True)
invert = _unary(scalars.INVERT, _BITS)

add = _binary(scalars.ADD, _ALL)
subtract = _binary(scalars.SUBTRACT, _NUMBERS)
multiply = _binary(scalars.MULTIPLY, _ALL)
divide = _binary(scalars.DIVIDE, _FLOATS)
floor_divide = _binary(scalars.FLOOR_DIVIDE, _NUMBERS)
remainder = _binary(scalars.REMAINDER, _NUMBERS)
maximum = _binary(scalars.MAXIMUM, _ALL)
minimum = _binary(scalars.MINIMUM, _ALL)
equal = _binary(scalars.EQUAL, _ALL, compares=True)
not_equal = _binary(scalars.NOT_EQUAL, _ALL, compares=True)
less = _binary(scalars.LESS, _ALL, compares=True)
less_equal = _binary(scalars.LESS_EQUAL, _ALL, compares=True)
greater = _binary(scalars.GREATER, _ALL, compares=True)
greater_equal = _binary(scalars.GREATER_EQUAL, _ALL, compares=True)
bitwise_and = _binary(scalars.BITWISE_AND, _BITS)
bitwise_or = _binary(scalars.BITWISE_OR, _BITS)
bitwise_xor = _binary(scalars.BITWISE_XOR, _BITS)
logical_and = _logical("logical_and", scalars.BITWISE_AND)
logical_or = _logical("logical_or", scalars.BITWISE_OR)
logical_xor = _logical("logical_xor", scalars.BITWISE_XOR)


def logical_not(x: Any, *, name: str | None = None) -> Tensor:
    """True where `x` is zero."""
    return invert(cast(x, BOOL), name=name)


def power(a: Any, b: Any, *, name: str | None = None) -> Tensor:
    """`a` to the power `b`. A negative power of an integer fails the run."""
    base, exponent = promote("power", a, b)
    if base.dtype != BOOL and _is_python_scalar(b):
        # The general power is a library call per element, some twenty times slower than these.
        if b == 2:
            return square(base, name=name)
        if b == 3:
            return multiply(square(base), base, name=name)
        if b == 4:
            return square(square(base), name=name)
        if b == 0.5:
            return sqrt(base, name=name)
    if base.dtype.kind == "i":
        message = "cannot raise an integer to the negative power {value}"
        exponent = where(require(exponent >= 0, message, exponent), exponent, 0)
    return _apply(scalars.POWER, [base, exponent], _NUMBERS, False, name)


def clip(x: Any, min: Any = None, max: Any = None, *, name: str | None = None) -> Tensor:
    """`x` limited to the range from `min` to `max`; `None` is no limit."""
    with context.graph_of([x, min, max]):
        x = sources.as_tensor(x) if min is None else maximum(x, min)
        return sources.named(x, name) if max is None else minimum(x, max, name=name)


def where(condition: Any, a: Any, b: Any, *, name: str | None = None) -> Tensor:
    """`a` where `condition` holds, else `b`. The side not taken adds nothing to a gradient."""
    with context.graph_of([condition, a, b]):
        a, b = promote("where", a, b)
        return apply(scalars.WHERE, [cast(condition, BOOL), a, b], a.dtype, name)


def cast(x: Any, dtype: Any, *, name: str | None = None) -> Tensor:
    """`x` as `dtype`. Floats truncate to integers, saturating; NaN becomes 0."""
    dtype = dtypes.as_dtype(dtype)
    if isinstance(x, float | list | tuple):
        x = dtypes.numeric(x, blaming("cast", name))
    x = sources.as_tensor(x)
    if x.dtype == dtype:
        return sources.named(x, name)
    return apply(scalars.CAST, [x], dtype, name, dtype=dtype.name)


def identity(x: Any, *, name: str | None = None) -> Tensor:
    """`x` as a new tensor: to name it, or to feed it apart from `x`. It costs nothing."""
    x = sources.as_tensor(x)
    return apply(IDENTITY, [x], x.dtype, name)


def stop_gradient(x: Any, *, name: str | None = None) -> Tensor:
    """`x`, as a constant to `nf.gradients`."""
    x = sources.as_tensor(x)
    return apply(STOP_GRADIENT, [x], x.dtype, name)


def require(
    ok: Tensor, message: str, value: Any = 0, limit: Any = 0, *, name: str | None = None
) -> Tensor:
    """`ok`, failing the run where it is false. `message` may hold `{value}` and `{limit}`."""
    with ok.graph:
        inputs = [ok, cast(value, INT64), cast(limit, INT64)]
    return apply(scalars.REQUIRE, inputs, BOOL, name, message=message)
