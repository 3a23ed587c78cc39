"""The record that a graph keeps of each op that an optimizer built.

Optimizers write these records. The runtime and hooks read them to learn which runs train, and on
which loss and gradients.
"""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import Any, NamedTuple

from numflow.graph.core import Graph, Node, Operation, Tensor
from numflow.graph.declarations import Declarations


class AccumulationWindow(NamedTuple):
    """The micro-batches that `Accumulate` has gathered since its last update.

    Attributes:
        held: The int64 variable that counts the micro-batches.
        every: How many micro-batches fill the window.
        is_due: True in a run that fills the window, or ends its data, and so applies an update.
        close: The op to run if the data ends without notice. It applies or discards the window.
    """

    held: Tensor
    every: int
    is_due: Tensor
    close: Operation


class TrainingOp(NamedTuple):
    """One result of an optimizer's `minimize` or `apply_gradients`.

    Attributes:
        gradients: (gradient, variable) pairs. A gradient is a tensor or an `IndexedSlices`.
        loss: The scalar that the gradients were derived from, if there is exactly one.
        window: Where the gradients wait, if the op does not apply them in every run.
    """

    op: Operation
    optimizer: Any
    gradients: list[tuple[Any, Any]]
    loss: Tensor | None
    window: AccumulationWindow | None = None


class TrainingOps(Declarations):
    """What the optimizers of a graph have built. `all` is in the order of `Graph.optimizers`."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.all: list[TrainingOp] = []


def closing_ops(
    training_ops: Iterable[TrainingOp], nodes: Container[Node]
) -> dict[Any, tuple[Operation, ...]]:
    """The ops that close the windows which `nodes` fill, grouped by optimizer."""
    found: dict[Any, dict[Operation, None]] = {}
    for training in training_ops:
        if training.window is not None and training.window.held in nodes:
            found.setdefault(training.optimizer, {})[training.window.close] = None
    return {optimizer: tuple(ops) for optimizer, ops in found.items()}
