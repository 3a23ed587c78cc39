"""Scaled dot-product attention, as a function and as a layer with several heads."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from numflow import random
from numflow._arguments import integer, real
from numflow.errors import InvalidArgumentError
from numflow.graph import shapes
from numflow.graph.build import checking, error_context
from numflow.graph.core import Tensor, type_of
from numflow.graph.shapes import Mismatch
from numflow.graph.walk import graph_of
from numflow.nn import key_value_cache
from numflow.nn.initializers import glorot_uniform, variable
from numflow.nn.key_value_cache import KeyValueCache
from numflow.nn.layer import Layer, layer_error
from numflow.nn.layers import Dense, Dropout, require_floats, width_of
from numflow.nn.rotary import rotary_embedding
from numflow.ops import api as ops
from numflow.ops import sources
from numflow.ops.math.elementwise import promote
from numflow.ops.nn import attention


class _WeightDropout(Dropout):
    """Dropout inside the attention op. It draws what `Dropout` would for the attention weights."""

    def call(self, x: Any, training: bool | Tensor | None) -> Any:
        """Takes the queries and keys, and returns the op's inputs for dropout."""
        if not self._drops(training):
            return {}
        *batch, queries, heads, _ = ops.shape(x[0])
        rate = ops.constant(self.rate, x[0].dtype)
        return {
            "rate": ops.where(training, rate, 0) if isinstance(training, Tensor) else rate,
            "stream": random.draw_key("uniform", rate.graph, None),
            "counter": sources.iota((*batch, heads, queries, 1)) * ops.shape(x[1])[-3],
        }


def _with_one_batch(tensors: Sequence[Tensor], own_axes: int) -> list[Tensor]:
    """Broadcasts the axes before the last `own_axes` of each tensor against the others'."""
    batch: list[Any] = list(shapes.broadcast(*(x.shape[:-own_axes] for x in tensors)))
    for x in tensors:
        for axis, size in enumerate(ops.shape(x)[:-own_axes], len(batch) + own_axes - x.ndim):
            if batch[axis] is None and isinstance(size, Tensor):
                batch[axis] = size
    return [
        x
        if x.shape[:-own_axes] == tuple(None if isinstance(n, Tensor) else n for n in batch)
        else ops.broadcast_to(x, (*batch, *ops.shape(x)[-own_axes:]))
        for x in tensors
    ]


def _as_extras(query: Tensor, mask: Tensor | None, key_mask: Tensor | None) -> dict[str, Tensor]:
    """The op's inputs for a mask of the scores, and for a mask that is (..., keys)."""
    extras = {} if key_mask is None else {"mask": ops.expand_dims(key_mask, (-3, -2))}
    if mask is not None and mask.dtype.kind == "f":
        extras["bias"] = mask.astype(query.dtype)
    elif mask is not None:
        extras["mask"] = mask & extras["mask"] if extras else mask
    return extras


def _check_masks(scores: shapes.Shape, mask: Tensor | None, key_mask: Tensor | None) -> None:
    if mask is not None:
        with checking("attention", None, mask):
            if mask.dtype.kind not in "bf":
                raise Mismatch(
                    "a mask holds booleans, or floats to add; use `mask != 0` if 1 allows a key, "
                    "or `mask.astype('float32')` if it is to be added to the scores"
                )
            attention.fitted(scores, mask.shape)
    if key_mask is not None and (key_mask.dtype != bool or not key_mask.ndim):
        complaint = f"needs booleans of (..., keys) as its key_mask, not {type_of(key_mask)}"
        raise InvalidArgumentError(error_context("attention")(complaint))


def _attend(
    tensors: Sequence[Tensor],
    mask: Tensor | None,
    key_mask: Tensor | None,
    causal: bool,
    scale: float | None,
    dropout: Callable[[Sequence[Tensor]], dict[str, Tensor]],
    cache: KeyValueCache | None,
) -> tuple[Tensor, KeyValueCache | None]:
    """Attention for queries, keys and values of (..., length, heads, width), and the next cache."""
    with checking("attention", None, *tensors):
        query, key, value = _with_one_batch(tensors, 3)
        heads, key_heads = query.shape[-2], key.shape[-2]
        group = heads // key_heads if heads and key_heads and heads % key_heads == 0 else 1
        scores = attention.scores_shape(query.shape, key.shape, value.shape, group)
    if scale is None and query.shape[-1] is None:
        query, scale = query / ops.sqrt(sources.size_of(query, -1).astype(query.dtype)), 1
    scale = 1 / math.sqrt(query.shape[-1] or 1) if scale is None else scale
    _check_masks(scores if cache is None else (*scores[:-1], cache.mask.shape[-1]), mask, key_mask)

    def to(key: Tensor, value: Tensor, last: Tensor | None, *masks: Any) -> tuple[Tensor, ...]:
        extras = _as_extras(query, *masks) | dropout([query, key])
        return attention.attention(query, key, value, scale, group, last=last, **extras)

    last = sources.iota([ops.shape(query)[-3], 1], query.graph) if causal else None
    if cache is None:
        return to(key, value, last, mask, key_mask)[0], None
    # The earlier tokens are read where they are, so the cache can be updated in place afterwards.
    slot = key_value_cache.first_free_slot(cache, key)
    old_key, old_value = (ops.swapaxes(x, -2, -3) for x in (cache.keys, cache.values))
    old = to(old_key, old_value, slot - 1, mask, cache.mask)
    if mask is not None and mask.ndim and mask.shape[-1] != 1:
        mask = mask[..., slot : slot + ops.shape(key)[-3]]
    result = attention.merged(old, to(key, value, last, mask, key_mask))
    return result, key_value_cache.extended(cache, slot, key, value, key_mask)


