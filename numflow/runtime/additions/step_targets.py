"""Step targets: the ops that hooks add to each update of an optimizer, inside the native loop.

A hook builds its ops once for an optimizer, which may have several updates: one for each training
op, and one for `Accumulate`'s flush. So each run gets a copy of the ops, which uses the gradients
of the run's own update, and has the predicate of that update.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Container, Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from numflow.compiler.passes import writes
from numflow.compiler.request import Request
from numflow.declarations.hook_variables import HookVariables
from numflow.declarations.training_ops import TrainingOps, Update, updates_in
from numflow.errors import InvalidArgumentError
from numflow.graph import context
from numflow.graph.build import apply, substitute
from numflow.graph.core import Graph, Node, Operation, Tensor, contents, operands
from numflow.graph.op import Effect, Kind
from numflow.graph.walk import ancestors, explain
from numflow.ops import api as ops
from numflow.ops.shape import indexing
from numflow.ops.stateful import state

# Writes and checks, each with inputs that have no effects of their own.
_Effects = dict[Node, Sequence[Tensor]]


class StepTargets:
    """The step targets of one session's hooks."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._records = graph, TrainingOps.of(graph)
        self._effects: dict[Any, _Effects] = {}  # By optimizer.
        self._shown: dict[Any, Update] = {}  # The update whose tensors each one's effects use.
        self._copies: dict[tuple[Any, ...], Any] = {}

    def __bool__(self) -> bool:
        return any(self._effects.values())

    def effects_of(self, optimizer: Any, targets: Iterable[Node]) -> _Effects:
        """The writes and checks that running `targets` carries out. Refuses what cannot join."""
        shown = self._shown_by(optimizer)
        trained = {self._graph.global_step, *(w for _, w in shown.gradients)}
        tensors = [x for g, _ in shown.gradients for x in _parts(g)]
        tensors += [shown.rate] if shown.loss is None else [shown.rate, shown.loss]
        known = set(ancestors([*tensors, *(x.op for x in self._records.all)]))
        needed = ancestors(targets, lambda x: () if x in known else operands(x) + x.controls)
        own = [x for x in needed if x not in known]
        for node in own:
            if node.op.kind is Kind.HOST:
                raise InvalidArgumentError(
                    explain(node, "is run by Python, so it cannot be part of a step target")
                )
            if node.op.effect is Effect.WRITE and (variable := node.inputs[0]) in trained:
                complaint = f"is a step target that writes {variable.name!r}, as the update does"
                raise InvalidArgumentError(explain(node, complaint))
        # An op that uses the value of a write must not run that write, which has no predicate.
        values: dict[Tensor, Tensor] = {}
        for x in sorted({x for node in own for x in node.inputs} - known, key=lambda x: x.index):
            if x.op is state.AFTER or x.op.effect is Effect.WRITE:
                inputs = substitute(x.inputs, values, lambda x: x not in known)
                is_after = x.op is state.AFTER
                values[x] = inputs[0] if is_after else writes.new_value(inputs[0], x, inputs)
        effects = (x for x in own if x.op.effect is Effect.WRITE or x.op is state.CHECK)
        return _substituted({x: x.inputs for x in effects}, values)

    def set(self, optimizer: Any, effects: _Effects) -> None:
        """Makes `effects` join the updates of `optimizer`, in place of any earlier ones."""
        self._require_same_variables(_written(self._effects.get(optimizer, {})), _written(effects))
        self._effects[optimizer], self._shown[optimizer] = effects, self._shown_by(optimizer)
        self._copies.clear()

    def for_run(self, running: Sequence[Node], can_compute: object = None) -> list[Node]:
        """The ops to add to a run of the nodes `running`. This is a guard of the plan cache."""
        nodes = set(running)
        updates = [x for x in updates_in(self._graph, nodes) if _group_of(x) is None]
        joined: dict[Node, tuple[int, ...]] = {}  # The updates that each effect joins.
        inputs: _Effects = {}
        for i, update in enumerate(updates):
            inputs |= (effects := self._effects.get(update.optimizer, {}))
            joined |= {x: (*joined.get(x, ()), i) for x in effects if x not in nodes}
        written = writes.by_variable(running) if joined else {}
        stored = tuple(x for w in self._records.updated for x in written.get(w, ()))
        found: list[Node] = []
        for numbers in dict.fromkeys(joined.values()):
            own = [updates[i] for i in numbers]
            effects = {x: inputs[x] for x in joined if joined[x] == numbers}
            if (key := (*map(id, own), stored, *effects)) not in self._copies:
                self._copies[key] = self._copy(effects, own, written)
            found += self._copies[key]
        return found

    def for_group(
        self, path: str, shared: Sequence[Tensor]
    ) -> tuple[Request, list[tuple[str, bool]]]:
        """The run that follows an update by the group of workers at `path`.

        It is fed the `shared` variables that it reads. With the request comes, for each feed, the
        variable's name and whether the feed is its value after the update, or else before.
        """
        if (key := (path,)) not in self._copies:
            updates = (x.update._replace(is_applied=None) for x in self._records.all)
            update = next(x for x in updates if _group_of(x) == path)
            targets = self._copy(self._effects.get(update.optimizer, {}), [update], {}, set(shared))
            used, updated = set(ancestors(targets)), self._records.updated
            feeds = {x: (x.name, False) for x in shared if x in used}
            feeds |= {updated[x]: (x.name, True) for x in shared if updated.get(x) in used}
            # With nothing as the caller's own, the run sees training's last batch.
            request = Request(self._graph, (), tuple(targets), tuple(feeds), own=(0, 0))
            self._copies[key] = request, list(feeds.values())
        return self._copies[key]  # type: ignore[no-any-return]

    def _require_same_variables(self, old: Sequence[Tensor], new: Sequence[Tensor]) -> None:
        """Refuses targets that write `new` in place of `old`, if a value would be mixed or lost."""
        by_name: dict[str, Tensor] = {}
        for variable in new:
            if by_name.setdefault(variable.name, variable) is not variable:
                complaint = "was made twice by a hook that still uses both; give them two names"
                raise InvalidArgumentError(explain(variable, complaint))
        anonymous: Set[Tensor] = HookVariables.of(self._graph).anonymous
        dropped = {(x.dtype, x.shape) for x in (anonymous & {*old}) - {*new}}
        for variable in (anonymous & {*new}) - {*old}:
            if (variable.dtype, variable.shape) in dropped:
                complaint = (
                    "would start afresh: step_targets has made it again, after a change of the "
                    "training ops or of trainable. Give it a name, and it keeps its value"
                )
                raise InvalidArgumentError(explain(variable, complaint))

    def _shown_by(self, optimizer: Any) -> Update:
        """The update that the optimizer's `gradients`, `rate` and `loss` describe."""
        own = [x.update for x in self._records.all if x.optimizer is optimizer]
        return next((x for x in reversed(own) if x.rate is optimizer.rate), own[-1])

    def _copy(
        self,
        effects: _Effects,
        updates: list[Update],
        written: Mapping[Tensor, list[Node]],
        fed: Container[Tensor] = (),
    ) -> list[Node]:
        """Builds `effects` again for a run that has `updates` and the writes `written`.

        The run will be fed the updated values of the variables in `fed`.
        """
        with self._graph:
            used = set(ancestors(itertools.chain(*effects.values())))
            changes = {
                stand_in: _value_after(variable, written.get(variable, []))
                for variable, stand_in in self._records.updated.items()
                if stand_in in used and variable not in fed
            }
            for optimizer in self._shown.keys() & {x.optimizer for x in updates}:
                own = [x for x in updates if x.optimizer is optimizer]
                changes |= _counterparts(self._shown[optimizer], own, used)
            predicates = [x.is_applied for x in updates if x.is_applied is not None]
            is_gated = len(predicates) == len(updates)
            when = functools.reduce(operator.or_, predicates) if is_gated else None
            return [_gated(x, inputs, when) for x, inputs in _substituted(effects, changes).items()]


