"""The hook that stops training at the first NaN or infinity."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from numflow.declarations.training_ops import TrainingOps
from numflow.graph import context
from numflow.graph.core import Node, Operation, Tensor, contents
from numflow.hooks.spec import Hook
from numflow.ops.math import elementwise, reductions
from numflow.ops.stateful import state
from numflow.runtime.accumulators.sparse import IndexedSlices
from numflow.runtime.session import Session, engine_of


class NanGuard(Hook):
    """Raises `NonFiniteError` in place of an update whose loss or gradients are NaN or infinite.

    The checks are compiled into the step, so the loop stays native. In a run without an optimizer,
    it checks what is written to trainable variables.
    """

    def __init__(self) -> None:
        self._checks: dict[object, list[Node]] = {}

    def after_session_creation(self, session: Session) -> None:
        self._checks = {}
        engine_of(session).plans.add_guard(self._checks_for)

    def _checks_for(
        self, running: Sequence[Node], can_compute: Callable[[Node], bool]
    ) -> Iterator[Node]:
        """The check ops to add to a run of the nodes `running`. Each is built only once."""
        nodes, built = set(running), TrainingOps.of(running[0].graph).all if running else []
        last_ops = {update.optimizer: update.op for update in built}
        updates = [update for update in built if update.op in nodes]
        for update in updates:
            op, loss = update.op, update.loss
            if loss is None and op is last_ops[update.optimizer]:
                loss = update.optimizer.loss
            loss = loss if loss is not None and can_compute(loss) else None
            if (key := (op, loss is None)) not in self._checks:
                self._checks[key] = list(_update_checks(update.gradients, loss))
            yield from self._checks[key]
        for node in () if updates else running:
            variable: Any = node.op in (state.ASSIGN, state.ASSIGN_ADD) and node.inputs[0]
            if isinstance(node, Tensor) and variable is not False and variable.trainable:
                if node not in self._checks:
                    subject = f"The new value of {variable.name!r}"
                    self._checks[node] = [_check(node, subject, elementwise.isfinite(node))]
                yield from self._checks[node]

    def __getstate__(self) -> dict[str, Any]:
        return {"_checks": {}}


def _update_checks(pairs: Sequence[tuple[Any, Tensor]], loss: Tensor | None) -> Iterator[Node]:
    """Builds the checks of one update: of its loss, if given, and of each gradient."""
    # A bad loss spoils the gradients, whose checks may run first. The error should name the loss,
    # so a gradient's check passes if the loss is bad.
    is_loss_bad: Any = False
    if loss is not None:
        is_loss_bad = ~reductions.all(is_finite := elementwise.isfinite(loss))
        yield _check(loss, f"The loss {loss.name!r}", is_finite)
    for given, variable in pairs:
        gradient = given.values if isinstance(given, IndexedSlices) else given
        is_valid = elementwise.isfinite(gradient) | is_loss_bad
        yield _check(gradient, f"The gradient of {variable.name!r}", is_valid)


def _check(x: Tensor, subject: str, is_valid: Tensor) -> Operation:
    """Builds an op that fails the run, with an error about `x`, unless `is_valid` is all true."""
    attrs = {"message": f"{subject} is NaN or infinite", "guards_update": True}
    with context.setting(context.SOURCE, x):
        return contents(x.graph).add(Operation(state.CHECK, (is_valid,), attrs))
