"""The `Progress` hook, which decides what to show and when."""

from __future__ import annotations

import sys
import time
from collections import deque
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numflow as nf

if TYPE_CHECKING:
    from numflow_progress._bar import TerminalBar

_RATE_WINDOW = 20  # The rate is averaged over this many firings.


class Progress(nf.hooks.Recorder):
    """Shows a progress bar on standard error. Off a terminal it is silent, and never due.

    Args:
        seconds: The time between updates.
        every: A number of steps between updates, in place of `seconds`.
        trigger: Any trigger, in place of both.
        tensors: A dict from tags to scalar tensors or their names, shown in place of the loss.
    """

    def __init__(
        self,
        *,
        seconds: float = 0.25,
        every: int | None = None,
        trigger: nf.hooks.HookTrigger | None = None,
        tensors: Mapping[str, Any] | None = None,
    ) -> None:
        if trigger is None and every is None:
            trigger = nf.hooks.TimeHookTrigger(seconds)
        super().__init__(tensors, trigger, every=1 if every is None else every)
        self._bar: TerminalBar | None = None

    def begin(self, graph: nf.Graph) -> None:
        super().begin(graph)
        self._last_step: int | None = None
        self._recent: deque[tuple[float, int]] = deque(maxlen=_RATE_WINDOW)

    def after_session_creation(self, session: nf.Session) -> None:
        if self._bar is None and _has_free_terminal():
            # rich is imported late, because every session imports this module.
            from numflow_progress._bar import TerminalBar

            self._bar, self._opened = TerminalBar(), time.monotonic()
        self.trigger_at_end = self._bar is not None

    def next_due(self, step: int) -> int | float | None:
        return super().next_due(step) if self._bar else None

    def before_session_run(
        self, run_context: nf.hooks.SessionRunContext
    ) -> nf.hooks.SessionRunArgs | None:
        self._last_step = run_context.last_step
        return super().before_session_run(run_context)

    def on_trigger(
        self,
        step: int,
        elapsed: tuple[float, int] | None,
        run_result: nf.hooks.SessionRunResult,
        session: nf.Session,
    ) -> None:
        if self._bar is None:
            return
        if elapsed and elapsed[1] > 0:  # Else the step has been set back.
            self._recent.append(elapsed)
        seconds = sum(seconds for seconds, _ in self._recent)
        rate = sum(steps for _, steps in self._recent) / seconds if seconds else None
        super().on_trigger(step, elapsed, run_result, session)
        self._bar.show(step, self._last_step, rate, time.monotonic() - self._opened)

    def record(self, session: nf.Session, step: int, values: dict[str, Any]) -> None:
        if self._bar:
            self._bar.values |= {tag: x for tag, x in values.items() if isinstance(x, int | float)}

    def close(self, session: nf.Session, error: BaseException | None) -> None:
        bar, self._bar = self._bar, None
        if bar:
            bar.close()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_bar": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickles. In the pickles of version 0.1.0, `_shows_loss` means `tensors=None`."""
        vars(self).update(state | ({"tensors": None} if state.get("_shows_loss") else {}))


def _has_free_terminal() -> bool:
    """Whether standard error is a terminal on which rich has no other live display.

    Two live displays would draw over each other, so the first keeps the terminal.
    """
    return bool(sys.stderr) and sys.stderr.isatty() and not hasattr(sys.stderr, "rich_proxied_file")
