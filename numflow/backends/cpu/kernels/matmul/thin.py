"""The kernel for a product of a few rows and a large matrix, such as a step of sampling.

Reading B is all that takes time. So the kernel reads it once, where it is and in the order of its
memory, and keeps the sums in the cache. They have the dense kernel's order, and so its bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numflow._memory import round_up
from numflow.backends.cpu.kernels.matmul import blocks
from numflow.backends.cpu.kernels.matmul.product import Product
from numflow.backends.cpu.kernels.matmul.settings import MatmulSettings, Problem
from numflow.backends.cpu.llvm.builder import CACHE_LINE, Code
from numflow.backends.llvm_ir.values import Value, fma, lesser

_MOST_ROWS = 8
_LEAST_BYTES = 256 * 1024  # A smaller B may stay in the cache, where the dense kernel is faster.
_SUMS_BYTES = 16 * 1024
_STEPS = 8  # How many k's are added to a sum between loading and storing it.


def with_streaming(settings: MatmulSettings, problem: Problem) -> tuple[MatmulSettings, int] | None:
    """The settings for this kernel and its scratch bytes, if it suits the product."""
    a, b, item = problem.a, problem.b, problem.dtype.itemsize
    is_thin = a.lines <= _MOST_ROWS and b.lines * problem.depth * item >= _LEAST_BYTES
    is_plain = problem.dtype.kind == "f" and not (problem.is_indirect or settings.totals)
    is_wide = b.lines * item >= 4 * problem.vector_bytes and item in (b.line_stride, b.depth_stride)
    if not (is_thin and is_plain and is_wide):
        return None
    stride = round_up(min(_SUMS_BYTES // a.lines, b.lines * item), CACHE_LINE)
    words = {"column_block": stride // item, "buffer_stride": stride, "partial": a.lines * stride}
    return settings._replace(**words, is_flat=0, repeats=0), 2 * a.lines * stride


class ThinKernel(NamedTuple):
    dtype: str

    def emit(self, code: Code) -> None:
        code.is_tuned = True
        _Thin(code, np.dtype(self.dtype)).emit()


class _Thin(Product):
    """The scratch space starts with the totals, and has one block of depth's sums at `partial`."""

    def emit(self) -> None:
        code, s, dtype, lanes = self.code, self.s, self.dtype, self.lanes
        self.stride, self.sums = s.buffer_stride, self.scratch + s.partial
        size, zero = self.rows * self.stride, code.constant(0, dtype, lanes)
        with code.range(0, self.columns, s.column_block) as self.left:
            self.width = lesser(self.columns - self.left, s.column_block)
            with code.range(0, 2 * size, code.vector_bytes) as offset:
                code.store(self.scratch + offset, zero)
            with code.range(0, s.depth, s.depth_block) as front:
                back = lesser(front + s.depth_block, s.depth)
                whole = back - (back - front) % _STEPS
                with code.either(self.b.line_stride == self.item) as (by_rows, by_columns):
                    with by_rows:
                        self._by_rows(front, whole, _STEPS)
                        self._by_rows(whole, back, 1)
                    with by_columns:
                        self._by_columns(front, whole, back)
                with code.range(0, size, code.vector_bytes) as offset:
                    total, part = (
                        code.load(x + offset, dtype, lanes) for x in (self.scratch, self.sums)
                    )
                    code.store(self.scratch + offset, part + total + 0)
                    code.store(self.sums + offset, zero)
            top = code.constant(0)
            self.epilogue(self.scratch, self.stride, top, self.rows, self.left, self.width)

    def _add(self, k: Value, column: Value, vectors: Sequence[Value]) -> None:
        """Adds to each row's sums at `column` the terms from `k` on, given B's vectors for them."""
        code = self.code
        with code.range(self.rows) as row:
            place = self.sums + row * self.stride + column * self.item
            total, first = code.load(place, self.dtype, self.lanes), self.a.at(row, k)
            for i, vector in enumerate(vectors):
                element = code.load(first + self.a.depth_stride * i, self.dtype)
                total = fma(element.splat(self.lanes), vector, total)
            code.store(place, total)

    def _by_rows(self, start: Value, stop: Value, steps: int) -> None:
        code, down, whole = self.code, self.b.depth_stride, self.width & -self.lanes
        with code.range(start, stop, steps) as k:
            rows = [self.b.at(self.left, k + i) for i in range(steps)]

            def add(column: Value, mask: Value | None) -> None:
                places = [row + column * self.item for row in rows]
                for place in places:
                    code.prefetch(place + down * _STEPS, level=2)
                self._add(k, column, [code.load(x, self.dtype, self.lanes, mask) for x in places])

            with code.range(0, whole, self.lanes) as column:
                add(column, None)
            with code.when(whole < self.width):
                add(whole, code.first_lanes(self.width - whole, self.lanes))

    def _by_columns(self, front: Value, whole: Value, back: Value) -> None:
        """For a transposed B. The lanes after its last column repeat that column."""
        code, item, lanes, across = self.code, self.item, self.lanes, self.b.line_stride
        side = blocks.SEGMENT_BYTES // item
        with code.range(0, self.width, lanes) as column:
            first, last = self.b.at(self.left + column, 0), self.width - 1 - column
            starts = [first + lesser(last, i) * across for i in range(lanes)]
            with code.range(front, whole, _STEPS) as k:
                # Each step fetches its share of the cache lines of the next columns.
                share = _STEPS * item * lanes // CACHE_LINE
                ahead = first + (k // _STEPS * share % lanes + lanes) * across + k * item
                for i in range(share):
                    code.prefetch(ahead + i * across, level=2)
                vectors = []
                for step in range(0, _STEPS, side):
                    pieces = [code.load(x + (k + step) * item, self.dtype, side) for x in starts]
                    vectors += blocks.transposed(pieces)
                self._add(k, column, vectors)
            with code.range(whole, back) as k:
                vector = code.load_strided(first + k * item, across, self.dtype, lanes, last + 1)
                self._add(k, column, [vector])
