"""Processes that compile kernels into the cache, while the one that needs them does the same.

Threads would not do: llvmlite lets one at a time into LLVM. An assistant is a new interpreter that
never sees the user's program, so threads, notebooks and `__main__` do not matter to it. It works
from the end of the list and its parent from the start, which ends it when done. So one that is
slow, starved or unable to start holds nothing up.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from numflow import _system
from numflow.backends.cpu.llvm import loader

KERNELS_EACH = 12  # Fewer are compiled before an assistant has imported Numba.
_MOST = 7

_START = f"""
import sys
sys.path[:] = sys.argv[2:]
from {__name__} import assist
assist(int(sys.argv[1]))
"""


@contextlib.contextmanager
def compiling(wanted: Sequence[loader.Kernel], folder: Path | None, cores: int) -> Iterator[None]:
    """Up to `cores` assistants work on `wanted` until the block ends, however it ends."""
    count = min(cores, len(wanted) // KERNELS_EACH, _MOST)
    with contextlib.ExitStack() as stack:
        # In a frozen application, `sys.executable` is the application.
        if folder and sys.executable and not hasattr(sys, "frozen"):
            for number in range(count):
                with contextlib.suppress(OSError):
                    process = _start(wanted[::-1][number::count], folder)
                    stack.callback(process.wait)
                    stack.callback(process.kill)
                    _system.lower_priority(process.pid)
        yield


def _start(share: Sequence[loader.Kernel], folder: Path) -> subprocess.Popen[bytes]:
    with tempfile.TemporaryFile(dir=folder) as orders:  # A full pipe would make the parent wait.
        pickle.dump(share, orders)
        orders.seek(0)
        return subprocess.Popen(
            [sys.executable, "-P", "-c", _START, str(os.getpid()), *map(str, sys.path)],
            stdin=orders,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"NUMFLOW_CACHE_DIR": str(folder), "OPENBLAS_NUM_THREADS": "1"},
        )


def assist(parent: int) -> None:
    for kernel in pickle.load(sys.stdin.buffer):
        if _system.is_orphan(parent):
            return
        if not loader.stored(kernel):
            with contextlib.suppress(Exception):  # It may call a custom op, which the parent has.
                loader.compile_and_store(kernel)
