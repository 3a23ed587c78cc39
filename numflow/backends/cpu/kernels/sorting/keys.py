"""The kernels of `sort`, `argsort` and `top_k`, which hand integer keys to the quicksort.

In both tables, `flip` is -1 for a descending order and else 0. It inverts the keys' bits.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from numflow.backends.cpu.llvm.builder import WORD, Code
from numflow.backends.llvm_ir.values import (
    Value,
    call_external,
    greater,
    lesser,
    select,
    type_suffix,
)
from numflow.graph.dtypes import INT64, DType

BLOCK = 64  # `top_k` skips a block of so many elements if k other blocks each have a better one.
_CACHED_ELEMENTS = 1024


def key_dtype(dtype: DType) -> DType:
    return np.dtype(f"i{dtype.itemsize}")


def _ordered(bits: Value, dtype: DType, ties: bool) -> Value:
    """Integers in the order of the numbers with these `bits`, with NaN after infinity.

    With `ties`, all NaNs get one key, and so do both zeros. Otherwise a key keeps all of the
    number, but for the sign of a NaN.
    """
    if dtype.kind != "f":
        return bits
    largest = np.iinfo(bits.dtype).max
    magnitude, sign = bits & largest, bits >> 8 * dtype.itemsize - 1
    is_nan = magnitude > np.array(np.inf, dtype).view(bits.dtype).item()
    if ties:
        return select(is_nan, largest, (magnitude ^ sign) - sign)
    return select(is_nan, magnitude, magnitude ^ sign)


@contextlib.contextmanager
def _vectors(code: Code, count: Value, lanes: int) -> Iterator[tuple[Value, Value]]:
    """Loops over `count` elements, giving each vector's first position and its mask."""
    with code.range(0, count, lanes) as i:
        yield i, code.first_lanes(lesser(count - i, lanes), lanes)


def _caller(code: Code, quicksort: Value) -> Callable[..., None]:
    """A function that calls the quicksort with the words of its table."""
    table = code.reserve(4 * WORD)

    def call(*words: Value | int) -> None:
        for i, word in enumerate(words):
            code.store(table + i * WORD, word)
        code.call(quicksort, table)

    return call


