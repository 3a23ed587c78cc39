"""NumPy's index expressions: reading `x[index]`, and updating a copy with `x.at[index]`."""

from __future__ import annotations

import collections
from typing import Any, NamedTuple

import numpy as np

from numflow import _nest
from numflow.graph import dtypes, shapes
from numflow.graph.build import checking, error_context
from numflow.graph.core import Tensor
from numflow.graph.dtypes import BOOL, INT64
from numflow.graph.shapes import Mismatch
from numflow.graph.walk import graph_of
from numflow.ops import sources
from numflow.ops.math import elementwise, narrowing, reductions, scalars
from numflow.ops.math.cumsum import cumsum
from numflow.ops.shape import creation, indexing, sizes, slicing, updates, views

_CHECK = "index/check"  # The name that errors give for a check of an index.
_COMBINE = {"set": lambda old, new: new, "add": elementwise.add, "max": elementwise.maximum}


class _Window(NamedTuple):
    """A slice whose bounds are tensors, as the positions that it takes, which are in range."""

    positions: Tensor


class _Index(NamedTuple):
    """An index, spelled out.

    Attributes:
        x: The indexed tensor.
        items: In the order of the axes: `None` for a new axis, an int, a slice as (start, stop,
            step), a `_Window`, or a tensor. A boolean tensor stands for as many axes as it has.
        is_apart: Whether something stands between two of the arrays and ints. NumPy then puts the
            arrays' axes first.
    """

    x: Tensor
    items: list[Any]
    is_apart: bool


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor | np.ndarray) and item.dtype == BOOL


def _axes_taken(item: Any) -> int:
    return 0 if item is None or item is ... else item.ndim if _is_mask(item) else 1


def _has_tensors(nest: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in _nest.leaves(nest))


def _as_array(item: Any) -> Any:
    """`item` as a tensor or a NumPy array, if it is an array of any kind."""
    is_sequence = isinstance(item, list | tuple | range)
    if isinstance(item, Tensor) or not (is_sequence or getattr(item, "ndim", 0) > 0):
        return item
    if is_sequence and _has_tensors(item):
        return creation.asarray(item)
    if is_sequence and not item:
        return np.zeros(0, INT64)
    return dtypes.numeric(item, error_context("An index"))


def _parse(x: Tensor, index: Any) -> _Index:
    given = [_as_array(item) for item in (index if isinstance(index, tuple) else [index])]
    picks = [i for i, v in enumerate(given) if not (v is None or v is ... or isinstance(v, slice))]
    ellipses = [i for i, item in enumerate(given) if item is ...]
    missing = x.ndim - sum(map(_axes_taken, given))
    if len(ellipses) > 1 or missing < 0:
        raise Mismatch("there are too many indices")
    at = ellipses[0] if ellipses else len(given)
    items: list[Any] = []
    axis = 0
    for item in *given[:at], *[slice(None)] * missing, *given[at + 1 :]:
        if _is_mask(item):
            x = _fitted_to_mask(x, item, axis)
        if isinstance(item, np.ndarray) and item.ndim:
            arrays = np.nonzero(item) if _is_mask(item) else [item]
            items += (indexing.as_indices(array, x.graph) for array in arrays)
        elif isinstance(item, Tensor):
            items.append(item if _is_mask(item) else indexing.as_indices(item, x.graph))
        elif isinstance(item, slice):
            items.append(_parse_slice(item, x, axis))
        else:
            items.append(None if item is None else shapes.whole(item, "an index"))
        axis += _axes_taken(item)
    shapes.broadcast(*(v.shape for v in items if isinstance(v, Tensor) and not _is_mask(v)))
    return _Index(x, items, bool(picks) and picks[-1] - picks[0] >= len(picks))


def _fitted_to_mask(x: Tensor, mask: Any, axis: int) -> Tensor:
    """`x`, whose axes from `axis` must have the sizes of `mask`, which never broadcasts."""
    shape = list(sources.shape(x))
    for i, size in enumerate(mask.shape, axis):
        if (known := shapes.same(x.shape[i], size, f" between axis {i} and the mask")) is not None:
            shape[i] = known
    is_known = all(isinstance(n, Tensor) or n == m for n, m in zip(shape, x.shape, strict=True))
    return x if is_known else views.broadcast_to(x, shape)


