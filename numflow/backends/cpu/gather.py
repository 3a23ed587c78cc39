"""Kernels that copy rows from given positions, or add rows to them.

Indices have been checked, and a bad one replaced by 0. On an empty axis even that is out of range,
so there the kernels read nothing; the run has failed by then.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from numflow.backends.cpu.code import WORD, Code
from numflow.backends.cpu.values import Value, lesser
from numflow.graph.dtypes import UINT8, DType

_ROWS_AHEAD = 4  # Shuffled rows come from far memory, and the processor cannot guess which.


def across(code: Code, size: Value, dtype: DType, visit: Callable[[Value, int], None]) -> None:
    """`visit(offset, lanes)` over `size` bytes: by vectors, then by elements."""
    whole = size & -code.vector_bytes
    with code.range(0, whole, code.vector_bytes) as offset:
        visit(offset, code.vector_bytes // dtype.itemsize)
    with code.range(whole, size, dtype.itemsize) as offset:
        visit(offset, 1)


class GatherKernel(NamedTuple):
    """Table: rows, columns, the size and stride of the indexed axis, source, indices, output."""

    itemsize: int

    def emit(self, code: Code) -> None:
        rows, columns, size, stride = code.read(4)
        x, indices, out = code.read_matrices(3)
        dtype = UINT8 if self.itemsize == 1 else np.dtype(f"i{self.itemsize}")

        def source(row: Value) -> Value:
            return x.at(row) + code.load(indices.at(row)) * stride

        with code.when(size > 0), code.range(rows) as row:
            start, target = source(row), out.at(row)
            ahead = source(lesser(row + _ROWS_AHEAD, rows - 1))

            def copy(offset: Value, lanes: int) -> None:
                code.prefetch(ahead + offset)
                code.store(target + offset, code.load(start + offset, dtype, lanes))

            across(code, columns * self.itemsize, dtype, copy)


class ScatterKernel(NamedTuple):
    """Table: rows, columns, the indices' address and count, the size and stride of the indexed
    axis, updates, output. The output is zeroed, then added to in the order of the indices.

    With `puts`, rows are only stored, and those with a negative index are skipped.
    """

    dtype: str
    puts: bool

    def emit(self, code: Code) -> None:
        rows, columns, indices, count, size, stride = code.read(6)
        updates, out = code.read_matrices(2)
        dtype = np.dtype(self.dtype)
        width = columns * dtype.itemsize
        with code.when(size > 0), code.range(rows) as row:
            with code.range(0 if self.puts else size) as position:
                blank = out.at(row) + position * stride

                def clear(offset: Value, lanes: int) -> None:
                    code.store(blank + offset, code.constant(0, dtype, lanes))

                across(code, width, dtype, clear)
            with code.range(count) as i:
                source = updates.at(row) + i * stride
                index = code.load(indices + i * WORD)
                target = out.at(row) + index * stride

                def add(offset: Value, lanes: int) -> None:
                    new = code.load(source + offset, dtype, lanes)
                    if not self.puts:
                        new = code.load(target + offset, dtype, lanes) + new
                    code.store(target + offset, new)

                with code.when(index >= 0):
                    across(code, width, dtype, add)
