"""Random tensors.

A draw depends on the session's seed, the op's name and the op's own counter, and on nothing else.
Unnamed ops are numbered within their layer.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from numflow._arguments import optional_name
from numflow.declarations.hook_variables import random_path
from numflow.graph import context, dtypes, shapes
from numflow.graph.build import checking
from numflow.graph.core import Graph, Tensor
from numflow.graph.dtypes import FLOAT64, INT64, DType
from numflow.graph.shapes import Mismatch
from numflow.graph.walk import graph_of
from numflow.ops import sources
from numflow.ops.math import elementwise, reductions, scalars, special
from numflow.ops.shape import filling, indexing, rearranging, sorting, views
from numflow.ops.stateful import hashing, state

__all__ = [
    "bernoulli",
    "categorical",
    "gumbel",
    "integers",
    "normal",
    "permutation",
    "truncated_normal",
    "uniform",
]


def draw_key(what: str, graph: Graph, name: str | None) -> Tensor:
    """Starts a random op, and returns the key of its current draw."""
    path = random_path(graph, context.SCOPE.get() + (optional_name(name) or what))
    return hashing.mix(hashing.stream_key(graph, path), state.draw(graph, path))


def _start(what: str, shape: Any, dtype: Any, name: str | None, *settings: Any) -> list[Tensor]:
    """Returns a new random op's key, its elements' positions, and `settings` in its dtype."""
    graph = graph_of([*shapes.as_tuple(shape), *settings])
    dtype = graph.dtype if dtype is None else dtypes.as_dtype(dtype)
    with checking(what, name), graph:
        if dtype.kind != "f":
            raise Mismatch(f"it gives floats, not {dtype}")
        positions = sources.iota(shape, graph)
        cast = [elementwise.promote(what, filling.zeros((), dtype), s)[1] for s in settings]
        cast = [views.broadcast_to(s, sources.shape(positions)) if s.ndim else s for s in cast]
    return [draw_key(what, graph, name), positions, *(setting.astype(dtype) for setting in cast)]


def _open_unit(key: Tensor, positions: Tensor, dtype: DType) -> Tensor:
    """Uniform numbers between 0 and 1, and never either. Small ones keep their full precision."""
    whole = (hashing.mix(key, positions) & (2**63 - 1)) | 1
    return elementwise.minimum(whole.astype(dtype) * 2.0**-63, 1 - float(np.finfo(dtype).epsneg))


def _standard_gumbel(key: Tensor, positions: Tensor, dtype: DType) -> Tensor:
    """The upper tail, which decides a categorical draw, comes from the small uniform numbers."""
    return -elementwise.log(-elementwise.log1p(-_open_unit(key, positions, dtype)))


def uniform(
    shape: Any, *, low: Any = 0.0, high: Any = 1.0, dtype: Any = None, name: str | None = None
) -> Tensor:
    """Numbers spread evenly from `low` up to but not including `high`.

    `shape` may hold entries of `nf.shape(x)`.
    """
    starts_at_zero = isinstance(low, int | float) and low == 0
    key, positions, low, high = _start("uniform", shape, dtype, name, low, high)
    fraction = hashing.unit_interval(hashing.mix(key, positions), low.dtype)
    if starts_at_zero:  # Nothing can overflow, or round up to `high`.
        return elementwise.add(low, fraction * (high - low), name=name)
    overflows = elementwise.isinf(high - low)
    start, stop = (elementwise.where(overflows, x * 0.5, x) for x in (low, high))
    drawn = start + fraction * (stop - start)
    drawn = elementwise.where(overflows, drawn * 2, drawn)
    # Rounding gives each bound half of a float's share of the draws, so `low` takes both halves.
    return elementwise.where(drawn == high, low, drawn, name=name)


def normal(
    shape: Any, *, loc: Any = 0.0, scale: Any = 1.0, dtype: Any = None, name: str | None = None
) -> Tensor:
    """Normal numbers with the mean `loc` and the standard deviation `scale`."""
    key, positions, loc, scale = _start("normal", shape, dtype, name, loc, scale)
    u, v = (hashing.unit_interval(hashing.mix(k, positions), loc.dtype) for k in (key, ~key))
    # Box and Muller's transform. 1 - u is never 0.
    standard = elementwise.sqrt(-2 * elementwise.log(1 - u)) * elementwise.cos(2 * math.pi * v)
    return elementwise.add(loc, standard * scale, name=name)


def truncated_normal(
    shape: Any, *, low: Any = -2.0, high: Any = 2.0, dtype: Any = None, name: str | None = None
) -> Tensor:
    """Standard normal numbers, given that they are from `low` to `high`, which may be infinite.

    The draws are right however far out the bounds are, and have gradients for them. The run fails
    unless `low < high`.
    """
    key, positions, low, high = _start("truncated_normal", shape, dtype, name, low, high)
    where = elementwise.where
    ok = elementwise.require(low < high, "truncated_normal needs low < high")
    a, b = where(ok, low, 0).astype(FLOAT64), high.astype(FLOAT64)
    # The distribution function is inverted in logarithms, which are most precise in its lower tail.
    is_mirrored = a + b > 0
    a, b = where(is_mirrored, -b, a), where(is_mirrored, -a, b)
    below_a, below_b = (scalars.call(special.LOG_NDTR, x) for x in (a, b))
    u = _open_unit(key, positions, FLOAT64)
    below = below_b + elementwise.log(u + (1 - u) * elementwise.exp(below_a - below_b))
    x = where(b > -1e150, scalars.call(special.NDTRI_EXP, below), b)
    # On a very short range the density is flat, and the logarithms cannot tell its ends apart.
    x = where((b - a) * (1 - a) < 1e-8, a + u * (b - a), x)
    x = where(is_mirrored, -x, x).astype(low.dtype)
    return where(x < low, low, where(x > high, high, x), name=name)


def gumbel(
    shape: Any, *, loc: Any = 0.0, scale: Any = 1.0, dtype: Any = None, name: str | None = None
) -> Tensor:
    """Gumbel numbers with the mode `loc` and the scale `scale`."""
    key, positions, loc, scale = _start("gumbel", shape, dtype, name, loc, scale)
    return elementwise.add(loc, _standard_gumbel(key, positions, loc.dtype) * scale, name=name)


def bernoulli(shape: Any, *, p: Any = 0.5, name: str | None = None) -> Tensor:
    """Booleans that are true with the probability `p`. One outside 0 to 1 fails the run."""
    with checking("bernoulli", name):
        if isinstance(p, int | float) and not 0 <= p <= 1:
            raise Mismatch(f"p must be from 0 to 1, not {p}")
    key, positions, p = _start("bernoulli", shape, FLOAT64, name, p)
    ok = elementwise.require((p >= 0) & (p <= 1), "bernoulli got a p that is not from 0 to 1")
    fraction = hashing.unit_interval(hashing.mix(key, positions), FLOAT64)
    return elementwise.less(fraction, elementwise.where(ok, p, 0), name=name)


def integers(
    shape: Any, *, low: Any = 0, high: Any, dtype: Any = "int64", name: str | None = None
) -> Tensor:
    """Integers from `low` up to but not including `high`, all exactly as likely.

    The bounds may be tensors. A range that is empty, or does not fit `dtype`, fails the run.
    """
    dtype, graph = dtypes.as_dtype(dtype), graph_of([*shapes.as_tuple(shape), low, high])
    with checking("integers", name), graph:
        first, stop = sources.as_tensor(low), sources.as_tensor(high)
        if any(x.kind not in "iu" for x in (dtype, first.dtype, stop.dtype)):
            raise Mismatch("its bounds and its dtype must be integers")
        least, most = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
        if isinstance(low, int) and isinstance(high, int) and not least <= low < high <= most + 1:
            raise Mismatch(f"the range from {low} up to {high} is empty or does not fit {dtype}")
        positions = sources.iota(shape, graph)
    sizes = sources.shape(positions)
    first, stop = (views.broadcast_to(x, sizes) if x.ndim else x for x in (first, stop))
    first, stop = first.astype(INT64), stop.astype(INT64)
    message = f"the range from {{value}} up to {{limit}} is empty or does not fit {dtype}"
    fits = (first < stop) & (first >= least) & (stop - 1 <= most)
    span = elementwise.where(elementwise.require(fits, message, first, stop), stop - 1 - first, 0)
    drawn = hashing.bounded_integer(draw_key("integers", graph, name), positions, span)
    return elementwise.cast(first + drawn, dtype, name=name)


def categorical(
    logits: Any, *, axis: int = -1, shape: Any = None, name: str | None = None
) -> Tensor:
    """The int64 number of a class along `axis`, drawn with the probabilities `softmax(logits)`.

    There is one draw for each row, or else one for each element of `shape`, to which the other
    axes broadcast. A class at -inf is never drawn. NaN, inf or a row of only -inf fails the run.
    """
    with graph_of([logits, *shapes.as_tuple(shape)]) as graph:
        [logits] = elementwise.promote("categorical", logits, kinds="f")
    with checking("categorical", name, logits):
        logits = rearranging.moveaxis(logits, shapes.one_axis(axis, logits.ndim), -1)
    top = reductions.max(logits, -1, keepdims=True)
    message = "categorical got logits with NaN or inf, or a row with only -inf"
    ok = elementwise.require(elementwise.isfinite(top), message)
    scores = elementwise.where(ok, logits - top, 0)  # Large logits would round the noise away.
    if shape is not None:
        scores = views.broadcast_to(scores, (*shapes.as_tuple(shape), sources.shape(logits)[-1]))
    positions = sources.iota(sources.shape(scores), graph)
    noise = _standard_gumbel(draw_key("categorical", graph, name), positions, logits.dtype)
    return reductions.argmax(scores + noise, -1, name=name)


def permutation(x: Any, *, axis: int = 0, name: str | None = None) -> Tensor:
    """`x` in a random order along `axis`; for a size `x`, the numbers below it, shuffled."""
    graph = graph_of([x])
    with checking("permutation", name), graph:
        rows = sources.as_tensor(x)
        rows = rows if rows.ndim else sources.iota([x])
        axis = shapes.one_axis(axis, rows.ndim)
    positions = sources.iota([sources.shape(rows)[axis]], graph)
    # Threefry permutes its counters, so no two of these sort keys are equal.
    order = sorting.argsort(hashing.mix(draw_key("permutation", graph, name), positions))
    return indexing.take(rows, order, axis, name=name)