def _parse_slice(item: slice, x: Tensor, axis: int) -> slicing.Entry | _Window:
    step = item.step if item.step is None else shapes.whole(item.step, "a slice's step")
    if step == 0:
        raise Mismatch("a slice's step cannot be 0")
    start, stop = (
        bound if bound is None or isinstance(bound, Tensor) else shapes.whole(bound, "a bound")
        for bound in (item.start, item.stop)
    )
    if not isinstance(start, Tensor) and not isinstance(stop, Tensor):
        return start, stop, step
    if any(isinstance(b, Tensor) and (b.ndim or b.dtype.kind not in "iu") for b in (start, stop)):
        raise Mismatch("a slice's bound must be an integer scalar")
    if (step or 1) < 0:
        raise Mismatch("a slice whose bounds are tensors needs a positive step")
    whole = sources.shape(x)[axis]
    start, stop = 0 if start is None else start, whole if stop is None else stop
    with x.graph:
        offsets, size = sources.iota([_length(start, stop, whole)]), sources.size_of(x, axis)
        start, stop = (elementwise.cast(bound, INT64) for bound in (start, stop))
    first, end = (elementwise.where(bound < 0, bound + size, bound) for bound in (start, stop))
    # NumPy would give any other slice another length, and a shape cannot depend on values.
    fits = (first >= 0) & (first <= size) & (end >= 0) & (end <= size)
    fits &= elementwise.maximum(end - first, 0) == sources.size_of(offsets, 0)
    message = f"got a slice from {{value}} that does not fit in axis {axis} of size {{limit}}"
    ok = elementwise.require(fits, message, start, size, name=_CHECK)
    offsets = slicing.along(offsets, 0, (None, None, step)) if step else offsets
    return _Window(elementwise.where(ok, first + offsets, 0))


def _terms(*multiples: tuple[Any, int]) -> tuple[int, list[tuple[Tensor, int]]]:
    """Simplifies a sum of (value, factor) pairs to a number and multiples of simpler tensors."""
    number, pending = 0, collections.defaultdict[Tensor, int](int)
    terms, first_sizes = [], dict[tuple[int, int], Tensor]()
    size_factors = collections.defaultdict[Tensor, int](int)

    def add(x: Any, factor: int) -> None:
        nonlocal number
        if not isinstance(x, Tensor) or x.op is sources.CONSTANT:
            number += factor * int(x.attrs["value"] if isinstance(x, Tensor) else x)
        elif x.op is sources.SIZE:  # Each call of `nf.shape` makes new tensors for the same sizes.
            same = first_sizes.setdefault((x.inputs[0].index, x.attrs["axis"]), x)
            size_factors[same] += factor
        else:
            pending[x] += factor

    for pair in multiples:
        add(*pair)
    while pending:  # Latest first, so that a part that two values have cancels as a whole.
        factor = pending.pop(x := max(pending, key=lambda x: x.index))
        numbers = [y for y in x.inputs if y.op is sources.CONSTANT]
        if not factor:
            continue
        if x.op in (scalars.ADD, scalars.SUBTRACT):
            add(x.inputs[0], factor)
            add(x.inputs[1], factor if x.op is scalars.ADD else -factor)
        elif x.op is scalars.NEGATIVE:
            add(x.inputs[0], -factor)
        elif x.op is scalars.MULTIPLY and numbers:
            add(x.inputs[x.inputs[0] is numbers[0]], factor * int(numbers[0].attrs["value"]))
        elif x.op is scalars.CAST and np.can_cast(x.inputs[0].dtype, x.dtype):
            add(x.inputs[0], factor)
        else:
            terms.append((x, factor))
    return number, terms + [(size, factor) for size, factor in size_factors.items() if factor]


def _counts_from_end(bound: Any, size: int | Tensor) -> bool:
    """Whether a slice's bound looks negative: -1, `-n` or `1 - n`, but not `size - 1 - n`.

    The run checks the length that follows from this guess.
    """
    number, terms = _terms((bound, 1))
    if not terms or (isinstance(size, int) and 2 * number > size):
        return number < 0
    return all(factor < 0 and sizes.is_size(x) for x, factor in terms)


def _length(start: Any, stop: Any, size: int | Tensor) -> int | Tensor:
    """The length of a slice that fits an axis of `size`, from numbers and run-time sizes alone."""
    wraps = _counts_from_end(stop, size) - _counts_from_end(start, size)
    number, terms = _terms((stop, 1), (start, -1), (size, wraps))
    if not all(sizes.is_size(x) for x, _ in terms):
        raise Mismatch(
            "the length of a slice cannot depend on a tensor's value. Write it as x[k : k + n], "
            "where n is an int or an entry of nf.shape, or keep the shape with nf.where"
        )
    length: Any = max(number, 0)
    for x, factor in sorted(terms, key=lambda term: -term[1]):  # No partial sum may be negative.
        length = length + x * factor if factor > 0 else length - x * -factor
    return length + number if terms and number < 0 else length  # type: ignore[no-any-return]


