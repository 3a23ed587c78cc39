"""Which optimizers a run applies, and which of a hook's fetches belong to other runs.

A graph may have several tasks, each with its own loss and placeholders. A hook that is due for one
task's run must not make that run compute another task's tensors.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from numflow import _nest
from numflow.compiler.passes.prune import Pruned
from numflow.compiler.request import Request
from numflow.declarations.training_ops import TrainingOp, TrainingOps, updates_in
from numflow.graph.core import Graph, Node, Tensor
from numflow.graph.walk import ancestors
from numflow.ops.sources import PLACEHOLDER
from numflow.runtime import requests
from numflow.runtime.session import Session, engine_of


def losses(graph: Graph) -> dict[str, Tensor]:
    """The optimizers' losses by tag: `loss`, or `loss/0`, `loss/1` and so on."""
    # Optimizers of one loss may average it over different windows. The first stands for them all.
    found: dict[Tensor | None, Tensor | None] = {}
    for training in TrainingOps.of(graph).all:
        loss = _loss_of(training)
        found.setdefault(loss if training.loss is None else training.loss, loss)
    applied = {training.update.loss for training in TrainingOps.of(graph).all}
    given = (o.loss for o in graph.optimizers if o.loss not in applied)
    unique = dict.fromkeys(loss for loss in (*found.values(), *given) if loss is not None)
    return {"loss" if len(unique) == 1 else f"loss/{i}": x for i, x in enumerate(unique)}


def _loss_of(training: TrainingOp) -> Tensor | None:
    return training.optimizer.loss if training.update.loss is None else training.update.loss


class TaskScope:
    """The task that a request trains, as against the graph's other tasks.

    Attributes:
        updates, optimizers: The updates that the run makes, and their optimizers.
        other_losses: The losses of updates that this run leaves out, and that advance the step in
            runs of their own. A discriminator's update that leaves the step alone is not one.
        other_inputs: The placeholders that some update or loss needs, and this run does not.
        has_other_tasks: Whether there are any such losses or placeholders.
    """

    def __init__(self, request: Request) -> None:
        self.graph = graph = request.graph
        run, updates = Pruned(request), TrainingOps.of(graph).all
        running = set(run.running)
        own = [x for x in updates if x.op in running]
        self.other_losses = {
            loss
            for x in (updates if own else ())
            if x.op not in running
            and (loss := _loss_of(x)) is not None
            and Pruned(Request(graph, (), (x.op,))).advance != 0
            and (x.loss is None or all(x.loss is not y.loss for y in own))
        }.difference(map(_loss_of, own))
        needed = set(ancestors([*(x.op for x in updates), *losses(graph).values()]))
        self.other_inputs = {x for x in needed.difference(run.nodes) if x.op is PLACEHOLDER}
        self.has_other_tasks = bool(self.other_losses or self.other_inputs)
        self.updates = updates_in(graph, running)
        self.optimizers = list(dict.fromkeys(update.optimizer for update in self.updates))
        self._is_unfed: dict[tuple[Node, frozenset[Tensor]], bool] = {}

    def lacks_inputs(self, fetches: Any, fed: frozenset[Tensor]) -> bool:
        """Whether `fetches` need a placeholder of another task that is not among `fed`."""
        nodes = (requests.find(self.graph, item) for item in _nest.leaves(fetches))
        return bool(self.other_inputs) and any(self._lacks_inputs(node, fed) for node in nodes)

    def _lacks_inputs(self, node: Node, fed: frozenset[Tensor]) -> bool:
        if (node, fed) not in self._is_unfed:
            needed = Pruned(Request(self.graph, (), (node,), tuple(fed))).nodes
            self._is_unfed[node, fed] = bool(self.other_inputs.intersection(needed) - fed)
        return self._is_unfed[node, fed]


class Task:
    """One kind of training run in a graph with several tasks, and what a hook may fetch from it.

    A session makes these, for `run_context.task` and `SessionStatus`.
    """

    def __init__(self, _scope: TaskScope, _fed: Iterable[Tensor]) -> None:
        self._scope, self._fed = _scope, frozenset(_fed)

    @property
    def other_losses(self) -> frozenset[Tensor]:
        """The losses that other tasks minimise, in steps of their own."""
        return frozenset(self._scope.other_losses)

    def can_fetch(self, fetches: Any) -> bool:
        """Whether `fetches` need no placeholder of another task, apart from those that are fed."""
        return not self._scope.lacks_inputs(fetches, self._fed)


def task_of(session: Session, request: Request, fed: Iterable[Tensor]) -> Task:
    """The task that `request` trains, in the graph as it is now. The session caches its scope."""
    engine = engine_of(session)
    with engine.lock:
        engine.catch_up()
        return Task(engine.plans.prepare(request).derive(TaskScope), fed)
