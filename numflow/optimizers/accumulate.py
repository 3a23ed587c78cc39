"""`Accumulate`, which makes one update from several micro-batches inside the native loop."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from numflow._arguments import integer
from numflow.declarations.readers import datasets_in
from numflow.declarations.training_ops import AccumulationWindow
from numflow.errors import FailedPreconditionError, InvalidArgumentError
from numflow.graph.build import apply
from numflow.graph.core import Graph, Node, Operation, Tensor, Variable
from numflow.graph.dtypes import BOOL
from numflow.graph.walk import ancestors, graph_of
from numflow.ops import api as ops
from numflow.ops.math import scalars
from numflow.ops.stateful import state
from numflow.optimizers.contribution import Contribution, Pairs, WeightedGradients
from numflow.optimizers.optimizer import Applied
from numflow.optimizers.sparse_window import HeldRows
from numflow.optimizers.sync import SyncReplicas
from numflow.optimizers.update_rule import Rule
from numflow.optimizers.wrapper import Wrapper


class _RunningMean(NamedTuple):
    """The weighted mean of one term's gradients. `dense` means nothing while `weight` is 0."""

    weight: Variable
    dense: dict[Variable, Variable]
    rows: dict[Variable, HeldRows]  # For the variables whose gradients are sparse.

    def held(self) -> WeightedGradients:
        """Builds the mean as it stands."""
        dense: Pairs = [(ops.where(self.weight > 0, mean, 0), w) for w, mean in self.dense.items()]
        rows: Pairs = [(kept.mean(self.weight), w) for w, kept in self.rows.items()]
        return WeightedGradients(self.weight, dense + rows)

    def add(
        self, term: WeightedGradients, is_held: Tensor, ends: Tensor
    ) -> tuple[WeightedGradients, list[Node]]:
        """The mean that includes `term`, and the ops that keep it or, if `ends`, forget it."""
        # A running mean, unlike a sum, cannot overflow, and the update has nothing to divide.
        total = self.weight + term.weight
        old, new = (ops.where(part > 0, part / total, 0) for part in (self.weight, term.weight))
        means: Pairs = []
        holding: list[Node] = []
        for g, w in term.pairs:
            if isinstance(g, Tensor):
                means.append((mean := _times(old, self.dense[w]) + _times(new, g), w))
                # Holding and updating each get a node, so the gradient's kernel can fuse into both.
                copy = scalars.call(scalars.COPY, mean)
                holding.append(state.write(state.ASSIGN, self.dense[w], copy, when=is_held))
            else:
                weighted = g._replace(values=_times(term.weight, g.values))
                means.append((self.rows[w].mean(total, weighted), w))
                holding += self.rows[w].add(weighted, is_held, ends)
        is_sound = ops.isfinite(total) & (term.weight >= 0)
        check = ops.check(is_sound, "A weight must be finite and not negative")
        effects = [check, self.weight.assign(ops.where(ends, 0, total)), *holding]
        return WeightedGradients(total, means), effects


class WindowState(NamedTuple):
    """The micro-batches since the last update.

    Attributes:
        held: How many micro-batches there are.
        means: Their running mean for each term of the loss.
        totals: The counts and weights. Setting these to 0, as `clear` does, empties the window.
        remainder: Hands in what the window holds, if it holds anything, and empties it.
    """

    held: Variable
    means: list[_RunningMean]
    totals: list[Variable]
    clear: Operation
    remainder: Contribution


