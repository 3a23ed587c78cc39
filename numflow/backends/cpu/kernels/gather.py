"""The kernel that adds rows at given positions.

Indices have been checked, and a bad one replaced by 0. On an empty axis even that is out of range,
so there the kernels read nothing; the run has failed by then.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from numflow.backends.cpu.llvm.builder import WORD, Code
from numflow.backends.llvm_ir.values import UINT32, Value
from numflow.graph.dtypes import FLOAT64, INT64, UINT8, DType

_SHORT_SCATTER = 16_384  # Up to so many indices, even a row that gets them all is within 0.05%.
_SPILL_ADDS = 256  # A row's count of adds is a byte, which wraps at this.


def across(code: Code, size: Value, dtype: DType, visit: Callable[[Value, int], None]) -> None:
    """`visit(offset, lanes)` over `size` bytes: by vectors, then by elements."""
    whole = size & -code.vector_bytes
    with code.range(0, whole, code.vector_bytes) as offset:
        visit(offset, code.vector_bytes // dtype.itemsize)
    with code.range(whole, size, dtype.itemsize) as offset:
        visit(offset, 1)


class ScatterKernel(NamedTuple):
    """Table: rows, columns, the indices' address and count, the size and stride of the indexed
    axis, the address of the word that points to `scatter_scratch` bytes (or 0, if it needs none),
    updates, output. The output is zeroed, then added to in the order of the indices.

    With `puts`, rows are only stored, and those with a negative index are skipped.
    """

    dtype: str
    puts: bool

    @property
    def rounds(self) -> bool:
        return not self.puts and np.dtype(self.dtype).kind == "f"

    def emit(self, code: Code) -> None:
        rows, columns, indices, count, size, stride, scratch = code.read(7)
        updates, out = code.read_matrices(2)
        dtype = np.dtype(self.dtype)
        width = columns * dtype.itemsize

        def add_all(row: Value, then: Callable[[Value, Value], None] | None = None) -> None:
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
                    if then:
                        then(index, target)

        with code.when(size > 0), code.range(rows) as row:
            with code.range(0 if self.puts else size) as position:
                _clear(code, out.at(row) + position * stride, width, dtype)
            if not self.rounds:
                add_all(row)
                return
            with code.either(scratch == 0) as (short, long):
                with short:
                    add_all(row)
                with long:
                    totals = _Totals(code, code.load(scratch), size, columns, dtype)
                    add_all(row, totals.count)
                    totals.finish(out.at(row), stride)


def scatter_scratch(kernel: ScatterKernel, count: int, size: int, columns: int) -> int:
    """The bytes that `_Totals` needs for `count` indices into `size` rows; 0 if it is not used."""
    if not kernel.rounds or count <= _SHORT_SCATTER:
        return 0
    return size * (1 + UINT32.itemsize) + min(count // _SPILL_ADDS, size) * (1 + columns) * WORD


def _clear(code: Code, address: Value, size: Value, dtype: DType) -> None:
    def store(offset: Value, lanes: int) -> None:
        code.store(address + offset, code.constant(0, dtype, lanes))

    across(code, size, dtype, store)


class _Totals:
    """Keeps a long scatter accurate: at every 256th add to a row, its sum moves to a float64 total.

    The scratch space holds a count of adds for each row, the number of each row's total, and then
    the totals, each after the index of its row. Only the counts are cleared: a row's number is
    valid if that total is in use and names the row.
    """

    def __init__(self, code: Code, space: Value, size: Value, columns: Value, dtype: DType) -> None:
        self.code, self.dtype, self.width = code, dtype, columns * dtype.itemsize
        self.counts, self.numbers = space, space + size
        self.first, self.total_bytes = self.numbers + size * UINT32.itemsize, (columns + 1) * WORD
        self.used = code.cell(0)
        _clear(code, self.counts, size, UINT8)

    def count(self, index: Value, row: Value) -> None:
        code, place = self.code, self.numbers + index * UINT32.itemsize
        code.store(self.counts + index, adds := code.load(self.counts + index, UINT8) + 1)
        with code.when(adds == 0, likely=False):
            number, owner = code.cell(code.load(place, UINT32).astype(INT64)), code.cell(-1)
            with code.when(number.get() < self.used.get()):
                owner.set(code.load(self._total(number.get())))
            with code.when(owner.get() != index):
                number.set(self.used.get())
                self.used.add(1)
                code.store(place, number.get().astype(UINT32))
                _clear(code, self._total(number.get()), self.total_bytes, INT64)
                code.store(self._total(number.get()), index)
            self._move(self._total(number.get()), row, is_final=False)

    def finish(self, rows: Value, stride: Value) -> None:
        with self.code.range(self.used.get()) as number:
            total = self._total(number)
            self._move(total, rows + self.code.load(total) * stride, is_final=True)

    def _total(self, number: Value) -> Value:
        return self.first + number * self.total_bytes

    def _move(self, total: Value, row: Value, is_final: bool) -> None:
        code, dtype = self.code, self.dtype

        def visit(offset: Value, lanes: int) -> None:
            at = total + WORD + offset * (WORD // dtype.itemsize)
            both = code.load(at, FLOAT64, lanes)
            both += code.load(row + offset, dtype, lanes).astype(FLOAT64)
            code.store(at, both)
            code.store(row + offset, (both if is_final else both.like(0)).astype(dtype))

        across(code, self.width, dtype, visit)
