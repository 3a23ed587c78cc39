"""The `Progress` hook, which decides what to show and when."""

from __future__ import annotations

import sys
import time
from collections import deque
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

import numflow as nf
from numflow.errors import InvalidArgumentError

if TYPE_CHECKING:
    from numflow_progress._bar import TerminalBar

_RATE_WINDOW = 20  # The rate is averaged over this many firings.


class Progress(nf.hooks.TensorLogger):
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
        if every is not None and not (isinstance(every, int | np.integer) and every > 0):
            raise InvalidArgumentError(f"every must be a positive integer, not {every!r}.")
        if trigger is None and every is not None:
            trigger = nf.hooks.StepHookTrigger(every)
        elif trigger is None:
            trigger = nf.hooks.TimeHookTrigger(seconds)
        super().__init__(tensors, trigger)
        self._bar: TerminalBar | None = None

    def begin(self, graph: nf.Graph) -> None:
        super().begin(graph)
        for tag, x in self.fetches.items():
            if not isinstance(x, nf.Tensor) or any(size != 1 for size in x.shape):
                raise InvalidArgumentError(f"Progress shows scalars, but {tag!r} is {x!r}.")
        self._last_step: int | None = None
        self._recent: deque[tuple[float, int]] = deque(maxlen=_RATE_WINDOW)

    def after_session_creation(self, session: nf.Session) -> None:
        if self._bar is None and _has_free_terminal():
            # rich is imported late, because every session imports this module.
            from numflow_progress._bar import TerminalBar

            self._bar, self._opened = TerminalBar(), time.monotonic()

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
        self._bar.values |= _numbers(run_result.values)
        self._bar.show(step, self._last_step, rate, time.monotonic() - self._opened)

    def on_metrics(self, session: nf.Session, step: int, metrics: dict[str, Any]) -> None:
        if self._bar:
            for tag, number in _numbers(metrics).items():
                self._bar.values[f"reported/{tag}" if tag in self.fetches else tag] = number

    def end(self, session: nf.Session) -> None:
        try:
            if self._bar:
                super().end(session)
        finally:
            self._close()

    def on_error(self, session: nf.Session, error: BaseException) -> None:
        self._close()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_bar": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickles. In the pickles of version 0.1.0, `_shows_loss` means `tensors=None`."""
        vars(self).update(state | ({"tensors": None} if state.get("_shows_loss") else {}))

    def _close(self) -> None:
        bar, self._bar = self._bar, None
        if bar:
            bar.close()


def _has_free_terminal() -> bool:
    """Whether standard error is a terminal on which rich has no other live display.

    Two live displays would draw over each other, so the first keeps the terminal.
    """
    return bool(sys.stderr) and sys.stderr.isatty() and not hasattr(sys.stderr, "rich_proxied_file")


def _numbers(values: Mapping[str, Any]) -> dict[str, float]:
    """The single numbers among `values`. Anything else was reported for some other hook."""
    arrays = {t: np.asarray(v) for t, v in values.items() if not isinstance(v, list | tuple)}
    return {tag: x.item() for tag, x in arrays.items() if x.size == 1 and x.dtype.kind in "biuf"}
