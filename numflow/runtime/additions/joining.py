"""Whether a node can join a run without changing it, and the sums of windows' losses that do."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from numflow.compiler.passes.prune import Pruned
from numflow.declarations.training_ops import TrainingOps
from numflow.graph.core import Node
from numflow.graph.op import Effect, Kind
from numflow.graph.walk import ancestors
from numflow.ops import sources


def window_loss_sums(
    running: Sequence[Node], can_compute: Callable[[Node], bool]
) -> Iterator[Node]:
    """The writes that add the loss of a run of the nodes `running` to its window's mean."""
    nodes = set(running)
    for training in TrainingOps.of(running[0].graph).all if running else ():
        sums = training.window.loss_sums if training.window and training.op in nodes else ()
        if all(can_compute(write.inputs[1]) for write in sums):
            yield from sums


def can_add(run: Pruned, *nodes: Node) -> bool:
    """Whether `run` can compute `nodes` too without another feed, draw, write or host op."""
    new = set(ancestors(nodes, run.needs)).difference(run.nodes, run.fed)
    return not any(
        x.op is sources.PLACEHOLDER
        or x.op.kind is Kind.HOST
        or x.op.effect in (Effect.DRAW, Effect.WRITE)
        for x in new
    )
