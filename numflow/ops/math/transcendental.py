"""The rules of the transcendental functions, good to a few units in the last place.

Most reduce their argument to a small range and sum a series there. Results below twice the
smallest normal number may be zero.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

from numflow.graph.dtypes import FLOAT32, FLOAT64, INT32, DType
from numflow.graph.scalar import Scalar, fma, greater, integers_for, iterate, lesser, select

_LN2 = Fraction("0.69314718055994530941723212145817656807550013436026")
_LN10 = Fraction("2.30258509299404568401799145468436420760110148862877")
_HALF_PI = Fraction("1.57079632679489661923132169163975144209858469968755")
# Up to here, whole quarter turns times 33 bits of pi/2 are exact in float64.
_REDUCIBLE = 2.0**19
# For `saturating`: a minimax fit of the relative error, by Lawson's method. It is good to 3 eps.
_TANH = (
    9.0,
    (1.0, 0.1338398, 0.0034989964, 2.0661268e-05, 1.3419828e-08),
    (1.0, 0.467173, 0.025890207, 0.00032910387, 7.8047316e-07),
)


def _by_width(x: Scalar, single: int, double: int) -> int:
    return single if x.dtype == FLOAT32 else double


def _split(number: Fraction, bits: int, parts: int) -> list[float]:
    """Floats that sum to `number`; all but the last are short enough to multiply exactly."""
    result = []
    for part in range(1, parts):
        result.append(math.floor(number * 2 ** (bits * part)) / 2 ** (bits * part))
        number -= Fraction(result[-1])
    return [*result, float(number)]


def _polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = fma(total, x, coefficient)
    return total


def _remove_multiples(x: Scalar, unit: Fraction, parts: list[float]) -> tuple[Scalar, Scalar]:
    """The nearest whole number of `unit`s in `x`, as an integer, and what is left."""
    # Adding this rounds to a whole number and leaves it in the low bits.
    magic = x.like(1.5 * 2.0 ** np.finfo(x.dtype).nmant)
    shifted = fma(x, float(1 / unit), magic)
    for part in parts:
        x = fma(shifted - magic, -part, x)
    return shifted.bits_as(integers_for(x.dtype)) - magic.bits_as(integers_for(x.dtype)), x


def _two_to(exponent: Scalar, dtype: DType) -> Scalar:
    info = np.finfo(dtype)
    return ((exponent + (info.maxexp - 1)) << info.nmant).bits_as(dtype)


def _exp_parts(x: Scalar, lowest: float) -> tuple[Scalar, Scalar]:
    """`n` and `p` such that exp(x) = 2**n (1 + p)."""
    highest = math.log(np.finfo(x.dtype).max) + 0.2
    x = lesser(highest, greater(lowest, x))
    n, r = _remove_multiples(x, _LN2, _split(_LN2, _by_width(x, 12, 32), 2))
    series = [1 / math.factorial(k) for k in range(2, _by_width(x, 8, 14))]
    return n, fma(r * r, _polynomial(r, series), r)


def exp(x: Scalar) -> Scalar:
    n, p = _exp_parts(x, np.finfo(x.dtype).minexp * math.log(2))
    return fma(p, 2, 2) * _two_to(n - 1, x.dtype)  # 2**n itself may be out of range.


def expm1(x: Scalar) -> Scalar:
    n, p = _exp_parts(x, -50)
    half = _two_to(n - 1, x.dtype)
    return select(n == 0, p, fma(half, p, half - 0.5) * 2).library("copysign", x)


def saturating(x: Scalar, limit: float, above: Sequence[float], below: Sequence[float]) -> Scalar:
    """`x` times a ratio of polynomials in x², for an odd function that rounds to 1 from `limit`."""
    square = lesser(limit**2, x * x)
    return greater(-1, lesser(1, x * _polynomial(square, above) / _polynomial(square, below)))


def tanh(x: Scalar) -> Scalar:
    if x.dtype == FLOAT32:
        return saturating(x, *_TANH)
    n, p = _exp_parts(lesser(20, abs(x)) * 2, 0)
    scale = _two_to(n, x.dtype)
    grown = fma(scale, p, scale - 1)  # exp(2|x|) - 1, without cancellation near 0.
    return (grown / (grown + 2)).library("copysign", x)


def sigmoid(x: Scalar) -> Scalar:
    small = exp(-abs(x))
    return select(x < 0, small, 1) / (small + 1)


def _log_parts(x: Scalar) -> tuple[Scalar, Scalar]:
    """A whole `n` and a small `r` such that log(x) = n log(2) + r."""
    info, bits = np.finfo(x.dtype), x.bits_as(integers_for(x.dtype))
    # x = 2**n (1 + f), with 1 + f between the square roots of 1/2 and 2.
    n = (bits - x.like(math.sqrt(0.5)).bits_as(bits.dtype)) >> info.nmant
    f = (bits - (n << info.nmant)).bits_as(x.dtype) - 1
    s = f / (f + 2)  # log(1 + f) = 2 atanh(s), and 2s = f - sf.
    series = [2 / (2 * k + 3) for k in range(_by_width(x, 4, 10))]
    return n.astype(INT32).astype(x.dtype), fma(s, fma(s * s, _polynomial(s * s, series), -f), f)


def _finished_log(x: Scalar, n: Scalar, result: Scalar, log_of_two: Fraction) -> Scalar:
    """`n * log_of_two + result`, or the logarithm of `x` where that is not finite."""
    for part in reversed(_split(log_of_two, _by_width(x, 12, 32), 2)):
        result = fma(n, part, result)
    result = select(x < math.inf, result, x)
    return select(x < 0, math.nan, select(x < np.finfo(x.dtype).tiny, -math.inf, result))


def log(x: Scalar) -> Scalar:
    return _finished_log(x, *_log_parts(x), _LN2)


def log_to_base(x: Scalar, base: int) -> Scalar:
    """The logarithm to the base 2 or 10, which is exact at the powers of the base."""
    (n, r), unit = _log_parts(x), {2: _LN2, 10: _LN10}[base]
    return _finished_log(x, n, r * float(1 / unit), _LN2 / unit)


def log1p(x: Scalar) -> Scalar:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return (log(rounded) + select(abs(lost) < 1, lost, 0)).library("copysign", x)


def sin(x: Scalar) -> Scalar:
    return select(x == 0, x, _sine(x, 0))  # Zero keeps its sign.


def cos(x: Scalar) -> Scalar:
    return _sine(x, 1)


def _sine(x: Scalar, quarter_turns: int) -> Scalar:
    """sin(x) with no extra quarter turn, cos(x) with one."""
    n, wide = _remove_multiples(x.astype(FLOAT64), _HALF_PI, _split(_HALF_PI, 32, 3))
    n, r = n.astype(integers_for(x.dtype)) + quarter_turns, wide.astype(x.dtype)
    terms = range(1, _by_width(x, 6, 10))
    odd = _polynomial(r * r, [(-1) ** k / math.factorial(2 * k + 1) for k in terms])
    even = _polynomial(r * r, [(-1) ** k / math.factorial(2 * k) for k in terms])
    value = select((n & 1) == 0, fma(odd * (r * r), r, r), fma(even, r * r, 1))
    near, name = select((n & 2) == 0, value, -value), "cos" if quarter_turns else "sin"
    # A loop of at most one round, so that the slow library call is made only where it is needed.
    far = abs(x) > _REDUCIBLE
    return iterate(lambda _: [far.like(False), x.library(name)], far, near)[0]


def fitted(x: Scalar, f: Callable[[float], float], low: float, high: float, degree: int) -> Scalar:
    """The polynomial that meets `f` at the Chebyshev points from `low` to `high`."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(f), degree, [low, high])
    # Once more on what is left, which removes most of the rounding error of the first fit.
    series += series.interpolate(np.vectorize(lambda t: f(t) - series(t)), degree, [low, high])
    offset, scale = series.mapparms()
    return _polynomial(fma(x, scale, offset), list(np.polynomial.chebyshev.cheb2poly(series.coef)))
