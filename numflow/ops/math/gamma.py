"""The logarithm of the gamma function, and its derivatives, the polygamma functions.

Each moves its argument to where an asymptotic series is accurate, and reflects a negative one. The
formulas take scalars and tensors alike; see `formulas.py`.
"""

from __future__ import annotations

import functools
import math
from fractions import Fraction
from typing import Any

import numpy as np

from numflow._memory import Array
from numflow.graph.build import call
from numflow.graph.core import Tensor
from numflow.graph.op import Op, expect
from numflow.ops import stored
from numflow.ops.math import elementwise
from numflow.ops.math.formulas import (
    by_width,
    cos,
    formula_op,
    like,
    log,
    log1p,
    polynomial,
    rint,
    sin,
    where,
)
from numflow.ops.math.scalars import chain

MAX_ORDER = 8  # Of a polygamma function. Each gradient takes the next order.
_ROOT = Fraction("1.4616321449683623412626595423257213284682")  # Where digamma is 0.


@functools.cache
def _bernoulli(n: int) -> Fraction:
    earlier = sum(math.comb(n + 1, k) * _bernoulli(k) for k in range(n))
    return Fraction(-earlier, n + 1) if n else Fraction(1)


def _series(order: int, terms: int) -> list[float]:
    """The coefficients of 1/x², 1/x⁴ and so on in the asymptotic series of a polygamma function.

    Order -1 gives Stirling's series.
    """
    evens = range(2, 2 * terms + 1, 2)
    return [float(_bernoulli(k) * math.factorial(k + order - 1) / math.factorial(k)) for k in evens]


def _start(x: Any) -> int:
    """From where a series with so many terms is as accurate as the dtype of `x`."""
    return 5 if by_width(x, True, False) else 10


def _above_zero(x: Any, order: int, start: int) -> Any:
    """A polygamma function of order 1 or more. All the terms have one sign. `x` may be a float."""

    def power(base: Any, exponent: int) -> Any:
        return math.prod([base] * (exponent - 1), start=base)

    u, factorial = 1 / (x + (start + order)), math.factorial(order)
    tail = polynomial(u * u, _series(order, start))
    total = power(u, order) * (1 / order + u * (0.5 + u * tail / factorial))
    for k in reversed(range(start + order)):
        total = total + power(1 / (x + k if k else x), order + 1)
    return total * float((-1) ** (order + 1) * factorial)


def _digamma_above_zero(x: Any) -> Any:
    """digamma(x) - digamma(root), with x - root as a factor of each term, so nothing cancels."""
    start, root = _start(x), float(x.dtype.type(_ROOT))
    gap, u0 = x - root - float(_ROOT - Fraction(root)), 1 / float(_ROOT + start)
    # The series is a polynomial in u = 1 / (x + start). This divides it by u - u0.
    series = [0.5, *(c for even in _series(0, start) for c in (even, 0))][:-1]
    for k in reversed(range(len(series) - 1)):
        series[k] += series[k + 1] * u0
    total = log1p(gap * u0) + gap / (x + start) * u0 * polynomial(1 / (x + start), series)
    for k in reversed(range(start)):
        total = total + gap / (x + k if k else x) * (1 / float(_ROOT + k))
    return where(x == math.inf, x, total)


def _polygamma(x: Any, order: int) -> Any:
    mirrored = where(x < 0, 1 - x, x)
    value = _above_zero(mirrored, order, _start(x)) if order else _digamma_above_zero(mirrored)
    # Reflection subtracts that derivative of pi cot(pi x), which is a polynomial in cot(pi x).
    derivative = np.polynomial.Polynomial([0, math.pi])
    for _ in range(order):
        derivative = derivative.deriv() * [-math.pi, 0, -math.pi]
    angle = (x - rint(x)) * math.pi
    pole = polynomial(cos(angle) / sin(angle), derivative.coef.astype(float).tolist())
    pole = pole if order else where(angle == 0, math.nan, pole)
    return where(x < 0, value * (-1) ** order - pole, value)


@functools.cache
def _taylor_at_two() -> list[float]:
    """The coefficients of lgamma(2 + t) / t."""
    later = [_above_zero(2.0, k - 1, 10) / math.factorial(k) for k in range(2, 29)]
    return [1 - np.euler_gamma, *later]


def _lgamma(x: Any) -> Any:
    """Sums the Taylor series at 2, which is accurate at the zeros 1 and 2, or Stirling's series."""
    start, mirrored = _start(x), where(x < -0.5, -x, x)
    whole = rint(mirrored)
    t, is_far = mirrored - whole, mirrored > start
    # The ratio of gamma(mirrored) and gamma(2 + t), or below 2 its inverse.
    ratio = where(whole == 0, abs(t) * (t + 1), where(whole == 1, mirrored, like(x, 1)))
    for k in range(2, start):
        ratio = where(whole > k, ratio * (t + k), ratio)
    logarithm = log(where(is_far, mirrored, ratio))
    near = t * polynomial(t, _taylor_at_two()[: by_width(x, 13, 28)])
    near = near + where(whole < 2, -logarithm, logarithm)
    u = 1 / mirrored
    rest = u * polynomial(u * u, _series(-1, start)) + (math.log(2 * math.pi) - 1) / 2
    value = where(is_far, (mirrored - 0.5) * (logarithm - 1) + rest, near)
    reflected = math.log(math.pi) - log(abs(mirrored * sin(t * math.pi))) - value
    is_infinite = (abs(x) == math.inf) | ((x < 0) & (t == 0))
    return where(is_infinite, math.inf, where(x < -0.5, reflected, value))


def _lgamma_reference(x: Array) -> Any:
    from scipy import special

    return np.where(np.isinf(x), np.inf, special.gammaln(x.astype(float)))


def _polygamma_reference(x: Array, order: int) -> Any:
    from scipy import special

    return np.where(x == -np.inf, np.nan, special.polygamma(order, x.astype(float)))


LGAMMA = formula_op("lgamma", _lgamma, _lgamma_reference, lambda dy, y, x: chain(dy, digamma(x)))
POLYGAMMA: Op = formula_op(
    "polygamma",
    _polygamma,
    _polygamma_reference,
    lambda dy, y, x: chain(dy, call(POLYGAMMA, x, order=y.attrs["order"] + 1)),
    attributes={"order": stored.integer(0, MAX_ORDER)},
    check=lambda x, order: expect(order <= MAX_ORDER, f"an order of at most {MAX_ORDER}"),
)


def lgamma(x: Any, *, name: str | None = None) -> Tensor:
    """The logarithm of the absolute value of the gamma function."""
    return call(LGAMMA, *elementwise.promote("lgamma", x, kinds="f"), name=name)


def digamma(x: Any, *, name: str | None = None) -> Tensor:
    """The derivative of `lgamma`."""
    return call(POLYGAMMA, *elementwise.promote("digamma", x, kinds="f"), name=name, order=0)
