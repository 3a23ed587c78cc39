"""Which hooks are due for the next run, and how far a native loop may go without them."""

from __future__ import annotations

import math
import numbers
import operator
import time
from collections.abc import Sequence

from numflow._arguments import INT64_MAX
from numflow.errors import InvalidArgumentError
from numflow.hooks.dispatch.adapter import HookAdapter
from numflow.hooks.dispatch.manager import Call, HookManager

Hooks = tuple[HookAdapter, ...]

_NEVER = 4 * INT64_MAX  # A step that no run can reach.


class DueTimes:
    """The hooks' answers to `next_due`, as of the latest `ask`.

    A hook with `due_depends_on` is *steady*: it is asked again only when its answer may have
    changed. So hooks that are not due cost next to nothing, however many there are.

    In the methods, `advance` is the most that a run adds to the step. If it is `None`, that cannot
    be known beforehand, and a hook that waits for a step sees every run.

    Attributes:
        fixed: The hooks that are due for every run, if nobody has to be asked; otherwise `None`.
    """

    def __init__(self, manager: HookManager, hooks: Sequence[HookAdapter]) -> None:
        self._manager = manager
        self._always = tuple(x for x in hooks if x.sees_every_run)
        self._steps = {x: _NEVER for x in hooks if x.is_scheduled}
        self._deadlines: list[tuple[HookAdapter, float]] = []
        self._watched = [x for x in hooks if x.may_warn]
        self._step, self._first_step = 0, _NEVER
        self.fixed = None if self._steps or self._watched else self._always
        self.forget()

    def forget(self) -> None:
        """Makes the next `ask` call every hook, as it must after a restore."""
        may_keep = "next_due" not in self._manager.wrapped
        names = {x: getattr(x.hook, "due_depends_on", None) for x in self._steps if may_keep}
        self._steady = {x: name for x, name in names.items() if name}
        self._objects = [x.hook for x in self._steady]
        self._settings = list(map(getattr, self._objects, self._steady.values()))
        self._unsteady = tuple(x for x in self._steps if x not in self._steady)
        self._unasked = tuple(self._steady)

    def ask(self, step: int) -> DueTimes:
        """Brings the answers up to date for the global step `step`."""
        asked = self._unsteady
        if self._steady:
            settings = map(getattr, self._objects, self._steady.values())
            if step < self._step or any(map(operator.is_not, settings, self._settings)):
                self.forget()
            asked = self._unsteady + self._unasked
            if self._first_step <= step:
                steady = self._steady
                asked += tuple([x for x, n in self._steps.items() if n <= step and x in steady])
        self._step = step
        if asked:
            self._call(asked, step)
        for hook in self._watched:
            if hook.may_warn and (hook.sees_every_run or self._steps[hook] <= step + 1):
                hook.note_due_after(step)
        return self

    def due(self, advance: int | None) -> Hooks:
        """The hooks that are due for the next run."""
        found = self._always
        reach = _NEVER - 1 if advance is None else self._step + advance
        if self._first_step <= reach and advance != 0:
            found += tuple([hook for hook, step in self._steps.items() if step <= reach])
        if self._deadlines:
            now = time.monotonic()
            found += tuple([hook for hook, deadline in self._deadlines if deadline <= now])
        return found

    def last_free_step(self, advance: int | None) -> int:
        """The step at which a native loop must return, since one more run could make a hook due."""
        if advance == 0 or self._first_step == _NEVER:
            return INT64_MAX
        return self._step if advance is None else min(self._first_step - advance, INT64_MAX)

    def seconds_left(self) -> float:
        """The time until the earliest deadline."""
        if not self._deadlines:
            return math.inf
        return min(deadline for _, deadline in self._deadlines) - time.monotonic()

    def _call(self, hooks: Hooks, step: int) -> None:
        manager, steps = self._manager, self._steps
        answers = manager.make(Call(manager.caller("next_due", hooks), {"step": step}))
        new, deadlines = dict.fromkeys(hooks, _NEVER), []
        for hook, due in answers:
            if type(due) is int or isinstance(due, numbers.Integral):
                if due < new[hook]:
                    new[hook] = int(due)
            elif type(due) is float or isinstance(due, numbers.Real):
                deadlines.append((hook, float(due)))
            else:
                raise InvalidArgumentError(
                    f"next_due of the hook {hook.name} gave {due!r}, not a step or a deadline."
                )
        steps |= new
        self._first_step, self._deadlines = min(steps.values()), deadlines
        # Only a step can be kept, since only the step tells when an answer has been used up.
        self._unasked = tuple(x for x, _ in deadlines if x in self._steady) if deadlines else ()
