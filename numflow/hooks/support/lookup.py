"""Finds and checks the tensors that built-in hooks are given.

Hooks pickle their tensors as names, so that the tensors can be found again in another graph.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from numflow import _nest
from numflow.declarations.training_ops import TrainingOps
from numflow.errors import FailedPreconditionError, InvalidArgumentError
from numflow.graph.core import Graph, Node, Tensor, type_of
from numflow.graph.walk import explain
from numflow.hooks.support import task_scope
from numflow.runtime import requests


def as_names(nest: Any) -> Any:
    """`nest` with each node replaced by its name."""
    return _nest.map_leaves(lambda x: x.name if isinstance(x, Node) else x, nest)


def keys_as_names(feeds: Mapping[Any, Any] | None) -> dict[str, Any] | None:
    """`feeds` with each node among its keys replaced by its name."""
    return None if feeds is None else {as_names(x): value for x, value in feeds.items()}


def tagged(hook: object, tensors: Any) -> dict[str, Any]:
    """A copy of the dict from tags to tensors that `hook` was given. Refuses anything else."""
    if not isinstance(tensors, Mapping):
        raise InvalidArgumentError(
            f"{type(hook).__name__} takes a dict such as {{'loss': loss}}, not {tensors!r}."
        )
    return dict(tensors)


def tensor(graph: Graph, item: Any) -> Tensor:
    """The tensor that `item` is or names. Refuses an operation."""
    node = requests.find(graph, item)
    if not isinstance(node, Tensor):
        raise InvalidArgumentError(explain(node, "is an operation, and has no value"))
    return node


def loss(hook: object, graph: Graph, given: Any) -> Tensor:
    """The scalar tensor `given`, or by default the one loss that the optimizers minimise."""
    if given is None:
        losses = list(task_scope.losses(graph).values())
        if len(losses) != 1:
            raise FailedPreconditionError(
                f"{type(hook).__name__} needs loss=: the graph's optimizers have {len(losses)} "
                "losses, not one."
            )
        [given] = losses
    found = tensor(graph, given)
    if any(size != 1 for size in found.shape):
        raise InvalidArgumentError(explain(found, f"is {type_of(found)}, but a loss is a scalar"))
    updates = TrainingOps.of(graph).all
    if updates and all(x.loss is found for x in updates):
        return task_scope.losses(graph).get("loss", found)  # Its mean over `Accumulate`'s window.
    return found
