"""Scalar functions of a number's digits and bits: rounding, signs, neighbours and shifts."""

from __future__ import annotations

from typing import Any

import numpy as np

from numflow.graph import shapes
from numflow.graph.build import checking
from numflow.graph.core import Tensor
from numflow.graph.dtypes import FLOAT64, INT64
from numflow.graph.scalar import Scalar, integers_for, select
from numflow.graph.shapes import Mismatch
from numflow.ops import onnx, sources
from numflow.ops.math import elementwise, scalars
from numflow.ops.math.elementwise import where
from numflow.ops.math.scalars import call, scalar_op
from numflow.ops.shape import filling


def _nextafter_rule(a: Scalar, b: Scalar) -> Scalar:
    """Steps through the bits, since a processor may compare subnormal floats as zeros."""
    integers = integers_for(a.dtype)
    start, goal = a.bits_as(integers), b.bits_as(integers)
    size, goal_size = (x & int(np.iinfo(integers).max) for x in (start, goal))
    moved = select(((start ^ goal) >= 0) & (goal_size > size), start + 1, start - 1)
    moved = select(size == 0, (goal ^ goal_size) | 1, moved)
    moved = select((start == goal) | ((size | goal_size) == 0), goal, moved)
    return select((a != a) | (b != b), a + b, moved.bits_as(a.dtype))


def _is_shift(n: Any) -> Any:
    """Whether a shift by `n` keeps any bits. Processors differ on the other shifts."""
    return (n >= 0) & (n < 8 * n.dtype.itemsize)


def _left_shift_rule(x: Scalar, n: Scalar) -> Scalar:
    return select(_is_shift(n), x << select(_is_shift(n), n, 0), 0)


def _right_shift_rule(x: Scalar, n: Scalar) -> Scalar:
    return select(_is_shift(n), x >> select(_is_shift(n), n, 0), -(x < 0).astype(x.dtype))


def _left_shift_onnx(x: Tensor, n: Tensor) -> Tensor:
    """ONNX shifts only unsigned integers, so this multiplies."""
    return where(_is_shift(n), x * call(scalars.POWER, 2, n), 0)


def _right_shift_onnx(x: Tensor, n: Tensor) -> Tensor:
    divisor = where(_is_shift(n), call(scalars.POWER, 2, n), 0)
    return where(divisor > 0, x // divisor, -(x < 0).astype(x.dtype))


_INTEGERS, _FLOATS = "T T -> T, T: integer", "T T -> T, T: float"

RINT = scalar_op(
    "rint",
    "T -> T, T: float",
    np.rint,
    lambda dy, y, x: filling.zeros_like(dy),
    rule=lambda x: x.library("rint"),
    onnx=onnx.operator("Round"),
)
SIGNBIT = scalar_op(
    "signbit",
    "float -> bool",
    np.signbit,
    rule=lambda x: x.bits_as(integers_for(x.dtype)) < 0,
    onnx=onnx.rewritten(lambda x: (x < 0) | (1 / x < 0)),  # It cannot read the sign of a NaN.
)
COPYSIGN = scalar_op(
    "copysign",
    _FLOATS,
    np.copysign,
    lambda dy, y, a, b: where(signbit(a) ^ signbit(b), -dy, dy),
    lambda dy, y, a, b: filling.zeros_like(dy),
    rule=lambda a, b: a.library("copysign", b),
    onnx=onnx.rewritten(lambda a, b: abs(a) * (1 - 2 * signbit(b).astype(a.dtype))),
)
NEXTAFTER = scalar_op(
    "nextafter",
    _FLOATS,
    np.nextafter,
    lambda dy, y, a, b: dy,
    lambda dy, y, a, b: filling.zeros_like(dy),
    rule=_nextafter_rule,
    onnx=onnx.unsupported,
)
LEFT_SHIFT = scalar_op(
    "bitwise_left_shift",
    _INTEGERS,
    np.left_shift,
    rule=_left_shift_rule,
    onnx=onnx.rewritten(_left_shift_onnx),
)
RIGHT_SHIFT = scalar_op(
    "bitwise_right_shift",
    _INTEGERS,
    np.right_shift,
    rule=_right_shift_rule,
    onnx=onnx.rewritten(_right_shift_onnx),
)

signbit: elementwise.Unary = elementwise.unary(SIGNBIT)
copysign = elementwise.binary(COPYSIGN)
nextafter = elementwise.binary(NEXTAFTER)
bitwise_left_shift = elementwise.binary(LEFT_SHIFT)
bitwise_right_shift = elementwise.binary(RIGHT_SHIFT)


def trunc(x: Any, *, name: str | None = None) -> Tensor:
    """`x` rounded towards zero."""
    x = sources.as_tensor(x)
    if x.dtype.kind != "f":
        return sources.named(x, name)
    return where(x < 0, elementwise.ceil(x), elementwise.floor(x), name=name)


def round(x: Any, decimals: int = 0, *, name: str | None = None) -> Tensor:
    """`x` rounded to so many `decimals`, or to tens and more if negative. A tie goes to even."""
    x = sources.as_tensor(x)
    is_float = x.dtype.kind == "f"
    with checking("round", name, x):
        decimals, most = shapes.whole(decimals, "decimals"), 308 if is_float else 18
        if not -most <= decimals <= 308:
            raise Mismatch(f"decimals must be from {-most} to 308, not {decimals}")
    unit = 10 ** abs(decimals)
    if is_float and not decimals:
        return sources.named(call(RINT, x), name)
    if is_float:
        scaled = call(RINT, x.astype(FLOAT64) * unit if decimals > 0 else x.astype(FLOAT64) / unit)
        rounded = (scaled / unit if decimals > 0 else scaled * unit).astype(x.dtype)
        # Beyond this, `x` has no digits to lose. The gradient is 0 there too.
        return where(abs(scaled) < 2.0**53, rounded, elementwise.stop_gradient(x), name=name)
    if decimals >= 0:
        return sources.named(x, name)
    units, rest = x.astype(INT64) // unit, x.astype(INT64) % unit
    return elementwise.cast((units + (2 * rest + (units & 1) > unit)) * unit, x.dtype, name=name)
