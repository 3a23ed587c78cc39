"""A training op in two halves, for a job that computes gradients and updates in other processes."""

from __future__ import annotations

from typing import NamedTuple

from numflow.declarations.freezing import Freezing
from numflow.declarations.resources import Resources
from numflow.declarations.training_ops import TrainingOp, TrainingOps, Update
from numflow.errors import InvalidArgumentError
from numflow.graph.build import apply
from numflow.graph.core import Graph, Node, Operation, Tensor, Variable, operands
from numflow.graph.dtypes import INT64
from numflow.graph.walk import ancestors
from numflow.ops import api as ops
from numflow.ops import sources
from numflow.ops.stateful import running_averages, state
from numflow.optimizers.accumulate import Accumulate
from numflow.optimizers.contribution import (
    Contribution,
    Gradient,
    StepSpec,
    placeholder_like,
    tensors_in,
)
from numflow.optimizers.optimizer import record_training_op
from numflow.optimizers.remote_update import remote_update
from numflow.optimizers.sync import SyncReplicas
from numflow.optimizers.update_rule import Rule, sum_repeated_rows, update_of
from numflow.optimizers.wrapper import Wrapper, for_sending, weighted_terms
from numflow.runtime.host import replicas

_INPUTS = sources.PLACEHOLDER, state.VARIABLE, state.DRAW


class VariableUpdate(NamedTuple):
    """The placeholders for one variable's mean gradient, and the ops that update it from those."""

    mean: Gradient
    effects: list[Node]


class SplitStep:
    """A training op that is cut between computing the gradients and applying the update.

    `needed` of `workers` workers contribute to each update.

    Attributes:
        original: The op that was cut.
        compute: The workers' op. It draws a batch and advances the step, but trains nothing.
        contribution: What a worker fetches with `compute`, and hands in when that is due.
        remainder: What a worker hands in if its data ends while a window is partly full.
        window_totals: The variables that say what a window holds. Zeroing them empties it.
        settings: What the update reads besides its own variables and state: first the rate. A
            worker fetches these too.
        updates: The servers' half, by variable.
        counting: The ops that count an update. Every server runs them.
        feeds: What the servers' half is fed besides the means: the squared norm of all the means,
            which only clipping needs, and then the values of `settings`.
    """

    def __init__(self, training: TrainingOp, needed: int, workers: int) -> None:
        optimizer, pairs, graph = training.optimizer, training.gradients, training.op.graph
        averages = [x for x in training.op.controls if running_averages.is_update(x)]
        rule: Rule = optimizer._update_rule if isinstance(optimizer, Wrapper) else optimizer
        if not isinstance(rule, Rule):
            raise InvalidArgumentError(
                f"Workers need an update rule, such as Adam. {type(rule).__name__} evaluates the "
                "loss again within an update, so it cannot train on averaged gradients."
            )
        self.clips, self.lr_scale = rule.clip_norm is not None, rule.lr_scale
        _detach_threads(optimizer, graph, needed, workers)
        self.remainder: Contribution | None = None
        self.window_totals: list[Variable] = []
        with graph:
            self._spec = spec = StepSpec(pairs, training.loss, rule._scheduled_rate(graph), True)
            every = training.window.every if training.window else 1
            if isinstance(optimizer, Accumulate) and (isinstance(every, Tensor) or every > 1):
                window, self.contribution, rest, *_ = optimizer._accumulated(spec, every, needed)
                self.remainder = None if optimizer._drops_remainder else rest
                self.window_totals = window.totals
            elif isinstance(optimizer, Wrapper):
                self.contribution = Contribution(
                    for_sending(optimizer._weighted_terms(spec, needed))
                )
            else:
                terms = weighted_terms(spec, needed, rule._gradient_losses)
                self.contribution = Contribution(for_sending(terms))
            means = [(placeholder_like(g, w), w) for g, w in pairs]
            squared_norm, rate = ops.placeholder("float64", []), ops.placeholder("float64", [])
            writes = rule._variable_writes(sum_repeated_rows(means), squared_norm, rate, None)
            self.updates = {
                w: VariableUpdate(mean, own) for (mean, w), own in zip(means, writes, strict=True)
            }
            self.counting = rule._count_update([w for _, w in pairs], None)
            fed = {squared_norm, rate, *tensors_in(means)}
            inputs = (x for own in writes for x in _inputs_of([*own, *self.counting]))
            others = [x for x in dict.fromkeys(inputs) if x not in fed]
            self.settings, self.feeds = (
                [spec.rate, *others],
                (squared_norm, rate, *others),
            )
            self.compute = ops.group(self._tick(graph), self.contribution.effects, averages)
        # NanGuard finds the gradients by the new record. No hook may close a window locally.
        records = TrainingOps.of(graph).all
        records[:] = [record._replace(window=None) for record in records]
        record_training_op(training._replace(op=self.compute, window=None))
        self._optimizer, self._ops, rule._is_split = optimizer, (training.op, self.compute), True
        self.original = training.op
        self._show(update_of(optimizer, self.contribution, spec))

    def report_from(self, path: str) -> None:
        """Makes the chief's optimizer show the `last_update` of the resource at `path`."""
        sent = self.contribution._replace(is_due=None)
        self._show(remote_update(self._optimizer, path, sent, self._spec))

    def _show(self, update: Update) -> None:
        records = TrainingOps.of(self.compute.graph).all
        records[:] = [x._replace(update=update) if x.op in self._ops else x for x in records]
        self._optimizer._show(update)

    def _tick(self, graph: Graph) -> Tensor:
        """Advances the step after the gradients, which makes computing them a training run."""
        terms, is_due = self.contribution.terms, self.contribution.is_due
        inputs = [graph.global_step, sources.scalar(1, INT64, graph)]
        inputs += [] if is_due is None else [is_due]
        controls = [*(term.weight for term in terms), *self.settings, *self.contribution.tensors]
        tick = apply(state.ASSIGN_ADD, inputs, INT64, controls=controls, is_tick=True)
        state.note_training(graph, tick)
        return tick


