"""The table of scalar functions. Each is an elementwise op, and each back end implements all."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import numflow
from numflow._memory import Array
from numflow.graph import shapes
from numflow.graph.build import apply
from numflow.graph.op import Kind, Op
from numflow.graph.tensor import Tensor

Partial = Callable[..., Tensor | None] | None


def broadcast_rows(y: Tensor) -> tuple[bool, ...]:
    """Inputs follow the rows of `y` unless they are broadcast across them."""
    return tuple(x.ndim == y.ndim and not shapes.is_unit(x.shape[0]) for x in y.inputs)


def scalar_op(name: str, reference: Callable[..., Any], *partials: Partial) -> Op:
    """An elementwise op. `partials` has a function `(dy, y, *inputs)` for each input."""

    def grad(dy: Tensor, y: Tensor, i: int) -> Tensor | None:
        partial = partials[i]
        return partial(dy, y, *y.inputs) if partial else None

    def shape(*inputs: shapes.Shape, **attrs: Any) -> shapes.Shape:
        return shapes.broadcast(*inputs)

    return Op(name, Kind.MAP, shape, reference, grad if partials else None, rows=broadcast_rows)


def call(op: Op, *inputs: Tensor) -> Tensor:
    """`op` on inputs that already have the dtype of its result."""
    return apply(op, inputs, inputs[-1].dtype)


def chain(a: Tensor, b: Tensor) -> Tensor:
    """The product in the chain rule: zero if either factor is, even when the other is inf or NaN.

    This keeps the gradient finite through the branch of a `where` that was not taken, and through
    the norm of a zero vector.
    """
    return call(CHAIN, a, b)


def _where(condition: Tensor, a: Any, b: Any) -> Tensor:
    return numflow.where(condition, a, b)


def _flat(dy: Tensor, y: Tensor, *inputs: Tensor) -> Tensor:
    """The gradient of a step function."""
    return numflow.zeros_like(dy)


def _share(dy: Tensor, y: Tensor, own: Tensor, other: Tensor) -> Tensor:
    """The gradient of a maximum or minimum, split evenly at a tie."""
    return _where(own == y, _where(other == y, dy * 0.5, dy), 0)


def _erf(x: Array) -> Array:
    return np.vectorize(math.erf, [x.dtype])(x)  # type: ignore[no-any-return]


def _require(ok: Array, value: Array, limit: Array, message: str) -> Array:
    ok, value, limit = np.broadcast_arrays(ok, value, limit)
    if not ok.all():
        raise ValueError(message.format(value=value[~ok][0], limit=limit[~ok][0]))
    return ok


COPY = scalar_op("copy", np.copy, lambda dy, y, x: dy)
CAST = scalar_op("cast", lambda x, dtype: x.astype(dtype), lambda dy, y, x: dy.astype(x.dtype))
WHERE = scalar_op(
    "where",
    np.where,
    None,
    lambda dy, y, condition, a, b: _where(condition, dy, 0),
    lambda dy, y, condition, a, b: _where(condition, 0, dy),
)
# Gives `ok`, and fails the run where it is false. `message` may quote the other two inputs.
REQUIRE = scalar_op("require", _require)

NEGATIVE = scalar_op("negative", np.negative, lambda dy, y, x: -dy)
ABS = scalar_op("abs", np.abs, lambda dy, y, x: chain(dy, call(SIGN, x)))
SIGN: Op = scalar_op("sign", np.sign, _flat)
FLOOR = scalar_op("floor", np.floor, _flat)
CEIL = scalar_op("ceil", np.ceil, _flat)
SQUARE = scalar_op("square", np.square, lambda dy, y, x: chain(dy, x + x))
SQRT = scalar_op("sqrt", np.sqrt, lambda dy, y, x: chain(dy, 0.5 / y))
EXP = scalar_op("exp", np.exp, lambda dy, y, x: chain(dy, y))
EXPM1 = scalar_op("expm1", np.expm1, lambda dy, y, x: chain(dy, call(EXP, x)))
LOG = scalar_op("log", np.log, lambda dy, y, x: chain(dy, 1 / x))
LOG1P = scalar_op("log1p", np.log1p, lambda dy, y, x: chain(dy, 1 / (1 + x)))
SIN = scalar_op("sin", np.sin, lambda dy, y, x: chain(dy, call(COS, x)))
COS: Op = scalar_op("cos", np.cos, lambda dy, y, x: chain(dy, -call(SIN, x)))
TANH = scalar_op("tanh", np.tanh, lambda dy, y, x: chain(dy, 1 - call(SQUARE, y)))
ERF = scalar_op(
    "erf", _erf, lambda dy, y, x: chain(dy, 2 / math.sqrt(math.pi) * call(EXP, -call(SQUARE, x)))
)
SIGMOID = scalar_op(
    "sigmoid", lambda x: 1 / (1 + np.exp(-x)), lambda dy, y, x: chain(dy, y * (1 - y))
)
# The gradient looks at the result, so that the input need not be stored.
RELU = scalar_op("relu", lambda x: np.maximum(x, 0), lambda dy, y, x: _where(y > 0, dy, 0))

ADD = scalar_op("add", np.add, lambda dy, y, a, b: dy, lambda dy, y, a, b: dy)
SUBTRACT = scalar_op("subtract", np.subtract, lambda dy, y, a, b: dy, lambda dy, y, a, b: -dy)
MULTIPLY = scalar_op(
    "multiply", np.multiply, lambda dy, y, a, b: chain(dy, b), lambda dy, y, a, b: chain(dy, a)
)
CHAIN = scalar_op(
    "chain",
    lambda a, b: np.where((a == 0) | (b == 0), 0, a * b),
    lambda dy, y, a, b: chain(dy, b),
    lambda dy, y, a, b: chain(dy, a),
)
DIVIDE = scalar_op(
    "divide", np.divide, lambda dy, y, a, b: chain(dy, 1 / b), lambda dy, y, a, b: chain(dy, -y / b)
)
FLOOR_DIVIDE = scalar_op("floor_divide", np.floor_divide, _flat, _flat)
REMAINDER = scalar_op(
    "remainder", np.remainder, lambda dy, y, a, b: dy, lambda dy, y, a, b: chain(dy, -(a // b))
)
POWER: Op = scalar_op(
    "power",
    np.power,
    lambda dy, y, a, b: chain(dy, chain(b, call(POWER, a, b - 1))),
    lambda dy, y, a, b: chain(dy, chain(y, call(LOG, a))),
)
MAXIMUM = scalar_op("maximum", np.maximum, _share, lambda dy, y, a, b: _share(dy, y, b, a))
MINIMUM = scalar_op("minimum", np.minimum, _share, lambda dy, y, a, b: _share(dy, y, b, a))

EQUAL = scalar_op("equal", np.equal)
NOT_EQUAL = scalar_op("not_equal", np.not_equal)
LESS = scalar_op("less", np.less)
LESS_EQUAL = scalar_op("less_equal", np.less_equal)
GREATER = scalar_op("greater", np.greater)
GREATER_EQUAL = scalar_op("greater_equal", np.greater_equal)
ISNAN = scalar_op("isnan", np.isnan)
ISINF = scalar_op("isinf", np.isinf)
ISFINITE = scalar_op("isfinite", np.isfinite)

INVERT = scalar_op("invert", np.invert)
BITWISE_AND = scalar_op("bitwise_and", np.bitwise_and)
BITWISE_OR = scalar_op("bitwise_or", np.bitwise_or)
BITWISE_XOR = scalar_op("bitwise_xor", np.bitwise_xor)
