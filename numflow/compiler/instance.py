"""A plan together with the graph's nodes for which it is run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from numflow._memory import Array
from numflow.compiler.plan import Plan, Value
from numflow.graph.core import Node
from numflow.graph.walk import explain


class PlanInstance(NamedTuple):
    """A plan, and the nodes of one graph that its numbers stand for.

    The nodes supply what a plan leaves out: the values of constants, and names and source lines.
    """

    plan: Plan
    nodes: Sequence[Node]

    def node(self, value: Value) -> Node:
        """The graph's node that `value` computes, or helps to compute."""
        return self.nodes[value.source]

    def array(self, place: Array | int) -> Array:
        """The array of a constant, given the `place` of a view of it."""
        return self.nodes[place].attrs["value"] if isinstance(place, int) else place

    def explain(self, value: Value, complaint: str) -> str:
        """An error message that names the node of `value` and the user's line."""
        return explain(self.node(value), complaint)
