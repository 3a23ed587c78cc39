"""Postponing Ctrl-C while the chief's records disagree with each other."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Iterator
from types import FrameType

from numflow import _system
from numflow.hooks.support import interrupts


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """Handles a first Ctrl-C after the block. A second raises at once, and nothing is saved."""
    handler = signal.getsignal(signal.SIGINT)
    if not _system.is_main_thread() or not callable(handler):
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
