"""GELU, a composite op. Its gradient keeps two tensors of the forward pass instead of five."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from numflow._memory import Array
from numflow.graph.build import call
from numflow.graph.core import Tensor
from numflow.graph.dtypes import FLOAT32
from numflow.graph.op import Kind, Op
from numflow.ops import stored
from numflow.ops.math import elementwise, special
from numflow.ops.math.scalars import chain
from numflow.ops.onnx import OnnxBuilder

# The approximate distribution function is (1 + tanh(u / 2)) / 2, which is sigmoid(u), for
# u = x (A + B x²).
_A = math.sqrt(8 / math.pi)
_B = 0.044715 * _A


def _cdf(x: Tensor, approximate: bool) -> Tensor:
    """The standard normal distribution function of `x`, or its approximation."""
    if approximate:
        return elementwise.sigmoid(x * (_A + _B * elementwise.square(x)))
    return 0.5 + 0.5 * special.erf(x * math.sqrt(0.5))


def _reference(x: Array, approximate: bool) -> Array:
    if approximate:
        return np.asarray(x / (1 + np.exp(-x * (_A + _B * x * x))))
    assert special.ERF.reference
    return np.asarray(x * (0.5 + 0.5 * special.ERF.reference(np.asarray(x * math.sqrt(0.5)))))


def _grad(dy: Tensor, y: Tensor, i: int) -> Tensor:
    x = y.inputs[0]
    cdf = _cdf(x, **y.attrs)
    if y.attrs["approximate"]:
        rise = chain(cdf * (1 - cdf), x * (_A + 3 * _B * x * x))
    else:
        rise = chain(x * (1 / math.sqrt(2 * math.pi)), elementwise.exp(-0.5 * x * x))
    return chain(dy, cdf + rise)


def _onnx(b: OnnxBuilder, y: Tensor, x: str) -> str | None:
    approximate = "tanh" if y.attrs["approximate"] else "none"
    return b.op("Gelu", x, approximate=approximate) if y.dtype == FLOAT32 else None


GELU = Op(
    "gelu",
    Kind.COMPOSITE,
    lambda x, approximate: x,
    _reference,
    _grad,
    dtypes="T -> T, T: float",
    attributes={"approximate": stored.flag},
    onnx=_onnx,
    elementwise=True,
    expand=lambda x, approximate: x * _cdf(x, approximate),
)


def gelu(x: Any, *, approximate: bool = False, name: str | None = None) -> Tensor:
    """`x` times the normal distribution function of `x`; with `approximate`, GPT-2's tanh form."""
    [x] = elementwise.promote("gelu", x, kinds="f")
    return call(GELU, x, name=name, approximate=bool(approximate))
