"""Scaled dot-product attention, as a function and as a layer with several heads."""

from __future__ import annotations

import math
from typing import Any

from numflow._arguments import integer
from numflow.graph import shapes
from numflow.graph.build import checking
from numflow.graph.core import Tensor, type_of
from numflow.graph.shapes import Mismatch
from numflow.graph.walk import graph_of
from numflow.nn.initializers import glorot_uniform, variable
from numflow.nn.layer import Layer, layer_error
from numflow.nn.layers import Dense, Dropout, require_floats, width_of
from numflow.ops import api as ops
from numflow.ops import sources
from numflow.ops.nn.softmax import softmax


def _attention_weights(query: Tensor, key: Tensor, masks: list[Tensor], causal: bool) -> Tensor:
    """Computes the softmax of the masked, scaled scores, as (..., queries, keys)."""
    with checking("attention", None, query, key):
        if query.ndim < 2 or key.ndim < 2 or not query.shape[-1]:
            raise Mismatch("they must be (..., length, width), with a known width")
    scores = query @ ops.swapaxes(key, -1, -2) * (1 / math.sqrt(query.shape[-1]))
    for mask in masks:
        with checking("attention", None, scores, mask):
            if mask.dtype.kind not in "bf":
                raise Mismatch(
                    "a mask holds booleans, or floats to add; use `mask != 0` if 1 allows a key, "
                    "or `mask.astype('float32')` if it is to be added to the scores"
                )
            if mask.ndim > scores.ndim or any(
                shapes.is_unit(size) and not shapes.is_unit(other)
                for size, other in zip(scores.shape[::-1], mask.shape[::-1], strict=False)
            ):
                raise Mismatch("the mask is larger than the scores")
            shapes.broadcast(scores.shape, mask.shape)
        is_added = mask.dtype.kind == "f"
        scores = scores + mask.astype(scores.dtype) if is_added else _masked(scores, mask)
    if causal:
        scores = _masked(scores, sources.positions(scores, -1) <= sources.positions(scores, -2))
    return softmax(scores)


def _masked(scores: Tensor, allowed: Tensor) -> Tensor:
    return ops.where(allowed, scores, -math.inf)


def dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    *,
    mask: Any = None,
    causal: bool = False,
    name: str | None = None,
) -> Tensor:
    """`softmax(query @ key.T / sqrt(width)) @ value`, for tensors of (..., length, width).

    `mask` broadcasts to (..., queries, keys). It is true where a query may attend to a key, or
    holds floats to add to the scores. With `causal`, query i sees the keys up to i. A query that
    may attend to nothing gives zeros.
    """
    with graph_of([query, key, value, mask]):
        masks = [] if mask is None else [sources.as_tensor(mask)]
        attention = _attention_weights(
            sources.as_tensor(query), sources.as_tensor(key), masks, causal
        )
        return ops.matmul(attention, value, name=name)


class MultiHeadAttention(Layer):
    """Multi-head attention of `x`, which is (..., queries, width), to itself or to `memory`.

    `weights` and `bias` hold the projections of queries, keys and values side by side. If the
    first call's `memory` has another width than `x`, the keys' and values' weights are in
    `memory_weights`. `dropout` applies to the attention weights, and needs `training=`.
    """

    def __init__(
        self,
        heads: int,
        *,
        causal: bool = False,
        dropout: float = 0.0,
        use_bias: bool = True,
        weight_initializer: Any = None,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        require_floats(self)
        self.heads, self.causal, self.use_bias = integer("heads", heads, 1), causal, use_bias
        self._dropout = Dropout(dropout, dtype=dtype)
        self._initial = glorot_uniform if weight_initializer is None else weight_initializer

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        if "memory" in options:  # `build` gets only what is given by position.
            inputs = (*inputs, options.pop("memory"))
        return super().__call__(*inputs, **options)

    def build(self, x: Any, memory: Any = None) -> None:
        width, other = width_of(x), width_of(x if memory is None else memory)
        if not width or width % self.heads:
            complaint = f"cannot divide the width {width} among {self.heads} heads"
            raise layer_error(complaint)
        parts, dtype = 3 if other == width else 1, self.dtype
        self.weights = variable("weights", self._initial, (width, parts * width), dtype)
        self.memory_weights = None
        if other != width:
            self.memory_weights = variable(
                "memory_weights", self._initial, (other, 2 * width), dtype
            )
        self.bias = variable("bias", 0, (3 * width,), dtype) if self.use_bias else None
        self.output = Dense(
            width,
            use_bias=self.use_bias,
            weight_initializer=self._initial,
            name="output",
            dtype=dtype,
        )

    def call(
        self,
        x: Any,
        memory: Any = None,
        *,
        mask: Any = None,
        key_mask: Any = None,
        training: bool | Tensor | None = None,
    ) -> Tensor:
        """Computes the attention. The masks are as in `dot_product_attention`.

        `mask` is (..., queries, keys) or, with one axis more than `x`, (..., heads, queries, keys).
        `key_mask` is (..., keys), and false at padding.
        """
        x = ops.cast(x, self.dtype)
        memory = x if memory is None else ops.cast(memory, self.dtype)
        query, key, value = (self._project(y, part) for part, y in enumerate((x, memory, memory)))
        masks = []
        if mask is not None:
            mask = sources.as_tensor(mask)
            masks.append(ops.expand_dims(mask, -3) if 2 < mask.ndim <= x.ndim else mask)
        if key_mask is not None:
            if (key_mask := sources.as_tensor(key_mask)).dtype != bool:
                complaint = f"needs booleans as its key_mask, not {type_of(key_mask)}"
                raise layer_error(complaint)
            masks.append(ops.expand_dims(key_mask, (-3, -2)))
        attention = _attention_weights(query, key, masks, self.causal)
        if self._dropout.rate:
            attention = self._dropout(attention, training=training)
        mixed = ops.swapaxes(attention @ value, -2, -3)
        result: Tensor = self.output(
            ops.reshape(mixed, (*ops.shape(mixed)[:-2], self.output.units))
        )
        return result

    def _project(self, x: Tensor, part: int) -> Tensor:
        """Projects `x` to queries, keys or values (`part` 0, 1, 2): (..., heads, length, width).

        Slicing the weights is cheaper than slicing one product, whose gradient is batch-sized.
        """
        if x.ndim < 2:
            complaint = f"needs inputs of (..., length, width), not {type_of(x)}"
            raise layer_error(complaint)
        width, weights, at = self.output.units, self.weights, part
        if part and self.memory_weights is not None:
            weights, at = self.memory_weights, part - 1
        width_of(x, weights.shape[0])
        y = x @ weights[:, at * width : (at + 1) * width]
        if self.bias is not None:
            y = y + self.bias[part * width : (part + 1) * width]
        heads = ops.reshape(y, (*ops.shape(x)[:-1], self.heads, width // self.heads))
        return ops.swapaxes(heads, -2, -3)
