"""The kernels for attention and for its gradients.

The forward kernel keeps a running maximum and total for each query, and rescales its sums when the
maximum grows (an online softmax). The backward kernels compute each block of weights again.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from numflow.backends.cpu.kernels.attention.arithmetic import Operand, Product, Size, falling_exp
from numflow.backends.cpu.kernels.attention.layout import BACKWARD, BLOCK, FORWARD, Layout
from numflow.backends.cpu.kernels.attention.scores import Scores
from numflow.backends.cpu.llvm.builder import Code
from numflow.backends.llvm_ir.values import Value, fma, greater, lesser, select


class AttentionKernel(NamedTuple):
    layout: Layout

    def emit(self, code: Code) -> None:
        code.is_tuned = True
        kind = {FORWARD: _Forward, BACKWARD: _Backward}.get(self.layout.mode, _ScoresGradient)
        emitter = kind(code, self.layout)
        with emitter.problems() as (first, stop):
            emitter.solve(first, stop)


class _ByTiles(Scores):
    """A kernel whose pieces are tiles, each of which it finishes alone."""

    def solve(self, first: Value, stop: Value) -> None:
        with self.code.range(first, stop) as piece:
            # From both ends in turn, so that under a causal mask all shares cost the same.
            self.open_tile(select((piece & 1) == 0, piece >> 1, self.tiles - 1 - (piece >> 1)))
            self.load_queries()
            self.tile()

    def tile(self) -> None:
        raise NotImplementedError

    def number(self, part: str) -> Callable[[Value], Value]:
        """A function from a row of the tile to its number in `part`."""
        return lambda row: self.code.load(self.at(part) + row * self.item, self.dtype)


class _Forward(_ByTiles):
    def tile(self) -> None:
        code = self.code
        self.put("top", 0, self.full(float(np.finfo(self.dtype).min)))
        self.put("total", 0, self.full(0))
        self.clear_sums(self.layout.value_width)
        with self.blocks(0, self.s.keys):
            self._exponentiate()
            self.add_over_keys("value", "scores", self._rescaled)
        total = select(self.get("total") == 0, 1, self.get("total"))
        self.put("total", 0, total)
        self.put("shrink", 0, 1 / total)
        self.store_sums("result", self.number("shrink"))
        with code.range(self.count) as row:
            for name in "top", "total":
                code.store(self.row(name, row), self.number(name)(row))

    def _exponentiate(self) -> None:
        """Turns the block's scores into weights, and updates the maxima and the totals."""
        code, old = self.code, self.get("top")
        with code.range(self.length, (self.length + (self.few - 1)) & -self.few) as j:
            self.put("scores", j, self.full(-np.inf))
        tops, totals = code.cell(self.for_keys(old)), code.cell(self.for_keys(self.full(0)))
        with self.each_key() as (j, *_):
            tops.set(greater(self.get_few("scores", j), tops.get()))
        top = functools.reduce(greater, self._apart(tops.get()))
        with self.each_key() as (j, *_):
            weights = falling_exp(self.get_few("scores", j) - self.for_keys(top))
            totals.add(weights)
            self.put("scores", j, self.dropped(j, weights))
        total = functools.reduce(operator.add, self._apart(totals.get()))
        shrink = falling_exp(old - top)
        self.put("top", 0, top)
        self.put("shrink", 0, shrink)
        self.put("total", 0, fma(self.get("total"), shrink, total))

    def _apart(self, x: Value) -> list[Value]:
        """The part for each key of what `get_few` gives."""
        return [x.shuffle(range(i, i + self.rows)) for i in range(0, x.lanes, self.rows)]

    def _rescaled(self, sums: Value, address: Value, offset: Size) -> Value:
        places = address, self.at("shrink") + offset
        old, shrink = (self.code.load(place, self.dtype, self.lanes) for place in places)
        return fma(old, shrink, sums)


