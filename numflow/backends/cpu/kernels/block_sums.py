"""The kernel that finishes sums whose blocks of terms were computed by different threads."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from numflow.backends.cpu.kernels.matmul.settings import DEPTH_GROUP
from numflow.backends.cpu.llvm.builder import WORD, Code
from numflow.backends.llvm_ir.values import lesser, select
from numflow.graph.dtypes import FLOAT64


class BlockSumKernel(NamedTuple):
    """Adds later blocks to the first, in the order of the product's kernel, and calls an epilogue.

    Table: rows, columns, the number of blocks, the bytes from one to the next, whether -0 becomes
    0, the epilogue, the number of words before its matrices, and then the epilogue's whole table.
    The first of those matrices is the first block.
    """

    dtype: str

    def emit(self, code: Code) -> None:
        dtype = np.dtype(self.dtype)
        lanes = code.vector_bytes // dtype.itemsize
        rows, columns, blocks, block_bytes, clears_sign, epilogue, skipped = code.read(7)
        table = code.table + 7 * WORD
        first, row_stride = (code.load(table + (skipped + i) * WORD) for i in range(2))
        zero = select(clears_sign != 0, code.constant(0, dtype, lanes), -0.0)
        with code.range(rows) as row, code.range(0, columns, lanes) as column:
            address = first + row * row_stride + column * dtype.itemsize
            # The rest of the vector may be another thread's.
            mask = code.first_lanes(lesser(columns - column, lanes), lanes)
            total = code.cell(code.load(address, dtype, lanes, mask))
            groups = code.cell(code.constant(0, FLOAT64, lanes))
            with code.range(1, blocks) as block:
                is_last = block == blocks - 1
                ends_group = is_last | (block % DEPTH_GROUP == 0)
                with code.when((blocks > DEPTH_GROUP) & ends_group, likely=False):
                    groups.add(total.get().astype(FLOAT64))
                    total.set(select(is_last, groups.get(), 0).astype(dtype))
                sums = code.load(address + block * block_bytes, dtype, lanes, mask)
                total.set(sums + total.get() + zero)
            code.store(address, total.get(), mask)
        code.call(epilogue, table)
