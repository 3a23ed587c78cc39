"""Noting SIGTERM while anyone wants to act on it."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable
from typing import Any, NoReturn

EXIT_STATUS = 128 + signal.SIGTERM

has_arrived = False
_watchers: dict[object, Callable[[], None]] = {}  # With what wakes each from a wait.
_old_handler: Any = None


def _note(number: int, frame: object) -> None:
    global has_arrived
    has_arrived = True
    for wake in list(_watchers.values()):
        wake()
    if not _watchers:  # The last one left on another thread, which may not change handlers.
        _put_back()
        signal.raise_signal(signal.SIGTERM)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def watch(watcher: object, wake: Callable[[], None]) -> None:
    """Python lets only the main thread set a handler. On another, SIGTERM acts as it did."""
    global _old_handler
    _watchers[watcher] = wake
    if _is_main_thread() and signal.getsignal(signal.SIGTERM) is not _note:
        _old_handler = signal.signal(signal.SIGTERM, _note)


def unwatch(watcher: object) -> None:
    _watchers.pop(watcher, None)
    if not _watchers:
        _put_back()


def leave(watcher: object) -> NoReturn:
    """Ends the process. On another thread than the main one, `SystemExit` alone would not."""
    if not _is_main_thread():
        _watchers.pop(watcher, None)
        if not _watchers:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    raise SystemExit(EXIT_STATUS)


def _put_back() -> None:
    global has_arrived
    has_arrived = False
    if _is_main_thread() and signal.getsignal(signal.SIGTERM) is _note:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if _old_handler is None else _old_handler)


def _after_fork() -> None:
    """A child, such as a data loader's worker, saves nothing and must not outlive its SIGTERM."""
    _watchers.clear()
    _put_back()


os.register_at_fork(after_in_child=_after_fork)
