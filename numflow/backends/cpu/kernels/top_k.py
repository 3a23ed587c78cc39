"""The kernel for `top_k`: one pass with a heap, where the expansion makes several for each k."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from numflow.backends.cpu.kernels.offered import Candidate, Offer, each_problem, offer
from numflow.backends.cpu.llvm.builder import WORD, Code
from numflow.backends.llvm_ir.values import Value, lesser, select
from numflow.ops.shape import selection

MIN_K = 64  # For fewer, the expansion's vectorised passes win on short or ascending rows.


def _is_larger(a: Value, b: Value) -> Value:
    """NaN is larger than every number."""
    return (a > b) | ((a != a) & (b == b))


class TopKKernel(NamedTuple):
    """Finds the positions of a row's k largest elements, largest first.

    The result doubles as a heap of the best positions so far, with the worst of them at its root.
    """

    dtype: str

    def emit(self, code: Code) -> None:
        sift = code.subroutine(self._sift_down, 5)
        with each_problem(code, 1, 1) as ((row, [count]), (heap, [k])):
            with code.range(k) as done:
                sift(row, heap, k, k - 1 - done, k - 1 - done)
            worst = code.cell(self._element(code, row, code.load(heap)))
            with (
                code.range(k, count) as position,
                code.when(_is_larger(self._element(code, row, position), worst.get()), False),
            ):
                sift(row, heap, k, 0, position)
                worst.set(self._element(code, row, code.load(heap)))
            with code.range(1, k) as done:  # Heapsort: move the worst to the end, k - 1 times.
                last = heap + (k - done) * WORD
                position = code.load(last)
                code.store(last, code.load(heap))
                sift(row, heap, k - done, 0, position)

    def _element(self, code: Code, row: Value, position: Value) -> Value:
        dtype = np.dtype(self.dtype)
        return code.load(row + position * dtype.itemsize, dtype)

    def _sift_down(
        self, code: Code, row: Value, heap: Value, size: Value, start: Value, position: Value
    ) -> None:
        """Puts `position` into the heap's empty slot `start`, or as far below as it belongs."""

        def is_worse(i: Value, j: Value) -> Value:
            a, b = self._element(code, row, i), self._element(code, row, j)
            return _is_larger(b, a) | (~_is_larger(a, b) & (i > j))

        slot, child = code.cell(start), code.cell(start * 2 + 1)
        with code.repeat_while(lambda: child.get() < size):
            children = child.get(), lesser(child.get() + 1, size - 1)
            left, right = (code.load(heap + i * WORD) for i in children)
            goes_right = is_worse(right, left)
            worse = select(goes_right, right, left)
            with code.either(is_worse(worse, position)) as (descend, stop):
                with descend:
                    code.store(heap + slot.get() * WORD, worse)
                    slot.set(select(goes_right, children[1], children[0]))
                    child.set(slot.get() * 2 + 1)
                with stop:
                    child.set(size)
        code.store(heap + slot.get() * WORD, position)


@offer(selection.TOP_K)
def _choose(node: Candidate) -> Offer | None:
    [x] = node.inputs
    is_worthwhile = node.attrs["k"] >= MIN_K
    return Offer(TopKKernel(x.dtype.name), x.ndim - 1, cycles=4) if is_worthwhile else None
