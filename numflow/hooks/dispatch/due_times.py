"""Which hooks are due for the next run, and how far a native loop may go without them."""

from __future__ import annotations

import math
import numbers
import time

from numflow._arguments import INT64_MAX
from numflow.errors import InvalidArgumentError
from numflow.hooks.dispatch.adapter import HookAdapter
from numflow.hooks.dispatch.manager import Answers

Hooks = tuple[HookAdapter, ...]


class DueTimes:
    """The hooks' `answers` to `next_due` at one step. The hooks in `always` see every run.

    In the methods, `advance` is the most that a run adds to the step. If it is `None`, that cannot
    be known beforehand, and a hook that waits for a step sees every run.
    """

    def __init__(self, answers: Answers, always: Hooks, step: int) -> None:
        self._always, self._step = always, step
        self._steps: Answers = []
        self._deadlines: Answers = []
        self._first_step: float = math.inf
        for answer in answers:
            hook, due = answer
            if type(due) is int or isinstance(due, numbers.Integral):
                self._steps.append(answer)
                if due < self._first_step:
                    self._first_step = int(due)
            elif type(due) is float or isinstance(due, numbers.Real):
                self._deadlines.append(answer)
            else:
                raise InvalidArgumentError(
                    f"next_due of the hook {hook.name} gave {due!r}, not a step or a deadline."
                )

    def due(self, advance: int | None) -> Hooks:
        """The hooks that are due for the next run."""
        found = self._always
        if advance != 0 and self._steps:
            reach = math.inf if advance is None else self._step + advance
            if self._first_step <= reach:
                found += tuple([hook for hook, step in self._steps if step <= reach])
        if self._deadlines:
            now = time.monotonic()
            found += tuple([hook for hook, deadline in self._deadlines if deadline <= now])
        return found

    def is_next(self, hook: HookAdapter) -> bool:
        """Whether `hook` has asked for the very next step, or sees every run."""
        return hook.sees_every_run or any(x is hook and n <= self._step + 1 for x, n in self._steps)

    def last_free_step(self, advance: int | None) -> int:
        """The step at which a native loop must return, since one more run could make a hook due."""
        if advance == 0 or not self._steps:
            return INT64_MAX
        return self._step if advance is None else min(int(self._first_step) - advance, INT64_MAX)

    def seconds_left(self) -> float:
        """The time until the earliest deadline."""
        if not self._deadlines:
            return math.inf
        return min(float(deadline) for _, deadline in self._deadlines) - time.monotonic()
