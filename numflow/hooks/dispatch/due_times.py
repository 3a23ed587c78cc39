"""Which hooks are due for the next run, and how far a native loop may go without them."""

from __future__ import annotations

import math
import numbers
import time
from collections.abc import Sequence

from numflow._arguments import INT64_MAX
from numflow.errors import InvalidArgumentError
from numflow.hooks.dispatch.adapter import HookAdapter


class DueTimes:
    """The hooks' answers to `next_due` at one step.

    In the methods, `advance` is the most that a run adds to the step. If it is `None`, that cannot
    be known beforehand, and a hook that waits for a step sees every run.
    """

    def __init__(self, hooks: Sequence[HookAdapter], step: int) -> None:
        self._hooks, self._step = hooks, step
        self._steps: dict[HookAdapter, int] = {}
        self._deadlines: dict[HookAdapter, float] = {}
        self._always: list[HookAdapter] = []
        for hook in hooks:
            if hook.sees_every_run:
                self._always.append(hook)
            try:
                due = hook.methods["next_due"](step) if hook.is_scheduled else None
            except BaseException as error:
                hook.annotate(error, "next_due")
                raise
            if due is None:
                pass
            elif type(due) is int or isinstance(due, numbers.Integral):
                self._steps[hook] = int(due)
            elif type(due) is float or isinstance(due, numbers.Real):
                self._deadlines[hook] = float(due)
            else:
                raise InvalidArgumentError(
                    f"next_due of the hook {hook.name} gave {due!r}, not a step or a deadline."
                )
            if hook.may_warn and (
                hook.sees_every_run or self._steps.get(hook, math.inf) <= step + 1
            ):
                hook.note_due_after(step)

    def due(self, advance: int | None) -> list[HookAdapter]:
        """The hooks that are due for the next run, in order."""
        if not self._steps and not self._deadlines:
            return self._always
        now = time.monotonic() if self._deadlines else 0.0
        reach = math.inf if advance is None else self._step + advance if advance else -math.inf
        found = []
        for hook in self._hooks:  # Before Python 3.12, a comprehension would cost a call.
            if (
                hook.sees_every_run
                or (hook in self._steps and self._steps[hook] <= reach)
                or (hook in self._deadlines and self._deadlines[hook] <= now)
            ):
                found.append(hook)
        return found

    def last_free_step(self, advance: int | None) -> int:
        """The step at which a native loop must return, since one more run could make a hook due."""
        if advance == 0 or not self._steps:
            return INT64_MAX
        return (
            self._step if advance is None else min(min(self._steps.values()) - advance, INT64_MAX)
        )

    def seconds_left(self) -> float:
        """The time until the earliest deadline."""
        return min(self._deadlines.values(), default=math.inf) - time.monotonic()
