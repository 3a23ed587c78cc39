"""The rules of the scalar functions that are exact, but take more than one instruction."""

from __future__ import annotations

from typing import Any

import numpy as np

from numflow.graph.dtypes import BOOL
from numflow.graph.scalar import Scalar, greater, integers_for, iterate, lesser, select


def cast(x: Scalar, dtype: str) -> Any:
    """Converts `x`. A float saturates at an integer's limits, and NaN becomes 0."""
    target = np.dtype(dtype)
    if target == BOOL:
        return x != 0
    if not x.is_float or target.kind == "f":
        return x.astype(target)
    low, high = int(np.iinfo(target).min), int(np.iinfo(target).max)
    over = x >= float(high + 1)
    inside = select(over | (x != x), 0, greater(x, float(low)))
    return select(over, high, inside.astype(target))


def sign(x: Scalar) -> Scalar:
    return select(x > 0, 1, select(x < 0, -1, x))


def maximum(a: Scalar, b: Scalar) -> Scalar:
    return _or_nan(greater(a, b), a)


def minimum(a: Scalar, b: Scalar) -> Scalar:
    return _or_nan(lesser(a, b), a)


def _or_nan(result: Scalar, a: Scalar) -> Scalar:
    """NaN where `a` is. All bits set is a NaN, and setting them is quicker than a selection."""
    if not a.is_float:
        return result
    integers = integers_for(a.dtype)
    return (result.bits_as(integers) | -(a != a).astype(integers)).bits_as(a.dtype)


def divide_with_remainder(a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    """As in NumPy: the quotient rounds down, and an integer divided by 0 gives 0."""
    if a.is_float:
        rest = a % b
        quotient = (a - rest) / b
    else:
        # The processor traps on 0, and on the smallest integer divided by -1.
        flips = (b == -1) & (b < 0)
        safe = select(flips | (b == 0), 1, b)
        quotient, rest = select(flips, -a, a // safe), a % safe
    overshot = (rest != 0) & ((rest < 0) ^ (b < 0))
    quotient, rest = select(overshot, quotient - 1, quotient), select(overshot, rest + b, rest)
    if a.is_float:
        quotient = quotient.library("rint").library("copysign", a / b)
        return select(b == 0, a / b, quotient), rest.library("copysign", b)
    return select(b == 0, 0, quotient), rest


def power(a: Scalar, b: Scalar) -> Scalar:
    """`a` to the power `b`. Integers use repeated squaring."""
    if a.is_float:
        return a.library("pow", b)

    def one_bit(result: Scalar, base: Scalar, left: Scalar) -> list[Scalar]:
        return [left > 1, select((left & 1) == 1, result * base, result), base * base, left >> 1]

    return iterate(one_bit, b > 0, a.like(1), a, b)[0]
