"""`Accumulate`, which makes one update from several micro-batches inside the native loop."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numflow._arguments import integer
from numflow.declarations.readers import datasets_in
from numflow.declarations.training_ops import LOSS_SUMS, AccumulationWindow
from numflow.errors import FailedPreconditionError, InvalidArgumentError
from numflow.graph import context
from numflow.graph.build import apply
from numflow.graph.core import Graph, Node, Operation, Slot, Tensor, Variable, type_of
from numflow.graph.dtypes import BOOL, INT64
from numflow.graph.walk import ancestors, explain, graph_of
from numflow.ops import api as ops
from numflow.ops.math import elementwise, scalars
from numflow.ops.stateful import state
from numflow.optimizers.contribution import Contribution, Pairs, StepSpec, WeightedGradients
from numflow.optimizers.sparse.window import HeldRows
from numflow.optimizers.sync import SyncReplicas
from numflow.optimizers.update_rule import Rule
from numflow.optimizers.variants import Variant
from numflow.optimizers.wrapper import Wrapper, for_sending


class _LossSum(Slot, state.Totals):
    """A sum over a window's losses. No update depends on it, and users see no variable for it."""

    __slots__ = ()


class _RunningMean(NamedTuple):
    """The weighted mean of one term's gradients. `dense` means nothing while `weight` is 0.

    Attributes:
        rows: For the variables whose gradients are sparse.
        loss_sums: The sums of weight times loss, and of the weights, over the runs that have added
            their loss. They mean nothing while `weight` is 0.
    """

    weight: Variable
    dense: dict[Variable, Variable]
    rows: dict[Variable, HeldRows]
    loss_sums: tuple[Variable, ...]

    def held(self, like: WeightedGradients) -> WeightedGradients:
        """Builds the mean as it stands, of the gradients and the loss that `like` has."""
        pairs: Pairs = [
            (ops.where(self.weight > 0, self.dense[w], 0), w)
            if w in self.dense
            else (self.rows[w].mean(self.weight), w)
            for _, w in like.pairs
        ]
        loss = None if like.loss is None else _ratio(*self._held_loss())
        return WeightedGradients(self.weight, pairs, loss)

    def add_loss(self, term: WeightedGradients) -> tuple[Tensor | None, list[Node]]:
        """The mean loss that includes `term`, and the ops that keep it."""
        if term.loss is None:
            return None, []
        added = _times(term.weight, term.loss), term.weight
        sums = [old + new for old, new in zip(self._held_loss(), added, strict=True)]
        return _ratio(*sums), [x.assign(new) for x, new in zip(self.loss_sums, sums, strict=True)]

    def forget(self, term: WeightedGradients, held: Tensor, ends: Tensor) -> list[Node]:
        """The ops that empty the means of frozen variables, which may be unfrozen in any run."""
        trained = {w for _, w in term.pairs}
        dense = [mean for w, mean in self.dense.items() if w not in trained]
        counts = [kept.count for w, kept in self.rows.items() if w not in trained]
        return [
            *(state.write(state.ASSIGN, mean, 0, when=held == 0) for mean in dense),
            *(count.assign(ops.where(ends, 0, count)) for count in counts),
        ]

    def _held_loss(self) -> list[Tensor]:
        return [ops.where(self.weight > 0, x, 0) for x in self.loss_sums]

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
        prefixes: What the names of each term's variables start with.
        totals: The counts and weights. Setting these to 0, as `clear` does, empties the window.
    """

    held: Variable
    means: list[_RunningMean]
    prefixes: tuple[str, ...]
    totals: list[Variable]
    clear: Operation


class Accumulated(NamedTuple):
    """What one run of a training op does with its window.

    Attributes:
        contribution: Adds the run's batch, and hands in the mean if the window then ends.
        remainder: Hands in what the window holds, if it holds anything, and empties it.
        is_last: Whether the run ends its data.
        loss_sums: The writes that keep the mean loss, unless `contribution` has them.
    """

    window: WindowState
    contribution: Contribution
    remainder: Contribution
    is_last: Tensor
    loss_sums: list[Node]


class Accumulate(Wrapper):
    """Gives `optimizer` the weighted mean of the gradients of `every` runs, as one update.

    The global step, schedules and the optimizer's clipping follow the updates. If the loss is a
    mean over `weight` things, the update is that of the joined batch. With an `every` of 0 or 1,
    each run is an update.

    Args:
        optimizer: An update rule, or a `SyncReplicas`. Then each worker hands in the mean of its
            own `every` runs.
        every: A whole number, an integer scalar tensor such as a variable that a hook sets, or a
            function from the global step to either. A window ends as soon as it has that many runs.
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
        every: int | Tensor | Callable[[Tensor], Any],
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
        is_number = not (isinstance(every, Tensor) or callable(every))
        self._every = (integer("every", every) or 1) if is_number else every
        self._drops_remainder = drop_remainder
        self._windows: dict[tuple[frozenset[tuple[Variable, bool]], int], WindowState] = {}
        self._flushes: dict[Variable, Operation] = {}  # By the count of each one's window.
        self._flush: Operation | None = None

    @property
    def every(self) -> int | Tensor | Callable[[Tensor], Any]:
        """The size of a window, as it was given; 1 in place of 0."""
        return self._every

    @property
    def flush(self) -> Operation:
        """An operation that makes an update of the micro-batches held, if there are any."""
        if self._flush is None:
            raise FailedPreconditionError(
                "Accumulate has nothing to flush before its minimize or apply_gradients is called."
            )
        return self._flush

    def _apply(self, spec: StepSpec) -> Variant:
        inner = self._wrapped
        workers = inner._replicas_to_aggregate if isinstance(inner, SyncReplicas) else None
        every = self._size_in(spec.rate.graph)
        window, contribution, remainder, is_last, sums = self._accumulated(spec, every, workers)
        applied, flushing = inner._submit(contribution, spec), inner._submit(remainder, spec)
        if window.held not in self._flushes:
            self._flushes[window.held] = ops.group(flushing.effects)
            self._flush = ops.group(*self._flushes.values())
        flush, is_due = self._flushes[window.held], contribution.is_due
        close = window.clear if self._drops_remainder else flush
        update, flushed = (x.update._replace(optimizer=self) for x in (applied, flushing))
        assert is_due is not None
        record = AccumulationWindow(
            window.held, every, is_due, is_last, close, flush, flushed, tuple(sums)
        )
        return Variant(applied.effects, update, record, tuple(flushing.effects))

    def _size_in(self, graph: Graph) -> int | Tensor:
        """Builds the number of runs that fill the current window."""
        every = self._every
        return _checked_size(every(graph.global_step) if callable(every) else every)

    def _accumulated(self, spec: StepSpec, every: int | Tensor, workers: int | None) -> Accumulated:
        """Builds one run's use of the window, for an update from several `workers` if given."""
        graph = graph_of([spec.rate, self._given_weight, every])
        most = 2 if isinstance(every, Tensor) else every  # All that matters is whether it is 1.
        terms = self._weighted_terms(spec, most * (workers or 1))
        batch = Contribution(for_sending(terms) if workers else terms)
        window = self._window(spec, len(terms))
        is_full = window.held + 1 >= every
        is_last = _is_last_batch([*batch.tensors, *(term.weight for term in terms)], graph)
        ends = is_full | is_last
        is_due = is_full if self._drops_remainder else ends
        is_held = ~is_due
        effects: list[Node] = [window.held.assign(ops.where(ends, 0, window.held + 1))]
        sums: list[Node] = []
        means, held = [], []
        for running, whole in zip(window.means, batch.terms, strict=True):
            term = whole._replace(pairs=spec.without_frozen(whole.pairs))
            mean, holding = running.add(term, is_held, ends)
            loss, adding = running.add_loss(term)
            means.append(mean._replace(loss=loss))
            held.append(running.held(term))
            effects += holding + running.forget(term, window.held, ends)
            # A worker always sends its loss, since another's hook may be due.
            (effects if workers else sums).extend(adding)
        remainder = Contribution(held, window.held > 0, [window.clear], is_remainder=True)
        return Accumulated(window, Contribution(means, is_due, effects), remainder, is_last, sums)

    def _window(self, spec: StepSpec, terms: int) -> WindowState:
        """The window for one set of variables. It is made on first use, and grows on unfreezing."""
        is_dense = {w: isinstance(g, Tensor) for g, w in spec.pairs}
        key = frozenset(x for x in is_dense.items() if x[0] not in spec.unfrozen), terms
        if key not in self._windows:
            prefix = f"window_{len(self._windows)}/" if self._windows else ""
            held = self._new_variable(f"{prefix}count", np.int64(0))
            prefixes = prefix, *(f"{prefix}term_{i}/" for i in range(1, terms))
            means = [self._running_mean(x) for x in prefixes]
            totals = [held, *(mean.weight for mean in means)]
            clear = ops.group([x.assign(0) for x in totals])
            self._windows[key] = WindowState(held, means, prefixes, totals, clear)
        window = self._windows[key]
        for mean, prefix in zip(window.means, window.prefixes, strict=True):
            make = functools.partial(self._new_variable_for, prefix)
            for w in (w for w in is_dense if w not in mean.dense and w not in mean.rows):
                if is_dense[w]:
                    mean.dense[w] = make(w, "mean", ops.zeros_like(w))
                else:
                    kept = mean.rows[w] = HeldRows(w, make)
                    window.totals.append(kept.count)
                    window.clear.controls += (kept.count.assign(0),)
        return window

    def _new_variable_for(self, prefix: str, w: Variable, role: str, initial: Any) -> Variable:
        return self._new_variable(f"{w.name}/{prefix}{role}", initial)

    def _running_mean(self, prefix: str) -> _RunningMean:
        """Makes the mean of one term, at first for no variable."""
        weight = self._new_variable(f"{prefix}weight", np.float64(0))
        with context.setting(context.SCOPE, f"{LOSS_SUMS}{weight.name}/"):
            sums = tuple(_LossSum(np.float64(0), role) for role in ("loss", "weight"))
        return _RunningMean(weight, {}, {}, sums)


def _checked_size(every: Any) -> int | Tensor:
    """Checks a window's size: a number now, and a tensor's value in each run."""
    if not isinstance(every, Tensor):
        return integer("every", every) or 1
    if every.shape or every.dtype.kind not in "iu":
        complaint = f"is {type_of(every)}, but Accumulate's every must be an integer scalar"
        advice = "" if every.shape else '; round it and use astype("int64")'
        raise InvalidArgumentError(explain(every, complaint + advice))
    size = every.astype(INT64)
    with context.setting(context.SOURCE, every):
        is_valid = elementwise.require(
            size >= 0, "is {value}, but every must not be negative", size
        )
    return ops.where(is_valid, size, 1)


def _ratio(total: Tensor, weight: Tensor) -> Tensor:
    return ops.where(weight > 0, total / weight, 0)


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
