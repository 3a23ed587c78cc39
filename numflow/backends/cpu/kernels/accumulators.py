"""The kernels of accumulators.

A table begins with the number of a share and how many there are. It names an array by the address
of the NumPy object: asking Python for the address of the data takes longer than a small add.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from numflow.backends.cpu.kernels.gather import across
from numflow.backends.cpu.llvm.builder import CACHE_LINE, WORD, Code
from numflow.backends.llvm_ir.values import Value, lesser
from numflow.graph.dtypes import FLOAT64, DType

# A target this large leaves the cache before it is used, so it is overwritten without being read in
# first. It must start on a cache line.
STREAM_BYTES = 2**24
_DATA_OFFSET = object.__basicsize__  # Where `PyArray_DATA` of NumPy's C interface looks.


def _my_part(code: Code, unit: int = 1) -> tuple[Value, Value]:
    """This share's start and stop, of the count that follows in the table."""
    share, shares, count = code.read(3)
    each = (count // (shares * unit) + 1) * unit
    return lesser(share * each, count), lesser((share + 1) * each, count)


def _arrays(code: Code, count: int) -> list[Value]:
    return [code.load(array + _DATA_OFFSET) for array in code.read(count)]


def _factor(code: Code, dtype: DType) -> Value:
    return code.read(1)[0].bits_as(FLOAT64).astype(dtype)


def _combine(
    code: Code,
    how: str,
    size: Value,
    source: Value,
    target: Value,
    by: Value,
    streams: bool = False,
) -> None:
    """One pass over `size` bytes. `how` is "scale", "add" or "divide"."""

    def visit(offset: Value, lanes: int) -> None:
        value = code.load(source + offset, by.dtype, lanes)
        value = value / by if how == "divide" else value * by
        if how == "add":
            value = code.load(target + offset, by.dtype, lanes) + value
        (code.stream if streams and lanes > 1 else code.store)(target + offset, value)

    across(code, size, by.dtype, visit)


class DenseKernel(NamedTuple):
    """Table: share, shares, bytes, source, target, the weight or divisor as a float64."""

    how: str
    dtype: str

    def emit(self, code: Code) -> None:
        start, stop = _my_part(code, CACHE_LINE)
        size = code.load(code.table + 2 * WORD)
        source, target = _arrays(code, 2)
        by = _factor(code, np.dtype(self.dtype))
        part = stop - start, source + start, target + start
        if self.how == "add":
            _combine(code, self.how, *part, by)
            return
        with code.either(size >= STREAM_BYTES) as (large, small):
            with large:
                _combine(code, self.how, *part, by, streams=True)
                code.fence()
            with small:
                _combine(code, self.how, *part, by)


class AddRowsKernel(NamedTuple):
    """Table: share, shares, the number of rows, bytes in a row, rows held, then the values, order,
    bounds, rows and sum of `SparseSum.add`, and the weight as a float64.
    """

    dtype: str

    def emit(self, code: Code) -> None:
        start, stop = _my_part(code)
        width, held = code.read(2)
        values, order, bounds, rows, total = _arrays(code, 5)
        weight = _factor(code, np.dtype(self.dtype))
        with code.range(start, stop) as i:
            row, first = code.load(rows + i * WORD), code.load(bounds + i * WORD)
            with code.range(first, code.load(bounds + (i + 1) * WORD)) as j:
                source, target = values + code.load(order + j * WORD) * width, total + row * width
                with code.either((row >= held) & (j == first)) as (new, old):
                    with new:
                        _combine(code, "scale", width, source, target, weight)
                    with old:
                        _combine(code, "add", width, source, target, weight)


class DivideRowsKernel(NamedTuple):
    """Table: share, shares, the number of rows, bytes in a row, sum, rows, divisors, output."""

    dtype: str

    def emit(self, code: Code) -> None:
        start, stop = _my_part(code)
        [width], dtype = code.read(1), np.dtype(self.dtype)
        total, rows, divisors, out = _arrays(code, 4)
        with code.range(start, stop) as i:
            source = total + code.load(rows + i * WORD) * width
            divisor = code.load(divisors + i * dtype.itemsize, dtype)
            _combine(code, "divide", width, source, out + i * width, divisor)
