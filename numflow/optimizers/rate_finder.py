"""The learning-rate range test, which trains briefly at a rising rate and watches the loss."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from numflow._arguments import integer, real
from numflow._memory import Array
from numflow.compiler.passes.prune import Pruned
from numflow.compiler.request import Request
from numflow.declarations.readers import datasets_in
from numflow.declarations.training_ops import TrainingOps, Update, updates_in
from numflow.errors import FailedPreconditionError, InvalidArgumentError
from numflow.graph.core import Node
from numflow.optimizers.quasi_newton.lbfgs import LBFGS
from numflow.optimizers.sync import SyncReplicas
from numflow.runtime import requests
from numflow.runtime.executable import EndOfData
from numflow.runtime.session import Session, engine_of

Feeds = Mapping[Any, Any] | Callable[[], Mapping[Any, Any]] | None

_MIN_STEPS = 10
_MAX_SKIPS = 100  # With more bad batches in one update, it is the weights that are bad.
_SMOOTHING_DECADES = 0.25  # The standard deviation of the smoothing window, in log10 of the rate.
_DIVERGENCE = 4  # How many times its first size the loss may rise above its lowest value.


@dataclass(frozen=True, eq=False, repr=False)
class RateSearch:
    """The result of `find_learning_rate`.

    Attributes:
        rates: The rates that were tried, until the loss diverged.
        losses: The loss at each of those updates.
    """

    rates: Array
    losses: Array

    @property
    def smoothed(self) -> Array:
        """The losses, averaged over neighbouring rates."""
        decades = np.log10(self.rates)
        # The window reaches at least the next rate, however coarse the search was.
        width = max(_SMOOTHING_DECADES, np.diff(decades).max(initial=0))
        weights = (np.exp(-0.5 * ((decades - x) / width) ** 2) for x in decades)
        return np.array([np.average(self.losses, weights=each) for each in weights])

    @property
    def suggestion(self) -> float:
        """The rate at which the smoothed loss falls fastest. Recovering from a spike is no fall."""
        changes = np.diff(np.minimum.accumulate(self.smoothed))
        if not changes.any() or self.losses.min() == self.losses.max():
            raise FailedPreconditionError(
                f"The loss did not fall at any rate from {self.rates[0]:.3g} to "
                f"{self.rates[-1]:.3g}. Try another start= or end=."
            )
        return float(self.rates[changes.argmin()])

    def plot(self, axes: Any = None) -> Any:
        """Draws the loss against the rate on Matplotlib's `axes`, or new ones, and returns them."""
        if axes is None:
            from matplotlib import pyplot

            axes = pyplot.subplots()[1]
        axes.plot(self.rates, self.losses, color="lightgrey")
        axes.plot(self.rates, self.smoothed)
        axes.set(xscale="log", xlabel="learning rate", ylabel="loss")
        with contextlib.suppress(FailedPreconditionError):
            axes.axvline(self.suggestion, linestyle=":")
        return axes

    def __repr__(self) -> str:
        try:
            return f"<RateSearch of {len(self.rates)} rates, which suggests {self.suggestion:.3g}>"
        except FailedPreconditionError as error:
            return f"<RateSearch: {error}>"


def find_learning_rate(
    session: Session,
    train: Any,
    *,
    start: float = 1e-7,
    end: float = 10.0,
    steps: int = 100,
    feeds: Feeds = None,
) -> RateSearch:
    """Makes `steps` updates with `train`, at rates that rise geometrically from `start` to `end`.

    It stops early if the loss diverges. It trains a copy of the session, so the session stays as
    it is and no hook is called. Each rate replaces the optimizer's schedule and `lr_scale`. Data
    that ends starts again. `feeds` is a dict, or a function that returns one for each run. If the
    session may skip bad batches, as with `NanGuard(skip=True)`, the search skips them.
    """
    start, steps = real("start", start, np.finfo(float).tiny), integer("steps", steps, _MIN_STEPS)
    if real("end", end) <= start:
        raise InvalidArgumentError(f"end must be above start, which is {start:g}, not {end:g}.")
    engine, graph = engine_of(session), session.graph
    op = requests.find(graph, train)
    update, rates, losses = _update_of(op), np.geomspace(start, end, steps), list[float]()
    TrainingOps.of(graph).keep_window_losses()
    with Session(graph, device=engine.device_name, seed=session.job.seed) as trial:
        trial.restore(session.snapshot())
        skips: list[int] = []

        def skip(step: int, error: Exception) -> bool:
            skips.append(step)
            return True

        for checker in engine.checks.checkers:
            if checker.on_failure:
                trial.add_checks(checker.make_checks, on_failure=skip)
        for rate in rates:
            loss = _update_once(trial, op, update, rate, feeds, skips)
            if not math.isfinite(loss) or _has_diverged(losses, loss):
                break
            losses.append(loss)
    if not losses:
        raise FailedPreconditionError(f"The loss is {loss} before any update.")
    return RateSearch(rates[: len(losses)], np.array(losses))


def _update_of(op: Node) -> Update:
    """The one update that `op` makes. Refuses any op that a copy of the session could not run."""
    run = Pruned(Request(op.graph, (), (op,)))
    updates, needed = updates_in(op.graph, set(run.running)), set(run.nodes)
    if len(updates) != 1 or updates[0].loss is None:
        raise InvalidArgumentError(
            f"find_learning_rate needs the result of one optimizer's minimize, not {op!r}."
        )
    if isinstance(updates[0].optimizer, LBFGS):
        raise InvalidArgumentError("LBFGS has no learning rate to find: it searches for its steps.")
    optimizers = (x for o in op.graph.optimizers for x in (o, getattr(o, "optimizer", None)))
    if any(isinstance(optimizer, SyncReplicas) for optimizer in optimizers):
        raise InvalidArgumentError(
            "find_learning_rate cannot try an update that several workers share. Search in a "
            "graph without SyncReplicas."
        )
    for reader in datasets_in(op.graph):
        if reader.draw in needed and not reader.source.can_be_read_twice():
            raise reader.source.error(
                "has a function that returns the same iterator each time, so find_learning_rate "
                "would use up the session's batches. Make a new iterator in each call"
            )
    return updates[0]


def _update_once(
    trial: Session, op: Node, update: Update, rate: float, feeds: Feeds, skips: list[int]
) -> float:
    """Runs `op` until it has made an update at `rate`, and returns the update's loss, or NaN.

    `skips` gains an item whenever a run is skipped.
    """
    skips.clear()
    scheduled, scale = update.rate.inputs  # A rule may read these in place of their product.
    while (skipped := len(skips)) < _MAX_SKIPS:
        fed = {**((feeds() if callable(feeds) else feeds) or {}), scheduled: rate, scale: 1.0}
        run = functools.partial(trial.run, (update.loss, update.is_applied), fed, targets=op)
        try:
            loss, is_applied = run()
        except EndOfData:
            for reader in datasets_in(trial.graph):
                trial.rewind(reader.dataset)
            loss, is_applied = run()
        if len(skips) == skipped and (is_applied is None or is_applied):
            return float(loss.item())
    return math.nan


def _has_diverged(losses: list[float], loss: float) -> bool:
    """Whether `loss` is far above the earlier ones. A noisy batch alone must not end the search."""
    early = losses[:_MIN_STEPS]
    return len(early) == _MIN_STEPS and loss > min(losses) + _DIVERGENCE * max(map(abs, early))
