"""The keys and values that attention has seen so far, kept for sampling."""

from __future__ import annotations

from typing import Any, NamedTuple

from numflow._arguments import integer
from numflow.errors import InvalidArgumentError
from numflow.graph import dtypes, shapes
from numflow.graph.build import checking, error_context
from numflow.graph.core import Operation, Tensor, Variable, contents, type_of
from numflow.graph.dtypes import BOOL, INT64
from numflow.graph.shapes import Mismatch
from numflow.graph.walk import graph_of
from numflow.ops import api as ops
from numflow.ops import sources
from numflow.ops.math.elementwise import require
from numflow.ops.stateful import state


class KeyValueCache(NamedTuple):
    """The keys and values of earlier tokens, for one attention layer.

    Attention takes a cache and returns the next. As a named tuple of tensors, a cache can be a
    loop's carry; `as_variables` makes one that lasts from run to run. Each token takes the next
    *slot*, even if it is padding. A run that needs more slots than there are fails.

    Attributes:
        keys: (..., key heads, capacity, width), after any rotary embedding.
        values: (..., key heads, capacity, width).
        mask: (..., capacity), true at the slots that hold a token that is not padding.
        length: How many slots are used, as an int64 scalar.
        counts: (...), how many tokens each sequence has, without its padding.
    """

    keys: Tensor
    values: Tensor
    mask: Tensor
    length: Tensor
    counts: Tensor

    @staticmethod
    def empty(
        batch: Any,
        capacity: int,
        heads: int,
        width: int,
        *,
        value_width: int | None = None,
        dtype: Any = None,
    ) -> KeyValueCache:
        """A cache with `capacity` free slots, for keys of `heads` heads that are `width` wide each.

        `batch` is a size or a shape, and may hold entries of `nf.shape(x)`.
        """
        batch, capacity = shapes.as_tuple(batch), integer("capacity", capacity, 1)
        slots = *batch, integer("heads", heads, 1), capacity
        widths = integer("width", width, 1), integer("value_width", value_width or width, 1)
        with graph_of(batch) as graph:
            dtype = graph.dtype if dtype is None else dtypes.as_dtype(dtype)
            keys, values = (ops.zeros((*slots, size), dtype) for size in widths)
            mask, counts = ops.zeros((*batch, capacity), BOOL), ops.zeros(batch, INT64)
            return KeyValueCache(keys, values, mask, ops.zeros((), INT64), counts)

    def positions(self, key_mask: Any) -> Tensor:
        """The positions of the next tokens in their sequences, in which padding does not count.

        `key_mask` is (..., tokens), and false at padding. Without padding, give their number.
        """
        with graph_of([*self, key_mask]):
            before = ops.expand_dims(self.counts, -1)
            if (given := sources.as_tensor(key_mask)).ndim == 0:
                return before + sources.iota([key_mask])
            with checking("KeyValueCache.positions", None, given):
                if given.dtype != BOOL:
                    raise Mismatch("it needs booleans, or a number of tokens")
            return ops.maximum(before + ops.cumsum(given.astype(INT64), -1) - 1, 0)

    def as_variables(self, name: str = "cache") -> KeyValueCache:
        """A cache of new variables that start with these values.

        Like a metric's totals, they are no part of the model, and writing them is not training.
        """
        pairs = zip(self._fields, self, strict=True)
        variables = [state.Totals(x, f"{name}/{field}") for field, x in pairs]
        contents(self.keys.graph).mark_bookkeeping(*variables)
        return KeyValueCache(*variables)

    def assign(self, cache: KeyValueCache) -> Operation:
        """An operation that stores `cache`, which attention made from this cache of variables."""
        return ops.group(
            [old.assign(new) for old, new in zip(_variables(self), cache, strict=True)]
        )

    def clear(self) -> Operation:
        """An operation that empties this cache of variables."""
        return ops.group([x.assign(ops.zeros_like(x)) for x in _variables(self)])


def _variables(cache: KeyValueCache) -> list[Variable]:
    variables = [x for x in cache if isinstance(x, Variable)]
    if len(variables) < len(cache):
        complaint = "holds tensors, which cannot be written; use the one from `as_variables()`"
        raise InvalidArgumentError(error_context("The KeyValueCache")(complaint))
    return variables


def require_cache(cache: Any) -> None:
    """Refuses anything but a `KeyValueCache` of tensors that fit each other."""
    if not isinstance(cache, KeyValueCache) or not all(isinstance(x, Tensor) for x in cache):
        complaint = f"needs a KeyValueCache of tensors as its cache, not {cache!r:.200}"
        raise InvalidArgumentError(error_context("attention")(complaint))
    keys = cache.keys
    ranks = [keys.ndim, keys.ndim, keys.ndim - 2, 0, keys.ndim - 3]
    if [x.ndim for x in cache] != ranks or [x.dtype for x in cache[2:]] != [BOOL, INT64, INT64]:
        complaint = f"cannot use a KeyValueCache of {', '.join(map(type_of, cache))}"
        raise InvalidArgumentError(error_context("attention")(complaint))


def require_fit(cache: KeyValueCache, key: Tensor, value: Tensor) -> None:
    """Refuses a cache that is not for keys and values like these: (..., tokens, heads, width)."""
    for old, new in (cache.keys, key), (cache.values, value):
        wanted = *new.shape[:-3], new.shape[-2], old.shape[-2], new.shape[-1]
        pairs = zip(old.shape, wanted, strict=False)
        fits = old.ndim == new.ndim and all(a == b or None in (a, b) for a, b in pairs)
        if not fits or old.dtype != new.dtype:
            complaint = (
                f"needs a cache of {new.dtype}{shapes.show(wanted)}, which is (batch, key heads, "
                f"capacity, width of a head), not {type_of(old)}"
            )
            raise InvalidArgumentError(error_context("attention")(complaint))


def first_free_slot(cache: KeyValueCache, key: Tensor) -> Tensor:
    """`cache.length`, in a run that fails unless there is a free slot for each new key."""
    capacity, end = sources.size_of(cache.keys, -2), cache.length + sources.size_of(key, -3)
    message = "needs {value} slots in its cache of keys and values, which has room for {limit}"
    if (count := key.shape[-3]) and (room := cache.keys.shape[-2]) and count > room:
        complaint = message.format(value=count, limit=room)
        raise InvalidArgumentError(error_context("attention")(complaint))
    return ops.where(require(end <= capacity, message, end, capacity), cache.length, 0)


def extended(
    cache: KeyValueCache, slot: Tensor, key: Tensor, value: Tensor, key_mask: Tensor | None
) -> KeyValueCache:
    """The cache with more tokens, from `slot` on."""
    count = ops.shape(key)[-3]
    new = slice(slot, slot + count)
    keys = cache.keys.at[..., new, :].set(ops.swapaxes(key, -2, -3))
    values = cache.values.at[..., new, :].set(ops.swapaxes(value, -2, -3))
    mask, added = cache.mask.at[..., new].set(True if key_mask is None else key_mask), count
    if key_mask is not None:
        added = ops.sum(ops.broadcast_to(key_mask, (*ops.shape(cache.counts), count)), -1)
    return KeyValueCache(keys, values, mask, slot + count, cache.counts + added)
