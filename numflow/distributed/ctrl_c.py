"""Keeping Ctrl-C out of the moments in which the chief's records disagree with each other."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from numflow.hooks.dispatch import interrupts


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """Handles a first Ctrl-C after the block. A second raises at once, and is not saved."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    frames: list[FrameType | None] = []

    def note(number: int, frame: FrameType | None) -> None:
        if frames:
            frames.clear()
            interrupts.mark(error := KeyboardInterrupt(), "an exchange with the servers")
            raise error
        frames.append(frame)

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if frames:
            handler(signal.SIGINT, frames[0])
