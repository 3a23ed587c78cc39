"""Catches SIGTERM while a checkpoint saver is open, so that it can save before the exit."""

from __future__ import annotations

import signal
from collections.abc import Callable
from typing import Any, NoReturn

from numflow import _system

EXIT_STATUS = 128 + _system.STOP_SIGNAL

has_arrived = False
_watchers: dict[object, Callable[[], None]] = {}  # Each with a function that ends its waits.
_old_handler: Any = None


def _on_sigterm(number: int, frame: object) -> None:
    global has_arrived
    has_arrived = True
    for wake in list(_watchers.values()):
        wake()
    if not _watchers:  # The last watcher left on another thread, which may not change handlers.
        _restore_handler()
        signal.raise_signal(_system.STOP_SIGNAL)


def watch(watcher: object, wake: Callable[[], None]) -> None:
    """Catches SIGTERM for `watcher`: the signal sets `has_arrived` and calls `wake`.

    Python lets only the main thread set a handler. On another thread, SIGTERM acts as it did
    before.
    """
    global _old_handler
    _watchers[watcher] = wake
    if _system.is_main_thread() and signal.getsignal(_system.STOP_SIGNAL) is not _on_sigterm:
        _old_handler = signal.signal(_system.STOP_SIGNAL, _on_sigterm)


def unwatch(watcher: object) -> None:
    """Ends `watch`. After the last watcher, the earlier handler is restored."""
    _watchers.pop(watcher, None)
    if not _watchers:
        _restore_handler()


def leave(watcher: object) -> NoReturn:
    """Ends the process with the status of a SIGTERM.

    Off the main thread, `SystemExit` alone would not end it, so the signal is sent again.
    """
    if not _system.is_main_thread():
        _watchers.pop(watcher, None)
        if not _watchers:
            _system.signal_main_thread(_system.STOP_SIGNAL)
    raise SystemExit(EXIT_STATUS)


def _restore_handler() -> None:
    global has_arrived
    has_arrived = False
    if _system.is_main_thread() and signal.getsignal(_system.STOP_SIGNAL) is _on_sigterm:
        signal.signal(_system.STOP_SIGNAL, signal.SIG_DFL if _old_handler is None else _old_handler)


def _after_fork() -> None:
    """Stops watching in a child, such as a data loader's worker, which SIGTERM has to end."""
    _watchers.clear()
    _restore_handler()


_system.on_fork(after_in_child=_after_fork)
