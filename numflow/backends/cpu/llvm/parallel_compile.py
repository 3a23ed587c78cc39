"""Worker processes that compile kernels into the cache, while their parent compiles them too.

Threads would not help, because llvmlite lets only one thread at a time into LLVM. A worker is a new
interpreter that never sees the user's program, so threads, notebooks and `__main__` do not matter
to it. Workers start from the end of the list and the parent from its start, and the parent kills
them when it has all kernels. So a worker that is slow, starved or unable to start delays nothing.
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

# Kernels for each worker. The parent compiles fewer than this before a worker has imported Numba.
KERNELS_EACH = 12
_MOST = 7

_START = """
import sys
sys.path[:] = sys.argv[2:]
from numflow.backends.cpu.llvm.compile_worker import main
main(int(sys.argv[1]))
"""


@contextlib.contextmanager
def compiling(wanted: Sequence[object], folder: Path | None, cores: int) -> Iterator[None]:
    """Has up to `cores` workers compile the kernels `wanted`, until the block ends in any way."""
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


def _start(share: Sequence[object], folder: Path) -> subprocess.Popen[bytes]:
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
