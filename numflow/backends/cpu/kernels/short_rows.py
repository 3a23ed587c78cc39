"""The kernel that runs a map over short rows, such as pixels' channels, as over fewer long ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numflow.backends.cpu.kernels.matmul.blocks import block_copier
from numflow.backends.cpu.llvm.builder import CACHE_LINE, WORD, Code, Matrix
from numflow.backends.llvm_ir.values import select
from numflow.compiler.kernel import Access, Walk
from numflow.graph.dtypes import FLOAT32

_LONG_ROW = 256  # In elements.
_LEAST_ELEMENTS = 16 * _LONG_ROW  # Fewer would not pay for the copies.
_ROOM, _MOST_REPEATED = 4096, 8  # The bytes for each repeated row, and the number of those.
_MATRIX_BYTES = len(Matrix._fields) * WORD


def rows_to_join(
    rows: int, columns: int, arrays: Sequence[Access], strides: Sequence[Sequence[int]]
) -> int:
    """How many rows to take as one, or 1 if the map is better left alone.

    In each array the rows must follow each other, or else be one row, as a bias is.
    """
    unit = 16 // math.gcd(columns, 16)  # So many rows fill whole vectors on any processor.
    count = -(-_LONG_ROW // (columns * unit)) * unit
    if (unit == 1 and columns >= 64) or rows * columns < _LEAST_ELEMENTS or rows < 4 * count:
        return 1
    others = [
        (x, down)
        for x, (down, across) in zip(arrays, strides, strict=True)
        if down != columns * across
    ]
    fit = (
        not down
        and x.walk is Walk.DENSE
        and not x.is_index
        and size % 4 == 0
        and size * columns * count <= _ROOM
        for x, down in others
        for size in [np.dtype(x.dtype).itemsize]
    )
    return count if 0 < len(others) <= _MOST_REPEATED and all(fit) else 1


class JoinedRowsKernel(NamedTuple):
    """Repeats the arrays that are one row, and calls a map on joined rows and then on the rest.

    Table: rows, columns, the rows to join, the map, a table for it, where that table's matrices
    are, their number, and the matrices.
    """

    def emit(self, code: Code) -> None:
        code.is_tuned = True
        rows, columns, joined, kernel, table, targets, count = code.read(7)
        sources, copy = code.table + 7 * WORD, block_copier(code, FLOAT32)
        room, whole = code.reserve(_MOST_REPEATED * (_ROOM + CACHE_LINE)), rows // joined
        with code.range(1 + (rows > whole * joined).astype(rows.dtype)) as is_rest:
            free = code.cell(room)
            with code.range(0, count * _MATRIX_BYTES, _MATRIX_BYTES) as at:
                matrix = Matrix(*(code.load(sources + at + i * WORD) for i in range(3)))
                code.store(targets + at, matrix.at(is_rest * whole * joined))
                code.store(targets + at + WORD, matrix.row_stride * joined)
                code.store(targets + at + 2 * WORD, matrix.column_stride)
                size = columns * matrix.column_stride
                with code.when(matrix.row_stride != size):
                    with code.when(is_rest == 0):
                        copy(matrix.address, 0, 4, joined, size >> 2, free.get(), size)
                    code.store(targets + at, free.get())
                    free.add(_ROOM + CACHE_LINE)
            code.store(table, select(is_rest == 0, whole, 1))
            code.store(table + WORD, select(is_rest == 0, joined, rows - whole * joined) * columns)
            code.call(kernel, table)
