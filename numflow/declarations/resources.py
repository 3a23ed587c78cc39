"""What a graph declares for the runtime: the resources that its host ops work on."""

from __future__ import annotations

from typing import Any

from numflow.graph.core import Graph
from numflow.graph.declarations import Declarations


class Resources(Declarations):
    """What a graph's host ops work on, such as accumulators and streams. Sessions open them."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.by_path: dict[str, Any] = {}

    def declare(self, path: str, resource: Any) -> None:
        """Declares the resource at `path`, in place of any earlier one."""
        self.by_path[path] = resource
        self.mark_changed()
