"""The helper threads of a session, or of all accumulators."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref

import numpy as np

from numflow import _memory
from numflow._memory import Array
from numflow.backends.cpu.llvm import loader
from numflow.backends.cpu.run.meetings import HelperKernel, Mailbox


class ThreadTeam:
    """A team of up to `threads - 1` helper threads, started when a plan first has work for them.

    An idle helper blocks on a pipe, which the native loop writes to. It uses no CPU.
    """

    def __init__(self, threads: int) -> None:
        self.mailboxes = _memory.allocate((threads, Mailbox.WORDS), np.dtype("int64"), str)
        self.mailboxes[:, Mailbox.NUMBER] = range(threads)
        self.claim_address = self.mailboxes[0, Mailbox.OWNED :].ctypes.data
        self._pipes: list[int] = []
        self._closing = threading.Event()
        self.close = weakref.finalize(self, _dismiss, self._pipes, self._closing)

    def start_helpers(self, helpers: int) -> None:
        """Starts helper threads until there are at least `helpers`."""
        if helpers <= len(self._pipes):
            return
        serve = loader.function(HelperKernel())  # This may start a dry run, which starts helpers.
        for mailbox in self.mailboxes[len(self._pipes) + 1 : helpers + 1]:
            read, write = os.pipe()
            arguments = serve, mailbox, read, self._closing
            threading.Thread(target=_help, args=arguments, name="numflow", daemon=True).start()
            mailbox[Mailbox.PIPE] = write
            mailbox[Mailbox.ASLEEP] = 1
            self._pipes.append(write)


def _help(serve: loader.Function, mailbox: Array, pipe: int, closing: threading.Event) -> None:
    """The body of a helper thread: it sleeps on its pipe, and works in native code when woken."""
    while os.read(pipe, 1) and not closing.is_set():
        serve(mailbox.ctypes.data)
    os.close(pipe)


def _dismiss(pipes: list[int], closing: threading.Event) -> None:
    """Ends the helper threads."""
    closing.set()
    for pipe in pipes:
        # A forked child may hold the pipe open, so closing it is not enough to wake the helper.
        with contextlib.suppress(BrokenPipeError):
            os.write(pipe, b"\0")
        os.close(pipe)
