"""The error function and the normal distribution: scalar ops, each from its rule to its record."""

from __future__ import annotations

import functools
import importlib
import math
from typing import Any

import numpy as np

from numflow._memory import Array
from numflow.graph.core import Tensor
from numflow.graph.dtypes import FLOAT32
from numflow.graph.scalar import Scalar, greater, iterate, lesser, select
from numflow.ops import onnx, sources
from numflow.ops.math import elementwise
from numflow.ops.math.scalars import chain, scalar_op
from numflow.ops.math.transcendental import exp, expm1, fitted, log, log1p, saturating
from numflow.ops.onnx import OnnxBuilder

# For `saturating`: a minimax fit of the relative error, by Lawson's method. It is good to 3 eps.
_ERF = (
    3.92,
    (1.1283792, 0.18987973, 0.052679338, 0.0037428478, 0.0002843394, 2.0538832e-06),
    (1.0, 0.50160944, 0.11389147, 0.014924024, 0.0011569338, 3.810228e-05),
)
_ERF_IS_ONE, _ERF_TERMS = 6, 100  # For float64: where erf rounds to 1, and the terms needed there.


def _erf_rule(x: Scalar) -> Scalar:
    if x.dtype == FLOAT32:
        return saturating(x, *_ERF)
    size = lesser(_ERF_IS_ONE, abs(x))
    near = fitted(size * size, lambda z: math.erf(z**0.5) / z**0.5, 0, 1, 11)
    tail = fitted(1 / size, lambda t: math.erfc(1 / t) * math.exp(t**-2), 1 / 6, 1, 22)
    return select(size < 1, size * near, 1 - exp(-size * size) * tail).library("copysign", x)


def _erf(x: Array) -> Array:
    return np.vectorize(math.erf, [x.dtype])(x)  # type: ignore[no-any-return]


def _erf_grad(dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return chain(dy, 2 / math.sqrt(math.pi) * elementwise.exp(-elementwise.square(x)))


def _erf_onnx(b: OnnxBuilder, y: Tensor, name: str) -> str | Tensor:
    """Emits `Erf` for float32. Runtimes lack it for float64, which sums a positive series."""
    if y.dtype == FLOAT32:
        return b.op("Erf", name)
    x = elementwise.clip(y.inputs[0], -_ERF_IS_ONE, _ERF_IS_ONE)
    square, total = x * x, sources.scalar(1, y.dtype, y.graph)
    for n in range(_ERF_TERMS, 0, -1):
        total = 1 + total * square / (n + 0.5)
    return elementwise.clip(2 / math.sqrt(math.pi) * x * elementwise.exp(-square) * total, -1, 1)


ERF = scalar_op("erf", "T -> T, T: float", _erf, _erf_grad, rule=_erf_rule, onnx=_erf_onnx)
erf = elementwise.unary(ERF)


# The normal distribution function in logarithms, and its inverse, for truncated normal draws.

_LOG_PEAK = -0.5 * math.log(2 * math.pi)  # Of the standard normal density.


def _scaled_mills_ratio(t: float) -> float:
    """`z + 4` times the ratio of the tail beyond `z` to the density there, for t = 4 / (z + 4)."""
    z = 4 / t - 4
    if z < 1:
        return (z + 4) * math.erfc(z / math.sqrt(2)) / 2 * math.exp(z * z / 2 - _LOG_PEAK)
    return (z + 4) / functools.reduce(lambda rest, k: z + k / rest, range(500, 0, -1), z)


def _tail(z: Scalar) -> tuple[Scalar, Scalar]:
    """The logarithm of the probability beyond `z`, which is not negative, and Mills's ratio."""
    ratio = fitted(4 / (z + 4), _scaled_mills_ratio, 0, 1, 24) / (z + 4)
    return log(ratio) + _LOG_PEAK - z * z * 0.5, ratio


def _log_ndtr_rule(x: Scalar) -> Scalar:
    tail, _ = _tail(abs(x))
    return select(x < 0, tail, log1p(-exp(tail)))


def _ndtri_exp_rule(x: Scalar) -> Scalar:
    """Newton's method on the smaller tail. It is concave, so each step stays above the root."""
    is_upper = x > -math.log(2)
    wanted = select(is_upper, log(-expm1(x)), x)

    def step(z: Scalar, count: Scalar) -> list[Scalar]:
        tail, ratio = _tail(z)
        return [count < 5, z + (tail - wanted) * ratio, count + 1]

    first = greater(0, -2 * (wanted + math.log(2))).library("sqrt")
    z, _ = iterate(step, first < math.inf, first, x.like(0))
    return select(is_upper, z, -z)


def _from_scipy(name: str) -> Any:
    return lambda x: getattr(importlib.import_module("scipy.special"), name)(x)


LOG_NDTR = scalar_op(
    "log_ndtr",
    "float64 -> float64",
    _from_scipy("log_ndtr"),
    lambda dy, y, x: chain(dy, elementwise.exp(_LOG_PEAK - x * x * 0.5 - y)),
    rule=_log_ndtr_rule,
    onnx=onnx.unsupported_random,
)
NDTRI_EXP = scalar_op(
    "ndtri_exp",
    "float64 -> float64",
    _from_scipy("ndtri_exp"),
    lambda dy, y, x: chain(dy, elementwise.exp(x + y * y * 0.5 - _LOG_PEAK)),
    rule=_ndtri_exp_rule,
    onnx=onnx.unsupported_random,
)
