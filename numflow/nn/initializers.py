"""Initial values for variables. An initializer is a function of `(shape, dtype)`.

The last axis of a shape counts outputs, the one before it counts inputs, and any others are a
convolution kernel's spatial axes. The draws are ops, so the session's seed decides the values.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from numflow import random
from numflow._arguments import real
from numflow.errors import InvalidArgumentError
from numflow.graph.build import error_context
from numflow.graph.core import Tensor, Variable, type_of
from numflow.graph.dtypes import DType
from numflow.nn.layer import layer_error
from numflow.ops import api as ops

__all__ = [
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "lecun_normal",
    "normal",
    "orthogonal",
    "truncated_normal",
    "uniform",
]

Initializer = Callable[[Sequence[int], Any], Tensor]

# After this many redraws, four numbers in a million are still out of range, and are clipped.
_REDRAWS = 3


def variable(name: str, initializer: Any, shape: tuple[int, ...], dtype: DType) -> Variable:
    """Makes a layer's variable from a number, an array or an initializer."""
    value = initializer(shape, dtype) if callable(initializer) else initializer
    value = ops.cast(value, dtype) if isinstance(value, Tensor) else ops.constant(value, dtype)
    if value.shape not in ((), shape):
        complaint = f"needs {name} of the shape {list(shape)}, and was given {type_of(value)}"
        raise layer_error(complaint)
    return Variable(ops.broadcast_to(value, shape), name)


def normal(scale: float) -> Initializer:
    """Normal numbers with the standard deviation `scale`."""
    scale = real("scale", scale)
    return lambda shape, dtype: random.normal(shape, scale=scale, dtype=dtype)


def truncated_normal(scale: float) -> Initializer:
    """Normal numbers with the scale `scale`. One beyond twice `scale` is drawn again."""
    scale = real("scale", scale)

    def draw(shape: Sequence[int], dtype: Any) -> Tensor:
        x = random.normal(shape, dtype=dtype)
        for _ in range(_REDRAWS):
            x = ops.where(abs(x) <= 2, x, random.normal(shape, dtype=dtype))
        return ops.clip(x, -2, 2) * scale

    return draw


def uniform(limit: float) -> Initializer:
    """Numbers spread evenly from `-limit` to `limit`."""
    limit = real("limit", limit)
    return lambda shape, dtype: random.uniform(shape, low=-limit, high=limit, dtype=dtype)


def _fans(shape: Sequence[int]) -> tuple[int, int]:
    """Returns the fan in (the inputs of each output) and fan out (the outputs of each input)."""
    *spatial, inputs, outputs = shape if len(shape) > 1 else [math.prod(shape)] * 2
    return max(math.prod(spatial) * inputs, 1), max(math.prod(spatial) * outputs, 1)


def glorot_uniform(shape: Sequence[int], dtype: Any) -> Tensor:
    """Uniform, with the variance 2 / (fan in + fan out)."""
    return uniform(math.sqrt(6 / sum(_fans(shape))))(shape, dtype)


def glorot_normal(shape: Sequence[int], dtype: Any) -> Tensor:
    """Normal, with the variance 2 / (fan in + fan out)."""
    return normal(math.sqrt(2 / sum(_fans(shape))))(shape, dtype)


def he_uniform(shape: Sequence[int], dtype: Any) -> Tensor:
    """Uniform, with the variance 2 / fan in."""
    return uniform(math.sqrt(6 / _fans(shape)[0]))(shape, dtype)


def he_normal(shape: Sequence[int], dtype: Any) -> Tensor:
    """Normal, with the variance 2 / fan in."""
    return normal(math.sqrt(2 / _fans(shape)[0]))(shape, dtype)


def lecun_normal(shape: Sequence[int], dtype: Any) -> Tensor:
    """Normal, with the variance 1 / fan in."""
    return normal(math.sqrt(1 / _fans(shape)[0]))(shape, dtype)


def orthogonal(shape: Sequence[int], dtype: Any) -> Tensor:
    """A matrix with orthonormal columns (the last axis), or orthonormal rows if there are fewer."""
    if len(shape) < 2:
        complaint = f"needs at least two axes, not the shape {list(shape)}"
        raise InvalidArgumentError(error_context("orthogonal")(complaint))
    rows, columns = math.prod(shape[:-1]), shape[-1]
    x = random.normal((max(rows, columns), min(rows, columns)), dtype="float64")
    x = x / ops.sqrt(ops.sum(ops.square(x)))
    # Newton-Schulz iteration: each step multiplies a small singular value by 1.5, up to 1.
    # Fewer than one square matrix in a million starts with a singular value below `smallest`.
    smallest = 1e-6 / max(min(rows, columns), 1) ** 1.5
    for _ in range(math.ceil(-math.log(smallest, 1.5)) + 6):
        x = 1.5 * x - 0.5 * (x @ (x.T @ x))
    return ops.reshape(x if rows >= columns else x.T, shape).astype(dtype)
