"""Random tensors.

A draw depends on the session's seed, the op's name and the op's own counter, and on nothing else.
Unnamed ops are numbered within their layer.
"""

from __future__ import annotations

import math
from typing import Any

from numflow._arguments import optional_name
from numflow.declarations.hook_variables import random_path
from numflow.graph import context, dtypes, shapes
from numflow.graph.build import checking
from numflow.graph.core import Tensor
from numflow.graph.shapes import Mismatch
from numflow.graph.walk import graph_of
from numflow.ops import sources
from numflow.ops.math import elementwise
from numflow.ops.shape import filling, views
from numflow.ops.stateful import hashing, state

__all__ = ["normal", "uniform"]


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
    path = random_path(graph, context.SCOPE.get() + (optional_name(name) or what))
    key = hashing.mix(hashing.stream_key(graph, path), state.draw(graph, path))
    return [key, positions, *(setting.astype(dtype) for setting in cast)]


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
