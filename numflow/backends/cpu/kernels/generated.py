"""Rendering the compiler's kernels as vector code: maps, folds, gathers and matmuls' epilogues.

A vector runs along the kernel's innermost axis. If that axis holds a fold's terms, the vector's
elements are the fold's lanes. Otherwise each element is a point of its own. A fold down columns
then has a single lane, and one along short rows has a vector in memory for each of its lanes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from numflow.backends.cpu.kernels import user_call
from numflow.backends.cpu.llvm import floats
from numflow.backends.cpu.llvm.builder import CACHE_LINE, WORD, Cell, Code
from numflow.backends.llvm_ir import routines
from numflow.backends.llvm_ir.values import Value, align, lesser, select
from numflow.backends.renderer import Renderer
from numflow.compiler.kernel import Access, Action, Body, Step, Walk, steps_of
from numflow.graph.dtypes import INT64
from numflow.graph.scalar import Routine

_MASKING_VECTOR_BYTES = 64  # Processors with vectors this wide store under a mask at no cost.
_PICKS_AHEAD = 12  # The rows by which a gather prefetches.
_AHEAD = 16  # The rows or terms by which a prefetch leads its load.


class GeneratedKernel(NamedTuple):
    """The code for a `Kernel`. It holds no size, so a new size needs no new code.

    Table: rows, columns, the address of the fault words, a number for each check, the
    `stepped_words`, and a `Matrix` for each array.

    Attributes:
        along_terms: Whether vectors run along the terms. The rows are then the points, there is one
            column, and the arrays' column strides lead from term to term.
        most_terms: A bound on the terms, if a small one is known.
        vectors: For a fold that is not along the terms, how many vectors of points each pass takes.
        short_rows: Whether such a fold must add in the order of one that is along the terms.
    """

    arrays: tuple[Access, ...]
    body: Body
    along_terms: bool = False
    most_terms: int | None = None
    vectors: int = 0
    short_rows: bool = False

    def stepped_words(self, terms: int, strides: Sequence[int]) -> list[int]:
        """The count of terms, and the strides along the terms that the matrices do not hold."""
        counts = [terms] if self.along_terms or self.vectors else []
        return [*counts, *(strides[i] for i in _stepped(self))]

    def emit(self, code: Code) -> None:
        _Vectors(code, self).emit()


def _stepped(kernel: GeneratedKernel) -> list[int]:
    return [
        i
        for i, x in enumerate(kernel.arrays)
        if x.picked_by is not None or (x.has_terms and not kernel.along_terms)
    ]


class _Span(NamedTuple):
    """One vector's worth of a row: all of its lanes, or the first `used` at the row's end."""

    column: Value
    lanes: int
    used: Value | None = None
    mask: Value | None = None


class _Vectors(Renderer):
    """Emits a `GeneratedKernel`. `_row`, `_span` and `_term` say which elements are current."""

    code: Code

    def __init__(self, code: Code, kernel: GeneratedKernel) -> None:
        self.code, self._kernel, self.most_terms = code, kernel, kernel.most_terms
        self._rows, self._columns, self._fault = code.read(3)
        self._checks = code.read(
            len({s.number for s in steps_of(kernel.body) if s.action is Action.CHECK})
        )
        [self.terms] = code.read(1) if kernel.along_terms or kernel.vectors else [None]
        self._steps = dict(zip(_stepped(kernel), code.read(len(_stepped(kernel))), strict=True))
        self._matrices = code.read_matrices(len(kernel.arrays))
        self._width = code.vector_bytes // 4 * (kernel.vectors or 1)
        self.lanes = self._width if kernel.along_terms else 1
        self._spread: dict[int, Callable[[Value], Cell]] = {}  # For short rows, each fold's lanes.
        self._row = self._term = code.constant(0)
        self._span = _Span(self._row, 1)
        self._early: dict[int, Value] = {}  # Elements that were loaded before the inner loops.

    def emit(self) -> None:
        code, kernel = self.code, self._kernel
        self._load_early(Walk.FIXED)
        if self.terms is None and all(x.walk is Walk.FIXED for x in kernel.arrays):
            self.render(kernel.body, {})
            return
        with code.range(self._rows) as self._row:
            self._load_early(Walk.ROW)
            if kernel.along_terms:
                self.render(kernel.body, {})
            elif kernel.vectors:
                with code.range(0, self._columns, self._width) as column:
                    self._span = self._partial(column, lesser(self._columns - column, self._width))
                    self.render(kernel.body, {})
            else:
                self._each_vector(0, self._columns, lambda: self.render(kernel.body, {}))

    def _load_early(self, walk: Walk) -> None:
        """Loads the arrays that have one element for all that the inner loops go over."""
        for step in steps_of(self._kernel.body):
            if step.action is Action.LOAD and (i := int(step.number)) not in self._early:
                access = self._kernel.arrays[i]
                i = i if access.picked_by is None else access.picked_by
                if self._kernel.arrays[i].walk is walk and i not in self._steps:
                    self._early[i] = self.load(i)

    def _partial(self, column: Value, count: Value) -> _Span:
        return _Span(column, self._width, count, self.code.first_lanes(count, self._width))

    def _each_vector(self, start: Value | int, count: Value, visit: Callable[[], None]) -> None:
        code, outer, whole = self.code, self._span, (count & -self._width) + start
        with code.range(start, whole, self._width) as column:
            self._span = _Span(column, self._width)
            visit()
        with code.when((rest := count & (self._width - 1)) != 0):
            self._span = self._partial(whole, rest)
            visit()
        self._span = outer

    def each_term(self, start: Value | int, count: Value, visit: Callable[[Value], None]) -> None:
        if not self._kernel.along_terms:
            with self.code.range(start, count + start) as self._term:
                visit(self._term)
        elif self.most_terms is not None and self.most_terms <= self._width:
            outer, self._span = self._span, self._partial(self.code.constant(0), count)
            visit(self._span.column)
            self._span = outer
        else:
            shift = self._width.bit_length() - 1
            self._each_vector(start, count, lambda: visit(self._span.column >> shift))

    def _address(self, array: int) -> Value:
        """The address of the first current element. For a gather's source, its index is 0."""
        access, matrix = self._kernel.arrays[array], self._matrices[array]
        if access.walk is Walk.FIXED:
            return matrix.address
        address = matrix.at(self._row)
        if access.has_terms and array in self._steps:
            address += self._term * self._steps[array]
        if access.walk is Walk.DENSE and not access.is_index:
            return address + self._span.column * np.dtype(access.dtype).itemsize
        return address + self._span.column * matrix.column_stride

    def load(self, array: int) -> Value:
        if array in self._early:
            return self._early[array]
        code, access, matrix = self.code, self._kernel.arrays[array], self._matrices[array]
        address, dtype = self._address(array), np.dtype(access.dtype)
        _, lanes, count, mask = self._span
        if access.picked_by is not None:
            offsets = self.load(access.picked_by).astype(INT64) * self._steps[array]
            if offsets.lanes > 1:  # The source is then broadcast along the vector.
                return code.load_scattered(address + offsets, dtype)
            address += offsets
            self._prefetch_pick(array, access.picked_by)
        if lanes == 1 or access.walk in (Walk.FIXED, Walk.ROW):
            return address if access.is_index else code.load(address, dtype)
        if access.is_index:
            return address + code.constant(range(lanes), INT64, lanes) * matrix.column_stride
        if access.walk is Walk.STRIDED:
            return code.load_strided(address, matrix.column_stride, dtype, lanes, count)
        if mask is not None and access.picked_by is None:
            # The processor does not prefetch for loads under a mask.
            ahead = address + self._steps.get(array, matrix.row_stride) * _AHEAD
            for line in range(0, lanes * dtype.itemsize if self._kernel.vectors else 1, CACHE_LINE):
                code.prefetch(ahead + line)
        return code.load(address, dtype, lanes, mask)

    def _prefetch_pick(self, array: int, indices: int) -> None:
        """Prefetches what a gather will read a few rows on, which the processor cannot guess."""
        source, picker = self._kernel.arrays[array], self._kernel.arrays[indices]
        if picker.walk is Walk.ROW:
            here, self._row = self._row, lesser(self._row + _PICKS_AHEAD, self._rows - 1)
            index = self.code.load(self._matrices[indices].at(self._row), np.dtype(picker.dtype))
            first = self._address(array) + index.astype(INT64) * self._steps[array]
            for line in range(0, self._width * np.dtype(source.dtype).itemsize, CACHE_LINE):
                self.code.prefetch(first + line, level=2)
            self._row = here

    def store(self, array: int, value: Value) -> None:
        code, address, (_, lanes, count, mask) = self.code, self._address(array), self._span
        value = value.splat(lanes)
        if lanes > 1 and self._kernel.arrays[array].walk is not Walk.DENSE:
            code.store_strided(address, self._matrices[array].column_stride, value, count)
        elif (
            count is None or self._kernel.vectors > 1 or code.vector_bytes == _MASKING_VECTOR_BYTES
        ):
            code.store(address, value, mask)
        else:
            _store_in_pieces(code, address, value, count)

    def apply(self, routine: Routine, arguments: Sequence[Value]) -> Value:
        return routines.render(routine, arguments, floats.primitive)

    def call(self, function: str, arguments: Sequence[Value]) -> Value:
        return user_call.evaluate(self.code, function, [*arguments], self._span.used, self._fault)

    def check(self, number: int, ok: Value, value: Value, limit: Value) -> None:
        """Records the first failed check of the run, with the values that its message quotes."""
        code, mask = self.code, self._span.mask
        bad = ~ok if mask is None else ~ok & mask
        with (
            code.when(bad.any(), likely=False),
            code.when(code.claim(self._fault, self._checks[number])),
        ):
            bad, *quoted = align(bad, value, limit)
            lane = code.cell(0)
            with code.repeat_while(lambda: ~bad.lane(lane.get())):
                lane.add(1)
            for i, x in enumerate(quoted, 1):
                code.store(self._fault + WORD * i, x.lane(lane.get()))

    def identity(self, fold: Step, has_lanes: bool) -> Value:
        start = self.code.constant(fold.number, np.dtype(fold.dtype), self._lanes_of(has_lanes))
        if self._kernel.short_rows:
            self._spread[fold.value] = self.buffer(fold.dtype, self._width, has_lanes)
            for lane in self._lanes_in_memory(fold):
                lane.set(start)
        return start

    def _lanes_in_memory(self, fold: Step) -> list[Cell]:
        count = min(self._width, self.most_terms or self._width)
        return [self._spread[fold.value](self.code.constant(i)) for i in range(count)]

    def buffer(self, dtype: str, count: int, has_lanes: bool) -> Callable[[Value], Cell]:
        return self.code.cells(np.dtype(dtype), self._lanes_of(has_lanes), count)

    def _lanes_of(self, has_lanes: bool) -> int:
        return self._width if has_lanes or not self._kernel.along_terms else 1

    def accumulate(self, fold: Step, total: Value, arguments: Sequence[Value]) -> Value:
        [term], mask = arguments, self._span.mask
        if self._kernel.short_rows:
            lane = self._spread[fold.value](self._term & (self._width - 1))
            lane.set(self.combine(fold, lane.get(), term))
            return total
        if mask is not None and self._kernel.along_terms:
            term = select(mask, term, self.identity(fold, has_lanes=True))
        combined: Value = self.combine(fold, total, term)
        return combined

    def merge_lanes(self, fold: Step, total: Value) -> Value:
        if self._kernel.short_rows:
            parts = [lane.get() for lane in self._lanes_in_memory(fold)]
            while len(parts) > 1:  # The lanes that are left out hold the identity.
                half = 1 << (len(parts) - 1).bit_length() - 1
                pairs = zip(parts, parts[half:], strict=False)
                parts = [self.combine(fold, *pair) for pair in pairs] + parts[
                    len(parts) - half : half
                ]
            return parts[0]
        if not self._kernel.along_terms:
            return total
        while (half := total.lanes // 2) > 1:
            halves = total.shuffle(range(half)), total.shuffle(range(half, 2 * half))
            total = self.combine(fold, *halves)
        merged: Value = self.combine(fold, total.lane(0), total.lane(1))
        return merged


def _store_in_pieces(code: Code, address: Value, value: Value, count: Value) -> None:
    """Two stores that may overlap. Some processors take ten times as long to mask one."""
    item = value.dtype.itemsize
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
