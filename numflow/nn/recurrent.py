"""Recurrent layers, with PyTorch's equations and order of gates."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numflow import _nest, random
from numflow._arguments import integer
from numflow.graph.core import Tensor, type_of
from numflow.graph.dtypes import DType
from numflow.nn.initializers import variable
from numflow.nn.layer import Layer, layer_error
from numflow.nn.layers import require_floats
from numflow.ops import api as ops
from numflow.ops.math.elementwise import sigmoid, tanh
from numflow.ops.sources import iota

Tensors = Sequence[Tensor]


class _Recurrent(Layer):
    """The base class of recurrent layers: it scans `_cell` over the time axis."""

    _gates: int
    _states: int

    def __init__(
        self,
        units: int,
        *,
        return_sequences: bool = False,
        return_state: bool = False,
        reverse: bool = False,
        use_bias: bool = True,
        weight_initializer: Any = None,
        recurrent_initializer: Any = None,
        bias_initializer: Any = None,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        require_floats(self)
        self.units, self.reverse, self.use_bias = integer("units", units, 1), reverse, use_bias
        self.return_sequences, self.return_state = return_sequences, return_state
        self._initializers = weight_initializer, recurrent_initializer, bias_initializer

    def build(self, x: Any) -> None:
        features, width = self._input(x).shape[2], self._gates * self.units
        weights, recurrent, bias = (self._uniform if i is None else i for i in self._initializers)
        assert features is not None
        self.weights = variable("weights", weights, (features, width), self.dtype)
        shape = self.units, width
        self.recurrent_weights = variable("recurrent_weights", recurrent, shape, self.dtype)
        self.bias = self.recurrent_bias = None
        if self.use_bias:
            self.bias = variable("bias", bias, (width,), self.dtype)
            self.recurrent_bias = variable("recurrent_bias", bias, (width,), self.dtype)

    def call(self, x: Any, *, state: Any = None, lengths: Any = None) -> Any:
        """Runs over `x`, (batch, time, features). Steps past a row's length keep its state."""
        x = self._input(x)
        batch, time, _ = ops.shape(x)
        by_time = ops.swapaxes(x, 0, 1)
        is_live = None if lengths is None else self._mask(lengths, batch, time)
        if is_live is not None:  # NaN in the padding would reach the weights' gradient.
            by_time = ops.where(is_live, by_time, 0)
        # With a product for each gate, the activation fuses into it and no step slices anything.
        inputs = [by_time @ weights for weights in self._by_gate(self.weights)]

        def step(old: Tensors, row: tuple[Tensors, Tensor | None]) -> tuple[Tensors, Tensor]:
            given, live = row
            products = [old[0] @ weights for weights in self._by_gate(self.recurrent_weights)]
            terms = self._biased(given, self.bias), self._biased(products, self.recurrent_bias)
            new = self._cell(*terms, old)
            if live is None:
                return new, new[0]
            kept = [ops.where(live, *pair) for pair in zip(new, old, strict=True)]
            return kept, ops.where(live, new[0], 0)

        first = self._first_state(state, batch)
        last, outputs = ops.scan(step, first, (inputs, is_live), reverse=self.reverse)
        y = ops.swapaxes(outputs, 0, 1) if self.return_sequences else last[0]
        return (y, tuple(last) if self._states > 1 else last[0]) if self.return_state else y

    def _cell(self, x: Tensors, h: Tensors, state: Tensors) -> Tensors:
        """Computes the next state from each gate's input term `x` and recurrent term `h`."""
        raise NotImplementedError

    def _uniform(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        limit = self.units**-0.5
        return random.uniform(shape, low=-limit, high=limit, dtype=dtype)

    def _input(self, x: Any) -> Tensor:
        tensor = ops.cast(x, self.dtype)
        if tensor.ndim != 3 or tensor.shape[2] is None:
            complaint = f"needs (batch, time, a known number of features), not {type_of(tensor)}"
            raise layer_error(complaint)
        return tensor

    def _by_gate(self, x: Tensor) -> Tensors:
        return [x[..., i * self.units : (i + 1) * self.units] for i in range(self._gates)]

    def _biased(self, xs: Tensors, bias: Tensor | None) -> Tensors:
        if bias is None:
            return xs
        return [x + part for x, part in zip(xs, self._by_gate(bias), strict=True)]

    def _first_state(self, state: Any, batch: Any) -> Tensors:
        given = [0] * self._states if state is None else [state]
        if self._states > 1 and state is not None:
            given = _nest.leaves(state)
            if len(given) != self._states:
                raise layer_error("needs a state of (h, c)")
        return [ops.broadcast_to(ops.cast(x, self.dtype), (batch, self.units)) for x in given]

    def _mask(self, lengths: Any, batch: Any, time: Any) -> Tensor:
        """Returns a (time, batch, 1) mask that is true at the steps within each row's length."""
        counts = ops.identity(lengths)
        if counts.ndim != 1 or counts.dtype.kind not in "iu":
            complaint = f"needs an integer length for each row, not {type_of(counts)}"
            raise layer_error(complaint)
        fits = ops.check((counts >= 0) & (counts <= time), "A length must be from 0 to the steps")
        column = ops.reshape(ops.after(fits, counts), (batch, 1))
        return iota([time, 1, 1], counts.graph) < column


class GRU(_Recurrent):
    """A gated recurrent unit over (batch, time, features). The gates are r, z, n, side by side.

    With `x = input @ weights + bias` and `u = h @ recurrent_weights + recurrent_bias`:
    r = sigmoid(x_r + u_r);  z = sigmoid(x_z + u_z);  n = tanh(x_n + r u_n);  h' = n + z (h - n).

    The layer gives the last `h`, or with `return_sequences` every step's. With `return_state` it
    gives a pair of that output and the last state. Call it with `state=` to set the initial state,
    and `lengths=` for padded rows. By default all variables are uniform within 1 / sqrt(units).
    """

    _gates, _states = 3, 1

    def _cell(self, x: Tensors, h: Tensors, state: Tensors) -> Tensors:
        r, z = sigmoid(x[0] + h[0]), sigmoid(x[1] + h[1])
        n = tanh(x[2] + r * h[2])
        return [n + z * (state[0] - n)]


class LSTM(_Recurrent):
    """Long short-term memory, used as `GRU` is. Its state is (h, c), and its gates are i, f, g, o.

    c' = sigmoid(f) c + sigmoid(i) tanh(g);  h' = sigmoid(o) tanh(c').
    """

    _gates, _states = 4, 2

    def _cell(self, x: Tensors, h: Tensors, state: Tensors) -> Tensors:
        i, f, g, o = (a + b for a, b in zip(x, h, strict=True))
        c = sigmoid(f) * state[1] + sigmoid(i) * tanh(g)
        return [sigmoid(o) * tanh(c), c]
