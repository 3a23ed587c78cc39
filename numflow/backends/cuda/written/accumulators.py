"""The accumulators' kernels. Each product, sum and quotient is rounded, as on the CPU.

A take does not clear the sum. It is reset by the next gradient, which overwrites it.

A dense kernel has a thread for every four elements, which reads all four before it writes any: one
load in flight for each thread is too few to keep the memory busy. A sparse kernel has a thread for
each element of the given rows.
"""

from typing import Any

from numba import cuda
from numba.cuda import libdevice, types
from numba.cuda.extending import overload

from numflow._memory import Array


def times(a: float, b: float) -> float:
    """A product that the compiler never fuses with an addition, which would skip its rounding."""
    return a * b


@overload(times)
def _times_on_device(a, b):  # type: ignore[no-untyped-def]
    multiply: Any = libdevice.fmul_rn if a == types.float32 else libdevice.dmul_rn
    return lambda a, b: multiply(a, b)


@cuda.jit
def add(values: Array, total: Array, size: int, weight: float, is_first: int) -> None:
    """Replaces `values` with the new sum."""

    def summed(i: int) -> Any:
        term = times(weight, values[i])
        return term if is_first else total[i] + term

    i, step = cuda.grid(1), cuda.gridsize(1)
    if i + 3 * step < size:
        sums = summed(i), summed(i + step), summed(i + 2 * step), summed(i + 3 * step)
        values[i], values[i + step], values[i + 2 * step], values[i + 3 * step] = sums
    else:
        for j in range(i, size, step):
            values[j] = summed(j)


@cuda.jit
def average(out: Array, total: Array, size: int, divisor: float) -> None:
    def mean(i: int) -> Any:
        return total[i] / divisor

    i, step = cuda.grid(1), cuda.gridsize(1)
    if i + 3 * step < size:
        means = mean(i), mean(i + step), mean(i + 2 * step), mean(i + 3 * step)
        out[i], out[i + step], out[i + 2 * step], out[i + 3 * step] = means
    else:
        for j in range(i, size, step):
            out[j] = mean(j)


@cuda.jit
def add_rows(
    out: Array,
    total: Array,
    rows: Array,
    count: int,
    width: int,
    values: Array,
    order: Array,
    bounds: Array,
    held: int,
    weight: float,
) -> None:
    """Writes to `out` what `SparseSum.add` makes of each of the `count` rows."""
    point = cuda.grid(1)
    if point < count * width:
        i, column = point // width, point % width
        result = times(weight, values[order[bounds[i]] * width + column])
        if rows[i] < held:
            result = total[rows[i] * width + column] + result
        for j in range(bounds[i] + 1, bounds[i + 1]):
            result += times(weight, values[order[j] * width + column])
        out[point] = result


@cuda.jit
def store_rows(new: Array, total: Array, rows: Array, count: int, width: int) -> None:
    point = cuda.grid(1)
    if point < count * width:
        total[rows[point // width] * width + point % width] = new[point]


@cuda.jit
def average_rows(
    out: Array, total: Array, rows: Array, count: int, width: int, divisors: Array
) -> None:
    point = cuda.grid(1)
    if point < count * width:
        i, column = point // width, point % width
        out[point] = total[rows[i] * width + column] / divisors[i]
