"""A matrix product that skips the zeros of one factor, such as half of what a ReLU gives.

It samples both factors, and hands the table to the dense kernel unless one has enough zeros. A
*line* is a row of A or a column of B, whichever that is. Each line has a bit for each k that is
not zero, and for each bit a row of the other factor is read from the first-level cache.

The sums keep the dense kernel's order, and a zero is skipped only where the other factor is finite,
so both kernels give the same bits.
"""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

import numpy as np

from numflow._memory import round_up
from numflow.backends.cpu.kernels.matmul.product import Lines, Product
from numflow.backends.cpu.kernels.matmul.settings import MatmulSettings, Problem
from numflow.backends.cpu.llvm.builder import CACHE_LINE, WORD, Code
from numflow.backends.llvm_ir.values import Value, fma, lesser, select
from numflow.graph.dtypes import INT64

_VECTORS = 8  # Sums in flight, to cover the latency of two adders.
_SLAB_BYTES = 16 * 1024  # Of the other factor at a time.
_LINES_BYTES = 2 * 1024 * 1024
_GROUP = 32  # Lines that are packed at once,
_TURNED_LINES = 256  # and columns of the result that are turned over at once.
_SAMPLES = 32  # Vectors from each factor.
# By the bytes of a vector: a multiply-add's time over the dense kernel's. That for 16 is a guess.
_SLOWER = {16: 2.2, 32: 1.1, 64: 1.5}
MIN_PRODUCTS = 2**19  # In less, sampling is not worth its time.