def _optional(x: Any) -> Tensor | None:
    return None if x is None else sources.as_tensor(x)


def dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    *,
    mask: Any = None,
    key_mask: Any = None,
    causal: bool = False,
    scale: float | None = None,
    grouped: bool = False,
    dropout: float = 0.0,
    training: bool | Tensor | None = None,
    cache: KeyValueCache | None = None,
    name: str | None = None,
) -> Any:
    """`softmax(query @ key.T * scale) @ value`, for tensors of (..., length, width).

    `scale` defaults to `1 / sqrt(width)`. `mask` broadcasts to (..., queries, keys). It is true
    where a query may attend to a key, or holds floats to add to the scores. With `causal`, query i
    sees the keys up to i. A query that may attend to nothing gives zeros. `dropout` applies to the
    attention weights, and needs `training=`.

    Three arguments need tensors of (..., heads, length, width). With `grouped`, keys and values may
    have fewer heads, each for several consecutive query heads. `key_mask` is (..., keys), and false
    at padding. With a `cache`, queries also see the keys in it, `mask` has a column for each of its
    slots, and the result is a pair: the attention, and the cache with the new keys and values.
    """
    if cache is not None:
        key_value_cache.require_cache(cache)
    with graph_of([query, key, value, mask, key_mask, *(cache or ())]):
        given, mask = promote("attention", query, key, value, kinds="f"), _optional(mask)
        needs_heads = grouped or key_mask is not None or cache is not None
        with checking("attention", name, *given):
            if min(x.ndim for x in given) < 2 + needs_heads:
                raise Mismatch(f"they must be (..., {'heads, ' * needs_heads}length, width)")
            if scale is not None and not (isinstance(scale, float | int) and math.isfinite(scale)):
                raise Mismatch(f"scale must be a finite number, not {scale!r}")
            given[1:] = _with_one_batch(given[1:], 2)
            has_heads = needs_heads or max(x.ndim for x in given) > 3
            # One key head for all is a group too, which needs no sum in the gradient.
            is_shared = given[0].ndim > 2 and given[0].shape[-3] and given[1].shape[-3:-2] == (1,)
            if not (grouped or (has_heads and is_shared)):
                given = _with_one_batch(given, 2)
        if not has_heads and mask is not None and mask.ndim > 2:
            mask = ops.expand_dims(mask, -3)
        tensors = [ops.swapaxes(x, -2, -3) if has_heads else ops.expand_dims(x, -2) for x in given]
        if cache is not None:
            key_value_cache.require_fit(cache, *tensors[1:])

        def drop(x: Sequence[Tensor]) -> Any:
            is_used = real("The dropout rate", dropout, below=1)
            return _WeightDropout(dropout, name="dropout")(x, training=training) if is_used else {}

        y, cache = _attend(tensors, mask, _optional(key_mask), causal, scale, drop, cache)
    y = ops.swapaxes(y, -2, -3, name=name) if has_heads else ops.squeeze(y, -2, name=name)
    return y if cache is None else (y, cache)


