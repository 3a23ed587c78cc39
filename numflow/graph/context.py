"""What the calling thread is building: which graph, in which layer, on behalf of which node."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:  # To be deleted, with `__getattr__`.
    from numflow.graph.walk import MixedGraphs as MixedGraphs
    from numflow.graph.walk import graph_of as graph_of
else:

    def __getattr__(name):
        from numflow.graph import walk

        if name not in ("graph_of", "MixedGraphs"):
            raise AttributeError(name)
        return getattr(walk, name)


T = TypeVar("T")

GRAPHS: ContextVar[tuple[Any, ...]] = ContextVar("graphs", default=())  # Innermost last.
SCOPE: ContextVar[str] = ContextVar("scope", default="")  # A layer's path and a slash.
SOURCE: ContextVar[Any] = ContextVar("source", default=None)  # The `source` of new nodes.


class TraceRecord:
    """What layers report while `nf.function` traces a function.

    Attributes:
        new_layers: The layers that were created during the trace.
        lasting: The variables made by older layers, which later traces will find again.
        undo: Functions that make the layers built during the trace unbuilt again.
    """

    def __init__(self) -> None:
        self.new_layers: list[object] = []
        self.lasting: set[object] = set()
        self.undo: list[Callable[[], None]] = []


TRACE: ContextVar[TraceRecord | None] = ContextVar("trace", default=None)


@contextlib.contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Gives the context variable `variable` the value `value` within a `with` block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
