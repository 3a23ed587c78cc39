"""The base of optimizers that give another the weighted mean of several gradients."""

from __future__ import annotations

from typing import NamedTuple

import numflow as nf
from numflow._arguments import real
from numflow.errors import InvalidArgumentError
from numflow.graph import context
from numflow.graph.dtypes import FLOAT64
from numflow.graph.graph import Graph
from numflow.graph.node import ancestors, explain
from numflow.graph.tensor import Tensor, type_of
from numflow.ops import sources
from numflow.ops.math import means
from numflow.ops.stateful.state import Variable
from numflow.optimizers import sparse
from numflow.optimizers.optimizer import Gradient, Optimizer, Pairs, losses_of, tensors_of
from numflow.optimizers.rules import Rule


class Term(NamedTuple):
    """The gradients of one term of a loss, and the float64 weight that they are averaged by."""

    weight: Tensor
    pairs: Pairs

    @property
    def tensors(self) -> list[Tensor]:
        return [x for gradient, _ in self.pairs for x in tensors_of(gradient)]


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

    def _terms(self, pairs: Pairs, batches: int) -> list[Term]:
        """Terms that add up to `pairs`, for an update from that many `batches`.

        There are several only if the loss adds means whose weights differ.
        """
        if isinstance(self._weight, Tensor):
            return [Term(self._weight.astype(FLOAT64), pairs)]
        if self._weight is not None:
            return [Term(sources.scalar(self._weight, FLOAT64, pairs[0][1].graph), pairs)]
        losses = losses_of(x for gradient, _ in pairs for x in tensors_of(gradient))
        weights = means.weights_of(losses) if losses else []
        if len(weights) < 2 or batches == 1:
            return [_weighted(pairs, weights[0] if len(weights) == 1 else None, losses)]
        known = self._origins | self._optimizer._origins
        [loss, *others] = {known.get(tensors_of(gradient)[-1]) for gradient, _ in pairs}
        if loss is None or others:
            complaint = (
                "adds means that have different weights, such as one over tokens and one over "
                "rows, and gradients that were made or altered by hand cannot be averaged term by "
                "term. Use minimize, or give Accumulate or SyncReplicas one weight for all terms, "
                "such as weight=nf.sum(mask)"
            )
            raise InvalidArgumentError(explain(losses[-1], complaint))
        return [_weighted(_gradients_of(x, pairs), weight, [x]) for x, weight in means.terms(loss)]


def _weighted(pairs: Pairs, weight: Tensor | None, losses: list[Tensor]) -> Term:
    """`pairs` with the `weight` of their loss. Without one, they count by the batch size, or 1."""
    if weight is not None:  # A ratio of two sums may have a negative divisor.
        return Term(abs(weight.astype(FLOAT64)), pairs)
    # The last size in the forward pass is right whatever is fed.
    nodes = ancestors(x for gradient, _ in pairs for x in tensors_of(gradient))
    forward = set(ancestors(losses))
    for node in reversed([node for node in nodes if node in forward] or nodes):
        if isinstance(node, Tensor) and node.source is None and node.shape[:1] == (None,):
            return Term(sources.size_of(node, 0).astype(FLOAT64), pairs)
    return Term(sources.scalar(1, FLOAT64, pairs[0][1].graph), pairs)


def _gradients_of(term: Tensor, like: Pairs) -> Pairs:
    """The gradients of a `term` of the loss, each as dense or sparse as that of the whole loss."""

    def shaped(g: Tensor | None, whole: Gradient, w: Variable) -> Gradient:
        if isinstance(whole, Tensor):
            return nf.zeros_like(w) if g is None else g
        if g is None:
            return whole._replace(values=nf.zeros_like(whole.values))
        return sparse.as_slices(g, w)

    found = nf.gradients(term, [w for _, w in like])
    return [(shaped(g, whole, w), w) for g, (whole, w) in zip(found, like, strict=True)]
