"""The GPU's copies of a session's datasets and constants."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from numflow._memory import Array
from numflow.backends.cuda.driver import Gpu
from numflow.graph import shapes

_SAMPLE_BLOCKS, _BLOCK_BYTES = 64, 256  # Comparing a sample of this size takes about 1 µs.


class DeviceCopy:
    """An array's copy on the GPU. It keeps the host array, which the user may still change."""

    def __init__(self, array: Array, gpu: Gpu, upload: Callable[[int, Array], None]) -> None:
        what = f"A dataset or constant of {array.dtype}{shapes.show(array.shape)}"
        advice = "All of it is kept on the GPU: use a part, or feed each batch."
        self.memory = gpu.allocate(array.nbytes, f"{what} {{}}. {advice}".format)
        self._array, self._sample = array, _sample(array)
        self._seen: bytes | None = None
        self.refresh(upload)

    def refresh(self, upload: Callable[[int, Array], None]) -> None:
        """Copies the array again if its sample has changed."""
        if (now := self._sample.tobytes()) != self._seen:
            upload(self.memory.value, self._array)
            self._seen = now


def _sample(array: Array) -> Array:
    """A view of a small array, or of blocks spread evenly through a large one."""
    if array.nbytes <= _SAMPLE_BLOCKS * _BLOCK_BYTES:
        return array
    if not array.flags.c_contiguous:
        return array[(slice(1),) * array.ndim]
    step = (array.nbytes - _BLOCK_BYTES) // (_SAMPLE_BLOCKS - 1)
    return np.ndarray(_SAMPLE_BLOCKS, f"V{_BLOCK_BYTES}", array.data, strides=(step,))
