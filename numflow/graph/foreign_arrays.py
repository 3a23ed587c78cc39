"""Reading the arrays of other libraries, such as PyTorch, CuPy and JAX, as NumPy arrays."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from numflow._memory import Array

REFUSALS = TypeError, ValueError, BufferError, RuntimeError  # What libraries refuse an export with.

_DLPACK_HOST = 1, 0  # The device type kDLCPU, and its number.


class _CopyToHost:
    """A wrapper that makes an array export itself to the host, which NumPy 2.0 cannot ask for."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options | {"dl_device": _DLPACK_HOST})


def _ways_to_read(value: Any) -> Iterator[tuple[str, Callable[[], Any]]]:
    """The conversions to try, best first, each with its name for an error message."""
    if hasattr(value, "resolve_neg"):
        # PyTorch's DLPack export drops the negative bit, gives garbage for a tensor that has no
        # memory, and refuses any GPU but the current one. Its `__array__` checks what it reads.
        value = value.resolve_neg()
        value = value.cpu() if hasattr(value, "cpu") else value
        if hasattr(value, "__array__"):
            yield "__array__", lambda: np.asarray(value)
            return

    def by_dlpack() -> Array:
        is_on_host = value.__dlpack_device__()[0] == _DLPACK_HOST[0]
        exporter: Any = value if is_on_host else _CopyToHost(value)
        return np.from_dlpack(exporter)

    yield "DLPack", by_dlpack
    if hasattr(type(value), "__cuda_array_interface__") and hasattr(value, "get"):
        yield "get", value.get  # CuPy, whose older DLPack export cannot copy to the host.
    if hasattr(value, "__array__"):  # JAX converts a sharded array, which DLPack cannot hold.
        yield "__array__", lambda: np.asarray(value)


def as_numpy(value: Any) -> Array:
    """`value` as a NumPy array. Host memory is shared, and a GPU's is copied by its own library."""
    if isinstance(value, np.ndarray) or not hasattr(type(value), "__dlpack_device__"):
        return np.asarray(value)
    reasons = []
    for name, read in _ways_to_read(value):
        try:
            return np.asarray(read())
        except REFUSALS as error:
            reasons.append(f"{name}: {error}")
    raise BufferError("; ".join(reasons))


def has_masked_entries(value: Any, rank: int) -> bool:
    """Whether `value`, which has `rank` axes, is or holds a masked array that hides an entry."""
    if isinstance(value, list | tuple):
        return rank > 1 and any(has_masked_entries(row, rank - 1) for row in value)
    return isinstance(value, np.ndarray) and bool(np.any(getattr(value, "mask", False)))
