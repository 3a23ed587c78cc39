"""The kernels of `sparse_matmul`: each row of the result is summed in registers."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from llvmlite import ir

from numflow.backends.cpu.llvm.builder import CACHE_LINE, Cell, Code
from numflow.backends.llvm_ir.values import UINT32, Value, call_external, fma, lesser, type_suffix
from numflow.graph.dtypes import INT64

MOST_VECTORS = 8
_AHEAD = 16  # The dense rows are prefetched so many entries early.
_RUN = 1024  # A longer row is summed in runs of so many entries, for accuracy.


class SparseRowsKernel(NamedTuple):
    """Computes some rows of the product, in blocks of `vectors` vectors of columns.

    Table: the addresses of the values, the rows' starts, the entries, the dense factor and the
    result; the number of entries; the dense factor's rows and columns; and the start and stop of
    the rows to compute. A saved model may hold any entries, so those out of range are skipped.
    """

    dtype: str
    vectors: int

    def emit(self, code: Code) -> None:
        code.is_tuned, dtype = True, np.dtype(self.dtype)
        size, lanes = dtype.itemsize, code.vector_bytes // dtype.itemsize
        values, starts, entries, x, out, count, depth, width, start, stop = code.read(10)
        offsets = range(0, lanes * self.vectors, lanes)

        def zeros() -> list[Cell]:
            return [code.cell(code.constant(0, dtype, lanes)) for _ in offsets]

        with code.range(start, stop) as row, code.range(0, width, offsets.stop) as column:
            first, end = _number(code, starts, row), lesser(_number(code, starts, row + 1), count)
            left, totals = lesser(width - column, offsets.stop), zeros()
            masks = [code.first_lanes(left - i, lanes) for i in offsets]
            with code.range(first, end, _RUN) as run:
                sums = zeros()
                with code.range(run, lesser(run + _RUN, end)) as entry:
                    own, place = (_number(code, entries + count * 4 * i, entry) for i in (1, 2))
                    ahead = _number(code, entries + count * 4, lesser(entry + _AHEAD, count - 1))
                    for i in range(0, offsets.stop * size, CACHE_LINE):
                        code.prefetch(x + (ahead * width + column) * size + i)
                    with code.when((own < depth) & (place < count), likely=True):
                        value = code.load(values + place * size, dtype).splat(lanes)
                        address = x + (own * width + column) * size
                        for i, mask, total in zip(offsets, masks, sums, strict=True):
                            vector = code.load(address + i * size, dtype, lanes, mask)
                            total.set(fma(value, vector, total.get()))
                for total, part in zip(totals, sums, strict=True):
                    total.add(part.get())
            for i, mask, total in zip(offsets, masks, totals, strict=True):
                code.store(out + (row * width + column + i) * size, total.get(), mask)


class SparseVectorKernel(NamedTuple):
    """`SparseRowsKernel` for a dense factor with one column. A vector holds entries of one row."""

    dtype: str

    def emit(self, code: Code) -> None:
        code.is_tuned, dtype = True, np.dtype(self.dtype)
        lanes = code.vector_bytes // dtype.itemsize
        values, starts, entries, x, out, count, depth, _, start, stop = code.read(10)
        with code.range(start, stop) as row:
            first, end = _number(code, starts, row), lesser(_number(code, starts, row + 1), count)
            total = code.cell(zero := code.constant(0, dtype, lanes))
            with code.range(first, end, _RUN * lanes) as run:
                part = code.cell(zero)
                with code.range(run, lesser(run + _RUN * lanes, end), lanes) as entry:
                    mask = code.first_lanes(end - entry, lanes)
                    own, place = (
                        code.load(entries + (count * i + entry) * 4, UINT32, lanes, mask)
                        for i in (1, 2)
                    )
                    mask &= (own < depth.astype(UINT32)) & (place < count.astype(UINT32))
                    factors = (
                        _gather(code, *pair, mask, zero) for pair in ((values, place), (x, own))
                    )
                    part.set(fma(next(factors), next(factors), part.get()))
                total.add(part.get())
            result = total.get()
            for level in range(lanes.bit_length() - 1):
                result += result.shuffle([lane ^ 1 << level for lane in range(lanes)])
            code.store(out + row * dtype.itemsize, result.lane(0))


def _number(code: Code, table: Value, i: Value) -> Value:
    """An int32 of a table. A negative one reads as too large."""
    return code.load(table + i * 4, UINT32).astype(INT64)


def _gather(code: Code, address: Value, places: Value, mask: Value, zero: Value) -> Value:
    """The elements at `places`, with the type of `zero`, which the lanes outside `mask` get."""
    addresses = address + places.astype(INT64) * zero.dtype.itemsize
    kind = ir.VectorType(zero.ir.type.element.as_pointer(), zero.lanes)
    pointers = code.builder.inttoptr(addresses.ir, kind)
    name = f"llvm.masked.gather.{type_suffix(zero.dtype, zero.lanes)}.v{zero.lanes}p0"
    arguments = pointers, ir.IntType(32)(zero.dtype.itemsize), mask.ir, zero.ir
    return zero.wrap(call_external(code.builder, name, zero.ir.type, *arguments))
