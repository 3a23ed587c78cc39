"""The checks that `Session.add_checks` compiles into training runs, and what follows a failure."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from numflow import _nest
from numflow.declarations.training_ops import TrainingOp, TrainingOps
from numflow.errors import InvalidArgumentError
from numflow.graph import context
from numflow.graph.build import substitute
from numflow.graph.core import Node, Operation, Tensor, Variable, contents
from numflow.graph.op import Effect
from numflow.graph.walk import ancestors
from numflow.ops.stateful import state


class PendingUpdate(NamedTuple):
    """What one run is about to train on, as the function given to `Session.add_checks` sees it.

    Attributes:
        optimizer: The optimizer, or `None` in a run that writes a trainable variable without one.
        loss: The loss of this batch alone, if it is known and the run can compute it.
        gradients: The (gradient, variable) pairs of this batch alone, before any averaging.
        values: Without an optimizer, the (new value, variable) pair.
    """

    optimizer: Any
    loss: Tensor | None
    gradients: Sequence[tuple[Any, Variable]]
    values: Sequence[tuple[Tensor, Variable]] = ()


class Checker(NamedTuple):
    """The arguments of one call of `Session.add_checks`."""

    make_checks: Callable[[PendingUpdate], Any]
    error: Callable[[str], Exception]
    on_failure: Callable[[int, Exception], bool | None] | None

    def skip_or_raise(self, step: int, message: str) -> None:
        """Returns if the run that failed at `step` is to be left out, and otherwise raises."""
        error = self.error(message)
        if not (self.on_failure and self.on_failure(step, error)):
            raise error from None


class Checks:
    """The checkers of one session, and the check ops that they have built."""

    def __init__(self) -> None:
        self.checkers: list[Checker] = []
        self._built: dict[tuple[int, Hashable], list[Node]] = {}
        self._owners: dict[Node, tuple[Checker, list[Node]]] = {}

    def for_run(self, running: Sequence[Node], can_compute: Callable[[Node], bool]) -> list[Node]:
        """The check ops to add to a run of the nodes `running`. Each is built only once."""
        found: list[Node] = []
        for key, source, update in _pending(running, can_compute) if running else ():
            for number, checker in enumerate(self.checkers):
                if (number, key) not in self._built:
                    self._built[number, key] = self._build(checker, update, source)
                found += self._built[number, key]
        return found

    def listed_with(self, check: Node) -> list[Node]:
        """All the checks that were built together with `check`, in their order."""
        return self._owners[check][1]

    def skip_or_raise(self, check: Node, step: int) -> None:
        """Returns if the run in which `check` failed is to be left out, and otherwise raises."""
        message = f"{check.attrs['message']} at step {step + 1}; that update was not made."
        self._owners[check][0].skip_or_raise(step, f"{message}\n  built at {check.origin}")

    def _build(self, checker: Checker, update: PendingUpdate, source: Node) -> list[Node]:
        """Calls `make_checks`. An error gives the user's line that built `source`."""
        checks: list[Node] = []
        with source.graph, context.setting(context.SOURCE, source):
            for given in state.nodes_in("add_checks", checker.make_checks(update) or ()):
                if given.op is not state.CHECK:
                    raise InvalidArgumentError(
                        f"The function given to add_checks must return nf.check ops, not {given!r}."
                    )
                attrs = {"message": given.attrs["message"].rstrip("."), "guards_update": True}
                checks.append(contents(given.graph).add(Operation(given.op, given.inputs, attrs)))
        self._owners |= dict.fromkeys(checks, (checker, checks))
        return checks


def as_flushed(fetches: Sequence[Tensor], ended: Sequence[TrainingOp]) -> dict[int, Tensor]:
    """Rebuilds the `fetches` that show the updates of `ended`, to show their windows' flushes.

    A flush stands in for the update of a skipped last batch. The keys are positions in `fetches`.
    """
    changes: dict[Tensor, Tensor] = {}
    for training in ended:
        if (window := training.window) and window.close is window.flush:
            old, new = (
                _nest.leaves([x.loss, x.rate, x.is_applied, [g for g, _ in x.gradients]])
                for x in (training.update, window.flushed)
            )
            changes |= {x: y for x, y in zip(old, new, strict=True) if x is not y}
    effects = Effect.WRITE, Effect.SEND
    return {
        i: x
        for i, x in enumerate(substitute(fetches, changes, lambda node: True))
        if x is not fetches[i] and not any(node.op.effect in effects for node in ancestors([x]))
    }


def _pending(
    running: Sequence[Node], can_compute: Callable[[Node], bool]
) -> Iterator[tuple[Hashable, Node, PendingUpdate]]:
    """Yields each update of a run, after a key for it and the node that errors should point to."""
    nodes, records = set(running), TrainingOps.of(running[0].graph).all
    latest = {training.optimizer: training.op for training in records}
    own = [training for training in records if training.op in nodes]
    for training in own:
        op, optimizer, loss = training.op, training.optimizer, training.loss
        if loss is None and op is latest[optimizer]:
            loss = optimizer.loss
        loss = loss if loss is not None and can_compute(loss) else None
        key = op, op.controls[0].index, loss is None  # Freezing a layer changes the controls.
        yield key, op if loss is None else loss, PendingUpdate(optimizer, loss, training.gradients)
    for node in () if own else running:
        if node.op in (state.ASSIGN, state.ASSIGN_ADD) and isinstance(node, Tensor):
            variable = node.inputs[0]
            if isinstance(variable, Variable) and variable.trainable:
                yield node.index, node, PendingUpdate(None, None, (), [(node, variable)])
