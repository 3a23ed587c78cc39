"""Host memory, checked before it is allocated.

The system grants far more than it has and kills the process when the pages are touched, so
waiting for a `MemoryError` is not enough.
"""

import contextlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numflow.errors import ResourceExhaustedError

Array = NDArray[Any]
Blame = Callable[[str], str]  # Turns a complaint into the whole message.

ALIGNMENT = 64
_MARGIN = 128  # Two of the widest vectors.
_ALWAYS_FITS = 32 * 2**20
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def round_up(size: int, unit: int = ALIGNMENT) -> int:
    return -(-size // unit) * unit


def available() -> int:
    """Bytes that this process can still use."""
    import psutil  # Slow to import, and small jobs never ask.

    free = int(psutil.virtual_memory().available)
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # No such file, or it says "max".
            free = min(free, int(Path(path).read_text()) - psutil.Process().memory_info().rss)
    return max(free, 0)


def require(size: int, blame: Blame) -> None:
    """Refuse `size` bytes if they do not fit."""
    if size > _ALWAYS_FITS and size > (free := available()):
        raise ResourceExhaustedError(
            blame(f"needs {size / 2**30:,.2f} GiB of memory, and {free / 2**30:,.2f} GiB is free")
        )


def allocate(shape: tuple[int, ...], dtype: np.dtype[Any], blame: Blame) -> Array:
    """A zeroed array that starts on a cache line. Kernels may read a little past its end."""
    size = math.prod(shape) * dtype.itemsize
    require(size, blame)
    try:
        raw = np.zeros(size + ALIGNMENT + _MARGIN, np.uint8)
    except MemoryError:
        complaint = f"needs {size / 2**30:,.2f} GiB of memory, which the system refused"
        raise ResourceExhaustedError(blame(complaint)) from None
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % ALIGNMENT)
