"""Activations that are compositions of scalar functions, and fuse like them."""

from __future__ import annotations

from typing import Any

from numflow.graph.core import Tensor
from numflow.ops import api as ops
from numflow.ops.math.elementwise import sigmoid
from numflow.ops.sources import as_tensor


def leaky_relu(x: Any, *, slope: float = 0.01, name: str | None = None) -> Tensor:
    """`x` where it is positive, else `slope * x`."""
    x = as_tensor(x)
    return ops.where(x > 0, x, slope * x, name=name)


def elu(x: Any, *, alpha: float = 1.0, name: str | None = None) -> Tensor:
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""
    x = as_tensor(x)
    return ops.where(x > 0, x, alpha * ops.expm1(x), name=name)


def silu(x: Any, *, name: str | None = None) -> Tensor:
    """`x * sigmoid(x)`, also known as swish."""
    x = as_tensor(x)
    return ops.multiply(x, sigmoid(x), name=name)


def softplus(x: Any, *, name: str | None = None) -> Tensor:
    """`log(1 + exp(x))`, which does not overflow."""
    x = as_tensor(x)
    x, is_positive = x * 1.0, x > 0
    # With `abs` and `relu` in place of these choices, the gradients at 0 would be wrong.
    rest = ops.log1p(ops.exp(ops.where(is_positive, -x, x)))
    return ops.add(ops.where(is_positive, x, 0), rest, name=name)
