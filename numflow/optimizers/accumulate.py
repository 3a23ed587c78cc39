"""One update from several micro-batches, without leaving the native loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import numpy as np

import numflow as nf
from numflow._arguments import integer
from numflow.declarations.training_ops import AccumulationWindow
from numflow.errors import FailedPreconditionError
from numflow.graph import context
from numflow.graph.build import apply
from numflow.graph.dtypes import BOOL
from numflow.graph.graph import Graph
from numflow.graph.node import Node, Operation, ancestors
from numflow.graph.tensor import Tensor
from numflow.ops.math import scalars
from numflow.ops.stateful import state
from numflow.ops.stateful.state import Variable
from numflow.optimizers.optimizer import Pairs
from numflow.optimizers.rules import Rule
from numflow.optimizers.sparse_window import HeldRows
from numflow.optimizers.wrapper import Term, Wrapper


class _Mean(NamedTuple):
    """The weighted mean of one term's gradients. `dense` is void while `weight` is 0."""

    weight: Variable
    dense: dict[Variable, Variable]
    rows: dict[Variable, HeldRows]  # For the variables whose gradients are sparse.

    def held(self) -> Pairs:
        dense: Pairs = [(nf.where(self.weight > 0, mean, 0), w) for w, mean in self.dense.items()]
        return dense + [(kept.mean(self.weight), w) for w, kept in self.rows.items()]

    def add(self, term: Term, is_held: Tensor, ends: Tensor) -> tuple[Pairs, list[Node]]:
        """The mean that includes `term`, and the ops that keep it or, if `ends`, forget it."""
        # A running mean, unlike a sum, cannot overflow, and the update has nothing to divide.
        total = self.weight + term.weight
        old, new = (nf.where(part > 0, part / total, 0) for part in (self.weight, term.weight))
        means: Pairs = []
        holding: list[Node] = []
        for g, w in term.pairs:
            if isinstance(g, Tensor):
                means.append((mean := _times(old, self.dense[w]) + _times(new, g), w))
                # Each branch has a node of its own, so the gradient's kernel can fuse into both.
                holding.append(state.write(state.ASSIGN, self.dense[w], _copy(mean), when=is_held))
            else:
                weighted = g._replace(values=_times(term.weight, g.values))
                means.append((self.rows[w].mean(total, weighted), w))
                holding += self.rows[w].add(weighted, is_held, ends)
        is_sound = nf.isfinite(total) & (term.weight >= 0)
        check = nf.check(is_sound, "A weight must be finite and not negative")
        return means, [check, self.weight.assign(nf.where(ends, 0, total)), *holding]


class _Window(NamedTuple):
    """The micro-batches since the last update: their number, and a mean for each term."""

    count_: Variable
    means: list[_Mean]
    flush: Operation
    clear: Operation


