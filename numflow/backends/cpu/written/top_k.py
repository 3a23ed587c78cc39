"""The kernel for `top_k`: one pass with a heap, where the expansion makes several for each k.

Indexing with `uint64` spares Numba's test for negative indices.
"""

from typing import Any

from numba import njit, uint64
from numba.extending import register_jitable

from numflow._memory import Array


@njit
def top_k(rows: Array, positions: Array) -> None:
    """Finds the positions of each row's k largest elements, largest first.

    A row of the result doubles as a heap of the best positions so far, with the worst at its root.
    """
    k = positions.shape[1]
    for i in range(len(rows)):
        row, heap = rows[i], positions[i]
        for slot in range(k - 1, -1, -1):
            _sift_down(row, heap, k, slot, slot)
        worst = row[heap[0]]
        for position in range(k, len(row)):
            if _is_larger(row[uint64(position)], worst):
                _sift_down(row, heap, k, 0, position)
                worst = row[heap[0]]
        for size in range(k - 1, 0, -1):  # Heapsort: move the worst to the end.
            position, heap[size] = heap[size], heap[0]
            _sift_down(row, heap, size, 0, position)


@register_jitable
def _sift_down(row: Array, heap: Array, size: int, slot: int, position: int) -> None:
    """Puts `position` into the heap's empty `slot`, or as far below it as it belongs."""

    def is_worse(i: int, j: int) -> Any:
        a, b = row[uint64(i)], row[uint64(j)]
        return _is_larger(b, a) | ((not _is_larger(a, b)) & (i > j))

    while 2 * slot + 1 < size:
        left, right = 2 * slot + 1, min(2 * slot + 2, size - 1)
        first, second = heap[uint64(left)], heap[uint64(right)]
        child, worse = (right, second) if is_worse(second, first) else (left, first)
        if not is_worse(worse, position):
            break
        heap[uint64(slot)], slot = worse, child
    heap[uint64(slot)] = position


@register_jitable
def _is_larger(a: float, b: float) -> bool:
    """NaN is larger than every number."""
    return (a > b) | ((a != a) & (b == b))
