"""`nf.remat`. `ops/control/recomputing.py` says how it works."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from numflow import _nest
from numflow.functions import Function, derived, function
from numflow.graph import context
from numflow.graph.core import Node, contents
from numflow.graph.walk import graph_of
from numflow.ops.control import recomputing


def remat(f: Callable[..., Any]) -> Callable[..., Any]:
    """A function that equals `f`, but whose gradient computes the values within `f` again.

    Only the inputs of `f` are kept for the backward pass, which saves memory and costs a second
    forward pass. `f` may be a layer, or use any tensor, variable or layer. Its random ops draw the
    same numbers both times.
    """
    if isinstance(f, Function):
        return derived(f, _build, remat)
    on_arrays = function(f)

    @functools.wraps(f, updated=())
    def recomputed(*args: Any, **kwargs: Any) -> Any:
        if context.GRAPHS.get() or any(isinstance(x, Node) for x in _nest.leaves((args, kwargs))):
            return _build(f, "", args, kwargs)
        return on_arrays(*args, **kwargs)

    return recomputed


def _build(f: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
    with graph_of(_nest.leaves((args, kwargs))) as graph:
        region = contents(graph).reserve_index()
        return _nest.map_leaves(lambda y: recomputing.marked(y, region), f(*args, **kwargs))
