"""The hook that keeps an average of the weights, inside the native loop."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from numflow._arguments import integer, real
from numflow._memory import Array
from numflow.errors import FailedPreconditionError
from numflow.graph.core import Graph, Node, Tensor, Variable
from numflow.hooks.run import SessionRunContext
from numflow.hooks.spec import Hook, hookimpl
from numflow.hooks.support.status import GraphStatus, SessionStatus
from numflow.ops import api as ops
from numflow.runtime.accumulators.sparse import IndexedSlices
from numflow.runtime.session import Session


class _Average(NamedTuple):
    """The state of one variable's average.

    A row of a sparse table is constant between its updates. So its average is brought up to date
    only just before the row changes, and when the average is read.

    Attributes:
        updates: The number of updates since averaging began.
        included: For each row of a sparse table, how many of those updates `value` includes.
        current: The average of all those updates, or the variable itself if there are none.
    """

    value: Variable
    updates: Variable
    included: Variable | None
    current: Tensor


class AverageWeights(Hook):
    """Averages the weights and batch-norm statistics after each update. Training is unchanged.

    The result of the update k steps ago counts in proportion to `decay` ** k, and the initial
    weights do not count. With `decay=None`, all updates count alike. Averaging begins with the
    update that starts from `start_step`; until then, the average is the weights themselves.
    """

    declares_all_metrics = True

    def __init__(self, decay: float | None = 0.999, *, start_step: int = 0) -> None:
        self.decay = None if decay is None else real("decay", decay, below=1)
        self.start_step = integer("start_step", start_step)
        self._graph: Graph | None = None
        self._is_applied = False
        self._averages: dict[Variable, _Average] = {}
        self._shared_targets: dict[Variable, list[Node]] = {}
        self._writers: dict[Variable, set[Any]] = {}

    @property
    def variables(self) -> list[Variable]:
        """The variables in which the hook keeps the averages."""
        return [x for average in self._averages.values() for x in average[:3] if x is not None]

    @property
    def extra_weights(self) -> list[Variable]:  # type: ignore[override]
        """`variables`, which hooks that keep the best weights keep with them."""
        return self.variables

    def values(self, session: Session) -> dict[Variable, Array]:
        """The average of each variable that is trained, in the form that `session.set` takes."""
        if session.graph is not self._graph:
            raise FailedPreconditionError(
                "This AverageWeights has no averages for the session. List it among the hooks."
            )
        # After a stop, reading any weight makes `EarlyStopping` restore the best step's averages.
        session.get([*self._averages][:1])
        return dict(session.run({w: average.current for w, average in self._averages.items()}))

    @contextlib.contextmanager
    def applied(self, session: Session) -> Iterator[None]:
        """Puts the averages in place of the weights inside the block, to evaluate or save them.

        Training and reporting inside the block are refused.
        """
        with SessionStatus(session).lock:
            self._refuse_if_applied("apply them again")
            with session.substituting(self.values(session)):
                try:
                    self._is_applied = True
                    yield
                finally:
                    self._is_applied = False

    def begin(self, graph: Graph) -> None:
        self._graph, self._averages, self._shared_targets, self._writers = graph, {}, {}, {}

    def step_targets(self, optimizer: Any) -> list[list[Node]]:
        assert self._graph is not None
        rows = {w: g.indices for g, w in optimizer.gradients if isinstance(g, IndexedSlices)}
        status, writers, targets = GraphStatus(self._graph), self._writers, []
        current = status.trained_by
        # The average of a variable that has since been frozen goes on approaching its value.
        for w, optimizers in current.items():
            writers[w] = writers.get(w, set()) | optimizers
        for w in (w for w in writers if optimizer in writers[w]):
            if w not in self._averages:
                self._averages[w] = self._new_average(w, is_sparse=w in rows)
            is_frozen = optimizer not in current.get(w, ())
            if self._averages[w].included is not None and is_frozen:
                targets.append([self._count_op(w, is_frozen)])
            elif status.is_statistic(w) and len(writers[w]) > 1:
                # Optimizers that run together all update it, so they must share one op. That op
                # cannot ask any one of them for the new value, and lags by one update.
                if w not in self._shared_targets:
                    self._shared_targets[w] = self._update(w, w, None)
                targets.append(self._shared_targets[w])
            else:
                targets.append(self._update(w, optimizer.updated(w), rows.get(w), is_frozen))
        return targets

    def next_due(self, step: int) -> float | None:
        return 0.0 if self._is_applied else None

    def before_session_run(self, run_context: SessionRunContext) -> None:
        if run_context.trains:
            self._refuse_if_applied("train")

    @hookimpl(tryfirst=True)
    def on_metrics(self, session: Session, step: int, metrics: dict[str, Any]) -> None:
        # A listener would take the averages for the trained weights, and keep or save them.
        self._refuse_if_applied("report a metric")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_graph": None, "_averages": {}, "_shared_targets": {}, "_writers": {}}

    def _refuse_if_applied(self, action: str) -> None:
        if self._is_applied:
            raise FailedPreconditionError(
                f"Cannot {action} while the averaged weights are in place. Leave the block of "
                "AverageWeights.applied first."
            )

    def _new_average(self, w: Variable, is_sparse: bool) -> _Average:
        def variable(role: str, initial: Any) -> Variable:
            return Variable(initial, f"average_weights/{w.name}/{role}", trainable=False)

        value, count = variable("value", w), variable("count", np.int64(0))
        if not is_sparse:
            return _Average(value, count, None, ops.where(count > 0, value, w))
        included = variable("included", ops.zeros(w.shape[:1], "int64"))
        return _Average(value, count, included, self._blend(value, w, count - included, count))

    def _count_op(self, w: Variable, is_frozen: bool) -> Node:
        count = self._averages[w].updates
        has_begun: Any = w.graph.global_step >= self.start_step if self.start_step else True
        # After a rollback, a frozen variable may be one that has yet to be trained.
        return count.assign_add(ops.cast(count > 0 if is_frozen else has_begun, "int64"))

    def _update(
        self, w: Variable, updated: Tensor, rows: Tensor | None, is_frozen: bool = False
    ) -> list[Node]:
        """The ops that account for an update of `w` to `updated`, which changes only `rows`."""
        value, count, included, current = self._averages[w]
        tick = self._count_op(w, is_frozen)
        if included is None:
            return [tick, value.assign(self._blend(value, updated, None, count + 1))]
        if rows is None:
            return [tick, value.assign(current), included.assign(count)]
        old, weights, done = (ops.take(x, ops.maximum(rows, 0), 0) for x in (value, w, included))
        return [
            tick,
            value.assign_rows(rows, self._blend(old, weights, count - done, count)),
            included.assign_rows(rows, ops.broadcast_to(count, ops.shape(rows))),
        ]

    def _blend(self, old: Tensor, weights: Tensor, last: Tensor | None, count: Tensor) -> Tensor:
        """The average of `count` updates, of which the `last` gave `weights` and the rest `old`.

        `last` has a number for each row, or is `None` for 1.
        """
        whole = self._total_weight(count)
        share = (
            1 / whole if last is None else ops.where(count > 0, self._total_weight(last) / whole, 1)
        )
        share = ops.expand_dims(share, range(1, old.ndim)) if share.ndim else share
        share = share.astype(old.dtype)
        # An infinite weight, as in a mask, would otherwise make a NaN.
        return ops.where((share == 1) | (weights == old), weights, old + share * (weights - old))

    def _total_weight(self, count: Tensor) -> Tensor:
        """1 + decay + decay**2 + ..., with `count` terms."""
        terms = count.astype("float64")
        if self.decay is None:
            return terms
        if not self.decay:
            return ops.minimum(terms, 1)
        rate = math.log(self.decay)
        return ops.expm1(terms * rate) / math.expm1(rate)
