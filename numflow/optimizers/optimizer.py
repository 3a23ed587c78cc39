"""What all optimizers share: finding gradients, checking them, and naming state."""

from __future__ import annotations

import abc
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from numflow._arguments import optional_name
from numflow.declarations.freezing import Freezing
from numflow.declarations.training_ops import TrainingOp, TrainingOps, Update
from numflow.errors import FailedPreconditionError, InvalidArgumentError
from numflow.graph import context
from numflow.graph.build import error_context
from numflow.graph.core import Graph, Operation, Tensor, Variable, contents, type_of
from numflow.graph.variables import has_sparse_gradient
from numflow.graph.walk import ancestors, explain, graph_of, predecessors, written_by_user
from numflow.ops import api as ops
from numflow.ops.stateful import running_averages
from numflow.optimizers.contribution import Gradient, Pairs, StepSpec, tensors_in, tensors_of
from numflow.optimizers.sparse import gradients as sparse_gradients
from numflow.optimizers.variants import Variant, Variants
from numflow.runtime.accumulators.sparse import IndexedSlices
from numflow.transforms.reverse import gradients


class Optimizer(abc.ABC):
    """Turns gradients into an operation that updates variables.

    `gradients`, `rate` and `loss` are tensors of the update that its latest operation makes. Fetch
    them in a run of that operation.
    """

    def __init__(self, name: str | None) -> None:
        self._update: Update | None = None
        self._given_loss: Tensor | None = None  # A loss that `_update` does not account for.
        self._name = optional_name(name) or type(self).__name__.lower()
        self._graph_and_path: tuple[Graph, str] | None = None
        self._lr_scale: Variable | None = None
        # The loss of each gradient that `compute_gradients` returned, if it is applied unaltered.
        self._gradient_losses: dict[Tensor, Tensor] = {}

    @property
    def gradients(self) -> list[tuple[Any, Variable]]:
        """The (gradient, variable) pairs that are applied, before clipping.

        With `Accumulate`, `SyncReplicas` or workers they are the update's weighted means. A sparse
        gradient is an `IndexedSlices`, in which the values of a repeated index add up.
        """
        return list(self._latest_update("gradients").gradients)

    @property
    def rate(self) -> Tensor:
        """The float64 learning rate that is applied: the schedule's value times `lr_scale`."""
        return self._latest_update("rate").rate

    @property
    def loss(self) -> Tensor | None:
        """The loss, averaged as `gradients` are. Set it if the gradients were made by hand."""
        if self._given_loss is not None or self._update is None:
            return self._given_loss
        TrainingOps.of(self._update.rate.graph).keep_window_losses()
        return self._update.loss

    @loss.setter
    def loss(self, loss: Tensor | None) -> None:
        self._given_loss = loss

    @property
    def updates(self) -> list[Update]:
        """The update of each op that its `minimize` and `apply_gradients` have built."""
        records = TrainingOps.of(self._graph_and_path[0]).all if self._graph_and_path else []
        return [record.update for record in records if record.optimizer is self]

    @property
    def lr_scale(self) -> Variable:
        """A float64 variable, at first 1, that multiplies the learning rate. Hooks may set it."""
        if self._graph_and_path is None:
            self._path_in(graph_of())
        if self._lr_scale is None:
            self._lr_scale = self._new_variable("lr_scale", np.float64(1))
        return self._lr_scale

    def updated(self, variable: Variable) -> Tensor:
        """The value that any `variable` has after the update, for use in hooks' step targets."""
        if not isinstance(variable, Variable):
            raise InvalidArgumentError(f"updated takes a variable, not {variable!r}.")
        stand_ins = TrainingOps.of(variable.graph).updated
        if variable not in stand_ins:
            with variable.graph:
                name = f"updated({variable.name}), which only a step target can use"
                stand_ins[variable] = ops.placeholder(variable.dtype, variable.shape, name)
        return stand_ins[variable]

    def minimize(
        self,
        loss: Tensor,
        variables: Iterable[Variable] | None = None,
        *,
        advance_step: bool = True,
        name: str | None = None,
    ) -> Operation:
        """An operation that takes one step down the gradient of the scalar `loss`."""
        pairs = self.compute_gradients(loss, variables)
        return self.apply_gradients(pairs, advance_step=advance_step, name=name)

    def compute_gradients(self, loss: Tensor, variables: Iterable[Variable] | None = None) -> Pairs:
        """The (gradient, variable) pairs for those `variables` that `loss` depends on.

        By default `variables` are all of the graph's trainable variables. The gradient of a sparse
        embedding is an `IndexedSlices` of tensors.
        """
        if not isinstance(loss, Tensor):
            raise InvalidArgumentError(f"The loss must be a tensor, not {loss!r}.")
        if any(size != 1 for size in loss.shape):
            complaint = f"is {type_of(loss)}, but a loss must be a scalar; take its nf.mean"
            raise InvalidArgumentError(explain(loss, complaint))
        if variables is None:
            variables = [variable for variable in loss.graph.variables if variable.trainable]
        if not isinstance(variables, Iterable):
            raise InvalidArgumentError(
                f"Expected variables, such as layer.trainable_variables, not {variables!r}."
            )
        unique = list(dict.fromkeys([variables] if isinstance(variables, Variable) else variables))
        pairs = self._gradients_of(loss, unique)
        if not pairs:
            raise InvalidArgumentError(explain(loss, "depends on none of the variables to train"))
        for gradient, w in pairs:
            if _is_sparse(w) and sparse_gradients.comes_from_a_scan(gradient):
                message = f"{w.name!r} is looked up inside a scan, so its gradient is dense"
                warnings.warn(
                    f"{message}, which is slow. Look it up before the scan.", stacklevel=2
                )
        self.loss = loss
        return pairs

    def apply_gradients(
        self,
        pairs: Iterable[tuple[Any, Variable]],
        *,
        advance_step: bool = True,
        name: str | None = None,
    ) -> Operation:
        """An operation that updates each variable, and by default advances the global step.

        An `IndexedSlices` updates only its rows, of the variable and of the optimizer's state.
        """
        in_context, pairs = error_context(type(self).__name__, name), list(pairs)
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
            raise InvalidArgumentError(in_context("takes (gradient, variable) pairs"))
        pairs = [(gradient, variable) for gradient, variable in pairs if gradient is not None]
        if not pairs:
            raise InvalidArgumentError(in_context("was given no gradients"))
        for _, variable in pairs:
            if not isinstance(variable, Variable) or variable.dtype.kind != "f":
                raise InvalidArgumentError(in_context(f"updates float variables, not {variable!r}"))
        graph = graph_of(x for g, w in pairs for x in (*tensors_of(g), w))
        with graph, context.setting(context.SCOPE, f"{self._path_in(graph)}/"):
            checked = self._checked(pairs)
            loss, rate = self._loss_behind(checked), self._scheduled_rate(graph)
        statistics = running_averages.unfrozen_in(graph)
        first = self._variant(spec := StepSpec(checked, loss, rate, advance_step, statistics))
        operation = ops.group(first.effects, name=name)
        self._record(operation, spec, first)
        return operation

    def _gradients_of(self, loss: Tensor, variables: list[Variable]) -> Pairs:
        """Builds the gradients for those `variables` that `loss` depends on."""
        found = zip(gradients(loss, variables), variables, strict=True)
        pairs: Pairs = [
            (sparse_gradients.as_slices(g, w) if _is_sparse(w) else g, w)
            for g, w in found
            if g is not None
        ]
        self._gradient_losses |= {tensors_of(gradient)[-1]: loss for gradient, _ in pairs}
        return pairs

    def _checked(self, pairs: Sequence[tuple[Any, Variable]]) -> Pairs:
        """`pairs`, with each gradient in the dtype and shape of its variable."""
        checked = [(_fitted(gradient, variable), variable) for gradient, variable in pairs]
        for (given, _), (gradient, _) in zip(pairs, checked, strict=True):
            if isinstance(x := tensors_of(given)[-1], Tensor) and x in self._gradient_losses:
                self._gradient_losses[tensors_of(gradient)[-1]] = self._gradient_losses[x]
        return checked

    def _variant(self, spec: StepSpec) -> Variant:
        """Builds all that one run of a training op does."""
        graph = spec.rate.graph
        with graph, context.setting(context.SCOPE, f"{self._path_in(graph)}/"):
            if spec.unfrozen:
                assert spec.loss is not None
                wanted = {*(w for _, w in spec.pairs), *spec.unfrozen}
                found = self._gradients_of(spec.loss, sorted(wanted, key=lambda w: w.index))
                spec = spec._replace(pairs=self._checked(found))
            variant, pairs = self._apply(spec), spec.without_frozen(spec.pairs)
            effects = [*variant.effects, *running_averages.updates_for(spec.pairs, spec.statistics)]
            if not pairs:  # A write that depends on the batch makes the run use that batch up.
                batch = tensors_in(spec.pairs) if spec.loss is None else spec.loss
                effects.append(self.lr_scale.assign_add(ops.after(batch, np.float64(0))))
        return variant._replace(effects=effects, pairs=pairs)

    def _record(self, op: Operation, spec: StepSpec, first: Variant) -> None:
        """Tells the graph's records about the new training op `op`."""
        records = TrainingOps.of(op.graph).all
        key = f"{self._path_in(op.graph)}:{sum(x.optimizer is self for x in records)}"
        record_training_op(TrainingOp(op, self, first.pairs, spec.loss, first.update, first.window))
        self._show(first.update)

        def install(variant: Variant) -> None:
            [(i, old)] = [(i, x) for i, x in enumerate(records) if x.op is op]
            update = variant.update
            records[i] = old._replace(gradients=variant.pairs, update=update, window=variant.window)
            if self._update is old.update:
                self._show(update)

        origins = {self._gradient_losses.get(tensors_of(g)[-1]) for g, _ in spec.pairs}
        is_plain = len(origins) == 1 and spec.loss in origins
        variants = Variants(op, key, spec, first, is_plain, self._variant, install)
        variants.fixed_by = self._fixed_by()
        Freezing.of(op.graph).add_op(variants)

    def _fixed_by(self) -> str | None:
        """Why this optimizer's ops cannot follow a later change of `trainable`, if they cannot."""
        return None

    @abc.abstractmethod
    def _apply(self, spec: StepSpec) -> Variant:
        """Builds the effects of one run."""

    @abc.abstractmethod
    def _scheduled_rate(self, graph: Graph) -> Tensor:
        """Builds the float64 learning rate of the current step."""

    def _show(self, update: Update) -> None:
        """Makes `update` the one that `gradients`, `rate` and `loss` describe."""
        self._update = update
        if update.loss is not None:
            self._given_loss = None

    def _latest_update(self, wanted: str) -> Update:
        if self._update is None:
            raise FailedPreconditionError(
                f"{type(self).__name__} has no {wanted} before its minimize or apply_gradients is "
                "called."
            )
        return self._update

    def _loss_behind(self, pairs: Pairs) -> Tensor | None:
        """The one loss that `pairs` were derived from, or else the loss last given."""
        [loss, *others] = {self._gradient_losses.get(tensors_of(g)[-1]) for g, _ in pairs}
        if loss is not None and not others:
            return loss
        losses = losses_of(tensors_in(pairs))
        return losses[0] if len(losses) == 1 else self._given_loss

    def _path_in(self, graph: Graph) -> str:
        """Returns the optimizer's path in `graph`. An optimizer serves only one graph."""
        if self._graph_and_path is None:
            self._graph_and_path = graph, contents(graph).claim_path(self._name)
            contents(graph).add_optimizer(self)
        if self._graph_and_path[0] is not graph:
            raise InvalidArgumentError(
                error_context("The optimizer", self._name)("belongs to another graph")
            )
        return self._graph_and_path[1]

    def _new_variable(self, role: str, initial: Any) -> Variable:
        """Makes a variable of the optimizer's state, named `<path>/<role>`."""
        assert self._graph_and_path is not None
        graph, path = self._graph_and_path
        with graph, context.setting(context.SCOPE, f"{path}/"):
            variable = Variable(initial, role, trainable=False)
        contents(graph).mark_bookkeeping(variable)
        return variable


