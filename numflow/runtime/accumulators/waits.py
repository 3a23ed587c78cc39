"""A thread's wait on an accumulator, and a way to end some waits from outside.

Ending a wait takes no lock, so any thread or signal handler may do it.
"""

from __future__ import annotations

import contextlib
import copy
import threading
from typing import Any

from numflow.errors import NumflowError


class Wait:
    """One thread's wait: for `goal` gradients if it is a take, and else for the step `goal`.

    Attributes:
        result: What the thread waits for, once that has come. A result wins over an `error`.
    """

    def __init__(self, is_take: bool, goal: int) -> None:
        self.is_take, self.goal = is_take, goal
        self.result: Any = None
        self.error: NumflowError | None = None
        # Released to wake the thread. Python 3.11's SimpleQueue would wait for ever if the
        # timeout passed just as the wait began.
        self._wakeup = threading.Lock()
        self._wakeup.acquire()

    @property
    def is_open(self) -> bool:
        return self.result is None and self.error is None

    def sleep(self, seconds: float | None) -> None:
        """Blocks until the wait is woken or the time is up. Ctrl-C interrupts it."""
        limit = -1 if seconds is None else min(seconds, threading.TIMEOUT_MAX / 2)
        self._wakeup.acquire(timeout=limit)

    def wake(self) -> None:
        with contextlib.suppress(RuntimeError):  # It has been woken already.
            self._wakeup.release()

    def fail(self, error: NumflowError) -> None:
        own = copy.copy(error)  # Each thread's error gets a traceback of its own.
        own.__cause__ = error.__cause__
        self.error = self.error or own
        self.wake()


class Canceller:
    """Ends the waits that it is passed to, on any accumulators, and leaves all others alone."""

    def __init__(self) -> None:
        self.error: NumflowError | None = None
        self.waits: set[Wait] = set()

    def cancel(self, error: NumflowError) -> None:
        """Makes present and later waits raise `error`. A call that need not wait succeeds."""
        self.error = error
        for wait in self.waits.copy():
            wait.fail(error)
