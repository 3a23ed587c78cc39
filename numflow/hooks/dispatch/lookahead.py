"""What can be told of runs before they are made."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from numflow.compiler.passes.lower import Request
from numflow.runtime.engine import Engine, Survey
from numflow.runtime.loop import Loop


def last_step(
    engine: Engine, hooks: Iterable[Any], request: Request, loop: Loop | None
) -> int | None:
    limits = [x.hook.last_step for x in hooks if hasattr(x.hook, "_sets_last_step")]
    survey = engine.survey(request)
    if loop and loop.advance and loop.has_limit:
        limits.append(engine.step + (loop.limit - loop.done) * loop.advance)
    windows = _windows(engine, survey)
    is_regular = len(windows) == len(survey.conditions) <= 1
    if survey.advance and is_regular and (loop is None or len(loop.requests) == 1):
        [(held, every)] = windows or [(0, 1)]
        for left in (n for n in _batches_left(engine, survey) if n is not None):
            limits.append(engine.step + -(-(held + left) // every) * survey.advance)
    return min(limits, default=None)


def quiet_runs(engine: Engine, survey: Survey) -> int:
    """How many such runs will only accumulate, and leave the step alone."""
    windows = _windows(engine, survey)
    if not windows or len(windows) < len(survey.conditions):
        return 0
    runs = [every - held for held, every in windows]
    return max(min(runs + [left or 0 for left in _batches_left(engine, survey)]) - 1, 0)


def _windows(engine: Engine, survey: Survey) -> list[tuple[int, int]]:
    """How many runs each holds, and how many fill it."""
    found = filter(None, map(engine.graph._windows.get, survey.conditions))
    return [(int(engine.device.read(count.name)), every) for count, every in found]


def _batches_left(engine: Engine, survey: Survey) -> list[int | None]:
    """Of each dataset that has an end. A stream's may come at any time."""
    return [
        None
        if dataset._is_stream
        else dataset._batches - int(engine.device.read(draw.inputs[0].name))
        for dataset, (draw, _) in engine.graph._readers.items()
        if draw in survey.draws and dataset._epochs is not None
    ]
