"""Predictions about runs that have not been made yet: where training ends, and when it updates."""

from __future__ import annotations

from collections.abc import Iterable

from numflow.compiler.passes.prune import Pruned
from numflow.compiler.request import Request
from numflow.declarations.readers import datasets_in
from numflow.declarations.training_ops import TrainingOps
from numflow.graph.core import Tensor
from numflow.graph.walk import ancestors
from numflow.runtime.additions.joining import can_add
from numflow.runtime.engine import Engine
from numflow.runtime.loop import Loop
from numflow.runtime.prepared import PreparedRun, RunEffects


def last_step(
    engine: Engine, stops: Iterable[int], run: PreparedRun, loop: Loop | None
) -> int | None:
    """The earliest known step at which training ends: one of `stops`, or the loop's or data's."""
    limits = list(stops)
    if loop and loop.advance and loop.has_limit:
        limits.append(engine.step + (loop.limit - loop.done) * loop.advance)
    effects, counters = run.effects, run.derive(_Counters)
    windows = counters.windows(engine, effects) if counters.has_fixed_windows else []
    is_regular = len(windows) == len(effects.conditions) <= 1
    if effects.advance and is_regular and (loop is None or len(loop.runs) == 1):
        [(held, every)] = windows or [(0, 1)]
        for left in (n for n in counters.batches_left(engine, effects) if n is not None):
            limits.append(engine.step + -(-(held + left) // every) * effects.advance)
    return min(limits, default=None)


def runs_before_update(engine: Engine, run: PreparedRun) -> int:
    """How many runs like `run` are sure to only accumulate, and leave the step alone."""
    effects, counters = run.effects, run.derive(_Counters)
    windows = counters.windows(engine, effects)
    if not windows or len(windows) < len(effects.conditions):
        return 0
    runs = [every - held for held, every in windows]
    runs += [left or 0 for left in counters.batches_left(engine, effects)]
    return max(min(runs) - 1, 0)


def is_endless(loop: Loop) -> bool:
    """Whether a loop trains until it is stopped."""
    sources = (x.source for x in datasets_in(loop.engine.graph) if x.draw in loop.draws)
    return loop.advance != 0 and not loop.has_limit and all(x.epochs is None for x in sources)


class _Counters:
    """The counters of a graph's accumulation windows and finite datasets."""

    def __init__(self, request: Request) -> None:
        updates = TrainingOps.of(request.graph).all
        self._windows = {x.window.is_due: x.window for x in updates if x.window}
        self.has_fixed_windows = all(isinstance(x.every, int) for x in self._windows.values())
        self._request = request
        self._sizes: dict[Tensor, Request | None] = {}
        finite = (x for x in datasets_in(request.graph) if x.source.epochs is not None)
        self._datasets = [(x.draw, x.source.total_batches) for x in finite]

    def windows(self, engine: Engine, effects: RunEffects) -> list[tuple[int, int]]:
        """The number of runs held, and the size, of each window that gates a run's update.

        A size that may change within the window counts as 0, so that any run may be an update.
        """
        gating = filter(None, map(self._windows.get, effects.conditions))
        return [(int(engine.device.read(x.held.name)), self._size(engine, x.every)) for x in gating]

    def _size(self, engine: Engine, every: int | Tensor) -> int:
        if isinstance(every, int):
            return every
        if every not in self._sizes:
            graph, run, needed = every.graph, Pruned(self._request), ancestors([every])
            changing = {*run.writes, *run.fed} - {graph.global_step}
            is_steady = changing.isdisjoint(needed) and can_add(Pruned(Request(graph, ())), every)
            self._sizes[every] = Request(graph, (every,), dry=True) if is_steady else None
        return int(engine.run(request, ())[0]) if (request := self._sizes[every]) else 0

    def batches_left(self, engine: Engine, effects: RunEffects) -> list[int | None]:
        """The batches left in each finite dataset that a run reads, or `None` for a stream."""
        return [
            None if total is None else total - int(engine.device.read(draw.inputs[0].name))
            for draw, total in self._datasets
            if draw in effects.draws
        ]