def subscript(x: Tensor, index: Any) -> Tensor:
    """`x[index]`: integers, slices, `...`, `None`, and arrays of integers, as in NumPy."""
    with checking("slice", None, x):
        parsed = _parse(x, index)
        if any(map(_is_mask, parsed.items)):
            raise Mismatch(indexing.MASK_ADVICE)
    return _read(parsed)


def _read(index: _Index) -> Tensor:
    x, items = index.x, index.items
    entries = [v if type(v) in (int, tuple) else slicing.WHOLE for v in items if v is not None]
    if any(entry != slicing.WHOLE for entry in entries):
        x = slicing.sliced(x, tuple(entries))
    kept = [item for item in items if not isinstance(item, int)]
    if new_axes := [axis for axis, item in enumerate(kept) if item is None]:
        x = views.expand_dims(x, new_axes)
    for axis, item in enumerate(kept):
        if isinstance(item, _Window):
            x = indexing.gather(x, item.positions, axis)
    arrays = {axis: item for axis, item in enumerate(kept) if isinstance(item, Tensor)}
    if not arrays:
        return x
    first = 0 if index.is_apart else min(arrays)
    if list(arrays) == [first]:
        return indexing.take(x, arrays[first], first)
    flat = indexing.flat_positions(x, {a: _positions(v, x, a) for a, v in arrays.items()})
    others = [axis for axis in range(x.ndim) if axis not in arrays]
    if (order := [*others[:first], *arrays, *others[first:]]) != sorted(order):
        x = views.transpose(x, order)
    return indexing.gather(indexing.merge_axes(x, first, len(arrays)), flat, first)


class Indexer:
    """`x.at`, which waits for an index."""

    def __init__(self, x: Tensor) -> None:
        self._x = x

    def __getitem__(self, index: Any) -> At:
        return At(self._x, index)


class At:
    """`x.at[index]`, whose methods give a new tensor that differs from `x` where `x[index]` reads.

    The values broadcast to the shape of `x[index]`. An index out of range fails the run.
    """

    def __init__(self, x: Tensor, index: Any) -> None:
        self._x, self._index = x, index

    def set(self, values: Any, *, name: str | None = None) -> Tensor:
        """`x` with `values` at the index. Of a repeated index, the last value stays."""
        return self._apply("set", values, name)

    def add(self, values: Any, *, name: str | None = None) -> Tensor:
        """`x` with `values` added at the index. Repeated indices all count."""
        return self._apply("add", values, name)

    def max(self, values: Any, *, name: str | None = None) -> Tensor:
        """`x` with the maximum of itself and `values` at the index. Repeated indices all count."""
        return self._apply("max", values, name)

    def _apply(self, how: str, values: Any, name: str | None) -> Tensor:
        x, what = self._x, f"at[...].{how}"
        with graph_of([x, values]):
            if _has_tensors(values):
                values = creation.asarray(values)
            else:
                values = sources.constant(dtypes.convert(values, x.dtype, error_context(what)))
        with checking(what, name, x, values):
            if not dtypes.casts_within_kind(values.dtype, x.dtype):
                raise Mismatch(f"the values must fit {x.dtype}; cast first")
            if x.dtype == BOOL and how != "set":
                raise Mismatch("it is not defined for bool; cast first")
            index, values = _parse(x, self._index), narrowing.narrowed(values, x.dtype)
            write = _write_masked if any(map(_is_mask, index.items)) else _write
            return sources.named(write(index, values, how), name)


def _with_rank(values: Tensor, rank: int) -> Tensor:
    """`values` with leading axes of size 1 added or dropped, as NumPy's assignment does."""
    extra = values.ndim - rank
    if extra > 0 and set(values.shape[:extra]) != {1}:
        raise Mismatch(f"the index selects only {rank} axes")
    return values[(0,) * extra] if extra > 0 else views.expand_dims(values, range(-extra))


def _moved(x: Tensor, count: int, to: int) -> Tensor:
    """`x` with its first `count` axes moved, so that they start at axis `to`."""
    rest = range(count, x.ndim)
    return views.transpose(x, [*rest[:to], *range(count), *rest[to:]]) if count and to else x


