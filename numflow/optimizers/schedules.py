"""Learning rates as functions of the global step, which is 0 for the first update.

They are built from ops, so they run inside the step, and resume with it. A length of 0 steps
turns a schedule off, and leaves its `rate`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numflow as nf
from numflow._arguments import INT64_MAX, integer, real
from numflow.graph.tensor import Tensor

Schedule = Callable[[Any], Tensor]


def _progress(step: Any, steps: int) -> Tensor:
    return nf.clip(nf.cast(step, "float64") / (steps or math.inf), 0, 1)


def warmup(rate: float | Schedule, steps: int) -> Schedule:
    """Rises in `steps` equal steps to `rate`. If that is a schedule, its count starts there."""
    steps = integer("steps", steps)
    rate = rate if callable(rate) else real("rate", rate)

    def schedule(step: Any) -> Tensor:
        share = _progress(step + 1, max(steps, 1))
        return share * (rate(nf.maximum(step - steps, 0)) if callable(rate) else rate)

    return schedule


def linear_decay(rate: float, steps: int, *, final: float = 0.0) -> Schedule:
    """A straight line from `rate` to `final` at `steps`, where it stays."""
    rate, final, steps = real("rate", rate), real("final", final), integer("steps", steps)
    return lambda step: final + (rate - final) * (1 - _progress(step, steps))


def cosine_decay(rate: float, steps: int, *, final: float = 0.0) -> Schedule:
    """Half a cosine wave from `rate` to `final` at `steps`, where it stays."""
    rate, final, steps = real("rate", rate), real("final", final), integer("steps", steps)
    return lambda step: final + (rate - final) * (1 + nf.cos(math.pi * _progress(step, steps))) / 2


def step_decay(rate: float, every: int, *, factor: float = 0.1) -> Schedule:
    """`rate`, times `factor` after each `every` updates."""
    rate, factor = real("rate", rate), real("factor", factor)
    every = integer("every", every) or INT64_MAX
    return lambda step: rate * factor ** nf.cast(step // every, "float64")
