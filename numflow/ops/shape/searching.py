"""The array API standard's searching and set functions, built from sorts, gathers and updates.

A tensor's shape cannot depend on values, so `nonzero` and the `unique` functions take a `size`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from numflow.graph import shapes
from numflow.graph.build import checking
from numflow.graph.core import Tensor
from numflow.graph.dtypes import BOOL, INT64
from numflow.graph.shapes import Mismatch
from numflow.graph.walk import graph_of
from numflow.ops import sources
from numflow.ops.math import elementwise, reductions
from numflow.ops.math.cumsum import cumsum
from numflow.ops.shape import filling, indexing, slicing, sorting, updates, views


def searchsorted(
    x1: Any, x2: Any, *, side: str = "left", sorter: Any = None, name: str | None = None
) -> Tensor:
    """For each element of `x2`, the int64 position at which it belongs in the sorted vector `x1`.

    With `side="right"` it goes after its equals. `sorter` gives the positions that sort `x1`.
    """
    with graph_of([x1, x2, sorter]):
        table, values = elementwise.promote("searchsorted", x1, x2, exact=True)
    with checking("searchsorted", name, table, values):
        if side not in ("left", "right"):
            raise Mismatch(f"side must be 'left' or 'right', not {side!r}")
        if table.ndim != 1:
            raise Mismatch("the first must be a vector")
        if sorter is not None:
            if (sorter := indexing.as_indices(sorter, table.graph)).ndim != 1:
                raise Mismatch("the sorter must be a vector")
            shapes.same(table.shape[0], sorter.shape[0], " between the first and its sorter")
            table = views.reshape(indexing.take(table, sorter), sources.shape(table))
    size, found = sources.size_of(table, 0), filling.zeros_like(values, INT64)
    if (longest := table.shape[0]) is None:
        message = "cannot search {value} elements"
        longest, size = sorting.MAX_LENGTH, _at_most(size, sorting.MAX_LENGTH, message)
    for level in reversed(range(longest.bit_length())):  # Bisection, for all values at once.
        further = found + (1 << level)
        entry = indexing.gather(table, elementwise.where(further <= size, further - 1, 0))
        is_before = _is_less(entry, values) if side == "left" else ~_is_less(values, entry)
        found = elementwise.where((further <= size) & is_before, further, found)
    return sources.named(found, name)


def _is_less(a: Tensor, b: Tensor) -> Tensor:
    """`a < b`, with NaN as the largest."""
    return (a < b) | ((a == a) & (b != b)) if a.dtype.kind == "f" else a < b


def _at_most(count: Tensor, limit: Any, message: str, name: str | None = None) -> Tensor:
    """Returns `count`, and fails the run if it is above `limit`."""
    ok = elementwise.require(count <= limit, message, count, limit, name=name)
    return elementwise.where(ok, count, limit)


def count_nonzero(
    x: Any, axis: Any = None, *, keepdims: bool = False, name: str | None = None
) -> Tensor:
    """The int64 number of elements over `axis` that are not zero."""
    return reductions.count_true("count_nonzero", elementwise.cast(x, BOOL), axis, keepdims, name)


class _Found(NamedTuple):
    """The true elements of a vector, in a fixed number of slots.

    Attributes:
        places: Each slot's position in the vector, or the vector's length for a spare slot.
        following: The position of the next true element, likewise.
        turns: For each element of the vector, how many are true up to it, less 1.
    """

    places: Tensor
    following: Tensor
    is_used: Tensor
    turns: Tensor


def _find(what: str, mask: Tensor, size: Any, truncate: bool, name: str | None) -> _Found:
    with checking(what, name):
        if size is None:
            raise Mismatch(
                "the size of its result depends on the data, so it needs size=, the most results "
                "that there can be"
            )
        slots = sources.iota([size], mask.graph)
    room, count, turns = sources.size_of(slots, 0), reductions.sum(mask), cumsum(mask) - 1
    if not truncate:
        message = (
            "found {value} results, but its size is {limit}; raise that, or pass truncate=True"
        )
        count = _at_most(count, room, message, f"{name or what}/check")
        turns = elementwise.minimum(turns, count - 1)  # So that every result needs the check.
    # The last slot takes what is not wanted.
    ends = views.broadcast_to(sources.size_of(mask, 0), [sources.shape(slots)[0] + 2])
    targets = elementwise.where(mask & (turns <= room), turns, room + 1)
    places = updates.update(ends, targets, sources.positions(mask, 0), "set")
    return _Found(places[:-2], places[1:-1], slots < count, turns)


def nonzero(
    x: Any,
    *,
    size: Any = None,
    fill_value: Any = 0,
    truncate: bool = False,
    name: str | None = None,
) -> tuple[Tensor, ...]:
    """For each axis, the int64 positions of the elements that are not zero, in row-major order.

    Each vector has `size` entries, and ends with `fill_value` if fewer are found; `count_nonzero`
    says how many. More than `size` fail the run, unless `truncate` allows dropping the rest.
    """
    mask = elementwise.cast(x, BOOL)
    with checking("nonzero", name, mask):
        if not mask.ndim:
            raise Mismatch("a scalar has no positions")
        fill_value = shapes.whole(fill_value, "fill_value")
    found = _find("nonzero", views.reshape(mask, -1), size, truncate, name)
    rest, results = found.places, list[Tensor]()
    for axis in reversed(range(mask.ndim)):
        length = elementwise.maximum(sources.size_of(mask, axis), 1)
        own, rest = (rest % length, rest // length) if axis else (rest, rest)
        label = name and f"{name}/{axis}"
        results.insert(0, elementwise.where(found.is_used, own, fill_value, name=label))
    return tuple(results)


class UniqueAll(NamedTuple):
    """The result of `unique_all`."""

    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    """The result of `unique_counts`."""

    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    """The result of `unique_inverse`."""

    values: Tensor
    inverse_indices: Tensor


def _unique(
    what: str, x: Any, size: Any, fill_value: Any, truncate: bool, name: str | None
) -> UniqueAll:
    x = sources.as_tensor(x)
    flat = views.reshape(x, -1)
    order = sorting.argsort(flat)
    ordered, positions = indexing.gather(flat, order), sources.positions(flat, 0)
    previous = indexing.gather(ordered, elementwise.maximum(positions - 1, 0))
    found = _find(what, (positions == 0) | (ordered != previous), size, truncate, name)
    with x.graph:  # Spare slots point one past the end.
        spare = filling.full([1], 0 if fill_value is None else fill_value, x.dtype)
    places = found.places if fill_value is not None else found.places * found.is_used
    inverse = updates.update(filling.zeros_like(order), order, found.turns, "set")
    results = (
        indexing.gather(slicing.concatenate([ordered, spare]), places),
        indexing.gather(slicing.concatenate([order, np.zeros(1, INT64)]), found.places),
        views.reshape(inverse, sources.shape(x)),
        found.following - found.places,
    )
    pairs = zip(results, UniqueAll._fields, strict=True)
    return UniqueAll(*(sources.named(y, name and f"{name}/{field}") for y, field in pairs))


def unique_all(
    x: Any,
    *,
    size: Any = None,
    fill_value: Any = None,
    truncate: bool = False,
    name: str | None = None,
) -> UniqueAll:
    """The distinct elements of `x` in ascending order. Each NaN is distinct.

    The results are `values`; the `indices` of their first occurrences in the flattened `x`;
    `inverse_indices`, for which `values[inverse_indices]` is `x`; and `counts`. All but the third
    have `size` entries. Spare ones have the count 0, the index 0, and `fill_value`, by default the
    least element. More than `size` values fail the run, unless `truncate` allows dropping the rest.
    """
    return _unique("unique_all", x, size, fill_value, truncate, name)


def unique_counts(
    x: Any,
    *,
    size: Any = None,
    fill_value: Any = None,
    truncate: bool = False,
    name: str | None = None,
) -> UniqueCounts:
    """The `values` and `counts` of `unique_all`."""
    found = _unique("unique_counts", x, size, fill_value, truncate, name)
    return UniqueCounts(found.values, found.counts)


def unique_inverse(
    x: Any,
    *,
    size: Any = None,
    fill_value: Any = None,
    truncate: bool = False,
    name: str | None = None,
) -> UniqueInverse:
    """The `values` and `inverse_indices` of `unique_all`."""
    found = _unique("unique_inverse", x, size, fill_value, truncate, name)
    return UniqueInverse(found.values, found.inverse_indices)


def unique_values(
    x: Any,
    *,
    size: Any = None,
    fill_value: Any = None,
    truncate: bool = False,
    name: str | None = None,
) -> Tensor:
    """The `values` of `unique_all`."""
    return sources.named(_unique("unique_values", x, size, fill_value, truncate, None).values, name)
