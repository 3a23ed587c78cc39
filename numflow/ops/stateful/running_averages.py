"""Running averages that a layer measures, and that the optimizer of its loss commits."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Container, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from numflow import _nest
from numflow.declarations.freezing import Statistic
from numflow.graph import context
from numflow.graph.core import Graph, Node, Tensor, Variable, contents
from numflow.graph.op import Effect
from numflow.graph.walk import ancestors, predecessors, written_by_user
from numflow.ops.math import elementwise


class _Sample(NamedTuple):
    """A value to add to a running average, in the runs in which `when` is true."""

    value: Tensor
    when: Tensor | bool


class Offer(NamedTuple):
    """A running average, and the arguments of a call of its `offer`."""

    average: RunningAverage
    result: Tensor
    sample: Tensor
    when: Any


_HELD: ContextVar[list[Offer] | None] = ContextVar("held", default=None)


@contextlib.contextmanager
def held_back() -> Iterator[list[Offer]]:
    """Lists the samples that are offered inside the block, and keeps them from their averages."""
    with context.setting(_HELD, offers := list[Offer]()):
        yield offers


class RunningAverage(Statistic):
    """A variable that holds an exponential moving average, such as a batch norm's statistics.

    Each finite sample makes `average' = momentum average + (1 - momentum) sample`. Optimizers
    leave it alone while `is_frozen()` is true.
    """

    __slots__ = ("_ask_frozen", "_momentum", "_samples", "_steps")

    def __init__(
        self, initial: Any, name: str | None, momentum: float, is_frozen: Callable[[], bool]
    ) -> None:
        self._momentum, self._ask_frozen = momentum, is_frozen
        self._samples: dict[Node, _Sample] = {}
        self._steps: dict[tuple[Node, Node], tuple[Tensor, Tensor]] = {}
        super().__init__(initial, name, trainable=False)

    def another(self, initial: Any, name: str | None) -> RunningAverage:
        """A new average with the same settings."""
        return RunningAverage(initial, name, self._momentum, self._ask_frozen)

    def is_frozen(self) -> bool:
        return self._ask_frozen()

    def sampled_results(self) -> Iterable[Node]:
        return self._samples

    def offer(self, result: Tensor, sample: Tensor, when: Tensor | bool) -> None:
        """Adds `sample` to the average whenever a loss that depends on `result` is trained on."""
        if (held := _HELD.get()) is not None:
            held.append(Offer(self, result, sample, when))
        else:
            self._samples[result] = _Sample(sample, when)

    def _updates(self, used: set[Node]) -> Iterable[Node]:
        """Yields a write for each sample in turn. Optimizers share them, so none counts twice."""
        average: Tensor = self
        for result, (sample, when) in self._samples.items():
            if result not in used:
                continue
            if (key := (average, result)) not in self._steps:
                with context.setting(context.SOURCE, result):
                    change = (1 - self._momentum) * (sample - average)
                    # A change that would be rounded away closes the gap, which is then tiny.
                    change = elementwise.where(
                        average + change == average, sample - average, change
                    )
                    change = elementwise.where(elementwise.isfinite(sample) & when, change, 0)
                    self._steps[key] = average + change, self.assign_add(change)
            average, update = self._steps[key]
            yield update


def unfrozen_in(graph: Graph) -> frozenset[Variable]:
    """The running averages of `graph` that are not frozen."""
    state = contents(graph).state
    return frozenset(v for v in state if isinstance(v, RunningAverage) and not v.is_frozen())


def is_update(node: Node) -> bool:
    """Whether `node` writes a running average."""
    return node.op.effect is Effect.WRITE and isinstance(node.inputs[0], RunningAverage)


def updates_for(gradients: Any, wanted: Container[Variable]) -> list[Node]:
    """The ops that update the `wanted` averages behind the loss of some nested `gradients`."""
    roots = [leaf for leaf in _nest.leaves(gradients) if isinstance(leaf, Tensor)]
    state = contents(roots[0].graph).state
    averages = [v for v in state if isinstance(v, RunningAverage) and v in wanted]
    if not averages:
        return []
    # A gradient need not read its loss, but it names the loss as its source.
    used = set(ancestors(roots, lambda n: (*predecessors(n), written_by_user(n))))
    return [update for average in averages for update in average._updates(used)]
