"""Kernels that add, store or maximise rows at given indices.

`updates` has the axes (problem, index, column) and `out` has (problem, row, column). A call works
on the rows of `out` from `top` to `end`, and the columns from `start` to `stop`, so that threads
can share one problem.

Indices have been checked, and a bad one replaced by 0. On an empty axis even that is out of range,
so there the kernels write nothing; the run has failed by then. A negative index is skipped.
"""

import numpy as np
from numba import njit

from numflow._memory import Array
from numflow.backends.cpu.written.intrinsics import add_row, copy_row, prefetch_row

_ROWS_AHEAD = 12
_FAR_BYTES = 1024 * 1024  # The rows of a smaller result are likely to be in the cache.


@njit
def put(
    updates: Array, indices: Array, out: Array, top: int, end: int, start: int, stop: int
) -> None:
    """Stores the updates, and leaves the other rows as they are."""
    prefetched = len(indices) - _ROWS_AHEAD if out.size * out.itemsize >= _FAR_BYTES else 0
    for problem in range(len(out)):
        for i, index in enumerate(indices):
            if i < prefetched:
                prefetch_row(out[problem, indices[i + _ROWS_AHEAD]], start, stop)
            if top <= index < end:
                copy_row(out[problem, index], updates[problem, i], start, stop)


@njit
def maximize(
    updates: Array, indices: Array, out: Array, top: int, end: int, start: int, stop: int
) -> None:
    """Keeps the largest of each element and its updates, or NaN if one of them is."""
    for problem in range(len(out)):
        for i, index in enumerate(indices):
            if top <= index < end:
                row, new = out[problem, index, start:stop], updates[problem, i, start:stop]
                for j in range(len(row)):
                    row[j] = new[j] if (new[j] > row[j]) | (new[j] != new[j]) else row[j]


@njit
def add(
    updates: Array,
    indices: Array,
    out: Array,
    top: int,
    end: int,
    start: int,
    stop: int,
    clears: bool,
) -> None:
    """Adds the updates to each row, in the order of the indices; with `clears`, to zeros."""
    for problem in range(len(out)):
        if clears:
            _clear(out[problem], top, end, start, stop)
        for i, index in enumerate(indices):
            if top <= index < end:
                add_row(out[problem, index], updates[problem, i], start, stop)


@njit
def add_many(
    updates: Array,
    indices: Array,
    out: Array,
    top: int,
    end: int,
    start: int,
    stop: int,
    clears: bool,
    counts: Array,
    slots: Array,
    owners: Array,
    totals: Array,
) -> None:
    """`add`, kept accurate: at every 256th add to a row, its sum moves to a float64 total.

    The last four arrays are scratch. A row has a one-byte count of its adds, and the slot of its
    total. Slots are not cleared: one is valid if it is in use and the row is its owner.
    """
    for problem in range(len(out)):
        if clears:
            _clear(out[problem], top, end, start, stop)
        for index in range(top, end):
            counts[index] = 0
        used = 0
        for i, index in enumerate(indices):
            if not top <= index < end:
                continue
            add_row(out[problem, index], updates[problem, i], start, stop)
            counts[index] += 1
            if counts[index] == 0:
                slot, row = slots[index], out[problem, index, start:stop]
                is_new = slot >= used or owners[slot] != index
                if is_new:
                    slot = slots[index] = used
                    owners[slot], used = index, used + 1
                for j in range(len(row)):
                    totals[slot, j] = (0.0 if is_new else totals[slot, j]) + row[j]
                    row[j] = 0
        for slot in range(used):
            row = out[problem, owners[slot], start:stop]
            for j in range(len(row)):
                row[j] = totals[slot, j] + row[j]


@njit(inline="always")
def _clear(matrix: Array, top: int, end: int, start: int, stop: int) -> None:
    width = matrix.shape[1]
    is_whole = stop - start == width  # One long run is faster than many short ones.
    runs, length = (1, (end - top) * width) if is_whole else (end - top, stop - start)
    for run in range(top, top + runs):
        for i in range(length):
            matrix.flat[np.uint64(run * width + start + i)] = 0
