"""The accumulators' kernels. Each product, sum and quotient is rounded, as TensorFlow's are.

A take does not clear the sum. It is reset by the next gradient, which overwrites it.
"""

from collections.abc import Callable
from typing import Any

from numba import carray, njit

from numflow._memory import Array
from numflow.backends.cpu.written.intrinsics import BLOCK_BYTES, fence, stack_block, stream_block


@njit
def add(total: Array, values: Array, weight: float) -> None:
    for i in range(len(total)):
        total[i] += weight * values[i]


@njit
def overwrite(total: Array, values: Array, weight: float) -> None:
    for i in range(len(total)):
        total[i] = weight * values[i]


@njit(error_model="numpy")
def average(out: Array, total: Array, divisor: float) -> None:
    for i in range(len(out)):
        out[i] = total[i] / divisor


@njit
def add_rows(
    total: Array, values: Array, order: Array, bounds: Array, rows: Array, held: int, weight: float
) -> None:
    """Adds rows of `values` to rows of `total`, as `SparseSum.add` describes."""
    for i, row in enumerate(rows):
        for j in range(bounds[i], bounds[i + 1]):
            if row >= held and j == bounds[i]:
                overwrite(total[row], values[order[j]], weight)
            else:
                add(total[row], values[order[j]], weight)


@njit
def average_rows(out: Array, total: Array, rows: Array, divisors: Array) -> None:
    for i, row in enumerate(rows):
        average(out[i], total[row], divisors[i])


def _streaming(kernel: Callable[[Array, Array, float], None]) -> Any:
    """A version of `kernel` that writes past the cache, which saves reading its target in first.

    The target must start on a cache line.
    """

    @njit(error_model="numpy")
    def streaming(target: Array, source: Array, factor: float) -> None:
        block = carray(stack_block(), BLOCK_BYTES // target.itemsize, target.dtype)
        start = 0
        while start + len(block) <= len(target):
            kernel(block, source[start:], factor)
            stream_block(target[start:].ctypes.data, block.ctypes.data)
            start += len(block)
        kernel(target[start:], source[start:], factor)
        fence()

    return streaming


overwrite_streaming = _streaming(overwrite)
average_streaming = _streaming(average)
