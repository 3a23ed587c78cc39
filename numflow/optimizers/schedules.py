"""Learning rates as functions of the global step, which is 0 for the first update.

Schedules are built from ops, so they run inside the step, and resume with it. A length of 0 steps
turns a schedule off, which leaves the constant `rate`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from numflow._arguments import INT64_MAX, integer, real
from numflow.graph.core import Tensor
from numflow.ops import api as ops

Schedule = Callable[[Any], Tensor]


def _progress(step: Any, steps: int) -> Tensor:
    return ops.clip(ops.cast(step, "float64") / (steps or math.inf), 0, 1)


def warmup(rate: float | Schedule, steps: int) -> Schedule:
    """A rise to `rate` in `steps` equal steps. If `rate` is a schedule, it starts after those."""
    steps = integer("steps", steps)
    rate = rate if callable(rate) else real("rate", rate)

    def schedule(step: Any) -> Tensor:
        share = _progress(step + 1, max(steps, 1))
        return share * (rate(ops.maximum(step - steps, 0)) if callable(rate) else rate)

    return schedule


def linear_decay(rate: float, steps: int, *, final: float = 0.0) -> Schedule:
    """A straight line from `rate` to `final` at `steps`, where it stays."""
    rate, final, steps = real("rate", rate), real("final", final), integer("steps", steps)
    return lambda step: final + (rate - final) * (1 - _progress(step, steps))


def cosine_decay(rate: float, steps: int, *, final: float = 0.0) -> Schedule:
    """Half a cosine wave from `rate` to `final` at `steps`, where it stays."""
    rate, final, steps = real("rate", rate), real("final", final), integer("steps", steps)
    return lambda step: final + (rate - final) * (1 + ops.cos(math.pi * _progress(step, steps))) / 2


def step_decay(rate: float, every: int, *, factor: float = 0.1) -> Schedule:
    """`rate`, times `factor` after each `every` updates."""
    rate, factor = real("rate", rate), real("factor", factor)
    every = integer("every", every) or INT64_MAX
    return lambda step: rate * factor ** ops.cast(step // every, "float64")