class _Gradient(_ByTiles):
    """What the two backward kernels share.

    The result's gradient is divided by each row's total once, so the weights need not be.
    """

    def load_gradients(self) -> None:
        """Loads the result's gradient, "top", and the "mean" of each row's pulls on its weights."""
        code, (copied, size, _) = self.code, self.dense_rows("d_result")
        self.load_rows("d_result", lambda row: 1 / code.load(self.row("total", row), self.dtype))
        with code.range(self.rows) as row:
            sums = code.cell(code.constant(0, self.dtype, self.lanes))

            def add(offset: Size, result: Value) -> None:
                gradient = code.load(copied + row * size + offset, self.dtype, self.lanes)
                sums.set(fma(result, gradient, sums.get()))

            self.load_row("result", row, add)
            total, half = sums.get(), self.lanes
            while half := half // 2:
                total += total.shuffle([lane ^ half for lane in range(self.lanes)])
            self.put_row("mean", row, total.lane(0))
            self.put_row("top", row, code.load(self.row("top", row), self.dtype))

    def differentiate(self) -> None:
        """Turns the block's scores into weights, and fills "pulls" with the scores' gradient."""
        self.dots("value", "d_result", "pulls")
        top, mean = self.for_keys(self.get("top")), self.for_keys(self.get("mean"))
        with self.each_key() as (j, *_):
            weights = falling_exp(self.get_few("scores", j) - top)
            pulls = weights * (self.dropped(j, self.get_few("pulls", j)) - mean)
            # A masked weight has no gradient, even if its pull has overflowed or is NaN.
            self.put("pulls", j, select(weights == 0, 0, pulls))
            self.put("scores", j, self.dropped(j, weights))


class _Backward(_Gradient):
    """A share owns some of a problem's tiles and some of its blocks, and makes their gradients.

    It visits each pair of a tile and a block of which it owns either. So a pair may be computed by
    two shares, but every sum has one owner and one order, however the problem is divided.
    """

    def solve(self, first: Value, stop: Value) -> None:
        code, s = self.code, self.s
        blocks = (s.keys + (BLOCK - 1)) // BLOCK
        low, high = (lesser(x * blocks // s.pieces * BLOCK, s.keys) for x in (first, stop))
        for name in "d_key", "d_value":
            start, end = (self.packed(name, key).address for key in (low, high))
            with code.range(start, end, code.vector_bytes) as address:
                code.store(address, code.constant(0, self.dtype, self.lanes))
        top, bottom = (x * self.tiles // s.pieces for x in (first, stop))
        with code.range(self.tiles) as tile:
            self.open_tile(tile)
            owns_tile = (top <= tile) & (tile < bottom)
            with code.when(owns_tile | (low < lesser(high, self.seen))):
                self._visit(owns_tile, low, high)
        for name in "d_key", "d_value":
            with code.range(low, high) as key:
                source, target = self.packed(name, key).address, self.original(name, key).address
                for offset, mask in self.vectors(self.widths[name]):
                    sums = code.load(source + offset, self.dtype, self.lanes)
                    code.store(target + offset, sums, mask)

    def _visit(self, owns_tile: Value, low: Value, high: Value) -> None:
        code = self.code
        self.load_queries()
        self.load_gradients()
        self.clear_sums(self.layout.key_width)
        with self.blocks(select(owns_tile, 0, low), select(owns_tile, self.s.keys, high)) as block:
            self.differentiate()
            with code.when((low <= block) & (block < high)):
                self._add_over_queries("scores", "d_result", "d_value")
                self._add_over_queries("pulls", "query", "d_key")
            with code.when(owns_tile):
                self.add_over_keys("key", "pulls", self._added)
        with code.when(owns_tile):
            self.store_sums("d_query", lambda row: self.scale)

    def _add_over_queries(self, part: str, queried: str, name: str) -> None:
        a, out = Operand(self.at(part), self.line, self.item), self.packed(name, self.start)
        b = self.dense_rows(queried)
        product = Product(self.code, self.dtype, a, b, out, self.count, self._added)
        product.emit(self.length, -(-self.widths[name] // self.lanes))

    def _added(self, sums: Value, address: Value, offset: Size) -> Value:
        return self.code.load(address, self.dtype, self.lanes) + sums


class _ScoresGradient(_Gradient):
    def tile(self) -> None:
        code, spare, size = self.code, self.at("spare_rows"), BLOCK * self.item
        self.load_gradients()
        self._store(0, self.s.keys, lambda row, j: code.constant(0, self.dtype, self.lanes))
        with self.blocks(0, self.s.keys):
            self.differentiate()
            self.copy(self.at("pulls"), self.item, self.line, self.rows, self.length, spare, size)

            def turned(row: Value, j: Value) -> Value:
                return code.load(spare + row * size + j * self.item, self.dtype, self.lanes)

            self._store(self.start, self.length, turned)

    def _store(self, start: Size, length: Value, vector: Callable[[Value, Value], Value]) -> None:
        """Stores `vector(row, j)` in each row of the tile, at `start + j`."""
        code = self.code
        with code.range(self.count) as row, code.range(0, length, self.lanes) as j:
            target = self.row("d_scores", row) + (j + start) * self.item
            code.store(target, vector(row, j), code.first_lanes(length - j, self.lanes))