class SortKernel(NamedTuple):
    """Sorts rows. Table: the input, the result, the rows, their length, flip and the quicksort."""

    dtype: str

    def emit(self, code: Code) -> None:
        code.is_tuned, dtype = True, np.dtype(self.dtype)
        keys, size = key_dtype(dtype), dtype.itemsize
        source, target, rows, length, flip, quicksort = code.read(6)
        sort, flip = _caller(code, quicksort), flip.astype(keys)

        def encode(bits: Value) -> Value:
            return _ordered(bits, dtype, ties=False) ^ flip

        def decode(key: Value) -> Value:
            key ^= flip
            return key ^ (key >> 8 * size - 1) & np.iinfo(keys).max if dtype.kind == "f" else key

        step = greater(code.constant(_CACHED_ELEMENTS) // length, 1)
        with code.range(0, rows, step) as row:
            count, start = lesser(rows - row, step), row * length * size
            _map(code, encode, source + start, target + start, count * length, keys)
            sort(target + start, count, length, length)
            with code.when((flip != 0) | (dtype.kind == "f")):
                _map(code, decode, target + start, target + start, count * length, keys)


def _map(
    code: Code,
    change: Callable[[Value], Value],
    source: Value,
    target: Value,
    count: Value,
    dtype: DType,
) -> None:
    """Stores `change` of each of `count` elements. Only the last vector needs a mask."""
    size, lanes = dtype.itemsize, code.vector_bytes // dtype.itemsize
    whole, mask = (count & -lanes) * size, code.first_lanes(count & lanes - 1, lanes)
    with code.range(0, whole, code.vector_bytes) as i:
        code.store(target + i, change(code.load(source + i, dtype, lanes)))
    code.store(target + whole, change(code.load(source + whole, dtype, lanes, mask)), mask)


def scratch_bytes(length: int) -> int:
    """What `PositionsKernel` needs for rows of this length: keys, a spare block, and minima."""
    return WORD * (length + BLOCK + length // BLOCK)


class PositionsKernel(NamedTuple):
    """Finds the positions of the first k elements of each row, in a stable order.

    It sorts int64 words that hold a key's high bits above a position. A 64-bit key does not fit, so
    words that tie are sorted again with the key's other bits.

    Table: the input, the result, the rows, their length, flip, the quicksort, k, the bits of a
    position, and the address of a word that points to scratch memory.
    """

    dtype: str

    def emit(self, code: Code) -> None:
        code.is_tuned = True
        source, target, rows, length, flip, quicksort, k, bits, scratch = code.read(9)
        dtype, lanes = np.dtype(self.dtype), code.vector_bytes // WORD
        words, low, call = code.load(scratch), (bits.like(1) << bits) - 1, _caller(code, quicksort)

        def sort(start: Value | int, stop: Value) -> None:
            call(words + start * WORD, 1, stop - start, k - start)

        with code.range(rows) as number:
            row = _Row(code, dtype, source + number * length * dtype.itemsize, flip)
            count = code.cell(0)

            def append(start: Value, amount: Value) -> None:
                with _vectors(code, amount, lanes) as (i, mask):
                    keys = row.keys(start + i, lanes, mask).astype(INT64) << 64 - 8 * dtype.itemsize
                    places = code.constant(range(lanes), INT64, lanes) + (start + i)
                    code.store(words + (count.get() + i) * WORD, keys & ~low | places)
                count.add(amount)

            blocks = select(length // BLOCK >= 2 * k, length // BLOCK, 0)
            with code.when(blocks > 0):
                minima = words + (length + BLOCK) * WORD
                with code.range(blocks) as block:
                    least = row.least(block * BLOCK)
                    code.store(words + block * WORD, least)
                    code.store(minima + block * WORD, least)
                sort(0, blocks)
                bound = code.load(words + (k - 1) * WORD)
                with (
                    code.range(blocks) as block,
                    code.when(code.load(minima + block * WORD) <= bound),
                ):
                    append(block * BLOCK, code.constant(BLOCK))
            append(blocks * BLOCK, length - blocks * BLOCK)
            sort(0, count.get())
            if dtype.itemsize == WORD:
                _break_ties(row, words, count.get(), k, bits, sort)
            with _vectors(code, k, lanes) as (i, mask):
                places = code.load(words + i * WORD, INT64, lanes) & low
                code.store(target + (number * k + i) * WORD, places, mask)


class _Row(NamedTuple):
    """One row of the input, read as keys."""

    code: Code
    dtype: DType
    address: Value
    flip: Value

    def keys(self, start: Value, lanes: int = 1, mask: Value | None = None) -> Value:
        dtype = key_dtype(self.dtype)
        bits = self.code.load(self.address + start * dtype.itemsize, dtype, lanes, mask)
        return _ordered(bits, self.dtype, ties=True) ^ self.flip.astype(dtype)

    def least(self, start: Value) -> Value:
        """The least key of the block at `start`, as an int64."""
        lanes = self.code.vector_bytes // self.dtype.itemsize
        keys = (self.keys(start + i, lanes) for i in range(0, BLOCK, lanes))
        return _least_lane(functools.reduce(lesser, keys)).astype(INT64)


def _least_lane(vector: Value) -> Value:
    name = f"llvm.vector.reduce.smin.{type_suffix(vector.dtype, vector.lanes)}"
    found = call_external(vector.builder, name, vector.ir.type.element, vector.ir)
    return Value(vector.builder, found, vector.dtype)


class BestKernel(NamedTuple):
    """`PositionsKernel` for a k of 1, in one pass. Its table is that one's first five words."""

    dtype: str

    def emit(self, code: Code) -> None:
        code.is_tuned, dtype = True, np.dtype(self.dtype)
        source, target, rows, length, flip = code.read(5)
        keys, lanes = key_dtype(dtype), code.vector_bytes // dtype.itemsize
        largest, whole = np.iinfo(keys).max, length & -lanes
        with code.range(rows) as number:
            row = _Row(code, dtype, source + number * length * dtype.itemsize, flip)
            least, starts = (code.cell(code.constant(n, keys, lanes)) for n in (largest, 0))

            def visit(start: Value, mask: Value | None) -> None:
                found = row.keys(start, lanes, mask)
                found = found if mask is None else select(mask, found, largest)
                starts.set(select(found < least.get(), start.astype(keys), starts.get()))
                least.set(lesser(found, least.get()))

            with code.range(0, whole, lanes) as start:
                visit(start, None)
            visit(whole, code.first_lanes(length - whole, lanes))
            places = starts.get() + code.constant(range(lanes), keys, lanes)
            places = select(least.get() == _least_lane(least.get()), places, largest)
            code.store(target + number * WORD, _least_lane(places).astype(INT64))


def _break_ties(
    row: _Row, words: Value, count: Value, k: Value, bits: Value, sort: Callable[..., None]
) -> None:
    """Sorts each run of words with equal high bits, among the first k, by the keys' low bits."""
    code, low = row.code, (bits.like(1) << bits) - 1

    def high_bits(i: Value) -> Value:
        return code.load(words + i * WORD) | low

    end, last = code.cell(k), high_bits(k - 1)
    with code.range(k, count) as i, code.when(high_bits(i) == last, likely=False):
        code.store(words + end.get() * WORD, code.load(words + i * WORD))
        end.add(1)
    stop = code.cell(0)
    with code.repeat_while(lambda: stop.get() < k):
        start = stop.get()
        run = high_bits(start)
        stop.add(1)
        with code.repeat_while(lambda: (stop.get() < end.get()) & (high_bits(stop.get()) == run)):
            stop.add(1)
        with code.when(stop.get() - start > 1, likely=False):
            with code.range(start, stop.get()) as i:
                place = code.load(words + i * WORD) & low
                code.store(words + i * WORD, (row.keys(place) & low) << bits | place)
            sort(start, stop.get())