class Accumulate(Wrapper):
    """Gives `optimizer` the weighted mean of the gradients of `every` runs, as one update.

    The global step, schedules and the optimizer's clipping follow the updates. If the loss is a
    mean over `weight` things, the update is that of the joined batch. With an `every` of 0 or 1,
    each run is an update.

    Args:
        optimizer: An update rule, or a `SyncReplicas`. Then each worker hands in the mean of its
            own `every` runs.
        weight: A scalar tensor. By default it is what the loss is a mean over: the total weight of
            a `weighted_mean`, or the run-time count of an `nf.mean`. For another loss it is the
            batch size, or 1 if there is none. If the loss adds means whose weights differ, each
            is averaged by its own, at the cost of a backward pass for each.
        drop_remainder: The last batch of a dataset ends a window, however short. This discards
            such a window, which is otherwise applied.
    """

    _wrapped: Rule | SyncReplicas

    def __init__(
        self,
        optimizer: Rule | SyncReplicas,
        every: int,
        *,
        weight: Tensor | float | None = None,
        drop_remainder: bool = False,
    ) -> None:
        if not isinstance(optimizer, Rule | SyncReplicas):
            raise InvalidArgumentError(
                "Accumulate needs an update rule, such as Adam, or a SyncReplicas, not "
                f"{optimizer!r}."
            )
        if isinstance(optimizer, SyncReplicas) and optimizer._given_weight is not None:
            if weight is not None:
                raise InvalidArgumentError(
                    "Give a weight to Accumulate or to SyncReplicas, not both."
                )
            weight = optimizer._given_weight
        super().__init__(optimizer, weight, None)
        self._every = integer("every", every) or 1
        self._drops_remainder = drop_remainder
        self._windows: dict[tuple[frozenset[tuple[Variable, bool]], int], WindowState] = {}
        self._flushes: dict[Variable, Operation] = {}  # By the count of each one's window.
        self._flush: Operation | None = None

    @property
    def flush(self) -> Operation:
        """An operation that makes an update of the micro-batches held, if there are any."""
        if self._flush is None:
            raise FailedPreconditionError(
                "Accumulate has nothing to flush before its minimize or apply_gradients is called."
            )
        return self._flush

    def _apply(self, pairs: Pairs, advance_step: bool) -> Applied:
        inner = self._wrapped
        workers = inner._replicas_to_aggregate if isinstance(inner, SyncReplicas) else 1
        window, contribution = self._accumulated(pairs, workers)
        effects = inner._submit(contribution, advance_step)
        if window.held not in self._flushes:
            self._flushes[window.held] = ops.group(inner._submit(window.remainder, advance_step))
            self._flush = ops.group(*self._flushes.values())
        close = window.clear if self._drops_remainder else self._flushes[window.held]
        assert contribution.is_due is not None
        record = AccumulationWindow(window.held, self._every, contribution.is_due, close)
        return Applied(effects, record)

    def _accumulated(self, pairs: Pairs, workers: int) -> tuple[WindowState, Contribution]:
        """The window for `pairs` and the mean with them, for an update from several `workers`."""
        graph = graph_of([pairs[0][1], self._given_weight])
        batch = Contribution(self._weighted_terms(pairs, self._every * workers))
        window = self._window({w: isinstance(g, Tensor) for g, w in pairs}, len(batch.terms))
        is_full = window.held + 1 >= self._every
        ends = is_full | _is_last_batch([*batch.tensors, *(t.weight for t in batch.terms)], graph)
        is_due = is_full if self._drops_remainder else ends
        is_held = ~is_due
        terms = zip(window.means, batch.terms, strict=True)
        added = [mean.add(term, is_held, ends) for mean, term in terms]
        effects = [op for _, holding in added for op in holding]
        effects.append(window.held.assign(ops.where(ends, 0, window.held + 1)))
        return window, Contribution([mean for mean, _ in added], is_due, effects)

    def _window(self, is_dense: dict[Variable, bool], terms: int) -> WindowState:
        """The window for one set of variables, which is made on first use."""
        key = frozenset(is_dense.items()), terms
        if key not in self._windows:
            prefix = f"window_{len(self._windows)}/" if self._windows else ""
            held = self._new_variable(f"{prefix}count", np.int64(0))
            prefixes = prefix, *(f"{prefix}term_{i}/" for i in range(1, terms))
            means = [self._running_mean(is_dense, x) for x in prefixes]
            rows = (kept.count for mean in means for kept in mean.rows.values())
            totals = [held, *(mean.weight for mean in means), *rows]
            clear = ops.group([x.assign(0) for x in totals])
            gradients = [mean.held() for mean in means]
            remainder = Contribution(gradients, held > 0, [clear], is_remainder=True)
            self._windows[key] = WindowState(held, means, totals, clear, remainder)
        return self._windows[key]

    def _running_mean(self, is_dense: dict[Variable, bool], prefix: str) -> _RunningMean:
        def make(w: Variable, role: str, initial: Any) -> Variable:
            return self._new_variable(f"{w.name}/{prefix}{role}", initial)

        weight = self._new_variable(f"{prefix}weight", np.float64(0))
        dense = {w: make(w, "mean", ops.zeros_like(w)) for w in is_dense if is_dense[w]}
        rows = {w: HeldRows(w, make) for w in is_dense if w not in dense}
        return _RunningMean(weight, dense, rows)


def _times(share: Tensor, x: Tensor) -> Tensor:
    """`share * x`. A share of 0 gives 0 even of inf or NaN, which would spoil later windows."""
    return ops.where(share > 0, share.astype(x.dtype) * x, 0)


def _is_last_batch(roots: list[Tensor], graph: Graph) -> Tensor:
    """Whether the run draws the last batch of a dataset that `roots` depend on."""
    used = set(ancestors(roots))
    read = [(data.source, data.draw) for data in datasets_in(graph) if data.draw in used]
    sized = tuple((draw.attrs["path"], x.total_batches) for x, draw in read if not x.is_stream)
    is_last = apply(state.IS_LAST, [], BOOL, graph=graph, datasets=sized)
    # Streams get a node of their own. They answer through a host op, and a run that is cut at host
    # ops must test the other datasets before that, while their counters have not yet advanced.
    asked = (x.is_last_batch(draw) for x, draw in read if x.epochs is not None)
    ends = [end for end in asked if end is not None]
    return is_last | apply(state.IS_LAST, ends, BOOL, datasets=()) if ends else is_last
