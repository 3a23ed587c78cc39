"""Calls a function with tensors in place of the variables that it uses, however it finds them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from numflow import _nest
from numflow.graph.build import substitute
from numflow.graph.core import Node, Tensor, contents
from numflow.graph.op import Effect, Kind
from numflow.graph.walk import ancestors, graph_of, predecessors
from numflow.ops.math import elementwise
from numflow.ops.stateful import running_averages, state


def call_with(
    changes: Mapping[Tensor, Tensor], f: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """`f(*args, **kwargs)`, with each variable in `changes` replaced by its tensor.

    The arguments are not affected, even if they were computed from those variables. The call writes
    none of those variables, and updates no running average.
    """

    def apart(x: Any) -> Any:
        return elementwise.identity(x) if isinstance(x, Tensor) and x in changes else x

    if any(isinstance(x, Tensor) and x in changes for x in _nest.leaves((args, kwargs))):
        args, kwargs = _nest.map_leaves(apart, (args, kwargs))
    given = {x for x in _nest.leaves((args, kwargs)) if isinstance(x, Node)}
    with graph_of([*changes, *given]) as graph:
        start = contents(graph).reserve_index()
        oldest = min((x.index for x in changes), default=start)

        def is_inside(x: Node) -> bool:
            """An older tensor counts too, since a layer may compute from its weights in `build`."""
            is_open = x.index > start or (x.index > oldest and x.op.kind is not Kind.SOURCE)
            return is_open and x not in given

        with running_averages.held_back():
            results = f(*args, **kwargs)
        roots: list[Any] = [x for x in _nest.leaves(results) if isinstance(x, Node)]
        nodes: list[Any] = ancestors(roots, lambda x: predecessors(x) if is_inside(x) else ())
        for x in reversed(nodes):
            if x.op.effect is Effect.WRITE and is_inside(x) and x.inputs[0] in changes:
                roots = substitute(roots, {x: _without_writing(x)}, is_inside)
        new = iter(substitute(roots, changes, is_inside))
    return _nest.map_leaves(lambda x: next(new) if isinstance(x, Node) else x, results)


def _without_writing(write: Node) -> Any:
    """The value that `write` yields, if any."""
    if write.op is state.ASSIGN_ADD:
        return write.inputs[0] + write.inputs[1]
    return write.inputs[1] if write.op is state.ASSIGN else state.group()
