"""`Dense`, `Dropout` and `Sequential`, and the checks that other layers share with them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numflow import random
from numflow._arguments import integer, real
from numflow.errors import InvalidArgumentError
from numflow.graph.core import Tensor, type_of
from numflow.nn.initializers import glorot_uniform, variable
from numflow.nn.layer import Layer, layer_error, unwrapped
from numflow.ops import api as ops
from numflow.ops.sources import as_tensor


def require_floats(layer: Layer) -> None:
    """Refuses a layer whose dtype is not a float."""
    if layer.dtype.kind != "f":
        kind = type(layer).__name__
        raise InvalidArgumentError(f"A {kind} layer's dtype must be a float, not {layer.dtype}.")


def width_of(x: Any, built_for: int | None = None) -> int:
    """Returns the size of the last axis of a layer's input, which must match any `built_for`."""
    tensor = as_tensor(x)
    width = tensor.shape[-1] if tensor.shape else None
    if width is None:
        complaint = f"needs an input whose last axis has a known size, not {type_of(tensor)}"
    elif built_for not in (None, width):
        complaint = f"was built for the width {built_for}, and was given {type_of(tensor)}"
    else:
        return width
    raise layer_error(complaint)


class Weightless(Layer):
    """A layer with no variables. Unless it is given a `dtype`, a float input is not cast."""

    def __init__(self, *, name: str | None = None, dtype: Any = None) -> None:
        super().__init__(name=name, dtype=dtype)
        self._keeps_floats = dtype is None

    def _cast(self, x: Any) -> Tensor:
        is_kept = self._keeps_floats and (x := as_tensor(x)).dtype.kind == "f"
        return ops.cast(x, x.dtype if is_kept else self.dtype)


class Dense(Layer):
    """A fully connected layer: `x @ weights + bias` over the last axis. The weights are (in, out).

    An initializer is a number, an array, or a function of `(shape, dtype)` that gives an array or a
    tensor. By default the weights are Glorot-uniform and the bias is 0.
    """

    def __init__(
        self,
        units: int,
        *,
        use_bias: bool = True,
        weight_initializer: Any = None,
        bias_initializer: Any = None,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        require_floats(self)
        self.units, self.use_bias = integer("units", units, 1), use_bias
        self._initial_weights = glorot_uniform if weight_initializer is None else weight_initializer
        self._initial_bias = 0 if bias_initializer is None else bias_initializer

    def build(self, x: Any) -> None:
        shape = width_of(x), self.units
        self.weights = variable("weights", self._initial_weights, shape, self.dtype)
        self.bias = None
        if self.use_bias:
            self.bias = variable("bias", self._initial_bias, shape[1:], self.dtype)

    def call(self, x: Any) -> Tensor:
        product = ops.cast(x, self.dtype) @ self.weights
        return product if self.bias is None else product + self.bias


class Dropout(Weightless):
    """In training, zeroes each element with the probability `rate`, and scales the rest to match.

    `training` must be given: a bool, or a boolean scalar tensor.
    """

    def __init__(self, rate: float, *, name: str | None = None, dtype: Any = None) -> None:
        super().__init__(name=name, dtype=dtype)
        self.rate = real("The dropout rate", rate, below=1)

    def _drops(self, training: bool | Tensor | None) -> bool:
        """Whether any run may drop elements."""
        if training is None:
            complaint = "must be called with training=True or training=False"
            raise layer_error(complaint)
        return self.rate > 0 and (isinstance(training, Tensor) or bool(training))

    def call(self, x: Any, training: bool | Tensor | None) -> Tensor:
        tensor = self._cast(x)
        if not self._drops(training):
            return tensor
        kept = random.uniform(ops.shape(tensor), dtype="float32") >= self.rate
        dropped = ops.where(kept, tensor * (1 / (1 - self.rate)), 0)
        return ops.where(training, dropped, tensor) if isinstance(training, Tensor) else dropped


class Sequential(Layer):
    """Applies layers and functions one after the other, passing `training` on to the layers.

    The input is cast only if a `dtype` is given. The layers keep their own dtypes.
    """

    def __init__(
        self, *layers: Callable[..., Any], name: str | None = None, dtype: Any = None
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        self._casts = dtype is not None
        for layer in layers:
            if isinstance(layer, type) or not callable(layer):
                raise InvalidArgumentError(f"Sequential takes layers and functions, not {layer!r}.")
        self.layers = layers

    def call(self, x: Any, training: bool | Tensor | None) -> Any:
        x = ops.cast(x, self.dtype) if self._casts else x
        for layer in self.layers:
            is_layer = isinstance(unwrapped(layer), Layer)
            x = layer(x, training=training) if is_layer else layer(x)
        return x
