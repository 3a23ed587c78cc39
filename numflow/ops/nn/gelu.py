"""GELU: a composite whose own gradient needs two tensors of the forward pass, and not five."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from numflow._memory import Array
from numflow.graph.build import apply
from numflow.graph.op import Kind, Op
from numflow.graph.tensor import Tensor
from numflow.ops.math import elementwise, scalars
from numflow.ops.math.scalars import chain

# The approximate share is (1 + tanh(u / 2)) / 2, or sigmoid(u), for u = x (A + B x²).
_A = math.sqrt(8 / math.pi)
_B = 0.044715 * _A


def _share(x: Tensor, approximate: bool) -> Tensor:
    if approximate:
        return elementwise.sigmoid(x * (_A + _B * elementwise.square(x)))
    return 0.5 + 0.5 * elementwise.erf(x * math.sqrt(0.5))


def _reference(x: Array, approximate: bool) -> Array:
    if approximate:
        return np.asarray(x / (1 + np.exp(-x * (_A + _B * x * x))))
    assert scalars.ERF.reference
    return np.asarray(x * (0.5 + 0.5 * scalars.ERF.reference(np.asarray(x * math.sqrt(0.5)))))


def _grad(dy: Tensor, y: Tensor, i: int) -> Tensor:
    x = y.inputs[0]
    share = _share(x, **y.attrs)
    if y.attrs["approximate"]:
        rise = chain(share * (1 - share), x * (_A + 3 * _B * x * x))
    else:
        rise = chain(x * (1 / math.sqrt(2 * math.pi)), elementwise.exp(-0.5 * x * x))
    return chain(dy, share + rise)


GELU = Op(
    "gelu",
    Kind.COMPOSITE,
    lambda x, approximate: x,
    _reference,
    _grad,
    expand=lambda x, approximate: x * _share(x, approximate),
)


def gelu(x: Any, *, approximate: bool = False, name: str | None = None) -> Tensor:
    """`x` times the normal distribution function of `x`; with `approximate`, GPT-2's tanh form."""
    [x] = elementwise.promote("gelu", x, kinds="f")
    return apply(GELU, [x], x.dtype, name, approximate=bool(approximate))
