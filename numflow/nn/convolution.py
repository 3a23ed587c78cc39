"""Convolution layers. Channels are the last axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numflow._arguments import integer
from numflow.errors import InvalidArgumentError
from numflow.graph.core import Tensor, type_of
from numflow.nn.initializers import glorot_uniform, variable
from numflow.nn.layer import layer_error
from numflow.nn.windowed import Windowed
from numflow.ops.nn.convolution import convolve


class _Conv(Windowed):
    """A convolution layer over any number of spatial axes."""

    def __init__(
        self,
        filters: int,
        kernel_size: int | Sequence[int],
        *,
        stride: int | Sequence[int] = 1,
        padding: Any = "valid",
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        use_bias: bool = True,
        weight_initializer: Any = None,
        bias_initializer: Any = None,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(kernel_size, stride, dilation, padding, name, dtype)
        self.filters, self.groups = integer("filters", filters, 1), integer("groups", groups, 1)
        if self.filters % self.groups:
            raise InvalidArgumentError(f"{filters} filters do not divide into {groups} groups.")
        self.use_bias = use_bias
        self._initial_weights = glorot_uniform if weight_initializer is None else weight_initializer
        self._initial_bias = 0 if bias_initializer is None else bias_initializer

    def build(self, x: Any) -> None:
        x = self._input(x)
        self._channels = x.shape[-1]
        if not self._channels:
            raise layer_error(f"needs a known number of channels, at least 1, not {type_of(x)}")
        if self._channels % self.groups:
            raise layer_error(
                f"cannot divide the channels of {type_of(x)} into {self.groups} groups"
            )
        shape = *(w.size for w in self._windows), self._channels // self.groups, self.filters
        self.weights = variable("weights", self._initial_weights, shape, self.dtype)
        self.bias = None
        if self.use_bias:
            self.bias = variable("bias", self._initial_bias, shape[-1:], self.dtype)

    def call(self, x: Any) -> Tensor:
        x = self._input(x)
        if x.shape[-1] != self._channels:
            raise layer_error(f"was built for {self._channels} channels, not for {type_of(x)}")
        y = convolve(x, self.weights, self._windows, self._padding_for(x), self.groups)
        return y if self.bias is None else y + self.bias


class Conv1D(_Conv):
    """Cross-correlation of (batch, length, channels), with the arguments of `Conv2D`.

    The weights are (size, in / groups, filters). `padding=(n, 0)` pads only the start, which makes
    the layer causal for `n = (size - 1) * dilation`.
    """

    _rank = 1


class Conv2D(_Conv):
    """Cross-correlation of (batch, height, width, channels) with `filters` kernels, plus a bias.

    The weights are (height, width, in / groups, filters). Initializers are as for `Dense`.

    Args:
        padding: Zeros around the input: "valid" (none), "same" (ceil(size / stride) results), one
            number, or for each axis a number or a pair (before, after).
        groups: The channels and the filters are split into this many consecutive groups, and each
            group of filters sees only its own group of channels.
    """

    _rank = 2
