"""Questions about existing nodes: what they depend on, their graph, and their names in errors."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

from numflow.errors import FailedPreconditionError, InvalidArgumentError
from numflow.graph import context
from numflow.graph.core import Graph, Node
from numflow.graph.origin import caller

_INDEX = operator.attrgetter("index")


def predecessors(node: Node) -> tuple[Node, ...]:
    """The inputs and the control inputs of `node`."""
    return node.inputs + node.controls


def ancestors(
    roots: Iterable[Node], edges: Callable[[Node], Iterable[Node]] = predecessors
) -> list[Node]:
    """`roots` and all that `edges` leads to, in the order of creation, which is topological."""
    seen = set(roots)
    found = list(seen)
    for later in found:  # The list grows as it is walked.
        for node in edges(later):
            if node not in seen:
                seen.add(node)
                found.append(node)
    return sorted(found, key=_INDEX)


def written_by_user(node: Node) -> Node:
    """The node of the user's program from which `node` was derived, or `node` itself."""
    while node.source is not None:
        node = node.source
    return node


def copied_from(node: Node) -> Node:
    """The node of which `node` is a copy, as in a loop's body, or else `node` itself."""
    while node.is_copy and node.source is not None:
        node = node.source
    return node


def label(node: Node) -> str:
    """The op and the name by which the user knows `node`."""
    node = written_by_user(node)
    return f"{node.op.name} {node.name!r}"


def explain(node: Node, complaint: str) -> str:
    """An error message that names the node and the user's line."""
    return f"{label(node)} {complaint}.\n  built at {node.origin}"


class MixedGraphs(InvalidArgumentError):
    """Tensors or layers of two graphs were used together. `graphs` are those two."""

    def __init__(self, message: str, *graphs: Graph) -> None:
        super().__init__(message)
        self.graphs = graphs

    def __reduce__(self) -> Any:
        return InvalidArgumentError, self.args  # A graph does not pickle.


def graph_of(values: Iterable[Any] = ()) -> Graph:
    """The graph of the nodes among `values`, or else the one that this thread has entered."""
    first: Node | None = None
    for node in values:
        if not isinstance(node, Node):
            continue
        if first is None:
            first = node
        elif node.graph is not first.graph:
            complaint = f"belongs to another graph than {first.name!r}"
            message = f"{explain(node, complaint)}\n  used at {caller()}"
            raise MixedGraphs(message, first.graph, node.graph)
    if first is not None:
        return first.graph
    if not context.GRAPHS.get():
        raise FailedPreconditionError(
            f"There is no graph to add to: build inside `with nf.Graph():`.\n  at {caller()}"
        )
    graph: Graph = context.GRAPHS.get()[-1]
    return graph