class Accumulate(Wrapper):
    """Gives `optimizer` the weighted mean of the gradients of `every` runs, as one update.

    The global step, schedules and the optimizer's clipping follow the updates. If the loss is a
    mean over `weight` things, the update is that of the joined batch. With an `every` of 0 or 1,
    each run is an update.

    Args:
        weight: A scalar tensor. By default it is what the loss is a mean over: the total weight of
            a `weighted_mean`, or the run-time count of an `nf.mean`. For another loss it is the
            batch size, or 1 if there is none. If the loss adds means whose weights differ, each
            is averaged by its own, at the cost of a backward pass for each.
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
        self._every = integer("every", every) or 1
        self._drops_remainder = drop_remainder
        self._windows: dict[tuple[frozenset[tuple[Variable, bool]], int], _Window] = {}
        self._flush: Operation | None = None

    @property
    def flush(self) -> Operation:
        """An operation that makes an update of the micro-batches held, if there are any."""
        if self._flush is None:
            raise FailedPreconditionError(
                "Accumulate has nothing to flush before its minimize or apply_gradients is called."
            )
        return self._flush

    def _end_of_data(self, nodes: Container[Node]) -> list[Operation]:
        used = [window for window in self._windows.values() if window.count_ in nodes]
        return [window.clear if self._drops_remainder else window.flush for window in used]

    def _apply(self, pairs: Pairs, advance_step: bool) -> list[Node]:
        graph = context.graph_of([pairs[0][1], self._weight])
        terms = self._terms(pairs, self._every)
        is_dense = {w: isinstance(g, Tensor) for g, w in pairs}
        window = self._window(is_dense, len(terms), advance_step)
        is_full = window.count_ + 1 >= self._every
        ends = is_full | _is_last_batch([x for t in terms for x in (*t.tensors, t.weight)], graph)
        is_due = is_full if self._drops_remainder else ends
        graph._windows[is_due] = window.count_, self._every
        close = window.clear if self._drops_remainder else window.flush
        self._last = AccumulationWindow(window.count_, self._every, is_due, close)
        is_held = ~is_due
        added = [mean.add(t, is_held, ends) for mean, t in zip(window.means, terms, strict=True)]
        return [
            *(op for _, ops in added for op in ops),
            window.count_.assign(nf.where(ends, 0, window.count_ + 1)),
            *self._optimizer._apply(_total([means for means, _ in added]), advance_step, is_due),
        ]

    def _window(self, is_dense: dict[Variable, bool], terms: int, advance_step: bool) -> _Window:
        """Each set of variables has its own."""
        key = frozenset(is_dense.items()), terms
        if key not in self._windows:
            prefix = f"window_{len(self._windows)}/" if self._windows else ""
            count = self._variable(f"{prefix}count", lambda: np.int64(0))
            prefixes = prefix, *(f"{prefix}term_{i}/" for i in range(1, terms))
            means = [self._mean(is_dense, x) for x in prefixes]
            held = _total([mean.held() for mean in means])
            update = self._optimizer._apply(held, advance_step, count > 0)
            rows = (kept.count for mean in means for kept in mean.rows.values())
            clear = nf.group([x.assign(0) for x in (count, *(x.weight for x in means), *rows)])
            self._windows[key] = _Window(count, means, nf.group(update, clear), clear)
            self._flush = nf.group([window.flush for window in self._windows.values()])
        return self._windows[key]

    def _mean(self, is_dense: dict[Variable, bool], prefix: str) -> _Mean:
        def make(w: Variable, role: str, initial: Callable[[], Any]) -> Variable:
            return self._variable(f"{w.name}/{prefix}{role}", initial)

        weight = self._variable(f"{prefix}weight", lambda: np.float64(0))
        dense = {w: self._zeros_for(w, f"{prefix}mean") for w in is_dense if is_dense[w]}
        rows = {w: HeldRows(w, functools.partial(make, w)) for w in is_dense if w not in dense}
        return _Mean(weight, dense, rows)


def _total(terms: list[Pairs]) -> Pairs:
    """The sum of the terms' gradients, for each variable."""
    return [
        (functools.reduce(_plus, [g for g, _ in column]), column[0][1])
        for column in zip(*terms, strict=True)
    ]


def _plus(a: Any, b: Any) -> Any:
    if isinstance(a, Tensor):
        return a + b
    indices, values = nf.concatenate([a.indices, b.indices]), nf.concatenate([a.values, b.values])
    return a._replace(indices=indices, values=values)


def _times(share: Tensor, x: Tensor) -> Tensor:
    """A share of 0 gives 0, even of inf or NaN, which would else spoil every later window."""
    return nf.where(share > 0, share.astype(x.dtype) * x, 0)


def _copy(x: Tensor) -> Tensor:
    return scalars.call(scalars.COPY, x)


def _is_last_batch(roots: list[Tensor], graph: Graph) -> Tensor:
    """Whether the run ends a dataset that `roots` depend on."""
    used = set(ancestors(roots))
    read = [(data, draw) for data, (draw, _) in graph._readers.items() if draw in used]
    sized = tuple((draw.attrs["path"], data._batches) for data, draw in read if not data._is_stream)
    is_last = apply(state.IS_LAST, [], BOOL, graph=graph, datasets=sized)
    # Apart from the others, which a run that is cut must ask before their counters advance.
    ends = [data._is_last(d) for data, d in read if data._is_stream and data._epochs is not None]
    return is_last | apply(state.IS_LAST, ends, BOOL, datasets=()) if ends else is_last
