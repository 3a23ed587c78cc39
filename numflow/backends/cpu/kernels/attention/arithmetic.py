"""The innermost loops of attention: small matrix products, and the exponential."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numflow.backends.cpu.kernels.matmul.tiles import most_sums
from numflow.backends.cpu.llvm.builder import Code
from numflow.backends.llvm_ir.values import Value, fma, greater
from numflow.graph.dtypes import FLOAT32, INT32, INT64, DType

Size = Value | int
_UNROLLED = 4


class Operand(NamedTuple):
    """A matrix in memory, with strides in bytes. Only a left factor needs the second."""

    address: Value
    down: Size
    across: Size = 0


def widest(vector_bytes: int) -> int:
    """The most vectors in a row of the sums that a product keeps in registers."""
    return most_sums(vector_bytes) // 6


class Product(NamedTuple):
    """`out = finish(a @ b, out)`, where each row of `b` and `out` is `vectors` whole vectors.

    Each sum is taken in the order of its terms. `finish` takes a vector of sums, its address in
    `out`, and its offset in the row. `meanwhile(row, count)` emits other work before some rows.
    """

    code: Code
    dtype: DType
    a: Operand
    b: Operand
    out: Operand
    depth: Size
    finish: Callable[[Value, Value, Size], Value]
    meanwhile: Callable[[Value, int], None] = lambda row, count: None

    def emit(self, rows: Size, vectors: int) -> None:
        size, most = self.code.vector_bytes, widest(self.code.vector_bytes)
        whole = vectors - vectors % most
        if whole == most:
            self._columns(rows, 0, most)
        elif whole:
            with self.code.range(0, whole * size, most * size) as offset:
                self._columns(rows, offset, most)
        if whole < vectors:
            self._columns(rows, whole * size, vectors - whole)

    def _columns(self, rows: Size, offset: Size, vectors: int) -> None:
        code, row = self.code, self.code.cell(0)
        tallest = {4: 4}.get(vectors, min(most_sums(code.vector_bytes) // vectors, 8))
        heights = [tallest, 2, 1] if tallest > 4 else [tallest, 1]
        if isinstance(rows, int):
            heights = [h for h in (tallest * (rows >= tallest), rows % tallest) if h]
        for height in heights:
            with code.repeat_while(lambda height=height: row.get() + height <= rows):  # type: ignore[misc]
                if height == tallest:
                    self.meanwhile(row.get(), height)
                self._tile(row.get(), height, offset, vectors, unrolls=height == tallest)
                row.add(height)

    def _tile(self, row: Value, height: int, offset: Size, vectors: int, unrolls: bool) -> None:
        code, dtype, size, depth = self.code, self.dtype, self.code.vector_bytes, self.depth
        lanes = size // dtype.itemsize
        zero = code.constant(0, dtype, lanes)
        sums = [[code.cell(zero) for _ in range(vectors)] for _ in range(height)]
        a, b = code.cell(self.a.address + row * self.a.down), code.cell(self.b.address + offset)
        # Left to itself, LLVM reaches the rows by a chain of additions inside the loop.
        below = [self.a.down * i for i in range(height)]
        below = [code.opaque(x) if isinstance(x, Value) else x for x in below]
        steps = _UNROLLED if unrolls and isinstance(depth, int) and depth % _UNROLLED == 0 else 1
        turns = code.cell(depth // steps)
        with code.repeat_while(lambda: turns.get() != 0):
            for step in range(steps):
                left, right = a.get() + self.a.across * step, b.get() + self.b.down * step
                rights = [code.load(right + j * size, dtype, lanes) for j in range(vectors)]
                for down, totals in zip(below, sums, strict=True):
                    element = code.load(left + down, dtype).splat(lanes)
                    for vector, total in zip(rights, totals, strict=True):
                        total.set(fma(element, vector, total.get()))
            a.set(code.opaque(a.get() + self.a.across * steps))
            b.set(code.opaque(b.get() + self.b.down * steps))
            turns.add(-1)
        corner = code.opaque(self.out.address + row * self.out.down + offset)
        for i, totals in enumerate(sums):
            for j, total in enumerate(totals):
                address = corner + (self.out.down * i + j * size)
                code.store(address, self.finish(total.get(), address, offset + j * size))


def falling_exp(x: Value) -> Value:
    """`exp(x)` for `x` up to 0, in two thirds of the general function's instructions.

    It is exactly 1 at 0, exactly 0 far below, and NaN for NaN.
    """
    info, is_single = np.finfo(x.dtype), x.dtype == FLOAT32
    bias, log2 = info.maxexp - 1, math.log(2)
    x = greater(x.like(-bias * log2), x)
    # Adding this rounds to a whole number, and leaves it in the low bits as a biased exponent.
    magic = 1.5 * 2.0**info.nmant + bias
    shifted = fma(x, 1 / log2, magic)
    rest = fma(x, 1 / log2, magic - shifted)
    # The polynomial for 2**rest is 1 + rest * fit(rest).
    series: Any = np.polynomial.Polynomial([log2**k / math.factorial(k) for k in range(1, 21)])
    fit = np.polynomial.Chebyshev.interpolate(series, 4 if is_single else 10, [-0.5, 0.5])
    *lower, highest = 1, *fit.convert(kind=np.polynomial.Polynomial).coef
    power = x.like(highest)
    for coefficient in reversed(lower):
        power = fma(power, rest, coefficient)
    return power * (shifted.bits_as(INT32 if is_single else INT64) << info.nmant).bits_as(x.dtype)
