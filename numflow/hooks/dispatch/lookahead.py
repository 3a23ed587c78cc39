"""Predictions about runs that have not been made yet: where training ends, and when it updates."""

from __future__ import annotations

from collections.abc import Iterable

from numflow.declarations.training_ops import TrainingOps
from numflow.hooks.stopping import StopAtStep
from numflow.runtime.datasets import datasets_in
from numflow.runtime.engine import Engine
from numflow.runtime.loop import Loop
from numflow.runtime.prepared import RunEffects


def last_step(
    engine: Engine, hooks: Iterable[object], effects: RunEffects, loop: Loop | None
) -> int | None:
    """The earliest known step at which a `StopAtStep`, the loop or the data ends training."""
    limits = [hook.last_step for hook in hooks if isinstance(hook, StopAtStep)]
    if loop and loop.advance and loop.has_limit:
        limits.append(engine.step + (loop.limit - loop.done) * loop.advance)
    windows = _windows(engine, effects)
    is_regular = len(windows) == len(effects.conditions) <= 1
    if effects.advance and is_regular and (loop is None or len(loop.runs) == 1):
        [(held, every)] = windows or [(0, 1)]
        for left in (n for n in _batches_left(engine, effects) if n is not None):
            limits.append(engine.step + -(-(held + left) // every) * effects.advance)
    return min(limits, default=None)


def runs_before_update(engine: Engine, effects: RunEffects) -> int:
    """How many runs with `effects` are sure to only accumulate, and leave the step alone."""
    windows = _windows(engine, effects)
    if not windows or len(windows) < len(effects.conditions):
        return 0
    runs = [every - held for held, every in windows]
    return max(min(runs + [left or 0 for left in _batches_left(engine, effects)]) - 1, 0)


def is_endless(loop: Loop) -> bool:
    """Whether a loop trains until it is stopped."""
    sources = (x.source for x in datasets_in(loop.engine.graph) if x.draw in loop.draws)
    return loop.advance != 0 and not loop.has_limit and all(x.epochs is None for x in sources)


def _windows(engine: Engine, effects: RunEffects) -> list[tuple[int, int]]:
    """For each accumulation window that gates the step: the runs that it holds, and its size."""
    updates = TrainingOps.of(engine.graph).all
    windows = {x.window.is_due: x.window for x in updates if x.window}
    gating = [windows[x] for x in effects.conditions if x in windows]
    return [(int(engine.device.read(x.held.name)), x.every) for x in gating]


def _batches_left(engine: Engine, effects: RunEffects) -> list[int | None]:
    """The batches left in each finite dataset that a run reads, or `None` for a stream."""
    found: list[int | None] = []
    for x in datasets_in(engine.graph):
        if x.draw in effects.draws and x.source.epochs is not None:
            total, position = x.source.total_batches, x.draw.inputs[0]
            found.append(None if total is None else total - int(engine.device.read(position.name)))
    return found