def _write(index: _Index, values: Tensor, how: str) -> Tensor:
    """Updates the axes from the first indexed one to the last, as if they were a single axis."""
    x, picked = index.x, [v for v in index.items if isinstance(v, int | Tensor)]
    array_rank = max((v.ndim for v in picked if isinstance(v, Tensor)), default=0)
    # How many axes of `x[index]` each item makes, if the arrays' axes stay at the first of them.
    ranks = [int(not isinstance(v, int | Tensor)) for v in index.items]
    first_pick = ranks.index(0) if picked else 0
    ranks[first_pick : first_pick + bool(picked)] = [array_rank] * bool(picked)
    values = _with_rank(values, sum(ranks))
    values = _moved(values, array_rank * index.is_apart, first_pick)
    if new_axes := [sum(ranks[:i]) for i, item in enumerate(index.items) if item is None]:
        values = views.squeeze(values, new_axes)
    pairs = [pair for pair in zip(index.items, ranks, strict=True) if pair[0] is not None]
    cut = [a for a, (v, _) in enumerate(pairs) if type(v) is not tuple or v != slicing.WHOLE]
    if not cut:
        result: Tensor = _COMBINE[how](x, views.broadcast_to(values, sources.shape(x)))
        return result
    axes, places, after_arrays = range(cut[0], cut[-1] + 1), {}, None
    for axis in axes:
        item, later = pairs[axis][0], sum(rank for _, rank in pairs[axis + 1 : axes.stop])
        if isinstance(item, int | Tensor):
            later = after_arrays = later if after_arrays is None else after_arrays
        own = _positions(item, x, axis)
        places[axis] = views.expand_dims(own, range(-later, 0)) if own.ndim else own
    flat, whole = indexing.flat_positions(x, places), sources.shape(x)
    shape = *whole[: axes.start], *sources.shape(flat), *whole[axes.stop :]
    return updates.update(x, flat, views.broadcast_to(values, shape), how, axes.start, len(axes))


def _positions(item: Any, x: Tensor, axis: int) -> Tensor:
    """The positions along `axis` that an item of an index takes."""
    if isinstance(item, Tensor):
        return indexing.checked(item, x, axis, _CHECK)
    if isinstance(item, _Window):
        return item.positions
    if isinstance(item, int) and (size := x.shape[axis]) is not None:
        if not -size <= item < size:
            raise Mismatch(f"index {item} is out of range for axis {axis}")
        return sources.scalar(item % size, INT64, x.graph)
    return slicing.along(sources.iota([sources.shape(x)[axis]], x.graph), 0, item)


def _write_masked(index: _Index, values: Tensor, how: str) -> Tensor:
    """Updates all that the rest of the index takes, but chooses the old values outside the mask."""
    tensors = [i for i, v in enumerate(index.items) if isinstance(v, Tensor)]
    place = next(i for i in tensors if _is_mask(index.items[i]))
    before, mask, after = index.items[:place], index.items[place], index.items[place + 1 :]
    if any(i != place and (_is_mask(v := index.items[i]) or v.ndim) for i in tensors):
        raise Mismatch("beside another array, index with nf.nonzero(mask, size=n) for the mask")
    rest = index._replace(items=[*before, *[slicing.WHOLE] * mask.ndim, *after])
    old, axis = _read(rest), sum(not isinstance(v, int | Tensor) for v in before)
    values = _moved(_with_rank(values, old.ndim - mask.ndim + 1), index.is_apart, axis)
    mask = views.broadcast_to(mask, sources.shape(old)[axis : axis + mask.ndim])
    if values.shape[axis] == 1:
        values = views.expand_dims(views.squeeze(values, axis), range(axis, axis + mask.ndim))
    else:  # There is a value for each true element.
        count, given = reductions.sum(mask), sources.size_of(values, axis)
        message = "got {limit} values for a mask that has {value} true elements"
        ok = elementwise.require(count == given, message, count, given, name=_CHECK)
        turns = views.reshape(cumsum(mask), sources.shape(mask))
        spare = views.broadcast_to(
            sources.scalar(0, values.dtype, values.graph),
            [1 if a == axis else size for a, size in enumerate(sources.shape(values))],
        )
        values = slicing.concatenate([spare, values], axis)
        values = indexing.gather(values, elementwise.where(ok, turns, 0), axis)
    mask = views.expand_dims(mask, range(mask.ndim, old.ndim - axis))
    new = _COMBINE[how](old, views.broadcast_to(values, sources.shape(old)))
    return _write(rest, elementwise.where(mask, new, old), "set")
