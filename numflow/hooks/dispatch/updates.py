"""Which optimizers a run applies, and which of a hook's fetches belong to other runs.

A graph may have several tasks, each with its own loss and placeholders. A hook that is due for one
task's run must not make that run compute another task's tensors.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from numflow import _nest
from numflow.compiler.passes.lower import Pruned, Request
from numflow.graph.graph import Graph
from numflow.graph.node import Node, Operation, ancestors
from numflow.graph.tensor import Tensor
from numflow.ops.sources import PLACEHOLDER
from numflow.runtime import requests


def applied(graph: Graph) -> list[tuple[Any, Operation, Tensor | None]]:
    """Each update op of the graph, between its optimizer and the loss that it minimises."""
    return [
        (optimizer, op, optimizer._losses.get(op, optimizer.loss))
        for optimizer in graph.optimizers
        for op, _ in optimizer._applied
    ]


def losses(graph: Graph) -> dict[str, Tensor]:
    """The optimizers' losses by tag: `loss`, or `loss/0`, `loss/1` and so on."""
    found = [loss for _, _, loss in applied(graph)] + [o.loss for o in graph.optimizers]
    unique = dict.fromkeys(loss for loss in found if loss is not None)
    return {"loss" if len(unique) == 1 else f"loss/{i}": x for i, x in enumerate(unique)}


@dataclass
class Updates:
    """The optimizers' part in one kind of run.

    Attributes:
        optimizers: Those that the run applies.
        other_losses: The losses of updates that this run leaves out, and that advance the step in
            runs of their own. A discriminator's update that leaves the step alone is not one.
        other_inputs: The placeholders that some update or loss needs, and this run does not.
    """

    graph: Graph
    optimizers: list[Any]
    other_losses: set[Tensor]
    other_inputs: set[Node]
    _is_unfed: dict[tuple[Node, frozenset[Tensor]], bool] = field(default_factory=dict)

    @classmethod
    def of(cls, request: Request) -> Updates:
        graph, run = request.graph, Pruned(request)
        running, everything = set(run.running), applied(graph)
        own = [(optimizer, loss) for optimizer, op, loss in everything if op in running]
        others = {
            loss
            for _, op, loss in (everything if own else ())
            if op not in running
            and loss is not None
            and Pruned(Request(graph, (), (op,))).advance != 0
        }
        needed = set(ancestors([op for _, op, _ in everything] + [*losses(graph).values()]))
        optimizers = [optimizer for optimizer, _ in own]
        optimizers += (o for o in graph.optimizers if running.intersection(o._end_of_data(needed)))
        return cls(
            graph,
            list(dict.fromkeys(optimizers)),
            others - {loss for _, loss in own},
            {node for node in needed.difference(run.nodes) if node.op is PLACEHOLDER},
        )

    def lacks_inputs(self, fetches: Any, fed: frozenset[Tensor]) -> bool:
        """Whether `fetches` need a placeholder of another task that is not among `fed`."""
        nodes = (requests.find(self.graph, item) for item in _nest.leaves(fetches))
        return bool(self.other_inputs) and any(self._lacks_inputs(node, fed) for node in nodes)

    def _lacks_inputs(self, node: Node, fed: frozenset[Tensor]) -> bool:
        if (node, fed) not in self._is_unfed:
            needed = Pruned(Request(self.graph, (), (node,), tuple(fed))).nodes
            self._is_unfed[node, fed] = bool(self.other_inputs.intersection(needed) - fed)
        return self._is_unfed[node, fed]
