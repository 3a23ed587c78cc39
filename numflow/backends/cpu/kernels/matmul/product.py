"""What the kernels for a product share: reading their table, and calling the epilogue."""

from __future__ import annotations

from typing import NamedTuple

from numflow.backends.cpu.kernels.matmul.blocks import block_copier
from numflow.backends.cpu.kernels.matmul.settings import MatmulSettings
from numflow.backends.cpu.kernels.matmul.tiles import Words
from numflow.backends.cpu.llvm.builder import WORD, Code, Matrix
from numflow.backends.llvm_ir.values import Value, select
from numflow.graph.dtypes import DType

MATRIX_BYTES = len(Matrix._fields) * WORD


class Lines(NamedTuple):
    """A factor as the kernel sees it: A with its rows as lines, or B with its columns."""

    address: Value
    size: Value
    line_stride: Value
    depth_stride: Value

    def at(self, line: Value, k: Value | int) -> Value:
        return self.address + line * self.line_stride + self.depth_stride * k


class Product:
    """The base of the classes that emit a kernel for a product."""

    def __init__(self, code: Code, dtype: DType, is_indirect: bool = False) -> None:
        self.code, self.dtype, self.item = code, dtype, dtype.itemsize
        self.lanes, self.is_indirect = code.vector_bytes // dtype.itemsize, is_indirect
        self.rows, self.columns = code.read(2)
        self.s = s = Words(code, code.table + 2 * WORD, MatmulSettings._fields)
        first, count = s.address + WORD * len(MatmulSettings._fields), 4 if is_indirect else 2
        factors = [self.matrix(first + i * MATRIX_BYTES) for i in range(count)]
        if is_indirect:  # The lines of A are then those of the table of its rows' offsets.
            self.origin, self.depth_offsets = factors.pop(0).address, factors.pop(1).address
        a, b = factors
        self.a = Lines(a.address, self.rows, a.row_stride, s.a_depth_stride)
        self.b = Lines(b.address, self.columns, b.column_stride, s.b_depth_stride)
        self.matrices = first + count * MATRIX_BYTES
        self.scratch = code.load(s.scratch)
        self.copy = block_copier(code, dtype)

    def matrix(self, words: Value) -> Matrix:
        return Matrix(*(self.code.load(words + i) for i in range(0, MATRIX_BYTES, WORD)))

    def factors(self, turns: Value) -> list[Lines]:
        """A and B, or if `turns`, B and A."""
        return [
            Lines(*(select(turns, y, x) for x, y in zip(own, other, strict=True)))
            for own, other in ((self.a, self.b), (self.b, self.a))
        ]

    def epilogue(self, buffer: Value, stride: Value | int, *block: Value) -> None:
        """Finishes the results in `buffer`, which are the block (top, rows, left, columns)."""
        code, s, (top, rows, left, columns) = self.code, self.s, block
        is_flat = (s.is_flat != 0) & (columns == self.columns) & (columns * self.item == stride)
        table, matrices = s.epilogue_table, s.epilogue_matrices
        code.store(table, select(is_flat, 1, rows))
        code.store(table + WORD, select(is_flat, rows * columns, columns))
        code.store(matrices, buffer)
        code.store(matrices + WORD, stride)
        with code.range(0, s.matrix_count * MATRIX_BYTES, MATRIX_BYTES) as offset:
            corner = self.matrix(self.matrices + offset).at(top, left)
            code.store(matrices + MATRIX_BYTES + offset, corner)
        with code.when(s.repeats != 0):
            code.store(matrices + s.repeats * MATRIX_BYTES, self.scratch + s.repeated)
        code.call(s.epilogue, table)
