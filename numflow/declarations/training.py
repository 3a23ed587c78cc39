"""The records of the nodes that training depends on, and of layers' calls in training mode."""

from __future__ import annotations

from typing import Any, NamedTuple

from numflow.graph.core import Graph, Node
from numflow.graph.declarations import Declarations


class Trained(Declarations):
    """The part of a graph that training depends on. `state.note_training` extends it.

    Attributes:
        nodes: All that a write depends on, other than a write to a metric's totals.
        draws: The draws among `nodes`, in the order found.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.nodes: set[Node] = set()
        self.draws: list[Node] = []


class TrainingCall(NamedTuple):
    """A call of a layer in training mode: its nodes' indices, the layer's path, and `training`."""

    indices: range
    path: str
    training: Any


class TrainingCalls(Declarations):
    """The calls of layers in training mode, which a saved model must not contain by accident."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.calls: list[TrainingCall] = []

    def add(self, indices: range, path: str, training: Any) -> None:
        self.calls.append(TrainingCall(indices, path, training))
