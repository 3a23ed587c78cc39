"""What the calling thread is building: which graph, in which layer, on behalf of which node."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

from numflow.errors import FailedPreconditionError, InvalidArgumentError
from numflow.graph.node import Node, explain
from numflow.graph.origin import caller

if TYPE_CHECKING:
    from numflow.graph.graph import Graph

T = TypeVar("T")

GRAPHS: ContextVar[tuple[Graph, ...]] = ContextVar("graphs", default=())
SCOPE: ContextVar[str] = ContextVar("scope", default="")  # A layer's path and a slash.
SOURCE: ContextVar[Node | None] = ContextVar("source", default=None)


class Trace:
    """What layers report while `nf.function` traces a function.

    Attributes:
        new_layers: Those that were created during the trace.
        lasting: The variables made by older layers, which later traces will find again.
        undo: Functions that make the layers built during the trace unbuilt again.
    """

    def __init__(self) -> None:
        self.new_layers: list[object] = []
        self.lasting: set[Node] = set()
        self.undo: list[Callable[[], None]] = []


TRACE: ContextVar[Trace | None] = ContextVar("trace", default=None)


class MixedGraphs(InvalidArgumentError):
    """Tensors or layers of two graphs were used together. `graphs` are those two."""

    def __init__(self, message: str, *graphs: Graph) -> None:
        super().__init__(message)
        self.graphs = graphs

    def __reduce__(self) -> Any:
        return InvalidArgumentError, self.args  # A graph does not pickle.


@contextlib.contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def graph_of(values: Iterable[Any] = ()) -> Graph:
    """The graph of the nodes among `values`, or else the one that this thread has entered."""
    nodes = [value for value in values if isinstance(value, Node)]
    for node in nodes[1:]:
        if node.graph is not nodes[0].graph:
            complaint = f"belongs to another graph than {nodes[0].name!r}"
            message = f"{explain(node, complaint)}\n  used at {caller()}"
            raise MixedGraphs(message, nodes[0].graph, node.graph)
    if nodes:
        return nodes[0].graph
    if not GRAPHS.get():
        raise FailedPreconditionError(
            f"There is no graph to add to: build inside `with nf.Graph():`.\n  at {caller()}"
        )
    return GRAPHS.get()[-1]
