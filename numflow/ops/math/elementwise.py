"""The public elementwise functions: the ops of `scalars.py`, with NumPy's dtype promotion."""

from __future__ import annotations

import functools
from typing import Any, Protocol

import numpy as np

from numflow.errors import InvalidArgumentError
from numflow.graph import dtypes
from numflow.graph.build import apply, checking, error_context
from numflow.graph.core import Graph, Tensor
from numflow.graph.dtypes import BOOL, FLOAT64, INT64, DType
from numflow.graph.op import Kind, Op
from numflow.graph.shapes import Mismatch
from numflow.graph.walk import graph_of
from numflow.ops import sources
from numflow.ops.math import scalars

STOP_GRADIENT = Op(
    "stop_gradient",
    Kind.COMPOSITE,
    lambda x: x,
    lambda x: x,
    dtypes="T -> T",
    elementwise=True,
    expand=lambda x: x,
)

# Kinds of dtype, as NumPy's letters. A function that takes only floats converts other inputs.
_FLOATS, _ALL = "f", "fiub"


class Unary(Protocol):
    """The signature of an elementwise function of one tensor."""

    def __call__(self, x: Any, *, name: str | None = None) -> Tensor: ...


class Binary(Protocol):
    """The signature of an elementwise function of two tensors."""

    def __call__(self, a: Any, b: Any, *, name: str | None = None) -> Tensor: ...


def _is_python_scalar(value: Any) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, np.generic)


def promote(what: str, *values: Any, kinds: str = _ALL, exact: bool = False) -> list[Tensor]:
    """Converts `values` to tensors of one dtype, for the function called `what`.

    Tensors and arrays promote as in NumPy. A Python scalar takes their dtype, unless it is of a
    higher kind: then integers get the graph's dtype. With `exact`, for comparisons, they get a
    dtype that holds both sides.
    """
    graph = graph_of(values)
    weak: list[Any] = []
    tensors: list[Tensor] = []
    items = list(values)
    for i, value in enumerate(values):
        if isinstance(value, Tensor):
            tensors.append(value)
        elif _is_python_scalar(value):
            weak.append(value)
        else:
            items[i] = sources.as_tensor(value, graph)
            tensors.append(items[i])
    dtype = _common_dtype(tensors, weak, kinds, exact, graph.dtype)
    for i, item in enumerate(items):
        if not isinstance(item, Tensor):
            items[i] = _scalar(what, item, dtype, graph)
        elif item is not values[i] or item.dtype != dtype:
            with graph:  # A list of Python floats must not pass through float32.
                items[i] = cast(values[i] if isinstance(values[i], list | tuple) else item, dtype)
    return items


def _common_dtype(
    tensors: list[Tensor], weak: list[Any], kinds: str, exact: bool, real: DType
) -> DType:
    """The dtype to which `promote` converts `tensors` and the Python scalars `weak`."""
    dtype = tensors[0].dtype if tensors else BOOL
    for x in tensors:
        if x.dtype != dtype:
            has_float = any(y.dtype.kind == "f" for y in tensors)
            # Beside a float, a run-time size stands for a Python int.
            counted = (y for y in tensors if not (has_float and y.op is sources.SIZE))
            dtype = np.result_type(*(y.dtype for y in counted))
            break
    if dtype.kind == "f":
        return dtype
    if kinds == _FLOATS and not weak:
        return dtypes.floating(dtype, real)
    if kinds == _FLOATS or any(isinstance(value, float) for value in weak):
        return FLOAT64 if exact else real
    return INT64 if dtype != INT64 and any(_outgrows(x, dtype, exact) for x in weak) else dtype


def _scalar(what: str, value: float, dtype: DType, graph: Graph) -> Tensor:
    in_context = error_context(f"A scalar in {what}")
    try:
        value = float(value) if dtype.kind == "f" else value
    except OverflowError:
        raise InvalidArgumentError(in_context(f"is too large for {dtype}")) from None
    return sources.hold(dtypes.convert(value, dtype, in_context), graph)


def _outgrows(value: int, dtype: DType, exact: bool) -> bool:
    """Whether the Python integer `value` makes the common dtype int64 instead of `dtype`."""
    if dtype == BOOL:
        return not isinstance(value, bool)
    return exact and not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max


@functools.cache
def _promotion(op: Op) -> tuple[str, bool]:
    """From the dtype rule of `op`: the kinds of dtype that it takes, and whether it compares."""
    rule = op.dtype_rule
    kinds = "".join(dict.fromkeys(dtype.kind for dtype in rule.allowed(rule.inputs[0])))
    return kinds, rule.results == ("bool",)


def _apply(op: Op, values: list[Any], name: str | None) -> Tensor:
    kinds, compares = _promotion(op)
    inputs = promote(op.name, *values, kinds=kinds, exact=compares)
    if inputs[0].dtype.kind not in kinds:
        with checking(op.name, name, *inputs):
            raise Mismatch(f"it is not defined for {inputs[0].dtype}; cast first")
    return apply(op, inputs, BOOL if compares else inputs[0].dtype, name)


