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
            with contextlib.suppress(Exception):  # It may call a custom op, which the parent has.
                loader.compile_and_store(kernel)
