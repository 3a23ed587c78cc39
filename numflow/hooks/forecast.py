"""The step at which training is expected to end."""

from __future__ import annotations

from collections.abc import Iterable

from numflow.compiler.lower import Request
from numflow.hooks.registered import Registered
from numflow.hooks.stopping import StopAtStep
from numflow.runtime.engine import Engine
from numflow.runtime.loop import Loop


def last_step(
    engine: Engine, hooks: Iterable[Registered], request: Request, loop: Loop | None
) -> int | None:
    limits = [x.hook.last_step for x in hooks if isinstance(x.hook, StopAtStep)]
    survey = engine.survey(request)
    if loop and loop.advance and loop.has_limit:
        limits.append(engine.step + (loop.limit - loop.done) * loop.advance)
    if survey.advance and survey.always_advances and (loop is None or len(loop.requests) == 1):
        for dataset, (draw, _) in engine.graph._readers.items():
            if draw in survey.draws and dataset._epochs is not None:
                drawn = int(engine.device.read(draw.inputs[0].name))
                left = dataset._epochs * dataset.steps_per_epoch - drawn
                limits.append(engine.step + left * survey.advance)
    return min(limits, default=None)
