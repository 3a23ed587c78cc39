"""Special functions. Each is a scalar op, defined here from its rule to its public function."""

from __future__ import annotations

import math

import numpy as np

from numflow._memory import Array
from numflow.graph.core import Tensor
from numflow.graph.dtypes import FLOAT32
from numflow.graph.scalar import Scalar, lesser, select
from numflow.ops import sources
from numflow.ops.math import elementwise
from numflow.ops.math.scalars import chain, scalar_op
from numflow.ops.math.transcendental import exp, fitted, saturating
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
