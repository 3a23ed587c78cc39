"""Batch normalisation."""

from __future__ import annotations

import math
from typing import Any

from numflow._arguments import real
from numflow.errors import InvalidArgumentError
from numflow.graph.core import Tensor, type_of
from numflow.nn.initializers import variable
from numflow.nn.layer import Layer, layer_error
from numflow.ops import api as ops
from numflow.ops.nn.channel_statistics import Statistics, channel_statistics
from numflow.ops.stateful.running_averages import RunningAverage


class BatchNorm(Layer):
    """Batch normalisation: `(x - mean) / sqrt(variance + eps) * scale + bias` for each channel.

    Channels are the last axis. `training` must be given: a bool, or a boolean scalar tensor. In
    training the mean and variance are the batch's. Otherwise they are the running averages in the
    variables `mean` and `variance`. Those are updated by each run of an optimizer's op whose loss
    used a batch's statistics, and by no other run: they keep the fraction `momentum` of their old
    value, and take the rest from the batch's mean and unbiased variance.
    """

    def __init__(
        self,
        *,
        momentum: float = 0.9,
        eps: float = 1e-5,
        use_scale: bool = True,
        use_bias: bool = True,
        scale_initializer: Any = None,
        bias_initializer: Any = None,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        if self.dtype.kind != "f":
            raise InvalidArgumentError(f"A BatchNorm's dtype must be a float, not {self.dtype}.")
        self.momentum, self.eps = real("momentum", momentum, below=1), real("eps", eps)
        self.use_scale, self.use_bias = use_scale, use_bias
        self._initial_scale = 1 if scale_initializer is None else scale_initializer
        self._initial_bias = 0 if bias_initializer is None else bias_initializer

    def build(self, x: Any) -> None:
        x = ops.cast(x, self.dtype)
        if x.ndim < 2 or x.shape[-1] is None:
            raise layer_error(f"needs a batch whose last axis has a known size, not {type_of(x)}")
        shape, dtype = x.shape[-1:], self.dtype
        self.scale = (
            variable("scale", self._initial_scale, shape, dtype) if self.use_scale else None
        )
        self.bias = variable("bias", self._initial_bias, shape, dtype) if self.use_bias else None
        self.mean, self.variance = (
            RunningAverage(fill(shape, dtype), role, self.momentum, lambda: not self.trainable)
            for role, fill in (("mean", ops.zeros), ("variance", ops.ones))
        )

    def call(self, x: Any, *, training: bool | Tensor | None) -> Tensor:
        if training is None:
            raise layer_error("must be called with training=True or training=False")
        x = ops.cast(x, self.dtype)
        if x.ndim < 2 or x.shape[-1:] != self.mean.shape:
            raise layer_error(f"was built for {self.mean.shape[0]} channels, not for {type_of(x)}")
        if not (isinstance(training, Tensor) or training):
            factor = (1 if self.scale is None else self.scale) / ops.sqrt(self.variance + self.eps)
            y: Tensor = (x - self.mean) * factor
            return y if self.bias is None else y + self.bias
        if x.scans:
            raise layer_error("cannot train inside a scan, where no variable can be written")
        if isinstance(training, Tensor) and training.shape:
            raise layer_error(f"needs a scalar for training=, not {type_of(training)}")
        own = used = channel_statistics(x)
        when = training.astype(bool) if isinstance(training, Tensor) else True
        if when is not True:
            pairs = zip(own, (self.mean, 0, self.variance), strict=True)
            used = Statistics(*(ops.where(when, *pair) for pair in pairs))
        y = used.normalize(x, self.eps, self.scale, self.bias)
        count = ops.cast(math.prod(ops.shape(x)[:-1]), self.dtype)
        self.mean.offer(y, own.center, when)
        self.variance.offer(y, own.variance * count / ops.maximum(count - 1, 0), when)
        return y
