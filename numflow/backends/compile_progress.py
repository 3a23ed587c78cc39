"""The line on standard error that explains a long wait for the compiler."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator

PATIENCE_SECONDS = 2.0

_LINE = "numflow: compiling kernels, {} of {} done"


@contextlib.contextmanager
def counter(total: int) -> Iterator[Callable[[int], None]]:
    """Shows the progress of compiling. Yields a function to call with the number of kernels done.

    On a terminal the line counts up and is then erased. It is written only once to a log, to a
    notebook, or to a stream that a progress bar has put in the terminal's place.
    """
    due, width = time.monotonic() + PATIENCE_SECONDS, 0
    is_wanted, is_terminal = os.environ.get("NUMFLOW_PROGRESS") != "0", False
    with _harmless():
        is_terminal = sys.stderr.isatty() and sys.stderr is sys.__stderr__

    def report(done: int) -> None:
        nonlocal width
        if is_wanted and time.monotonic() >= due and (is_terminal or not width):
            width = len(line := _LINE.format(done, total))
            _write(f"\r{line}" if is_terminal else f"{line}\n")

    try:
        yield report
    finally:
        if is_terminal and width:
            _write(f"\r{' ' * width}\r")


def _harmless() -> contextlib.suppress:
    """Ignores the errors of a standard error that is `None`, closed or a broken pipe."""
    return contextlib.suppress(AttributeError, ValueError, OSError)


def _write(text: str) -> None:
    with _harmless():
        sys.stderr.write(text)
        sys.stderr.flush()
