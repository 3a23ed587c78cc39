"""The record that a graph keeps of each op that an optimizer built.

Optimizers write these records. The runtime and hooks read them to learn which runs train, and on
which loss and gradients.
"""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import Any, NamedTuple

from numflow.graph.core import Graph, Node, Operation, Tensor
from numflow.graph.declarations import Declarations

LOSS_SUMS = "numflow/losses/"  # The prefix of the state that sums a window's losses.


class Update(NamedTuple):
    """The tensors of an update as an optimizer applies it. Fetch them in the run that makes it.

    Attributes:
        gradients: (gradient, variable) pairs, before clipping. A sparse gradient is an
            `IndexedSlices`, in which the values of a repeated index add up.
        rate: The float64 learning rate, times `lr_scale`.
        loss: The loss, if it is known. Like the gradients, it is the weighted mean over all the
            micro-batches and workers of the update.
        is_applied: A boolean that is false in a run that only adds to `Accumulate`'s window, or
            `None` if every run applies the update.
        new_weights: (new value, variable) pairs, for the variables with dense gradients. There are
            none if the update is made outside the run, as with `SyncReplicas` and workers.
    """

    optimizer: Any
    gradients: list[tuple[Any, Any]]
    rate: Tensor
    loss: Tensor | None
    is_applied: Tensor | None = None
    new_weights: tuple[tuple[Tensor, Any], ...] = ()


class AccumulationWindow(NamedTuple):
    """The micro-batches that `Accumulate` has gathered since its last update.

    Attributes:
        held: The int64 variable that counts the micro-batches.
        every: How many micro-batches fill the window: a number, or an int64 scalar.
        is_due: True in a run that fills the window, or ends its data, and so applies an update.
        is_last: True in a run that ends its data.
        close: The op to run if the data ends without notice. It applies or discards the window.
        flush, flushed: The op that applies the window as it stands, and that update.
        loss_sums: The writes that add a run's loss to the window's. A session adds them to the run
            only once `TrainingOps.keep_window_losses` has been called.
    """

    held: Tensor
    every: int | Tensor
    is_due: Tensor
    is_last: Tensor
    close: Operation
    flush: Operation
    flushed: Update
    loss_sums: tuple[Node, ...]


class TrainingOp(NamedTuple):
    """One result of an optimizer's `minimize` or `apply_gradients`.

    Attributes:
        gradients: One batch's (gradient, variable) pairs. A gradient may be an `IndexedSlices`.
        loss: The scalar that those gradients were derived from, if it is known.
        update: What the optimizer makes of them.
        window: Where the gradients wait, if the op does not apply them in every run.
    """

    op: Operation
    optimizer: Any
    gradients: list[tuple[Any, Any]]
    loss: Tensor | None
    update: Update
    window: AccumulationWindow | None = None


class TrainingOps(Declarations):
    """What the optimizers of a graph have built.

    Attributes:
        all: The training ops, in the order of `Graph.optimizers`.
        updated: For each variable, the placeholder that `optimizer.updated` has given out.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.all: list[TrainingOp] = []
        self.updated: dict[Tensor, Tensor] = {}
        self._keeps_losses = False

    @property
    def sums_window_losses(self) -> bool:
        """Whether sessions must add `AccumulationWindow.loss_sums` to their runs."""
        return self._keeps_losses and any(training.window for training in self.all)

    def keep_window_losses(self) -> None:
        """Makes all later runs add their loss to their window's, because someone may fetch that."""
        if not self._keeps_losses:
            self._keeps_losses = True
            if self.sums_window_losses:
                self.mark_changed()


def updates_in(graph: Graph, running: Container[Node]) -> list[Update]:
    """The updates that a run of the nodes `running` makes, or adds a micro-batch to."""
    records = TrainingOps.of(graph).all
    flushed = {x.window.flush: x.window.flushed for x in records if x.window}
    own = [x.update for x in records if x.op in running]
    return own + [update for flush, update in flushed.items() if flush in running]


def closing_ops(
    training_ops: Iterable[TrainingOp], nodes: Container[Node]
) -> dict[Any, tuple[Operation, ...]]:
    """The ops that close the windows which `nodes` fill, grouped by optimizer."""
    found: dict[Any, dict[Operation, None]] = {}
    for training in training_ops:
        if training.window is not None and training.window.held in nodes:
            found.setdefault(training.optimizer, {})[training.window.close] = None
    return {optimizer: tuple(ops) for optimizer, ops in found.items()}
