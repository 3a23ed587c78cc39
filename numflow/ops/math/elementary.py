"""Trigonometric and hyperbolic functions, their inverses, and more logarithms.

Each is good to a few units in the last place over its whole range: none overflows before its result
does, or cancels near 0. The formulas take scalars and tensors alike; see `formulas.py`.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from numflow.graph.core import Tensor
from numflow.graph.op import Op
from numflow.ops import onnx
from numflow.ops.math import elementwise, transcendental
from numflow.ops.math.elementwise import binary, promote, unary
from numflow.ops.math.formulas import (
    by_width,
    copysign,
    exp,
    expm1,
    formula_op,
    like,
    log,
    log1p,
    maximum,
    minimum,
    polynomial,
    signbit,
    sqrt,
    where,
)
from numflow.ops.math.scalars import chain

_LN2 = math.log(2)
_LARGE = 2.0**28  # From here, x² + 1 and x² - 1 round to x².


def _sinh(x: Any) -> Any:
    """2 sinh(x/2) cosh(x/2), since exp(x) overflows too early."""
    grown = expm1(minimum(abs(x), by_width(x, 100, 1000)) * 0.5)
    root = grown + 1
    return copysign((grown + grown / root) * 0.5 * (root + 1 / root), x)


def _cosh(x: Any) -> Any:
    root = exp(abs(x) * 0.5)
    half = root * 0.5 * root
    return half + 0.25 / half


def _asinh(x: Any) -> Any:
    size = abs(x)
    near = size + size * size / (1 + sqrt(1 + size * size))
    result = log1p(where(size > _LARGE, size - 1, near))
    return copysign(where(size > _LARGE, result + _LN2, result), x)


def _acosh(x: Any) -> Any:
    above = x - 1
    result = log1p(where(x > _LARGE, above, above + sqrt(above * (x + 1))))
    return where(x < 1, math.nan, where(x > _LARGE, result + _LN2, result))


def _atanh(x: Any) -> Any:
    return copysign(log1p(2 * abs(x) / (1 - abs(x))) * 0.5, x)


def _atan2(y: Any, x: Any) -> Any:
    """Sums the series for an angle within pi/8 of 0, and then unfolds the symmetries."""
    low, high = minimum(abs(y), abs(x)), maximum(abs(y), abs(x))
    ratio = where(low == high, where(low == 0, low, 1), low / high)
    is_steep = ratio > math.tan(math.pi / 8)
    t = where(is_steep, (ratio - 1) / (ratio + 1), ratio)
    series = [(-1) ** k / (2 * k + 1) for k in range(1, by_width(x, 9, 20))]
    angle = t + t * (t * t * polynomial(t * t, series))
    angle = where(is_steep, angle + math.pi / 4, angle)
    angle = where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return copysign(where(signbit(x), math.pi - angle, angle), y)


def _hypot(a: Any, b: Any) -> Any:
    """Scales by a power of two, which is exact, so that the squares stay in range."""
    size, (edge, factor) = abs(a) + abs(b), by_width(a, (2.0**50, 2.0**80), (2.0**500, 2.0**600))
    scale = where(size > edge, 1 / factor, where(size < 1 / edge, factor, like(a, 1)))
    p, q = a * scale, b * scale
    return where((abs(a) == math.inf) | (abs(b) == math.inf), math.inf, sqrt(p * p + q * q) / scale)


def _gap(a: Any, b: Any) -> Any:
    """`a - b`, but -inf if both are -inf, and 0 if both are inf."""
    return where((a == b) & (abs(a) == math.inf), minimum(a, 0), a - b)


def _logaddexp(a: Any, b: Any) -> Any:
    return maximum(a, b) + log1p(exp(-abs(_gap(a, b))))


def _over(a: Tensor, length: Tensor) -> Tensor:
    """`a / length`, and 0 where `length` is 0."""
    return elementwise.where(length == 0, 0, a / length)


def _over_square(a: Tensor, length: Tensor) -> Tensor:
    """`a / length**2` without overflow, and 0 where `length` is 0 or inf."""
    return elementwise.where(elementwise.isinf(length), 0, _over(_over(a, length), length))


def _logarithm(base: int, reference: Any) -> Op:
    return formula_op(
        f"log{base}",
        lambda x: transcendental.log_to_base(x, base),
        reference,
        lambda dy, y, x: chain(dy, 1 / math.log(base) / x),
        onnx=onnx.rewritten(lambda x: log(x) / math.log(base)),
    )


SINH: Op = formula_op("sinh", _sinh, np.sinh, lambda dy, y, x: chain(dy, cosh(x)))
COSH: Op = formula_op("cosh", _cosh, np.cosh, lambda dy, y, x: chain(dy, sinh(x)))
ASINH = formula_op("asinh", _asinh, np.arcsinh, lambda dy, y, x: chain(dy, 1 / hypot(x, 1)))
ACOSH = formula_op(
    "acosh", _acosh, np.arccosh, lambda dy, y, x: chain(dy, 1 / (sqrt(x - 1) * sqrt(x + 1)))
)
ATANH = formula_op("atanh", _atanh, np.arctanh, lambda dy, y, x: chain(dy, 1 / ((1 - x) * (1 + x))))
ATAN2 = formula_op(
    "atan2",
    _atan2,
    np.arctan2,
    lambda dy, y, a, b: chain(dy, _over_square(b, hypot(a, b))),
    lambda dy, y, a, b: chain(dy, _over_square(-a, hypot(a, b))),
)
HYPOT = formula_op(
    "hypot",
    _hypot,
    np.hypot,
    lambda dy, y, a, b: chain(dy, _over(a, y)),
    lambda dy, y, a, b: chain(dy, _over(b, y)),
)
LOGADDEXP = formula_op(
    "logaddexp",
    _logaddexp,
    np.logaddexp,
    lambda dy, y, a, b: chain(dy, elementwise.sigmoid(_gap(a, b))),
    lambda dy, y, a, b: chain(dy, elementwise.sigmoid(_gap(b, a))),
)
LOG2, LOG10 = _logarithm(2, np.log2), _logarithm(10, np.log10)

sinh: elementwise.Unary = unary(SINH)
cosh: elementwise.Unary = unary(COSH)
hypot: elementwise.Binary = binary(HYPOT)
asinh, acosh, atanh, log2, log10 = map(unary, [ASINH, ACOSH, ATANH, LOG2, LOG10])
atan2, logaddexp = binary(ATAN2), binary(LOGADDEXP)


def tan(x: Any, *, name: str | None = None) -> Tensor:
    """The tangent."""
    [x] = promote("tan", x, kinds="f")
    return elementwise.divide(elementwise.sin(x), elementwise.cos(x), name=name)


def atan(x: Any, *, name: str | None = None) -> Tensor:
    """The inverse tangent, from -pi/2 to pi/2."""
    [x] = promote("atan", x, kinds="f")
    return atan2(x, 1, name=name)


def asin(x: Any, *, name: str | None = None) -> Tensor:
    """The inverse sine, from -pi/2 to pi/2."""
    [x] = promote("asin", x, kinds="f")
    return atan2(x, sqrt((1 - x) * (1 + x)), name=name)


def acos(x: Any, *, name: str | None = None) -> Tensor:
    """The inverse cosine, from 0 to pi."""
    [x] = promote("acos", x, kinds="f")
    return atan2(sqrt((1 - x) * (1 + x)), x, name=name)
