"""Convolution layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numflow._arguments import integer
from numflow.errors import InvalidArgumentError
from numflow.graph.core import Tensor, type_of
from numflow.nn.initializers import glorot_uniform, variable
from numflow.nn.layer import Layer, layer_error
from numflow.nn.layers import require_floats
from numflow.nn.vision import functions
from numflow.nn.vision.geometry import Geometry, with_spatial_axes


class _Filters(Layer):
    """The base class of convolutions and their transposes, over `_rank` spatial axes."""

    _rank: int

    def _configure(
        self, filters: int, size: Any, use_bias: bool, weights: Any, bias: Any, **options: Any
    ) -> None:
        """`options` are the keyword arguments of the layer's function."""
        require_floats(self)
        layout = (options[key] for key in ("stride", "dilation", "padding"))
        self._geometry, self._options = Geometry.parse(self._rank, size, *layout), options
        self.filters = integer("filters", filters, 1)
        self.groups = integer("groups", options["groups"], 1)
        if self.filters % self.groups:
            raise InvalidArgumentError(
                f"{filters} filters do not divide into {self.groups} groups."
            )
        self.use_bias = use_bias
        self._initial_weights = glorot_uniform if weights is None else weights
        self._initial_bias = 0 if bias is None else bias

    def _last_axes(self, channels: int) -> tuple[int, int]:
        """The sizes of the weights after the kernel's own."""
        raise NotImplementedError

    def _filter(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def build(self, x: Any) -> None:
        x = with_spatial_axes(self._cast(x), self._rank)
        self._channels = x.shape[-1]
        if not self._channels:
            raise layer_error(f"needs a known number of channels, at least 1, not {type_of(x)}")
        if self._channels % self.groups:
            raise layer_error(
                f"cannot divide the channels of {type_of(x)} into {self.groups} groups"
            )
        shape = *(w.size for w in self._geometry.windows), *self._last_axes(self._channels)
        self.weights = variable("weights", self._initial_weights, shape, self.dtype)
        self.bias = None
        if self.use_bias:
            self.bias = variable("bias", self._initial_bias, (self.filters,), self.dtype)

    def call(self, x: Any) -> Tensor:
        x = with_spatial_axes(self._cast(x), self._rank)
        if x.shape[-1] != self._channels:
            raise layer_error(f"was built for {self._channels} channels, not for {type_of(x)}")
        return self._filter(x) if self.bias is None else self._filter(x) + self.bias


class _Conv(_Filters):
    """A convolution layer."""

    def __init__(
        self,
        filters: int,
        kernel_size: int | Sequence[int],
        *,
        stride: int | Sequence[int] = 1,
        padding: Any = "valid",
        padding_mode: str = "constant",
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        use_bias: bool = True,
        weight_initializer: Any = None,
        bias_initializer: Any = None,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        options["padding_mode"] = functions.checked_mode(padding_mode)
        initializers = weight_initializer, bias_initializer
        self._configure(filters, kernel_size, use_bias, *initializers, **options)

    def _last_axes(self, channels: int) -> tuple[int, int]:
        return channels // self.groups, self.filters

    def _filter(self, x: Tensor) -> Tensor:
        return functions.conv(x, self.weights, **self._options)


class _ConvTranspose(_Filters):
    """A transposed convolution layer."""

    def __init__(
        self,
        filters: int,
        kernel_size: int | Sequence[int],
        *,
        stride: int | Sequence[int] = 1,
        padding: Any = "valid",
        output_padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        use_bias: bool = True,
        weight_initializer: Any = None,
        bias_initializer: Any = None,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        initializers = weight_initializer, bias_initializer
        self._configure(filters, kernel_size, use_bias, *initializers, **options)
        self._options["output_padding"] = functions.checked_extra(output_padding, self._geometry)

    def _last_axes(self, channels: int) -> tuple[int, int]:
        return self.filters // self.groups, channels

    def _filter(self, x: Tensor) -> Tensor:
        return functions.conv_transpose(x, self.weights, **self._options)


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
        padding: The border around the input: "valid" (none), "same" (ceil(size / stride) results),
            one number, or for each axis a number or a pair (before, after).
        padding_mode: What fills the border: a mode of `nf.pad`. "constant" gives zeros.
        groups: The channels and the filters are split into this many consecutive groups, and each
            group of filters sees only its own group of channels.
    """

    _rank = 2


class Conv3D(_Conv):
    """Cross-correlation of (batch, depth, height, width, channels), with `Conv2D`'s arguments."""

    _rank = 3


class ConvTranspose1D(_ConvTranspose):
    """Transposed convolution of (batch, length, channels), with `ConvTranspose2D`'s arguments."""

    _rank = 1


class ConvTranspose2D(_ConvTranspose):
    """Transposed convolution of (batch, height, width, channels), plus a bias.

    Each pixel adds a copy of the kernel to the result, `stride` further on than the pixel before.
    The weights are (height, width, filters / groups, in). The other arguments are as for `Conv2D`.

    Args:
        padding: What is cut from the result's edges. "same" leaves `stride` results for each input.
        output_padding: Extra results at the end of each axis, fewer than `stride`.
    """

    _rank = 2


class ConvTranspose3D(_ConvTranspose):
    """Transposed convolution of volumes, with the arguments of `ConvTranspose2D`."""

    _rank = 3
