"""The base of optimizers that give another the weighted mean of several gradients."""

from __future__ import annotations

from numflow._arguments import real
from numflow.errors import InvalidArgumentError
from numflow.graph import context
from numflow.graph.dtypes import FLOAT64
from numflow.graph.graph import Graph
from numflow.graph.node import ancestors, explain
from numflow.graph.tensor import Tensor, type_of
from numflow.ops import means, sources
from numflow.ops.state import Variable
from numflow.optimizers.optimizer import Optimizer, losses_of
from numflow.optimizers.rules import Rule


class Wrapper(Optimizer):
    """It takes the place of `optimizer` in the graph's list."""

    def __init__(self, optimizer: Rule, weight: Tensor | float | None, name: str | None) -> None:
        super().__init__(name)
        if not isinstance(optimizer, Rule):
            raise InvalidArgumentError(
                f"{type(self).__name__} needs an update rule, such as Adam, not {optimizer!r}."
            )
        if isinstance(weight, Tensor) and weight.shape:
            complaint = f"is {type_of(weight)}, but a weight must be a scalar; take its nf.sum"
            raise InvalidArgumentError(explain(weight, complaint))
        self._optimizer = optimizer
        is_number = weight is not None and not isinstance(weight, Tensor)
        self._weight = real("weight", weight) if is_number else weight

    @property
    def lr_scale(self) -> Variable:
        """That of the wrapped optimizer."""
        if self._home is None:
            home = self._optimizer._home
            self._join(home[0] if home else context.graph_of())
        return self._optimizer.lr_scale

    def _join(self, graph: Graph) -> str:
        inner = self._optimizer
        inner._join(graph)
        path = super()._join(graph)
        if inner in graph._optimizers and not inner._applied:
            graph._optimizers.remove(inner)
        return path

    def _weight_for(self, gradients: list[Tensor], graph: Graph) -> Tensor:
        if isinstance(self._weight, Tensor):
            return self._weight.astype(FLOAT64)
        if self._weight is not None:
            return sources.scalar(self._weight, FLOAT64, graph)
        nodes, losses = ancestors(gradients), losses_of(gradients)
        if losses and (weight := means.weight_of(losses)) is not None:
            return weight.astype(FLOAT64)
        # Else the batch size: the last in the forward pass, which is right whatever is fed.
        forward = set(ancestors(losses))
        for node in reversed([node for node in nodes if node in forward] or nodes):
            if isinstance(node, Tensor) and node.source is None and node.shape[:1] == (None,):
                return sources.size_of(node, 0).astype(FLOAT64)
        return sources.scalar(1, FLOAT64, graph)
