"""Layers that normalise each example on its own."""

from __future__ import annotations

from typing import Any

from numflow._arguments import integer, real
from numflow.graph.core import Tensor, type_of
from numflow.nn.initializers import variable
from numflow.nn.layer import Layer, layer_error
from numflow.nn.layers import require_floats, width_of
from numflow.ops import api as ops
from numflow.ops.nn.channel_statistics import channel_statistics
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


class GroupNorm(Layer):
    """Group normalisation of (batch, ..., channels), with a scale and a bias for each channel.

    The channels are split into `groups` consecutive groups. Each group of each example is
    normalised over its channels and all positions. `groups=None` makes each channel a group, which
    is instance normalisation.
    """

    def __init__(
        self,
        groups: int | None,
        *,
        eps: float = 1e-5,
        use_scale: bool = True,
        use_bias: bool = True,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        require_floats(self)
        self.groups = None if groups is None else integer("groups", groups, 1)
        self.eps, self.use_scale, self.use_bias = real("eps", eps), use_scale, use_bias

    def build(self, x: Any) -> None:
        self._channels = width_of(x := self._cast(x))
        if not self._channels or self._channels % (self.groups or 1):
            raise layer_error(
                f"cannot divide the channels of {type_of(x)} into {self.groups} groups"
            )
        shape = (self._channels,)
        self.scale = variable("scale", 1, shape, self.dtype) if self.use_scale else None
        self.bias = variable("bias", 0, shape, self.dtype) if self.use_bias else None

    def call(self, x: Any) -> Tensor:
        width_of(x := self._cast(x), self._channels)
        if x.ndim < 2:
            raise layer_error(f"needs (batch, ..., channels), not {type_of(x)}")
        statistics = channel_statistics(x, self.groups or self._channels)
        return statistics.normalize(x, self.eps, self.scale, self.bias)
