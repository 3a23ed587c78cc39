"""The program of a process that `parallel_compile` starts."""

import contextlib
import pickle
import sys

from numflow import _system
from numflow.backends.cpu.llvm import loader


def main(parent: int) -> None:
    """Compiles into the cache the kernels that are pickled on standard input."""
    for kernel in pickle.load(sys.stdin.buffer):
        if _system.is_orphan(parent):
            return
        if not loader.stored(kernel):
            # The kernel may call a custom op, which only the parent process has.
            with contextlib.suppress(Exception):
                loader.compile_and_store(kernel)
