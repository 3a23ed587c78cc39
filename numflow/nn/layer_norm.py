"""Layers that normalise each example on its own, over the last axis."""

from __future__ import annotations

from typing import Any

from numflow._arguments import real
from numflow.graph.core import Tensor
from numflow.nn.initializers import variable
from numflow.nn.layer import Layer
from numflow.nn.layers import require_floats, width_of
from numflow.ops import api as ops
from numflow.ops.nn.normalization import normalize


class LayerNorm(Layer):
    """Layer normalisation: `(x - mean) / sqrt(variance + eps) * scale + bias` on the last axis."""

    def __init__(
        self,
        *,
        eps: float = 1e-5,
        use_bias: bool = True,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        require_floats(self)
        self.eps, self.use_bias = real("eps", eps), use_bias

    def build(self, x: Any) -> None:
        shape = (width_of(x),)
        self.scale = variable("scale", 1, shape, self.dtype)
        self.bias = variable("bias", 0, shape, self.dtype) if self.use_bias else None

    def call(self, x: Any) -> Tensor:
        width_of(x, self.scale.shape[0])
        scaled = normalize(ops.cast(x, self.dtype), self.eps, centers=True) * self.scale
        return scaled if self.bias is None else scaled + self.bias


class RMSNorm(Layer):
    """RMS normalisation: `x / sqrt(mean(x²) + eps) * scale` over the last axis."""

    def __init__(self, *, eps: float = 1e-6, name: str | None = None, dtype: Any = None) -> None:
        super().__init__(name="rms_norm" if name is None else name, dtype=dtype)
        require_floats(self)
        self.eps = real("eps", eps)

    def build(self, x: Any) -> None:
        self.scale = variable("scale", 1, (width_of(x),), self.dtype)

    def call(self, x: Any) -> Tensor:
        width_of(x, self.scale.shape[0])
        return normalize(ops.cast(x, self.dtype), self.eps, centers=False) * self.scale