def record_training_op(training: TrainingOp) -> None:
    """Adds `training` to its graph's records, which stay in the order of `Graph.optimizers`."""
    graph = training.op.graph
    # A wrapper may have replaced the optimizer in the graph's list.
    contents(graph).add_optimizer(training.optimizer)
    records, optimizers = TrainingOps.of(graph).all, graph.optimizers
    records.append(training)
    records.sort(key=lambda record: optimizers.index(record.optimizer))
    contents(graph).mark_changed()  # Open sessions ask their hooks for step targets.


def losses_of(derived: Iterable[Tensor]) -> list[Tensor]:
    """The scalars that the gradients `derived` were derived from."""
    # The nodes of a gradient name those of the forward pass as their sources.
    forward = {written_by_user(x) for x in ancestors(derived) if x.source is not None}
    inputs = (x for node in forward for x in predecessors(node))
    last = forward.difference(ancestors(inputs, lambda x: (*predecessors(x), written_by_user(x))))
    scalars = (x for x in last if isinstance(x, Tensor) and set(x.shape) <= {1})
    return sorted(scalars, key=lambda x: x.index)


def _is_sparse(w: Tensor) -> bool:
    return isinstance(w, Variable) and has_sparse_gradient(w)


def _fitted(value: Any, variable: Variable) -> Gradient:
    """`value` as a gradient in the dtype and shape of `variable`."""
    if isinstance(value, IndexedSlices):
        return sparse_gradients.checked(value, variable)
    gradient = ops.cast(value, variable.dtype)
    sizes = zip(gradient.shape, variable.shape, strict=False)
    if gradient.ndim != variable.ndim or any(have not in (None, want) for have, want in sizes):
        complaint = f"is {type_of(gradient)}, which is no gradient for {variable!r}"
        raise InvalidArgumentError(explain(gradient, complaint))
    return ops.broadcast_to(gradient, variable.shape)
