"""`Rule`, the base of the optimizers that are an equation for each variable."""

from __future__ import annotations

import abc
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from numflow._arguments import real
from numflow._memory import Array
from numflow.declarations.training_ops import Update
from numflow.errors import InvalidArgumentError
from numflow.graph import context
from numflow.graph.core import Graph, Node, Tensor, Variable, contents, type_of
from numflow.graph.walk import explain
from numflow.ops import api as ops
from numflow.ops.stateful import state as state_ops
from numflow.optimizers import rule_checks
from numflow.optimizers.contribution import Contribution, Pairs, StepSpec
from numflow.optimizers.optimizer import Optimizer
from numflow.optimizers.sparse import gradients as sparse_gradients
from numflow.optimizers.sparse.gradients import Rows
from numflow.optimizers.variants import Variant
from numflow.runtime.checkpoints.packed import Packed

LearningRate = float | Tensor | Callable[[Tensor], Any]
SummedPairs = list[tuple[Tensor | Rows, Variable]]


class Rule(Optimizer):
    """An optimizer that is an equation for each variable. A subclass defines `init` and `update`.

    Args:
        learning_rate: A number, a scalar tensor, or a function from the global step to either.
        clip_norm: Gradients whose joint L2 norm is larger are first scaled down to this norm. 0,
            like `None`, turns clipping off.
        name: The prefix of the state's names. By default it is the class's name in lower case.
    """

    _is_known_to_read_step: ClassVar[bool] = False  # True saves one trial call of `update`.

    def __init__(
        self,
        learning_rate: LearningRate,
        *,
        clip_norm: float | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        if not isinstance(learning_rate, Tensor) and not callable(learning_rate):
            learning_rate = real("The learning rate", learning_rate)
        self.learning_rate = learning_rate
        self.clip_norm = None if clip_norm is None else real("clip_norm", clip_norm) or None
        self._state_by_weight: dict[Variable, dict[str, Variable]] = {}
        # Update counts are packed in vectors. These give a vector, and a position in it.
        self._count_places: dict[Variable, tuple[Packed, int]] = {}
        self._step_places: dict[Tensor, tuple[Tensor, int]] = {}
        self._is_split = False  # Whether a distributed job has taken over its updates.

    def init(self, weight: Variable) -> Mapping[str, Any]:
        """The initial state for one variable, as tensors, arrays or numbers by name; at first none.

        It is called when the variable is first given a gradient. Checkpoints hold each entry as
        `<optimizer>/<variable>/<key>`.
        """
        return {}

    @abc.abstractmethod
    def update(
        self, gradient: Tensor, weight: Tensor, state: dict[str, Tensor], rate: Tensor, step: Tensor
    ) -> tuple[Tensor, Mapping[str, Tensor]]:
        """The new weight and the new state of one variable, built from ops.

        It is called while the graph is built, perhaps several times, and not in each step.

        Args:
            gradient: After clipping. If the gradient is sparse, this is only its rows; `weight`
                and `state` are then cut to the same rows, and no row may depend on another.
            state: What `init` or the last update gave.
            rate: The learning rate times `lr_scale`, as a scalar of the weight's dtype.
            step: An int64 scalar that counts this variable's updates, from 1.
        """

    def _apply(self, spec: StepSpec) -> Variant:
        pairs = spec.without_frozen(spec.pairs)
        effects = self._update_ops(pairs, spec, None)
        return Variant(effects, _with_weights(Update(self, pairs, spec.rate, spec.loss), effects))

    def _submit(self, contribution: Contribution, spec: StepSpec) -> Variant:
        """Builds an update of `contribution` alone."""
        effects = self._update_ops(contribution.total(), spec, contribution.is_due)
        update = _with_weights(update_of(self, contribution, spec), effects)
        return Variant([*contribution.effects, *effects], update)

    def _update_ops(self, pairs: Pairs, spec: StepSpec, when: Tensor | None) -> list[Node]:
        """The ops of one update. Runs in which the boolean `when` is false skip all of the work."""
        graph = spec.rate.graph
        with context.setting(context.SCOPE, f"{self._path_in(graph)}/"):
            summed = sum_repeated_rows(pairs)
            squared_norm = _squared_norm(summed) if self.clip_norm and pairs else None
            writes = self._variable_writes(summed, squared_norm, spec.rate, when)
            ticks = self._count_update([w for _, w in pairs], when)
            if spec.advance_step:
                ticks.append(state_ops.tick(graph.global_step, when))
            return [*(write for own in writes for write in own), *ticks]

    def _scheduled_rate(self, graph: Graph) -> Tensor:
        given = self.learning_rate
        rate = ops.cast(given(graph.global_step) if callable(given) else given, "float64")
        if rate.shape:
            complaint = f"is {type_of(rate)}, but a learning rate must be a scalar"
            raise InvalidArgumentError(explain(rate, complaint))
        return rate * self.lr_scale

    def _variable_writes(
        self, pairs: SummedPairs, squared_norm: Tensor | None, rate: Tensor, when: Tensor | None
    ) -> list[list[Node]]:
        """Builds, for each pair, the ops that store the variable's new value and new state.

        `squared_norm` is that of all the update's gradients, and is needed only for clipping.
        """
        variables, scale = [w for _, w in pairs], None
        if self.clip_norm is not None and pairs:
            scale = self.clip_norm / ops.maximum(ops.sqrt(squared_norm), self.clip_norm)
        if self._is_known_to_read_step:
            self._add_counts(variables)
        rate_as = functools.cache(rate.astype)
        incremented = functools.cache(lambda counts: counts + 1)
        trial_step = functools.cache(lambda: ops.identity(rate.graph.global_step))

        def new_values(gradient: Tensor | Rows, w: Variable) -> dict[Variable, Tensor]:
            if w in self._count_places:
                counts, position = self._count_places[w]
                step = incremented(counts)[position]
                self._step_places[step] = incremented(counts), position
                return self._new_values(gradient, w, scale, rate_as(w.dtype), step)
            # Counts are state and work, so they are made only for a rule that turns out to use one.
            values = self._new_values(gradient, w, scale, rate_as(w.dtype), trial_step())
            if not rule_checks.depends_on(values.values(), trial_step()):
                return values
            self._add_counts(variables)
            return new_values(gradient, w)

        return [
            [
                state_ops.write_rows(variable, gradient.indices, value, when)
                if isinstance(gradient, Rows) and variable.ndim
                else state_ops.write(state_ops.ASSIGN, variable, value, when=when)
                for variable, value in new_values(gradient, w).items()
            ]
            for gradient, w in pairs
        ]

    def _new_values(
        self, gradient: Tensor | Rows, w: Variable, scale: Tensor | None, rate: Tensor, step: Tensor
    ) -> dict[Variable, Tensor]:
        """Calls `update`, and gives its checked results by the variable that each is for."""
        state, rule = self._state_of(w), type(self).__name__
        old: dict[Variable, Tensor] = {x: x for x in (*state.values(), w)}
        if isinstance(gradient, Rows):
            rule_checks.require_rows(rule, w, state)
            old |= {x: gradient.of(x) for x in old if x.ndim}
        g = gradient.sums if isinstance(gradient, Rows) else gradient
        g = g if scale is None else g * scale.astype(w.dtype)
        result = self.update(g, old[w], {key: old[x] for key, x in state.items()}, rate, step)
        new = rule_checks.new_values(rule, w, state, old, result)
        if isinstance(gradient, Rows):
            rows = [g, *(part for x, part in old.items() if x.ndim)]
            rule_checks.require_independent_rows(rule, w, rows, new.values())
        return new

    def _state_of(self, w: Variable) -> dict[str, Variable]:
        """The state variables for `w`, which are made on first use."""
        if w not in self._state_by_weight:
            initial = rule_checks.initial_state(type(self).__name__, w, self.init(w))
            self._state_by_weight[w] = {
                key: self._new_variable(f"{w.name}/{key}", value) for key, value in initial.items()
            }
        return self._state_by_weight[w]

    def _add_counts(self, variables: list[Variable]) -> None:
        """Gives an update count to each of `variables` that has none."""
        # Variables that are first updated together share a vector, which one kernel advances.
        if new := [w for w in variables if w not in self._count_places]:
            path = self._path_in(graph := new[0].graph)
            role = f"steps_{len(self._count_places)}" if self._count_places else "steps"
            with graph, context.setting(context.SCOPE, f"{path}/"):
                vector = Packed([f"{path}/{w.name}/step" for w in new], role)
            contents(graph).mark_bookkeeping(vector)
            self._count_places |= {w: (vector, i) for i, w in enumerate(new)}

    def _count_update(self, variables: list[Variable], when: Tensor | None) -> list[Node]:
        """The ops that add 1 to the update counts that `variables` have."""
        amounts: dict[Variable, Array] = {}
        for vector, i in filter(None, map(self._count_places.get, variables)):
            amounts.setdefault(vector, np.zeros(len(vector.names), "int64"))[i] = 1
        return [state_ops.write(state_ops.ASSIGN_ADD, v, x, when=when) for v, x in amounts.items()]


def update_of(optimizer: Optimizer, contribution: Contribution, spec: StepSpec) -> Update:
    """Builds the tensors that show an update of `contribution` alone."""
    pairs = [(sparse_gradients.without_padding(g), w) for g, w in contribution.total()]
    return Update(optimizer, pairs, spec.rate, contribution.loss(spec.loss), contribution.is_due)


def _with_weights(update: Update, effects: list[Node]) -> Update:
    """`update`, with the values that `effects` assign to its variables."""
    assigned = {x.inputs[0]: x.inputs[1] for x in effects if x.op is state_ops.ASSIGN}
    pairs = tuple((assigned[w], w) for g, w in update.gradients if isinstance(g, Tensor))
    return update._replace(new_weights=pairs)


def sum_repeated_rows(pairs: Pairs) -> SummedPairs:
    """`pairs`, with the entries of each sparse gradient summed by row."""
    return [(g if isinstance(g, Tensor) else sparse_gradients.summed(g, w), w) for g, w in pairs]


def _squared_norm(pairs: SummedPairs) -> Tensor:
    gradients = [g if isinstance(g, Tensor) else g.without_repeats() for g, _ in pairs]
    # In float64, because the gradients that need clipping most would overflow when squared.
    squares = [ops.sum(ops.square(gradient.astype("float64"))) for gradient in gradients]
    return functools.reduce(operator.add, squares)
