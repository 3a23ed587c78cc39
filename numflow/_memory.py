"""Host memory, checked before it is allocated.

The system grants far more than it has and kills the process when the pages are touched, so
waiting for a `MemoryError` is not enough.
"""

import contextlib
import math
import resource
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numflow import _control_groups
from numflow.errors import ResourceExhaustedError

Array = NDArray[Any]
Blame = Callable[[str], str]  # Turns a complaint into the whole message.

ALIGNMENT = 64
_MARGIN = 128  # Two of the widest vectors.
_ALWAYS_FITS = 32 * 2**20
_ROOT = Path("/")
# By the version of a control group: its files of limit and usage, and the entries of its
# `memory.stat` that count as used, but that the kernel reclaims before it kills a process.
_GROUP_FILES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes"),
    2: ("memory.max", "memory.current"),
}
_RECLAIMABLE = {
    1: ("total_active_file", "total_inactive_file"),
    2: ("active_file", "inactive_file", "slab_reclaimable"),
}


def round_up(size: int, unit: int = ALIGNMENT) -> int:
    return -(-size // unit) * unit


def available() -> int:
    """Bytes that this process can still use, by the machine, its control groups and its ulimits."""
    import psutil  # Slow to import, and small jobs never ask.

    free = [int(psutil.virtual_memory().available), *_free_in_groups()]
    for kind, field in (resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data"):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            free.append(limit - getattr(psutil.Process().memory_info(), field, 0))
    return max(min(free), 0)


def _free_in_groups() -> Iterator[int]:
    """For each control group with a limit, what all of its processes together have left."""
    for version, folder in _control_groups.folders("memory", _ROOT):
        try:
            limit, used = (int((folder / name).read_text()) for name in _GROUP_FILES[version])
        except (OSError, ValueError):  # No such file, or it says "max".
            continue
        with contextlib.suppress(OSError, ValueError):
            stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            used -= sum(int(stat.get(entry, 0)) for entry in _RECLAIMABLE[version])
        yield limit - max(used, 0)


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