def _publish(function: Any, name: str) -> None:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Elementwise `{name}`, with broadcasting."


def unary(op: Op) -> Unary:
    """The public function of a scalar op with one input."""

    def function(x: Any, *, name: str | None = None) -> Tensor:
        return _apply(op, [x], name)

    _publish(function, op.name)
    return function


def binary(op: Op) -> Binary:
    """The public function of a scalar op with two inputs."""

    def function(a: Any, b: Any, *, name: str | None = None) -> Tensor:
        return _apply(op, [a, b], name)

    _publish(function, op.name)
    return function


def _logical(public_name: str, op: Op) -> Binary:
    def function(a: Any, b: Any, *, name: str | None = None) -> Tensor:
        with graph_of([a, b]):
            return apply(op, [cast(a, BOOL), cast(b, BOOL)], BOOL, name)

    _publish(function, public_name)
    return function


negative = unary(scalars.NEGATIVE)
abs = unary(scalars.ABS)
sign = unary(scalars.SIGN)
floor = unary(scalars.FLOOR)
ceil = unary(scalars.CEIL)
square = unary(scalars.SQUARE)
relu = unary(scalars.RELU)
sqrt = unary(scalars.SQRT)
exp = unary(scalars.EXP)
expm1 = unary(scalars.EXPM1)
log = unary(scalars.LOG)
log1p = unary(scalars.LOG1P)
sin = unary(scalars.SIN)
cos = unary(scalars.COS)
tanh = unary(scalars.TANH)
sigmoid = unary(scalars.SIGMOID)
isnan = unary(scalars.ISNAN)
isinf = unary(scalars.ISINF)
isfinite = unary(scalars.ISFINITE)
invert = unary(scalars.INVERT)

add = binary(scalars.ADD)
subtract = binary(scalars.SUBTRACT)
multiply = binary(scalars.MULTIPLY)
divide = binary(scalars.DIVIDE)
floor_divide = binary(scalars.FLOOR_DIVIDE)
remainder = binary(scalars.REMAINDER)
maximum = binary(scalars.MAXIMUM)
minimum = binary(scalars.MINIMUM)
equal = binary(scalars.EQUAL)
not_equal = binary(scalars.NOT_EQUAL)
less = binary(scalars.LESS)
less_equal = binary(scalars.LESS_EQUAL)
greater = binary(scalars.GREATER)
greater_equal = binary(scalars.GREATER_EQUAL)
bitwise_and = binary(scalars.BITWISE_AND)
bitwise_or = binary(scalars.BITWISE_OR)
bitwise_xor = binary(scalars.BITWISE_XOR)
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
        if b == 0.5:  # Unlike a square root, a power is positive at -inf and at -0.
            return sqrt(where(base == -np.inf, np.inf, base + 0.0), name=name)
    if base.dtype.kind == "i":
        message = "cannot raise an integer to the negative power {value}"
        exponent = where(require(exponent >= 0, message, exponent), exponent, 0)
    return _apply(scalars.POWER, [base, exponent], name)


def clip(x: Any, min: Any = None, max: Any = None, *, name: str | None = None) -> Tensor:
    """`x` limited to the range from `min` to `max`; `None` is no limit."""
    with graph_of([x, min, max]):
        x = sources.as_tensor(x) if min is None else maximum(x, min)
        return sources.named(x, name) if max is None else minimum(x, max, name=name)


def where(condition: Any, a: Any, b: Any, *, name: str | None = None) -> Tensor:
    """`a` where `condition` holds, else `b`. The side not taken adds nothing to a gradient."""
    with graph_of([condition, a, b]):
        a, b = promote("where", a, b)
        return apply(scalars.WHERE, [cast(condition, BOOL), a, b], a.dtype, name)


def cast(x: Any, dtype: Any, *, name: str | None = None) -> Tensor:
    """`x` as `dtype`. Floats truncate to integers, saturating; NaN becomes 0."""
    dtype = dtypes.as_dtype(dtype)
    if isinstance(x, (float, list, tuple)):
        x = dtypes.numeric(x, error_context("cast", name))
    x = sources.as_tensor(x)
    if x.dtype == dtype:
        return sources.named(x, name)
    return apply(scalars.CAST, [x], dtype, name, dtype=dtype.name)


def identity(x: Any, *, name: str | None = None) -> Tensor:
    """`x` as a new tensor: to name it, or to feed it apart from `x`. It costs nothing."""
    x = sources.as_tensor(x)
    return apply(sources.IDENTITY, [x], x.dtype, name)


def stop_gradient(x: Any, *, name: str | None = None) -> Tensor:
    """`x`, as a constant to `nf.gradients`."""
    x = sources.as_tensor(x)
    return apply(STOP_GRADIENT, [x], x.dtype, name)


def require(
    ok: Tensor, message: str, value: Any = 0, limit: Any = 0, *, name: str | None = None
) -> Tensor:
    """Returns `ok`, and fails the run where it is false. `message` may hold {value} and {limit}."""
    with ok.graph:
        inputs = [ok, cast(value, INT64), cast(limit, INT64)]
    return apply(scalars.REQUIRE, inputs, BOOL, name, message=message)