class MultiHeadAttention(Layer):
    """Multi-head attention of `x`, which is (..., queries, width), to itself or to `memory`.

    `weights` and `bias` hold the projections of queries, keys and values side by side. If the
    first call's `memory` has another width than `x`, the keys' and values' weights are in
    `memory_weights`. `dropout` applies to the attention weights, and needs `training=`.

    With fewer `key_heads` than `heads`, each serves several consecutive query heads. `head_width`
    defaults to `width / heads`. `rotary` applies a rotary embedding to queries and keys: give
    `True`, or a function of `(x, positions)`, like `functools.partial(rotary_embedding, base=5e5)`.
    """

    def __init__(
        self,
        heads: int,
        *,
        causal: bool = False,
        dropout: float = 0.0,
        use_bias: bool = True,
        weight_initializer: Any = None,
        key_heads: int | None = None,
        head_width: int | None = None,
        rotary: bool | Callable[[Tensor, Tensor], Tensor] = False,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        require_floats(self)
        self.heads, self.causal, self.use_bias = integer("heads", heads, 1), causal, use_bias
        self.key_heads = self.heads if key_heads is None else integer("key_heads", key_heads, 1)
        if self.heads % self.key_heads:
            raise InvalidArgumentError(f"{key_heads} key heads cannot serve {heads} heads evenly.")
        self.head_width = None if head_width is None else integer("head_width", head_width, 1)
        if not isinstance(rotary, bool) and not callable(rotary):
            raise InvalidArgumentError(f"rotary must be a bool or a function, not {rotary!r}.")
        self._rotate = rotary if callable(rotary) else rotary_embedding if rotary else None
        self._dropout = _WeightDropout(dropout, name="dropout", dtype=dtype)
        self._initial = glorot_uniform if weight_initializer is None else weight_initializer

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        if "memory" in options:  # `build` gets only what is given by position.
            inputs = (*inputs, options.pop("memory"))
        return super().__call__(*inputs, **options)

    def build(self, x: Any, memory: Any = None) -> None:
        width, other = width_of(x), width_of(x if memory is None else memory)
        if not width or (self.head_width is None and width % self.heads):
            complaint = f"cannot divide the width {width} among {self.heads} heads"
            raise layer_error(complaint)
        self.head_width, dtype = self.head_width or width // self.heads, self.dtype
        own, keyed = self.heads * self.head_width, 2 * self.key_heads * self.head_width
        columns = own + keyed if other == width else own
        self.weights = variable("weights", self._initial, (width, columns), dtype)
        self.memory_weights = None
        if other != width:
            self.memory_weights = variable("memory_weights", self._initial, (other, keyed), dtype)
        self.bias = variable("bias", 0, (own + keyed,), dtype) if self.use_bias else None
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
        positions: Any = None,
        cache: KeyValueCache | None = None,
        training: bool | Tensor | None = None,
    ) -> Any:
        """Computes the attention. The masks and the cache are as in `dot_product_attention`.

        `mask` is (..., queries, keys) or, with one axis more than `x`, (..., heads, queries, keys).
        `key_mask` is (..., keys), and false at padding. `positions` is (..., queries), for the
        rotary embedding; by default they count from 0, or are `cache.positions(key_mask)`. With a
        `cache`, the result is a pair: the attention, and the next cache.
        """
        if cache is not None and memory is not None:
            raise layer_error("takes a cache only for attention of `x` to itself")
        if positions is not None and self._rotate is None:
            raise layer_error("takes positions only if it has a rotary embedding")
        x, mask, key_mask = ops.cast(x, self.dtype), _optional(mask), _optional(key_mask)
        keyed = x if memory is None else ops.cast(memory, self.dtype)
        query, key, value = (self._project(y, part) for part, y in enumerate((x, keyed, keyed)))
        if cache is not None:
            key_value_cache.require_cache(cache)
            key_value_cache.require_fit(cache, key, value)
        if mask is not None and 2 < mask.ndim <= x.ndim:
            mask = ops.expand_dims(mask, -3)
        if self._rotate is not None:
            length = ops.shape(x)[-2]
            if positions is None and cache is not None:
                positions = cache.positions(length if key_mask is None else key_mask)
            own = ops.expand_dims(sources.iota([length]) if positions is None else positions, -1)
            theirs = own if memory is None else sources.iota([ops.shape(keyed)[-2], 1])
            query, key = self._rotate(query, own), self._rotate(key, theirs)

        def drop(x: Sequence[Tensor]) -> Any:
            return self._dropout(x, training=training) if self._dropout.rate else {}

        y, cache = _attend([query, key, value], mask, key_mask, self.causal, None, drop, cache)
        y = self.output(ops.reshape(y, (*ops.shape(y)[:-2], shapes.product(y.shape[-2:]))))
        return y if cache is None else (y, cache)

    def _project(self, x: Tensor, part: int) -> Tensor:
        """Projects `x` to queries, keys or values (`part` 0, 1, 2): (..., length, heads, width).

        Slicing the weights is cheaper than slicing one product, whose gradient is batch-sized.
        """
        if x.ndim < 2:
            complaint = f"needs inputs of (..., length, width), not {type_of(x)}"
            raise layer_error(complaint)
        assert self.head_width is not None
        heads = self.heads, self.key_heads, self.key_heads
        start, size = sum(heads[:part]) * self.head_width, heads[part] * self.head_width
        weights, first = self.weights, start
        if part and self.memory_weights is not None:
            weights, first = self.memory_weights, (part - 1) * size
        width_of(x, weights.shape[0])
        y = x @ weights[:, first : first + size]
        if self.bias is not None:
            y = y + self.bias[start : start + size]
        return ops.reshape(y, (*ops.shape(x)[:-1], heads[part], self.head_width))
