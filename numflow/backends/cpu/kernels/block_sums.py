"""The kernel that finishes sums whose blocks of terms were computed by different threads."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from numflow.backends.cpu.kernels.matmul.settings import DEPTH_GROUP
from numflow.backends.cpu.llvm.builder import WORD, Code
from numflow.backends.llvm_ir.values import Value, lesser, select
from numflow.graph.dtypes import FLOAT64, DType


class BlockSumKernel(NamedTuple):
    """Adds later blocks to the first, and calls an epilogue.

    Table: rows, columns, the number of blocks, the bytes from one to the next, the epilogue, the
    number of words before its matrices, and then the epilogue's whole table. The first of those
    matrices is the first block.

    Attributes:
        in_pairs: Whether to add in the order of a fold, and not in that of the product's kernel.
    """

    dtype: str
    in_pairs: bool

    def emit(self, code: Code) -> None:
        dtype = np.dtype(self.dtype)
        lanes = code.vector_bytes // dtype.itemsize
        rows, columns, blocks, block_bytes, epilogue, skipped = code.read(6)
        table = code.table + 6 * WORD
        first, row_stride = (code.load(table + (skipped + i) * WORD) for i in range(2))
        with code.range(rows) as row, code.range(0, columns, lanes) as column:
            address = first + row * row_stride + column * dtype.itemsize
            # The rest of the vector may be another thread's.
            mask = code.first_lanes(lesser(columns - column, lanes), lanes)
            add = _add_in_pairs if self.in_pairs else _add_in_turn
            add(code, _Vectors(address, block_bytes, blocks, dtype, lanes, mask))
        code.call(epilogue, table)


class _Vectors(NamedTuple):
    """The same vector of sums in each of `blocks` blocks."""

    address: Value
    stride: Value
    blocks: Value
    dtype: DType
    lanes: int
    mask: Value

    def load(self, code: Code, block: Value | int) -> Value:
        return code.load(self.address + self.stride * block, self.dtype, self.lanes, self.mask)

    def store(self, code: Code, block: Value | int, sums: Value) -> None:
        code.store(self.address + self.stride * block, sums, self.mask)


def _add_in_pairs(code: Code, vectors: _Vectors) -> None:
    gap = code.cell(1)
    with code.repeat_while(lambda: gap.get() < vectors.blocks):
        with code.range(0, vectors.blocks - gap.get(), gap.get() * 2) as block:
            sums = vectors.load(code, block) + vectors.load(code, block + gap.get())
            vectors.store(code, block, sums)
        gap.add(gap.get())


def _add_in_turn(code: Code, vectors: _Vectors) -> None:
    total = code.cell(vectors.load(code, 0))
    groups = code.cell(code.constant(0, FLOAT64, vectors.lanes))
    with code.range(1, vectors.blocks) as block:
        is_last = block == vectors.blocks - 1
        ends_group = is_last | (block % DEPTH_GROUP == 0)
        with code.when((vectors.blocks > DEPTH_GROUP) & ends_group, likely=False):
            groups.add(total.get().astype(FLOAT64))
            total.set(select(is_last, groups.get(), 0).astype(vectors.dtype))
        total.set(vectors.load(code, block) + total.get() + 0.0)  # As there, -0 becomes 0.
    vectors.store(code, 0, total.get())
