"""Finds and checks the tensors that built-in hooks are given.

Hooks pickle their tensors as names, so that the tensors can be found again in another graph.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from numflow import _nest
from numflow.errors import FailedPreconditionError, InvalidArgumentError
from numflow.graph.core import Graph, Node, Tensor, type_of
from numflow.graph.walk import explain
from numflow.hooks.support.status import GraphStatus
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


def loss(hook: object, graph: Graph, given: Any) -> Tensor:
    """The scalar tensor `given`, or by default the one loss that the optimizers minimise."""
    status = GraphStatus(graph)
    if given is None:
        losses = list(status.losses.values())
        if len(losses) != 1:
            raise FailedPreconditionError(
                f"{type(hook).__name__} needs loss=: the graph's optimizers have {len(losses)} "
                "losses, not one."
            )
        [given] = losses
    found = requests.find_tensor(graph, given)
    if any(size != 1 for size in found.shape):
        raise InvalidArgumentError(explain(found, f"is {type_of(found)}, but a loss is a scalar"))
    return status.applied_loss(found)