def _written(effects: _Effects) -> list[Tensor]:
    return [x.inputs[0] for x in effects if x.op.effect is Effect.WRITE]


def _group_of(update: Update) -> str | None:
    """The path of the group of workers that makes `update`, if the run itself does not."""
    return update.rate.attrs["resource"] if update.rate.op.kind is Kind.HOST else None


def _parts(gradient: Any) -> Sequence[Tensor]:
    """A dense gradient alone, or the indices and the values of a sparse one."""
    return [gradient] if isinstance(gradient, Tensor) else gradient[:2]


def _substituted(effects: _Effects, changes: Mapping[Tensor, Tensor]) -> _Effects:
    """`effects`, with each key of `changes` replaced by its value wherever the inputs use it."""
    new = iter(substitute([*itertools.chain(*effects.values())], changes, lambda x: True))
    return {x: [next(new) for _ in inputs] for x, inputs in effects.items()}


def _counterparts(shown: Update, updates: list[Update], used: set[Node]) -> dict[Tensor, Tensor]:
    """Maps the gradients, rate and loss of `shown` that are among `used` to those of `updates`."""
    found, gradients = (
        {shown.rate: updates[0].rate},
        {w: g for x in updates for g, w in x.gradients},
    )
    if shown.loss in used and shown.loss is not None and shown.loss is not updates[0].loss:
        loss = np.nan if updates[0].loss is None else updates[0].loss
        found[shown.loss] = ops.reshape(ops.cast(loss, shown.loss.dtype), shown.loss.shape)
    for like, w in shown.gradients:
        if not used.isdisjoint(_parts(like)):
            found.update(zip(_parts(like), _in_form_of(like, gradients.get(w), w), strict=True))
    return {old: new for old, new in found.items() if old is not new}


