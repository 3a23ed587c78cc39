"""Finding whole rows of zeros in a factor, which the dense kernel then leaves out.

The gradient of a padded batch has such rows. They are rows of A in an input's gradient, and rows of
B in a weight's. Zeros are left out only where the other factor is finite, so no bit changes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from numflow.backends.cpu.kernels.matmul.product import Lines
from numflow.backends.cpu.kernels.matmul.settings import DEPTH_BLOCK
from numflow.backends.cpu.llvm.builder import WORD, Code
from numflow.backends.llvm_ir.values import Value, select
from numflow.graph.dtypes import DType

_UNKNOWN = -1


def _search(dtype: DType, wanted: Callable[[Value], Value], code: Code, *arguments: Value) -> None:
    """Stores whether some dense rows have an element that is `wanted`. It stops at the first."""
    first, down, rows, columns, answer = arguments
    lanes, row, found = code.vector_bytes // dtype.itemsize, code.cell(0), code.cell(0)
    with code.repeat_while(lambda: (row.get() < rows) & (found.get() == 0)):
        start, column = first + row.get() * down, code.cell(0)

        def look(mask: Value | None) -> None:
            vector = code.load(start + column.get() * dtype.itemsize, dtype, lanes, mask)
            with code.when(wanted(vector).any()):
                found.set(1)

        with code.repeat_while(lambda: (column.get() + lanes <= columns) & (found.get() == 0)):
            look(None)
            column.add(lanes)
        with code.when((found.get() == 0) & (column.get() < columns)):
            look(code.first_lanes(columns - column.get(), lanes))
        row.add(1)
    code.store(answer, found.get())


class ZeroRows:
    """Emits the searches for one product A @ B."""

    def __init__(self, code: Code, dtype: DType, a: Lines, b: Lines) -> None:
        self._code, self._a, self._b, self._item = code, a, b, dtype.itemsize
        self._nonzero, self._infinite = (
            code.subroutine(functools.partial(_search, dtype, wanted), 5)
            for wanted in (lambda x: x != 0, lambda x: x - x != 0)
        )
        self._answer, self._list = code.reserve(WORD), code.reserve(WORD * DEPTH_BLOCK)
        self._is_listed, self._b_is_infinite = code.cell(0), code.cell(_UNKNOWN)

    def _has(self, search: Callable[..., None], *block: Value | int) -> Value:
        search(*block, self._answer)
        return self._code.load(self._answer)

    def list_depth(
        self, applies: Value, top: Value, rows: Value, front: Value, depth: Value
    ) -> Value:
        """Lists the k's of a block of depth that count, for some rows of A. Returns their number.

        `applies` says whether to look at all. It needs dense rows in B, and dense columns in A.
        """
        code, a, b, count = self._code, self._a, self._b, self._code.cell(depth)
        with code.when(applies):
            count.set(0)
            with code.range(depth) as k:
                counts = code.cell(self._has(self._nonzero, b.at(top * 0, front + k), 0, 1, b.size))
                with code.when(counts.get() == 0):
                    counts.set(self._has(self._infinite, a.at(top, front + k), 0, 1, rows))
                code.store(self._list + count.get() * WORD, k)
                count.add(counts.get())
        self._is_listed.set(select(count.get() < depth, depth.like(1), 0))
        return count.get()

    @property
    def is_listed(self) -> Value:
        """Whether `list_depth` has left any k out."""
        return self._is_listed.get() != 0

    def listed(self, number: Value) -> Value:
        """The k, counted from the block's front, that has this number among those that count."""
        return select(self.is_listed, self._code.load(self._list + number * WORD), number)

    def start_block(self) -> None:
        """Forgets what is known about the last block of B."""
        self._b_is_infinite.set(_UNKNOWN)

    def strip_depth(self, applies: Value, rows: tuple[Value, Value], *block: Value) -> Value:
        """The depth to multiply for `rows` (first, count) of A: that of the block of B, or else 0.

        The block is (left, width, front, depth). `applies` needs dense rows in A.
        """
        code, a, b, (left, width, front, depth) = self._code, self._a, self._b, block
        result, known = code.cell(depth), self._b_is_infinite
        with code.when(applies):
            counts = self._has(self._nonzero, a.at(rows[0], front), a.line_stride, rows[1], depth)
            with code.when((counts == 0) & (known.get() == _UNKNOWN)):
                by_rows, by_columns = (b.depth_stride, depth, width), (b.line_stride, width, depth)
                pairs = zip(by_rows, by_columns, strict=True)
                shape = (select(b.line_stride == self._item, x, y) for x, y in pairs)
                known.set(self._has(self._infinite, b.at(left, front), *shape))
            result.set(select((counts | known.get()) == 0, 0, depth))
        return result.get()
