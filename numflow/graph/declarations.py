"""The mechanism by which a feature keeps its own typed record about each graph."""

from __future__ import annotations

from typing import Self

from numflow.graph.core import Graph, contents


class Declarations:
    """The base class of one feature's record about a graph, such as the datasets that it reads.

    A subclass defines its fields and the methods that change them, and `Subclass.of(graph)` gives
    the graph's only instance. The graph keeps the instance alive, and knows nothing about it.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    @classmethod
    def of(cls, graph: Graph) -> Self:
        """The record of `graph`, which is created on first use."""
        records = graph._declarations
        found: Self = records[cls] if cls in records else records.setdefault(cls, cls(graph))
        return found

    def mark_changed(self) -> None:
        """Tells open sessions to catch up. A subclass calls it after a change that affects them."""
        contents(self.graph).mark_changed()
