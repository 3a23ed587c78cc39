"""Reduction kernels. The order of a sum is pairwise, and follows from the shape alone."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numflow.backends.cpu.llvm.builder import CACHE_LINE, Code
from numflow.backends.llvm_ir.routines import render
from numflow.backends.llvm_ir.values import Value, lesser, select
from numflow.graph.dtypes import DType
from numflow.graph.scalar import Routine

_BLOCK = 16  # Terms added one after the other, as in each of NumPy's partial sums.
_ROWS_AHEAD = 16  # The processor does not prefetch for loads under a mask.


def _identity(function: str, dtype: DType) -> Any:
    if function in ("sum", "prod"):
        return int(function == "prod")
    if dtype.kind == "f":
        extremes: tuple[Any, Any] = -math.inf, math.inf
    else:
        extremes = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return extremes[function == "min"]


class ReduceKernel(NamedTuple):
    """Table: rows and columns of the result, the count and stride of the terms, input, output.

    Each pass over the terms makes `vectors` of the result's columns. With none, the terms are
    neighbours in memory and the result has one column.
    """

    function: str
    dtype: str
    vectors: int
    combine: Routine

    def _combine(self, a: Value, b: Value) -> Value:
        return render(self.combine, (a, b))

    def emit(self, code: Code) -> None:
        rows, columns, count, stride = code.read(4)
        x, out = code.read_matrices(2)
        dtype = np.dtype(self.dtype)
        lanes = code.vector_bytes // 4
        with code.range(rows) as row:
            if not self.vectors:
                code.store(out.at(row), self._row(code, x.at(row), count, lanes))
                return
            lanes *= self.vectors
            with code.range(0, columns, lanes) as column:
                mask = code.first_lanes(lesser(columns - column, lanes), lanes)
                first = x.at(row, column)

                def term(i: Value) -> Value:
                    for line in range(0, lanes * dtype.itemsize, CACHE_LINE):
                        code.prefetch(first + (i + _ROWS_AHEAD) * stride + line)
                    return code.load(first + i * stride, dtype, lanes, mask)

                code.store(out.at(row, column), self._pairwise(code, count, lanes, term), mask)

    def _row(self, code: Code, start: Value, count: Value, lanes: int) -> Value:
        dtype, combine = np.dtype(self.dtype), self._combine
        size, vectors = lanes * dtype.itemsize, count >> int(math.log2(lanes))
        total = self._pairwise(
            code, vectors, lanes, lambda i: code.load(start + i * size, dtype, lanes)
        )
        mask = code.first_lanes(count & (lanes - 1), lanes)
        rest = code.load(start + vectors * size, dtype, lanes, mask)
        total = combine(total, select(mask, rest, _identity(self.function, dtype)))
        while (half := total.lanes // 2) > 1:
            total = combine(total.shuffle(range(half)), total.shuffle(range(half, 2 * half)))
        return combine(total.lane(0), total.lane(1))

    def _pairwise(
        self, code: Code, count: Value, lanes: int, term: Callable[[Value], Value]
    ) -> Value:
        """Blocks are merged like the carries of a binary counter, on a stack of partial results."""
        dtype, combine = np.dtype(self.dtype), self._combine
        neutral = code.constant(_identity(self.function, dtype), dtype, lanes)
        size = lanes * dtype.itemsize
        bottom = code.reserve(64 * size)
        top, total, start = code.cell(bottom), code.cell(neutral), code.cell(0)

        def add_terms(stop: Value) -> None:
            with code.range(start.get(), stop) as i:
                total.set(combine(total.get(), term(i)))

        def merge_top() -> None:
            top.add(-size)
            total.set(combine(code.load(top.get(), dtype, lanes), total.get()))

        with code.repeat_while(lambda: start.get() + _BLOCK < count):
            add_terms(start.get() + _BLOCK)
            carries = code.cell(start.get())
            with code.repeat_while(lambda: (carries.get() & _BLOCK) != 0):
                merge_top()
                carries.set(carries.get() >> 1)
            code.store(top.get(), total.get())
            top.add(size)
            total.set(neutral)
            start.add(_BLOCK)
        add_terms(count)
        with code.repeat_while(lambda: top.get() > bottom):
            merge_top()
        return total.get()