def _in_form_of(like: Any, gradient: Any, w: Tensor) -> Sequence[Tensor]:
    """The parts of a gradient of `w`, dense or sparse as `like` is. `None` stands for zeros."""
    if isinstance(like, Tensor):
        if gradient is None or isinstance(gradient, Tensor):
            return [ops.zeros_like(w) if gradient is None else gradient]
        return [indexing.scatter(gradient.values, gradient.indices, w)]
    if gradient is None:
        return ops.zeros([1], "int64"), ops.zeros((1, *w.shape[1:]), w.dtype)
    is_dense = isinstance(gradient, Tensor)
    return (ops.constant(np.arange(w.shape[0] or 0)), gradient) if is_dense else _parts(gradient)


def _value_after(variable: Tensor, own_writes: list[Node]) -> Tensor:
    """Builds the value that `variable` has after `own_writes`, without running those."""
    value = variable
    for write in own_writes:
        if write.op is state.ASSIGN_ROWS:
            value = _with_rows(*write.inputs)
        elif "is_tick" in write.attrs:  # Several ticks add 1 in all.
            value = ops.maximum(value, writes.new_value(variable, write, write.inputs))
        else:
            value = writes.new_value(value, write, write.inputs)
    return value


def _with_rows(table: Tensor, rows: Tensor, indices: Tensor, when: Any = True) -> Tensor:
    """`table` with `rows` at `indices`, if `when`. A negative index is padding."""
    like = ops.zeros_like(table)  # With `table` here, the put would be merged with the write's.
    is_row = ((indices >= 0) & when).astype(table.dtype)
    column = ops.zeros(table.shape[:1], table.dtype)
    is_new = indexing.scatter(is_row, ops.maximum(indices, 0), column) > 0
    is_new = ops.expand_dims(is_new, range(1, table.ndim))
    return ops.where(is_new, indexing.put(rows, indices, like), table)


def _gated(effect: Node, inputs: Sequence[Tensor], when: Tensor | None) -> Node:
    """A copy of a write or a check, with new `inputs`, that acts only if `when` is true."""
    with context.setting(context.SOURCE, effect):
        if when is not None and effect.op is state.CHECK:
            inputs = [inputs[0] | ~when]
        elif when is not None:
            count = 3 if effect.op is state.ASSIGN_ROWS else 2  # Any predicate comes after these.
            inputs = [*inputs[:count], functools.reduce(operator.and_, inputs[count:], when)]
        if isinstance(effect, Tensor):
            return apply(effect.op, inputs, effect.dtype, **effect.attrs)
        return contents(effect.graph).add(Operation(effect.op, tuple(inputs), effect.attrs))
