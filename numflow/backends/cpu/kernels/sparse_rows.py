"""The kernel of `sparse_matmul`: each row of the result is summed in registers."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from numflow.backends.cpu.llvm.builder import Code
from numflow.backends.llvm_ir.values import Value, fma, lesser, select
from numflow.graph.dtypes import INT32, INT64

MOST_VECTORS = 8
_RUN = 1024  # A longer row is summed in runs of so many entries, for accuracy.


class SparseRowsKernel(NamedTuple):
    """Computes some rows of the product, in blocks of `vectors` vectors of columns.

    Table: the addresses of the values, the entries, the dense factor and the result; the number of
    entries; the dense factor's rows and columns; and the start and stop of the rows to compute.

    A saved model may hold any entries, so those that are out of range are skipped.
    """

    dtype: str
    vectors: int  # With 0, it works on single numbers.

    def emit(self, code: Code) -> None:
        code.is_tuned, dtype = True, np.dtype(self.dtype)
        size, lanes = dtype.itemsize, code.vector_bytes // dtype.itemsize if self.vectors else 1
        values, entries, x, out, count, depth, width, start, stop = code.read(9)
        offsets = range(0, lanes * max(self.vectors, 1), lanes)

        def field(number: int, entry: Value) -> Value:
            return code.load(entries + (count * number + entry) * 4, INT32).astype(INT64)

        first, high = code.cell(0), code.cell(count)
        with code.repeat_while(lambda: first.get() < high.get()):  # Finds the first row's entries.
            middle = (first.get() + high.get()) >> 1
            is_before = field(0, middle) < start
            first.set(select(is_before, middle + 1, first.get()))
            high.set(select(is_before, high.get(), middle))
        entry = code.cell(0)
        with code.range(start, stop) as row:
            with code.range(0, width, offsets.stop) as column:
                left = lesser(width - column, offsets.stop)
                masks = [
                    code.first_lanes(left - i, lanes) if self.vectors else None for i in offsets
                ]
                totals = [code.cell(code.constant(0, dtype, lanes)) for _ in offsets]
                entry.set(first.get())

                def continues(end: Value) -> Value:
                    return (entry.get() < end) & (field(0, lesser(entry.get(), count - 1)) == row)

                with code.when(count > 0), code.repeat_while(lambda: continues(count)):
                    sums = [code.cell(code.constant(0, dtype, lanes)) for _ in offsets]
                    end = lesser(entry.get() + _RUN, count)
                    with code.repeat_while(lambda: continues(end)):
                        own, place = field(1, entry.get()), field(2, entry.get())
                        with code.when(
                            ((own | place) >= 0) & (own < depth) & (place < count), True
                        ):
                            value = code.load(values + place * size, dtype).splat(lanes)
                            address = x + (own * width + column) * size
                            for i, mask, total in zip(offsets, masks, sums, strict=True):
                                vector = code.load(address + i * size, dtype, lanes, mask)
                                total.set(fma(value, vector, total.get()))
                        entry.add(1)
                    for total, part in zip(totals, sums, strict=True):
                        total.add(part.get())
                for i, mask, total in zip(offsets, masks, totals, strict=True):
                    code.store(out + (row * width + column + i) * size, total.get(), mask)
            first.set(entry.get())
