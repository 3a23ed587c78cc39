"""The base of the optimizers that give another the weighted mean of several gradients."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from numflow._arguments import real
from numflow.compiler.passes.prune import Pruned
from numflow.compiler.request import Request
from numflow.declarations.training_ops import TrainingOps, Update
from numflow.errors import InvalidArgumentError
from numflow.graph.core import Graph, Tensor, Variable, contents, type_of
from numflow.graph.dtypes import FLOAT64
from numflow.graph.walk import ancestors, explain, graph_of
from numflow.ops import api as ops
from numflow.ops import sources
from numflow.ops.math import means
from numflow.optimizers.contribution import (
    Contribution,
    Gradient,
    Pairs,
    StepSpec,
    WeightedGradients,
    tensors_in,
    tensors_of,
)
from numflow.optimizers.optimizer import Optimizer, losses_of
from numflow.optimizers.sparse import gradients as sparse_gradients
from numflow.optimizers.update_rule import Rule
from numflow.runtime.additions.joining import can_add
from numflow.transforms.reverse import gradients


class Wrapper(Optimizer):
    """An optimizer that averages gradients for `optimizer`, and replaces it in the graph's list."""

    def __init__(
        self, optimizer: Rule | Wrapper, weight: Tensor | float | None, name: str | None
    ) -> None:
        super().__init__(name)
        if isinstance(weight, Tensor) and weight.shape:
            complaint = f"is {type_of(weight)}, but a weight must be a scalar; take its nf.sum"
            raise InvalidArgumentError(explain(weight, complaint))
        self._wrapped = optimizer
        self._update_rule: Rule = (
            optimizer._update_rule if isinstance(optimizer, Wrapper) else optimizer
        )
        # The dict is shared, because either optimizer may compute the gradients.
        self._gradient_losses = optimizer._gradient_losses
        is_number = weight is not None and not isinstance(weight, Tensor)
        self._given_weight = real("weight", weight) if is_number else weight

    @property
    def optimizer(self) -> Any:
        """The optimizer that this one wraps."""
        return self._wrapped

    @property
    def lr_scale(self) -> Variable:
        """The `lr_scale` of the wrapped optimizer."""
        if self._graph_and_path is None:
            home = self._update_rule._graph_and_path
            self._path_in(home[0] if home else graph_of())
        return self._update_rule.lr_scale

    def _path_in(self, graph: Graph) -> str:
        self._wrapped._path_in(graph)
        path = super()._path_in(graph)
        if all(record.optimizer is not self._wrapped for record in TrainingOps.of(graph).all):
            contents(graph).remove_optimizer(self._wrapped)
        return path

    def _scheduled_rate(self, graph: Graph) -> Tensor:
        return self._update_rule._scheduled_rate(graph)

    def _show(self, update: Update) -> None:
        super()._show(update)
        if self._wrapped not in update.rate.graph.optimizers:  # Else it has operations of its own.
            self._wrapped._show(update)

    def _fixed_by(self) -> str | None:
        return self._wrapped._fixed_by()

    def _loss_behind(self, pairs: Pairs) -> Tensor | None:
        loss = super()._loss_behind(pairs)
        return self._wrapped._loss_behind(pairs) if loss is None else loss

    def _weighted_terms(self, spec: StepSpec, batches: int) -> list[WeightedGradients]:
        """As `weighted_terms`, unless the user has given a weight."""
        if (weight := self._given_weight) is None:
            return weighted_terms(spec, batches, self._gradient_losses)
        if not isinstance(weight, Tensor):
            weight = sources.scalar(weight, FLOAT64, spec.rate.graph)
        return [_with_loss(WeightedGradients(weight.astype(FLOAT64), spec.pairs), spec.loss)]


def weighted_terms(
    spec: StepSpec, batches: int, origins: Mapping[Tensor, Tensor]
) -> list[WeightedGradients]:
    """Splits one batch's gradients into weighted terms, for an update from that many `batches`.

    There are several terms only if the loss adds means whose weights differ. `origins` has the loss
    of each gradient that came straight from `compute_gradients`.
    """
    pairs = spec.pairs
    losses = losses_of(tensors_in(pairs))
    weights = means.weights_of(losses) if losses else []
    if len(weights) < 2 or batches == 1:
        whole = _weighted(pairs, weights[0] if len(weights) == 1 else None, losses)
        return [_with_loss(whole, spec.loss)]
    [loss, *others] = {origins.get(tensors_of(gradient)[-1]) for gradient, _ in pairs}
    if loss is None or others:
        complaint = (
            "adds means that have different weights, such as one over tokens and one over "
            "rows, and gradients that were made or altered by hand cannot be averaged term by "
            "term. Use minimize, or give Accumulate or SyncReplicas one weight for all terms, "
            "such as weight=nf.sum(mask)"
        )
        raise InvalidArgumentError(explain(losses[-1], complaint))
    return [
        _with_loss(_weighted(_gradients_of(x, pairs), weight, [x]), x)
        for x, weight in means.terms(loss)
    ]


def for_sending(terms: list[WeightedGradients]) -> list[WeightedGradients]:
    """`terms` for a worker to hand in: without their losses, if those need any further input."""
    graph, losses = terms[0].weight.graph, tuple(x.loss for x in terms if x.loss is not None)
    sent = *Contribution(terms).tensors, *(term.weight for term in terms)
    has_losses = can_add(Pruned(Request(graph, sent)), *losses)
    return terms if has_losses else [term._replace(loss=None) for term in terms]


def _with_loss(term: WeightedGradients, loss: Tensor | None) -> WeightedGradients:
    return term if loss is None else term._replace(loss=ops.reshape(loss, ()).astype(FLOAT64))


def _weighted(pairs: Pairs, weight: Tensor | None, losses: list[Tensor]) -> WeightedGradients:
    """`pairs` with the `weight` of their loss or, without one, with the batch size or 1."""
    if weight is not None:  # A ratio of two sums may have a negative divisor.
        return WeightedGradients(abs(weight.astype(FLOAT64)), pairs)
    # The last size in the forward pass is right whatever is fed.
    nodes = ancestors(tensors_in(pairs))
    forward = set(ancestors(losses))
    for node in reversed([node for node in nodes if node in forward] or nodes):
        if isinstance(node, Tensor) and node.source is None and node.shape[:1] == (None,):
            return WeightedGradients(sources.size_of(node, 0).astype(FLOAT64), pairs)
    return WeightedGradients(sources.scalar(1, FLOAT64, pairs[0][1].graph), pairs)


def _gradients_of(term: Tensor, like: Pairs) -> Pairs:
    """The gradients of a `term` of the loss, each as dense or sparse as that of the whole loss."""

    def shaped(g: Tensor | None, whole: Gradient, w: Variable) -> Gradient:
        if isinstance(whole, Tensor):
            return ops.zeros_like(w) if g is None else g
        if g is None:
            return whole._replace(values=ops.zeros_like(whole.values))
        return sparse_gradients.as_slices(g, w)

    found = gradients(term, [w for _, w in like])
    return [(shaped(g, whole, w), w) for g, (whole, w) in zip(found, like, strict=True)]
