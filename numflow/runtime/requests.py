"""Checking the arguments of a session's methods, and converting them to nodes and arrays."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

from numflow import _nest
from numflow._memory import Array
from numflow.compiler.passes.prune import Pruned
from numflow.compiler.request import Request
from numflow.errors import InvalidArgumentError
from numflow.graph import dtypes, shapes
from numflow.graph.core import Graph, Node, Tensor, Variable, stored_as, type_of
from numflow.graph.walk import explain
from numflow.ops import sources
from numflow.runtime.plan_cache import LoopRequests


@dataclass(frozen=True, eq=False)
class Cycle:
    """The targets that a loop runs in turn. `cycle` makes one."""

    targets: tuple[Any, ...]


def cycle(*targets: Any) -> Cycle:
    """Makes `Session.loop` run each of `targets` in turn, as a run of its own, again and again.

    Each call of `loop` begins with the first.
    """
    if not targets:
        raise InvalidArgumentError("A cycle needs at least one target.")
    parts = (item.targets if isinstance(item, Cycle) else (item,) for item in targets)
    return Cycle(tuple(itertools.chain(*parts)))


def find(graph: Graph, item: Any) -> Node:
    """Returns the node that `item` is or names."""
    if isinstance(item, Node):
        if item.graph is not graph:
            raise InvalidArgumentError(explain(item, "belongs to another graph than the session's"))
        return item
    if isinstance(item, str):
        return graph[item]  # type: ignore[no-any-return]
    if isinstance(item, Cycle):
        raise InvalidArgumentError("A cycle can only be the whole target of Session.loop.")
    raise InvalidArgumentError(f"Expected a tensor, an operation or a name, not {item!r}.")


def find_all(graph: Graph, nest: Any) -> tuple[Node, ...]:
    """Returns the nodes that the leaves of `nest` are or name."""
    if isinstance(nest, Node):  # The usual cases come first: this is on every run's path.
        return (find(graph, nest),)
    if nest is None or (type(nest) is tuple and not nest):
        return ()
    return tuple([find(graph, item) for item in _nest.leaves(nest)])


def find_tensor(graph: Graph, item: Any) -> Tensor:
    """Returns the tensor that `item` is or names. Refuses an operation."""
    node = find(graph, item)
    if not isinstance(node, Tensor):
        raise InvalidArgumentError(explain(node, "is an operation, and has no value"))
    return node


def find_variable(graph: Graph, item: Any) -> Variable:
    node = find(graph, item)
    if not isinstance(node, Variable):
        raise InvalidArgumentError(explain(node, "is not a variable"))
    return stored_as(node)


def values_for(graph: Graph, values: Any) -> dict[Tensor, Array]:
    """Checks feeds, or new values for variables, and converts them to their tensors' dtypes."""
    if values is None:
        return {}
    if not isinstance(values, Mapping):
        raise InvalidArgumentError(
            f"Expected a dict from tensors or names to values, not a {type(values).__name__}."
        )
    result: dict[Tensor, Array] = {}
    for key, value in values.items():
        x = find(graph, key)
        in_context = functools.partial(explain, x)
        if not isinstance(x, Tensor):
            raise InvalidArgumentError(in_context("is an operation, and cannot be given a value"))
        if x in result:
            raise InvalidArgumentError(in_context("is given a value twice"))
        result[x] = array = dtypes.convert(value, x.dtype, in_context)
        if not shapes.fits(array.shape, x.shape):
            given = shapes.show(array.shape)
            raise InvalidArgumentError(
                in_context(f"is {type_of(x)}, but the value's shape is {given}")
            )
    return result


def prepare(
    graph: Graph, fetches: Any, feeds: Any, targets: Any
) -> tuple[Request, tuple[Node, ...], dict[Tensor, Array]]:
    """Checks a run's arguments. Returns its request, the fetched nodes in order, and the feeds."""
    nodes, tensors, others = find_parts(graph, fetches, targets)
    values = {} if feeds is None else values_for(graph, feeds)
    return Request(graph, tensors, others, tuple(values)), nodes, values


def find_parts(
    graph: Graph, fetches: Any, targets: Any
) -> tuple[tuple[Node, ...], tuple[Tensor, ...], tuple[Node, ...]]:
    """Returns the fetched nodes in order, the tensors among them, and the nodes only to be run."""
    if (
        isinstance(fetches, Node)
        and fetches.graph is graph
        and type(targets) is tuple
        and not targets
    ):
        alone = (fetches,)  # The usual case, on the path of every run.
        return (alone, (fetches,), ()) if isinstance(fetches, Tensor) else (alone, (), alone)
    nodes = find_all(graph, fetches)
    tensors = tuple([node for node in nodes if isinstance(node, Tensor)])
    others = (*find_all(graph, targets), *[node for node in nodes if not isinstance(node, Tensor)])
    return nodes, tensors, others


def for_loop(graph: Graph, targets: Any, feeds: Mapping[Tensor, Array]) -> LoopRequests:
    """Returns the requests of a loop over `targets`, with consecutive equal ones counted."""
    items = targets.targets if isinstance(targets, Cycle) else (targets,)
    requests = [Request(graph, (), find_all(graph, item), tuple(feeds)) for item in items]
    if not all(request.targets for request in requests):
        raise InvalidArgumentError("A loop needs something to run, and its targets are empty.")
    # Grouped by identity, because `==` on tensors builds an op.
    groups = itertools.groupby(requests, lambda request: tuple(map(id, request.targets)))
    return tuple((run[0], len(run)) for run in (list(group) for _, group in groups))


def for_explaining(graph: Graph, targets: Any, fetches: Any, feeds: Any) -> LoopRequests:
    """Returns the requests of a run or a cycle, fed `feeds` and all the placeholders needed."""
    fed = dict.fromkeys(find_all(graph, list(feeds) if isinstance(feeds, Mapping) else feeds))
    for x in fed:
        if not isinstance(x, Tensor):
            raise InvalidArgumentError(explain(x, "is an operation, and cannot be fed"))
    if isinstance(targets, Cycle) and fetches is None:
        cycle = for_loop(graph, targets, {})
    else:
        nodes, tensors, others = find_parts(graph, fetches, targets)
        if not (nodes or others):
            raise InvalidArgumentError("There is nothing to explain: give targets or fetches.")
        cycle = ((Request(graph, tensors, others), 1),)

    def with_feeds(request: Request) -> Request:
        return request._replace(feeds=cast(tuple[Tensor, ...], tuple(fed)))

    needed = [x for request, _ in cycle for x in Pruned(with_feeds(request)).nodes]
    fed |= dict.fromkeys(x for x in needed if x.op is sources.PLACEHOLDER)
    return tuple((with_feeds(request), repeat) for request, repeat in cycle)


def shape_results(fetches: Any, nodes: tuple[Node, ...], values: list[Any]) -> Any:
    """Nests the `values` of the tensors among `nodes` like `fetches`. Operations give `None`."""
    if isinstance(fetches, Node):
        return values[0] if isinstance(fetches, Tensor) else None
    remaining = iter(values)
    return _nest.refill(
        fetches, (next(remaining) if isinstance(x, Tensor) else None for x in nodes)
    )
