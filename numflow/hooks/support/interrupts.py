"""Ctrl-C in a monitored session, and whether it leaves the hooks consistent with the variables.

Python raises `KeyboardInterrupt` as soon as native code returns, which is after a step has been
made and before the loop has counted it or any hook has seen it. A `Deferral` postpones the
exception past that gap. An interrupt that still cuts a hook off is marked, and no checkpoint is
saved after a marked interrupt.
"""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from numflow import _system

_LONGEST_DELAY = 0.5  # Seconds. A native call that takes longer is a wait, or a very long run.
_MARK = "_numflow_cut_off"
_deferrals: set[Deferral] = set()


def mark(error: KeyboardInterrupt, reason: str) -> None:
    """Records that `error` left some hook out of step with the variables."""
    vars(error).setdefault(_MARK, reason)


def cut_off(error: BaseException) -> str | None:
    """What the interrupt cut off, as a phrase, or `None` if the session's state is consistent."""
    return getattr(error, _MARK, None)


class Deferral:
    """Postpones a Ctrl-C that comes during a native call until that call has been accounted for.

    Attributes:
        thread: The identifier of the thread that is making a native call, or else `None`.
        is_pending: Whether a Ctrl-C is waiting for `deliver`.
    """

    def __init__(self) -> None:
        self.thread: int | None = None
        self.is_pending = False
        self._timer: threading.Timer | None = None

    def install(self) -> None:
        """Takes over SIGINT, unless the program has a handler of its own."""
        _deferrals.add(self)
        _swap_handler(signal.default_int_handler, _on_sigint)

    def uninstall(self) -> None:
        """Gives SIGINT back to Python's own handler, once no other session needs it."""
        _deferrals.discard(self)
        if not _deferrals:
            _swap_handler(_on_sigint, signal.default_int_handler)

    def leave(self) -> None:
        """Ends the postponing of interrupts, once the native call has returned."""
        self.thread = None
        if self._timer:
            self._timer.cancel()

    def deliver(self, reason: str | None = None) -> None:
        """Raises the postponed interrupt, marked with `reason` if there is one."""
        self.is_pending, error = False, KeyboardInterrupt()
        if reason:
            mark(error, reason)
        raise error

    def _postpones(self) -> bool:
        """Handles a SIGINT, and says whether it is postponed.

        A second signal, from the user or from the timer, is not postponed.
        """
        self.is_pending = self.thread == threading.get_ident() and not self.is_pending
        if self.is_pending:
            self._timer = threading.Timer(
                _LONGEST_DELAY, _system.signal_main_thread, [signal.SIGINT]
            )
            self._timer.start()
        return self.is_pending


def _on_sigint(number: int, frame: FrameType | None) -> None:
    if not any(deferral._postpones() for deferral in list(_deferrals)):
        raise KeyboardInterrupt


def _swap_handler(old: object, new: Callable[[int, FrameType | None], Any]) -> None:
    """Makes `new` the handler of SIGINT, if `old` is its handler now."""
    if _system.is_main_thread() and signal.getsignal(signal.SIGINT) is old:
        signal.signal(signal.SIGINT, new)