def _chunk(vector_bytes: int) -> int:
    """How many k's share a slab, and a word of bits."""
    return min(_SLAB_BYTES // (_VECTORS * vector_bytes), 64)


def with_skipping(settings: MatmulSettings, problem: Problem) -> tuple[MatmulSettings, int] | None:
    """The settings with this kernel's words and its scratch bytes, unless it could never gain."""
    a, b, depth, _, dtype, vector_bytes, *_ = problem
    rows, columns, item = a.lines, b.lines, dtype.itemsize
    lanes, chunk = vector_bytes // item, _chunk(vector_bytes)
    is_large = rows * columns * depth >= MIN_PRODUCTS and min(rows, columns, depth) >= lanes
    has_dense_axes = all(item in (x.line_stride, x.depth_stride) for x in (a, b))
    if dtype.kind != "f" or not is_large or not has_dense_axes or settings.repeats:
        return None
    if settings.totals:  # Only the dense kernel sums in groups of blocks.
        return None
    padded = -(-depth // settings.depth_block) * round_up(settings.depth_block, chunk)
    most = max(_LINES_BYTES // (padded * item), _GROUP)
    words = []
    for lines, width, turns in (rows, columns, False), (columns, rows, True):
        block = -(-lines // -(-lines // most))
        # In dense multiply-adds: packing each factor, the sums' trips to memory, turning them over.
        overhead = 0.08 + 12 / block + 14 / width + (2 + 8 * turns) / depth
        each = round_up(width, _VECTORS * lanes) / width * _SLOWER[vector_bytes]
        words += [block, int((0.95 - overhead) / each * _SAMPLES * lanes)]
    if max(words[1::2]) < _SAMPLES * lanes // 8 or padded * item * _GROUP > 4 * _LINES_BYTES:
        return None
    lines, row = round_up(max(words[::2]), _GROUP), _VECTORS * vector_bytes
    size = _SLAB_BYTES + _TURNED_LINES * CACHE_LINE
    size += lines * (2 * row + padded // chunk * (chunk * item + WORD))
    names = "a_lines", "a_most", "b_lines", "b_most"
    return settings._replace(**dict(zip(names, words, strict=True))), size


class SkippingKernel(NamedTuple):
    dtype: str

    def emit(self, code: Code) -> None:
        _Skipping(code, np.dtype(self.dtype)).emit()


class _Skipping(Product):
    """Loops, outermost first: blocks of lines; panels; blocks and chunks of depth; lines."""

    def emit(self) -> None:
        code, s = self.code, self.s
        self.chunk, self.row_bytes = _chunk(code.vector_bytes), _VECTORS * code.vector_bytes
        a_gain, b_gain = s.a_most - self._sample(self.a), s.b_most - self._sample(self.b)
        self.turns = b_gain > a_gain
        with code.either((a_gain <= 0) & (b_gain <= 0)) as (dense, sparse):
            with dense:
                code.call(s.dense_kernel, code.table)
            with sparse:
                self.lines, self.other = self.factors(self.turns)
                self._blocks(select(self.turns, s.b_lines, s.a_lines))

    def _sample(self, factor: Lines) -> Value:
        """How many elements are not zero, in vectors from scattered places."""
        code, depth, along_depth = self.code, self.s.depth, factor.depth_stride == self.item
        lines = factor.size - select(along_depth, 0, code.constant(self.lanes - 1))
        depths = depth - select(along_depth, code.constant(self.lanes - 1), 0)
        count = code.cell(0)
        with code.range(_SAMPLES) as i:
            at = factor.at(i * lines // _SAMPLES, (i * 40503 & 0xFFFF) * depths >> 16)
            bits = (code.load(at, self.dtype, self.lanes) != 0).packed()
            count.add(bits.intrinsic("ctpop").astype(INT64))
        return count.get()

    def _blocks(self, block: Value) -> None:
        code, width = self.code, _VECTORS * self.lanes
        room = (block + (_GROUP - 1)) & -_GROUP
        self.slab, self.turned = self.scratch, self.scratch + _SLAB_BYTES
        self.sums = self.turned + _TURNED_LINES * CACHE_LINE
        self.totals = self.sums + room * self.row_bytes
        self.packed = self.totals + room * self.row_bytes
        self.chunk_bytes = room * (self.chunk * self.item + WORD)
        self.bits_offset = room * (self.chunk * self.item)
        multiply = code.subroutine(self._multiply, 8)
        with code.range(0, self.lines.size, block) as self.first:
            self.count = lesser(self.lines.size - self.first, block)
            with code.range(0, self.other.size, width) as self.start:
                self.width = lesser(self.other.size - self.start, width)
                packed = code.cell(self.packed)
                with code.range(0, self.s.depth, self.s.depth_block) as front:
                    back = lesser(front + self.s.depth_block, self.s.depth)
                    target = select(front == 0, self.totals, self.sums)
                    with code.range(front, back, self.chunk) as k:
                        depth, bits = lesser(back - k, self.chunk), packed.get() + self.bits_offset
                        with code.when(self.start == 0):
                            self._pack_lines(k, depth, packed.get(), bits)
                        kept = self._pack_slab(k, depth)
                        ahead = self._slab_after(k + depth)
                        fresh = (k == front).astype(INT64)
                        arguments = packed.get(), bits, self.count, self.slab, target, kept, fresh
                        multiply(*arguments, ahead)
                        packed.add(self.chunk_bytes)
                    with code.when(front > 0):
                        self._add_sums()
                self._finish()

    def _all_bits(self, depth: Value) -> Value:
        return (self.code.constant(2) << (depth - 1)) - 1

    def _pack_lines(self, k: Value, depth: Value, packed: Value, bits: Value) -> None:
        code, lines, size = self.code, self.lines, self.chunk * self.item
        with code.range(0, self.count, _GROUP) as top:
            height = lesser(self.count - top, _GROUP)
            source = lines.at(self.first + top, k), lines.line_stride, lines.depth_stride
            self.copy(*source, height, depth, packed + top * size, size)
            with code.range(top, top + height) as line:
                halves = (
                    code.load(packed + line * size + i * self.item, self.dtype, 32) != 0
                    for i in range(0, self.chunk, 32)
                )
                words = (half.packed().astype(INT64) << 32 * i for i, half in enumerate(halves))
                word = functools.reduce(operator.or_, words) & self._all_bits(depth)
                code.store(bits + line * WORD, word)

    def _pack_slab(self, k: Value, depth: Value) -> Value:
        """Returns the bits that no line may skip: all of them, if the slab is not finite."""
        code, other, lanes = self.code, self.other, _VECTORS * self.lanes
        zero = code.constant(0, self.dtype, lanes)
        with code.when(self.width < lanes), code.range(depth) as row:
            code.store(self.slab + row * self.row_bytes, zero)
        source = other.at(self.start, k), other.depth_stride, other.line_stride
        self.copy(*source, depth, self.width, self.slab, self.row_bytes)
        probe = code.cell(zero)
        with code.range(depth) as row:
            values = code.load(self.slab + row * self.row_bytes, self.dtype, lanes)
            probe.set(fma(values, 0, probe.get()))
        return select((probe.get() != 0).any(), self._all_bits(depth), 0)

    def _slab_after(self, k: Value) -> Value:
        """Two words that say where the next slab is, for prefetching: its address and a stride."""
        code, other, wraps = self.code, self.other, k >= self.s.depth
        words = code.reserve(2 * WORD)
        start = self.start + select(wraps, code.constant(_VECTORS * self.lanes), 0)
        code.store(words, other.at(start, select(wraps, 0, k)))
        is_dense = other.line_stride == self.item
        code.store(words + WORD, select(is_dense, other.depth_stride, other.line_stride))
        return words

    def _multiply(self, code: Code, *arguments: Value) -> None:
        packed, bits, count, slab, sums, kept, fresh, ahead = arguments
        dtype, lanes, size = self.dtype, self.lanes, code.vector_bytes
        upcoming, stride = code.load(ahead), code.load(ahead + WORD)
        per_row = self.row_bytes // CACHE_LINE
        with code.range(count) as line:
            with code.when(line < _SLAB_BYTES // CACHE_LINE):
                code.prefetch(upcoming + line // per_row * stride + line % per_row * CACHE_LINE)
            values, row = packed + line * (self.chunk * self.item), sums + line * self.row_bytes
            totals = [code.cell(code.constant(0, dtype, lanes)) for _ in range(_VECTORS)]
            with code.when(fresh == 0):
                for j, total in enumerate(totals):
                    total.set(code.load(row + j * size, dtype, lanes))
            left = code.cell(code.load(bits + line * WORD) | kept)
            with code.repeat_while(lambda: left.get() != 0):
                k = left.get().trailing_zeros()
                left.set(left.get() & (left.get() - 1))
                value = code.load(values + k * self.item, dtype).splat(lanes)
                other = code.opaque(slab + k * self.row_bytes)
                for j, total in enumerate(totals):
                    total.set(fma(value, code.load(other + j * size, dtype, lanes), total.get()))
            for j, total in enumerate(totals):
                code.store(row + j * size, total.get() + 0)  # As in the dense kernel: no -0.

    def _add_sums(self) -> None:
        code, lanes = self.code, _VECTORS * self.lanes
        with code.range(0, self.count * self.row_bytes, self.row_bytes) as at:
            new, old = (code.load(x + at, self.dtype, lanes) for x in (self.sums, self.totals))
            code.store(self.totals + at, new + old + 0)

    def _finish(self) -> None:
        code, item, across = self.code, self.item, CACHE_LINE // self.item
        with code.either(self.turns) as (turned, straight):
            with (
                turned,
                code.range(0, self.count, _TURNED_LINES) as line,
                code.range(0, self.width, across) as row,
            ):
                rows = lesser(self.width - row, across)
                columns = lesser(self.count - line, _TURNED_LINES)
                source = self.totals + line * self.row_bytes + row * item, item, self.row_bytes
                stride = (columns + (self.lanes - 1) & -self.lanes) * item
                self.copy(*source, rows, columns, self.turned, stride)
                self.epilogue(
                    self.turned, stride, self.start + row, rows, self.first + line, columns
                )
            with straight:
                block = self.first, self.count, self.start, self.width
                self.epilogue(self.totals, self.row_bytes, *block)
