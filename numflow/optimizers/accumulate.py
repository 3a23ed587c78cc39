"""One update from several micro-batches, without leaving the native loop."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

import numflow as nf
from numflow._arguments import integer
from numflow.errors import FailedPreconditionError
from numflow.graph import context
from numflow.graph.build import apply
from numflow.graph.dtypes import BOOL
from numflow.graph.graph import Graph
from numflow.graph.node import Node, Operation, ancestors
from numflow.graph.tensor import Tensor
from numflow.ops import scalars, state
from numflow.ops.state import Variable
from numflow.optimizers.optimizer import Pairs
from numflow.optimizers.rules import Rule
from numflow.optimizers.wrapper import Wrapper


class _Window(NamedTuple):
    """The micro-batches since the last update. `means` is void while `weight` is 0."""

    count_: Variable
    weight: Variable
    means: dict[Variable, Variable]
    flush: Operation


class Accumulate(Wrapper):
    """Gives `optimizer` the weighted mean of the gradients of `every` runs, as one update.

    The global step, schedules and the optimizer's clipping follow the updates. If the loss is a
    mean over `weight` things, the update is that of the joined batch.

    Args:
        weight: A scalar tensor, such as a count of tokens. By default it is the batch size: the
            run-time size of the first axis of what the loss reduces, or 1 if there is none.
        drop_remainder: The last batch of a dataset ends a window, however short. This discards
            such a window, which is otherwise applied.
    """

    def __init__(
        self,
        optimizer: Rule,
        every: int,
        *,
        weight: Tensor | float | None = None,
        drop_remainder: bool = False,
    ) -> None:
        super().__init__(optimizer, weight, None)
        self._every = integer("every", every, 1)
        self._drops_remainder = drop_remainder
        self._windows: dict[frozenset[Variable], _Window] = {}  # For each set of variables.
        self._flush: Operation | None = None

    @property
    def flush(self) -> Operation:
        """An operation that makes an update of the micro-batches held, if there are any."""
        if self._flush is None:
            raise FailedPreconditionError(
                "Accumulate has nothing to flush before its minimize or apply_gradients is called."
            )
        return self._flush

    def _apply(self, pairs: Pairs, advance_step: bool) -> list[Node]:
        graph = context.graph_of([pairs[0][1], self._weight])
        roots = [gradient for gradient, _ in pairs]
        weight = self._weight_for(roots, graph)
        window = self._window([variable for _, variable in pairs], advance_step)
        is_full = window.count_ + 1 >= self._every
        ends = is_full | _is_last_batch([*roots, weight], graph)
        is_due = is_full if self._drops_remainder else ends
        graph._windows[is_due] = window.count_, self._every
        # A running mean, unlike a sum, cannot overflow, and the update has nothing to divide.
        total = window.weight + weight
        old, new = (nf.where(part > 0, part / total, 0) for part in (window.weight, weight))
        means = [(_times(old, window.means[w]) + _times(new, g), w) for g, w in pairs]
        is_held = ~is_due
        return [
            nf.check(
                nf.isfinite(total) & (weight >= 0), "A weight must be finite and not negative"
            ),
            window.count_.assign(nf.where(ends, 0, window.count_ + 1)),
            window.weight.assign(nf.where(ends, 0, total)),
            # Each branch has a node of its own, so the gradient's kernel can fuse into both.
            *(
                state.write(state.ASSIGN, window.means[w], _copy(mean), when=is_held)
                for mean, w in means
            ),
            *self._optimizer._apply(means, advance_step, is_due),
        ]

    def _window(self, variables: list[Variable], advance_step: bool) -> _Window:
        key = frozenset(variables)
        if key not in self._windows:
            prefix = f"window_{len(self._windows)}/" if self._windows else ""
            count = self._variable(f"{prefix}count", lambda: np.int64(0))
            weight = self._variable(f"{prefix}weight", lambda: np.float64(0))
            means = {w: self._zeros_for(w, f"{prefix}mean") for w in variables}
            held = [(nf.where(weight > 0, mean, 0), w) for w, mean in means.items()]
            update = self._optimizer._apply(held, advance_step, count > 0)
            flush = nf.group(update, count.assign(0), weight.assign(0))
            self._windows[key] = _Window(count, weight, means, flush)
            self._flush = nf.group([window.flush for window in self._windows.values()])
        return self._windows[key]


def _times(share: Tensor, x: Tensor) -> Tensor:
    """A share of 0 gives 0, even of inf or NaN, which would else spoil every later window."""
    return nf.where(share > 0, share.astype(x.dtype) * x, 0)


def _copy(x: Tensor) -> Tensor:
    return scalars.call(scalars.COPY, x)


def _is_last_batch(roots: list[Tensor], graph: Graph) -> Tensor:
    """Whether the run ends a dataset that `roots` depend on."""
    used = set(ancestors(roots))
    datasets = tuple(
        (draw.attrs["path"], dataset._batches)
        for dataset, (draw, _) in graph._readers.items()
        if draw in used
    )
    return apply(state.IS_LAST, [], BOOL, graph=graph, datasets=datasets)
