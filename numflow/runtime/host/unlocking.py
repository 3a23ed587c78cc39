"""Releasing a reentrant lock completely for the length of a wait."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from typing import TypeVar

V = TypeVar("V")
_NEVER_RETURNED = object()


def call_unlocked(lock: threading.RLock, function: Callable[..., V], *arguments: object) -> V:
    """Calls `function` with `lock` fully released, and then takes the lock as deeply as before.

    Ctrl-C must not upset the count, or the lock would stay held or be released too often. Python
    runs signal handlers only between bytecodes and inside a blocking call. So each release and
    acquisition is made and counted by `list.extend`, in C, which keeps what it appended before
    an error. An interruption of the final wait for the lock is raised once the lock is back.
    This is no context manager, because Ctrl-C can keep an `__exit__` from starting.
    """
    released: list[object] = []
    acquired: list[bool] = []
    interruption: BaseException | None = None
    try:
        try:  # noqa: SIM105 (`contextlib.suppress` takes longer than all the rest)
            released.extend(iter(lock.release, _NEVER_RETURNED))
        except RuntimeError:  # This thread no longer holds the lock.
            pass
        return function(*arguments)
    finally:
        while True:
            try:
                blocking = itertools.repeat(True, len(released) - len(acquired))
                acquired.extend(map(lock.acquire, blocking))
                break
            except BaseException as error:
                interruption = error
        if interruption is not None:
            raise interruption
