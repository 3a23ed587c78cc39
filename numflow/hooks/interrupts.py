"""Ctrl-C in a monitored session: whether it leaves the hooks consistent with the variables.

Python raises `KeyboardInterrupt` as soon as native code returns, which is after a step has been
made and before the loop has counted it or any hook has seen it. A `Deferral` postpones the
exception past that gap. An interrupt that still cuts a hook off is marked, and no saver saves it.
"""

from __future__ import annotations

import signal
import threading
from types import FrameType

from numflow.runtime.engine import Engine

_MARK = "_numflow_cut_off"
_deferrals: set[Deferral] = set()


def mark(error: KeyboardInterrupt, reason: str) -> None:
    """Records that `error` left some hook out of step with the variables."""
    vars(error).setdefault(_MARK, reason)


def cut_off(error: BaseException) -> str | None:
    """What the interrupt cut off, as a phrase, or `None` if the session's state is consistent."""
    return getattr(error, _MARK, None)


class Deferral:
    """Postpones a first Ctrl-C that comes between a step and its bookkeeping, but not a second.

    Attributes:
        step: The global step before the native call that is under way, or else `None`.
        is_pending: Whether a Ctrl-C is waiting for `deliver`.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.step: int | None = None
        self.is_pending = False
        self._thread = 0

    def install(self) -> None:
        """Takes over SIGINT, unless the program has a handler of its own."""
        _deferrals.add(self)
        _swap_handler(signal.default_int_handler, _on_sigint)

    def uninstall(self) -> None:
        _deferrals.discard(self)
        if not _deferrals:
            _swap_handler(_on_sigint, signal.default_int_handler)

    def begin(self, step: int) -> None:
        """Called before a native call. Setting `step` to `None` ends it."""
        self.step, self._thread = step, threading.get_ident()

    def deliver(self) -> None:
        """Raises the postponed interrupt, if there is one."""
        if self.is_pending:
            self.is_pending = False
            raise KeyboardInterrupt

    def _postpones(self) -> bool:
        is_in_gap = self.step is not None and self._thread == threading.get_ident()
        self.is_pending = is_in_gap and not self.is_pending and self._engine.step != self.step
        return self.is_pending


def _on_sigint(number: int, frame: FrameType | None) -> None:
    if not any(deferral._postpones() for deferral in list(_deferrals)):
        raise KeyboardInterrupt


def _swap_handler(old: object, new: signal._HANDLER) -> None:
    is_main_thread = threading.current_thread() is threading.main_thread()
    if is_main_thread and signal.getsignal(signal.SIGINT) is old:
        signal.signal(signal.SIGINT, new)
