"""Allocating host memory, after checking that there is enough.

The system grants far more than it has and kills the process when the pages are touched, so
waiting for a `MemoryError` is not enough.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numflow import _system
from numflow.errors import ResourceExhaustedError

Array = NDArray[Any]
ErrorContext = Callable[[str], str]  # Turns a complaint into a message that names what is at fault.

ALIGNMENT = 64
_MARGIN = 128  # Kernels may read this far past an array's end: two of the widest vectors.
_ALWAYS_FITS = 32 * 2**20


def round_up(size: int, unit: int = ALIGNMENT) -> int:
    return -(-size // unit) * unit


def available() -> int:
    """Bytes that this process can still use, by the machine, its control groups and its ulimits."""
    import psutil  # Slow to import, and small jobs never ask.

    return max(min([int(psutil.virtual_memory().available), *_system.memory_left_by_limits()]), 0)


def require(size: int, in_context: ErrorContext) -> None:
    """Raises `ResourceExhaustedError` if `size` more bytes do not fit in memory."""
    if size > _ALWAYS_FITS and size > (free := available()):
        raise ResourceExhaustedError(
            in_context(
                f"needs {size / 2**30:,.2f} GiB of memory, and {free / 2**30:,.2f} GiB is free"
            )
        )


def allocate(shape: tuple[int, ...], dtype: np.dtype[Any], in_context: ErrorContext) -> Array:
    """Allocates zeros that start on a cache line. Kernels may read a little past their end."""
    size = math.prod(shape) * dtype.itemsize
    require(size, in_context)
    try:
        raw = np.zeros(size + ALIGNMENT + _MARGIN, np.uint8)
    except MemoryError:
        complaint = f"needs {size / 2**30:,.2f} GiB of memory, which the system refused"
        raise ResourceExhaustedError(in_context(complaint)) from None
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % ALIGNMENT)
