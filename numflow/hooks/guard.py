"""Stopping at the first NaN or infinity."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from numflow.graph import context
from numflow.graph.node import Node, Operation
from numflow.graph.tensor import Tensor
from numflow.hooks.spec import Hook
from numflow.ops.math import elementwise, reductions
from numflow.ops.stateful import state
from numflow.runtime.accumulators.sparse import IndexedSlices
from numflow.runtime.session import Session


class NanGuard(Hook):
    """Raises `NonFiniteError` in place of an update whose loss or gradients are NaN or infinite.

    The checks are compiled into the step, so the loop stays native. In a run without an optimizer,
    it checks what is written to trainable variables.
    """

    def __init__(self) -> None:
        self._checks: dict[object, list[Node]] = {}

    def after_session_creation(self, session: Session) -> None:
        self._checks = {}
        session._engine.add_guard(self._checks_for)

    def _checks_for(
        self, running: Sequence[Node], can_compute: Callable[[Node], bool]
    ) -> Iterator[Node]:
        nodes = set(running)
        optimizers = running[0].graph.optimizers if running else []
        updates = [(o, op, pairs) for o in optimizers for op, pairs in o._applied if op in nodes]
        for optimizer, op, pairs in updates:
            is_last = op is optimizer._applied[-1][0]
            loss = optimizer._losses.get(op, optimizer.loss if is_last else None)
            loss = loss if loss is not None and can_compute(loss) else None
            if (key := (op, loss is None)) not in self._checks:
                self._checks[key] = list(_update_checks(pairs, loss))
            yield from self._checks[key]
        for node in () if updates else running:
            variable: Any = node.op in (state.ASSIGN, state.ASSIGN_ADD) and node.inputs[0]
            if isinstance(node, Tensor) and variable is not False and variable.trainable:
                if node not in self._checks:
                    about = f"The new value of {variable.name!r}"
                    self._checks[node] = [_check(node, about, elementwise.isfinite(node))]
                yield from self._checks[node]

    def __getstate__(self) -> dict[str, Any]:
        return {"_checks": {}}


def _update_checks(pairs: Sequence[tuple[Any, Tensor]], loss: Tensor | None) -> Iterator[Node]:
    # A bad loss spoils the gradients, which may be computed first. It is the one to name.
    is_excused: Any = False
    if loss is not None:
        is_excused = ~reductions.all(is_finite := elementwise.isfinite(loss))
        yield _check(loss, f"The loss {loss.name!r}", is_finite)
    for given, variable in pairs:
        gradient = given.values if isinstance(given, IndexedSlices) else given
        is_fine = elementwise.isfinite(gradient) | is_excused
        yield _check(gradient, f"The gradient of {variable.name!r}", is_fine)


def _check(x: Tensor, about: str, is_fine: Tensor) -> Operation:
    attrs = {"message": f"{about} is NaN or infinite", "guards_update": True}
    with context.setting(context.SOURCE, x):
        return x.graph._add(Operation(state.CHECK, (is_fine,), attrs), None)
