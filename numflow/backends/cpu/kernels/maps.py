"""The kernel for a fused formula. It is also the epilogue of a matmul."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numflow.backends.cpu.kernels import user_call
from numflow.backends.cpu.llvm.builder import WORD, Code, Matrix
from numflow.backends.llvm_ir.routines import render
from numflow.backends.llvm_ir.values import Value, align
from numflow.compiler.plan import Formula, Space, View
from numflow.graph.dtypes import INT64

_MASKING_VECTOR_BYTES = 64  # Processors with vectors this wide store under a mask at no cost.
_ROWS_AHEAD = 16


class Access(NamedTuple):
    """How a kernel walks an array.

    `walk` is "fixed" (one value for the call), "row" (one for each row), "dense" or "strided".
    """

    dtype: str
    walk: str
    is_index: bool = False


def access(view: View, column_axis: int | None) -> Access:
    """How a kernel walks `view`. No run-time size is used, so a new size needs no new kernel."""
    if column_axis is None or all(stride == 0 for stride in view.static_strides):
        walk = "fixed"
    else:
        stride = view.static_strides[column_axis]
        walk = "row" if stride == 0 else "dense" if stride == 1 else "strided"
    return Access(view.dtype.name, walk, view.space is Space.INDEX)


class MapKernel(NamedTuple):
    """Table: rows, columns, the address of the fault words, a number for each check, the arrays."""

    formula: Formula
    operands: tuple[Access, ...]
    outputs: tuple[Access, ...]

    def emit(self, code: Code) -> None:
        rows, columns, fault = code.read(3)
        checks = code.read(sum(step.function == "require" for step in self.formula.instructions))
        sources = code.read_matrices(len(self.operands))
        targets = code.read_matrices(len(self.outputs))
        is_scalar = all(way.walk == "fixed" for way in (*self.operands, *self.outputs))
        lanes = 1 if is_scalar else code.vector_bytes // 4
        operands = list(zip(self.operands, sources, strict=True))

        def hoist(walk: str, row: Value | int) -> dict[int, Value]:
            return {
                i: matrix.at(row)
                if way.is_index
                else code.load(matrix.at(row), np.dtype(way.dtype))
                for i, (way, matrix) in enumerate(operands)
                if way.walk == walk
            }

        def vector(known: dict[int, Value], span: _Span) -> None:
            values = [known[i] if i in known else span.load(*x) for i, x in enumerate(operands)]
            self._evaluate(span, values, fault, checks)
            for number, way, matrix in zip(
                self.formula.results, self.outputs, targets, strict=True
            ):
                span.store(way, matrix, values[number].splat(span.lanes))

        fixed = hoist("fixed", 0)
        if is_scalar:
            vector(fixed, _Span(code, code.constant(0), code.constant(0), 1, None))
            return
        whole = columns & -lanes
        with code.range(rows) as row:
            known = fixed | hoist("row", row)
            with code.range(0, whole, lanes) as column:
                vector(known, _Span(code, row, column, lanes, None))
            with code.when(whole < columns):
                vector(known, _Span(code, row, whole, lanes, columns - whole))

    def _evaluate(
        self, span: _Span, values: list[Value], fault: Value, checks: Sequence[Value]
    ) -> None:
        numbers = iter(checks)
        for function, _, positions, routine in self.formula.instructions:
            arguments = [values[i] for i in positions]
            if function == "require":
                span.report(fault, next(numbers), *arguments)
                values.append(arguments[0])
            elif routine is None:
                values.append(user_call.evaluate(span.code, function, arguments, span.count, fault))
            else:
                values.append(render(routine, arguments))


class _Span:
    """One vector's worth of a row: all lanes, or the first `count` at the row's end."""

    def __init__(self, code: Code, row: Value, column: Value, lanes: int, count: Value | None):
        self.code, self.row, self.column, self.lanes, self.count = code, row, column, lanes, count
        self.mask = None if count is None else code.first_lanes(count, lanes)

    def _address(self, way: Access, matrix: Matrix) -> Value:
        stride = np.dtype(way.dtype).itemsize if way.walk == "dense" else matrix.column_stride
        return matrix.at(self.row) + self.column * stride

    def load(self, way: Access, matrix: Matrix) -> Value:
        code, dtype = self.code, np.dtype(way.dtype)
        if way.is_index:
            steps = code.constant(range(self.lanes), INT64, self.lanes)
            return matrix.at(self.row, self.column) + steps * matrix.column_stride
        address = self._address(way, matrix)
        if way.walk == "dense":
            if self.mask is not None:  # The processor does not prefetch for loads under a mask.
                code.prefetch(address + matrix.row_stride * _ROWS_AHEAD)
            return code.load(address, dtype, self.lanes, self.mask)
        return code.load_strided(address, matrix.column_stride, dtype, self.lanes, self.count)

    def store(self, way: Access, matrix: Matrix, value: Value) -> None:
        address = self._address(way, matrix)
        if way.walk != "dense" and self.lanes > 1:
            self.code.store_strided(address, matrix.column_stride, value, self.count)
        elif self.count is None or self.code.vector_bytes == _MASKING_VECTOR_BYTES:
            self.code.store(address, value, self.mask)
        else:
            self._store_in_pieces(address, value, self.count)

    def _store_in_pieces(self, address: Value, value: Value, count: Value) -> None:
        """Two stores that may overlap. Some processors take ten times as long to mask one."""
        code, item = self.code, value.dtype.itemsize
        spilled = code.reserve(value.lanes * item)
        code.store(spilled, value)

        def by_pieces_of(lanes: int) -> None:
            if lanes == 1:
                code.store(address, value.lane(0))
                return
            with code.either(count >= lanes) as (fits, smaller):
                with fits:
                    last = (count - lanes) * item
                    code.store(address, value.shuffle(range(lanes)))
                    code.store(address + last, code.load(spilled + last, value.dtype, lanes))
                with smaller:
                    by_pieces_of(lanes // 2)

        by_pieces_of(value.lanes // 2)

    def report(self, fault: Value, number: Value, ok: Value, *quoted: Value) -> None:
        """Record the first failed check of the run, with the values that its message quotes."""
        code = self.code
        bad = ~ok if self.mask is None else ~ok & self.mask
        with code.when(bad.any(), likely=False), code.when(code.claim(fault, number)):
            bad, *values = align(bad, *quoted)
            lane = code.cell(0)
            with code.repeat_while(lambda: ~bad.lane(lane.get())):
                lane.add(1)
            for i, value in enumerate(values, 1):
                code.store(fault + WORD * i, value.lane(lane.get()))
