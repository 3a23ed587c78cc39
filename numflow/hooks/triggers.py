"""Triggers: when a `TriggeredHook` fires. They hold no state, so hooks may share one."""

from __future__ import annotations

import abc
from dataclasses import dataclass

from numflow._arguments import integer, real


class HookTrigger(abc.ABC):
    """The base of all triggers. Only a run that advances the global step can fire one."""

    @abc.abstractmethod
    def next_due(self, step: int, last_fired: float | None) -> int | float | None:
        """The next firing after `step`: a step (int), a deadline (float) or never (`None`).

        `last_fired` is the time of the last firing, or `None` before the first. Times and deadlines
        are on the clock of `time.monotonic`.
        """


@dataclass(frozen=True)
class StepHookTrigger(HookTrigger):
    """Fires on the run that brings the step to or past a multiple of `steps`, from `start_step`."""

    steps: int
    start_step: int = 0

    def __post_init__(self) -> None:
        integer("steps", self.steps, 1)
        integer("start_step", self.start_step)

    def next_due(self, step: int, last_fired: float | None) -> int:
        first = step + 1 if step >= self.start_step else int(self.start_step)
        return first + -first % int(self.steps)


@dataclass(frozen=True)
class TimeHookTrigger(HookTrigger):
    """Fires on the first step, then on the first that starts `seconds` after the last firing."""

    seconds: float

    def __post_init__(self) -> None:
        real("seconds", self.seconds)

    def next_due(self, step: int, last_fired: float | None) -> int | float:
        return step + 1 if last_fired is None else last_fired + self.seconds


@dataclass(frozen=True)
class NoHookTrigger(HookTrigger):
    """Never fires. With `trigger_at_end`, the hook then fires only at the end."""

    def next_due(self, step: int, last_fired: float | None) -> None:
        return None