def fixed_training_op(op: Operation) -> TrainingOp | None:
    """The record of `op`, if an optimizer made it. From now on it trains the same variables."""
    Freezing.of(op.graph).fix(op, "all processes of a job must train the same variables")
    return next((record for record in TrainingOps.of(op.graph).all if record.op is op), None)


def has_been_split(graph: Graph) -> bool:
    """Whether a `SplitStep` has been made in `graph`, or in the graph that it is a copy of."""
    rules = (x._update_rule if isinstance(x, Wrapper) else x for x in graph.optimizers)
    return any(rule._is_split for rule in rules)


def _detach_threads(optimizer: object, graph: Graph, needed: int, workers: int) -> None:
    """Keeps sessions from joining the group of threads that a `SyncReplicas` has declared."""
    sync = optimizer._wrapped if isinstance(optimizer, Accumulate) else optimizer
    if not isinstance(sync, SyncReplicas):
        return
    declared = sync._replicas_to_aggregate, sync._total_replicas
    if declared != (needed, workers):
        raise InvalidArgumentError(
            f"The graph's SyncReplicas takes {declared[0]} of {declared[1]} gradients, "
            f"but workers and backup_workers make that {needed} of {workers}."
        )
    Resources.of(graph).declare(sync._path_in(graph), replicas.NoGroup())


def _inputs_of(writes: list[Node]) -> list[Tensor]:
    """The placeholders, random draws and variables that `writes` read and do not write."""
    written = {write.inputs[0] for write in writes}
    read = ancestors(writes, lambda x: () if x.op in _INPUTS else operands(x) + x.controls)
    return [x for x in read if isinstance(x, Tensor) and x.op in _INPUTS and x not in written]
