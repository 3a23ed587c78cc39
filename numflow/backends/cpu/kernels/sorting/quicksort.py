"""A vectorised quicksort of signed integers, which finishes short ranges with sorting networks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from numflow.backends.cpu.llvm import processor
from numflow.backends.cpu.llvm.builder import WORD, Cell, Code
from numflow.backends.llvm_ir.values import Value, call_external, greater, lesser, select
from numflow.graph.dtypes import INT32, INT64, UINT8, DType

_MOST_PENDING = 64  # The shorter side is sorted first, so each waiting range halves the rest.
_PERMUTES = {64: ("avx512f", "avx512.permvar.si.512"), 32: ("avx2", "avx2.permd")}


class QuicksortKernel(NamedTuple):
    """Sorts consecutive rows in place, in ascending order.

    Table: the address, the number of rows, their length, and how many elements at the start of each
    row must end up in their places. The other elements follow those in any order.
    """

    dtype: str

    def emit(self, code: Code) -> None:
        code.is_tuned, dtype = True, np.dtype(self.dtype)
        size, longest = dtype.itemsize, _registers(code) * code.vector_bytes
        first, rows, length, limit = code.read(4)
        partition = code.subroutine(functools.partial(_partition, dtype), 4)
        pending, middle = code.reserve(2 * WORD * _MOST_PENDING), code.reserve(WORD)
        # The result does not depend on the pivots. Random ones leave no input that is always slow.
        seed = code.cell(first ^ pending)
        with code.range(rows) as row:
            start = first + row * length * size
            top = code.cell(pending)

            def push(low: Value, high: Value) -> None:
                code.store(top.get(), low)
                code.store(top.get() + WORD, high)
                top.add(select(low < start + limit * size, code.constant(2 * WORD), 0))

            push(start, start + length * size)
            with code.repeat_while(lambda: top.get() > pending):
                top.add(-2 * WORD)
                low, high = code.load(top.get()), code.load(top.get() + WORD)
                with code.either(high - low <= longest) as (short, long):
                    with short:
                        _sort_short(code, dtype, low, (high - low) // size)
                    with long:
                        pivot = _pivot(code, dtype, low, (high - low) // size, seed)
                        partition(low, high, pivot, middle)
                        cut = code.load(middle)
                        with code.when(cut > low):
                            is_left_longer = cut - low > high - cut
                            for is_left in is_left_longer, ~is_left_longer:
                                push(select(is_left, low, cut), select(is_left, cut, high))
                        # If the pivot is the least element, all that equal it are finished.
                        with code.when((cut == low) & (pivot < np.iinfo(dtype).max)):
                            partition(low, high, pivot + 1, middle)
                            push(code.load(middle), high)


def _registers(code: Code) -> int:
    """The vectors in the largest sorting network: half of the processor's registers."""
    return 16 if code.vector_bytes == 64 else 8


def _pivot(code: Code, dtype: DType, low: Value, count: Value, seed: Cell) -> Value:
    """The median of three medians of three evenly spaced elements, as an int64."""

    def median(a: Value, b: Value, c: Value) -> Value:
        return greater(lesser(a, b), lesser(greater(a, b), c))

    seed.set(seed.get() * 6364136223846793005 + 1442695040888963407)
    gap = count * 7 >> 6  # Just under a ninth.
    offset = ((seed.get() >> 44) & 0xFFFFF) * gap >> 20
    samples = [code.load(low + (offset + gap * i) * dtype.itemsize, dtype) for i in range(9)]
    return median(*(median(*samples[i::3]) for i in range(3))).astype(INT64)


def _partition(
    dtype: DType, code: Code, low: Value, high: Value, word: Value, result: Value
) -> None:
    """Moves the elements below the pivot `word` to the front, and stores their end at `result`.

    A block from each end is set aside. Each further block is then read from the end that has less
    room, so both ends can take whatever the block holds.
    """
    size, width, pivot = dtype.itemsize, code.vector_bytes, word.astype(dtype)
    lanes, block = width // size, _registers(code) // 2 * width
    left, right = code.cell(low), code.cell(high)
    aside, rest = code.reserve(3 * block), (high - low) & (block - 1)
    for offset in range(0, block, width):
        code.store(aside + offset, code.load(low + offset, dtype, lanes))
    for offset in range(0, 2 * block, width):
        code.store(aside + block + offset, code.load(high - 2 * block + offset, dtype, lanes))
    deal = _dealer(code, pivot, left, right)
    unread, end = code.cell(low + block), code.cell(high - block - rest)
    with code.repeat_while(lambda: unread.get() < end.get()):
        with code.either(unread.get() - left.get() <= right.get() - end.get()) as (front, back):
            with front:
                source = code.cell(unread.get())
                unread.add(block)
            with back:
                end.add(-block)
                source.set(end.get())
        for vector in [code.load(source.get() + i, dtype, lanes) for i in range(0, block, width)]:
            deal(vector)
    # Single elements go first. The gap is then whole vectors, so the two stores of one never clash.
    start, whole = aside + 2 * block - rest, aside + 2 * block - (rest & -width)
    with code.range(start, whole, size) as address:
        deal(code.load(address, dtype))
    for bounds in (aside, aside + block), (whole, aside + 3 * block):
        with code.range(*bounds, width) as address:
            deal(code.load(address, dtype, lanes))
    code.store(result, left.get())


def _dealer(code: Code, pivot: Value, left: Cell, right: Cell) -> Callable[[Value], None]:
    """A function that appends the elements below `pivot` at `left`, and the others before `right`.

    It may overwrite one vector's room at both places.
    """
    size, width = pivot.dtype.itemsize, code.vector_bytes
    lanes, (feature, permute) = width // size, _PERMUTES.get(width, ("none", ""))
    has_permute = processor.IS_X86 and processor.has(feature)
    orders = _orders(code, lanes, size // 4) if has_permute and lanes <= 8 else None

    def x86(name: str, *arguments: Value) -> Value:
        operands = [x.ir for x in arguments]
        found = call_external(code.builder, f"llvm.x86.{name}", operands[0].type, *operands)
        return arguments[0].wrap(found)

    def deal(vector: Value) -> None:
        if vector.lanes > 1 and not has_permute:
            for lane in range(lanes):
                deal(vector.lane(lane))
            return
        is_low, total = vector < pivot, vector.lanes * size
        if vector.lanes == 1:
            taken = is_low.astype(INT64) * size
        else:
            bits = is_low.packed().astype(INT64)
            taken = bits.intrinsic("ctpop") * size
        if vector.lanes > 8:  # A table of orders would not fit the cache.
            compress = functools.partial(x86, "avx512.mask.compress.v16i32", vector, vector)
            code.store(left.get(), compress(is_low))
            mask = code.builder.trunc((bits.like(0xFFFF) >> taken // size).ir, ir.IntType(lanes))
            highs = is_low.wrap(code.builder.bitcast(mask, is_low.ir.type))
            code.store(right.get() - total + taken, compress(~is_low), highs)
        else:
            if vector.lanes > 1:
                assert orders is not None
                order = code.load(orders + bits * (width // 4), UINT8, width // 4).astype(INT32)
                vector = x86(
                    permute, order.wrap(code.builder.bitcast(vector.ir, order.ir.type)), order
                )
            code.store(left.get(), vector)
            code.store(right.get() - total, vector)
        left.add(taken)
        right.add(taken - total)

    return deal


def _orders(code: Code, lanes: int, words: int) -> Value:
    """The address of a table: for each mask, the 32-bit words of its lanes and then of the rest."""
    entries = bytearray(
        lane * words + word
        for mask in range(1 << lanes)
        for lane in np.argsort(~mask >> np.arange(lanes) & 1, kind="stable").tolist()
        for word in range(words)
    )
    table = ir.GlobalVariable(
        code.builder.module, ir.ArrayType(ir.IntType(8), len(entries)), "orders"
    )
    table.initializer = ir.Constant(table.value_type, entries)
    table.linkage, table.global_constant, table.align = "private", True, 64
    return code.table.wrap(code.builder.ptrtoint(table, ir.IntType(64)))


def _sort_short(code: Code, dtype: DType, address: Value, count: Value) -> None:
    """Sorts in registers, with the smallest network that has room. Spare lanes hold the maximum."""
    width, lanes = code.vector_bytes, code.vector_bytes // dtype.itemsize
    for registers in (1 << level for level in range(_registers(code).bit_length())):
        with code.when((count > max(registers // 2 * lanes, 1)) & (count <= registers * lanes)):
            vectors, masks = (
                [],
                [None] * (registers // 2)
                + [
                    code.first_lanes(count - i * lanes, lanes)
                    for i in range(registers // 2, registers)
                ],
            )
            for i, mask in enumerate(masks):
                vector = code.load(address + i * width, dtype, lanes, mask)
                vectors.append(
                    vector if mask is None else select(mask, vector, np.iinfo(dtype).max)
                )
            for i, vector in enumerate(_network(vectors)):
                code.store(address + i * width, vector, masks[i])


def _odd_even_pairs(wires: int) -> Iterator[tuple[int, int]]:
    """The comparisons of Batcher's odd-even merge sort, for a power of 2."""
    for level in range(wires.bit_length() - 1):
        for gap in (1 << bit for bit in range(level, -1, -1)):
            for i in range(wires - gap):
                is_in_run = i >> level + 1 == i + gap >> level + 1
                if is_in_run and bool(i & gap) == (gap < 1 << level):
                    yield i, i + gap


def _merge_stages(run: int, wires: int) -> Iterator[int]:
    """The bitonic stages that merge sorted runs. In each, wire i meets wire `i ^ stage`."""
    for level in range(run.bit_length(), wires.bit_length()):
        yield (1 << level) - 1
        yield from (1 << bit for bit in reversed(range(level - 1)))


def _ordered(a: Value, b: Value) -> tuple[Value, Value]:
    """The lanes' minima and maxima. With AVX-512, a three-way xor runs beside the minimum."""
    least = a.intrinsic("smin", b)
    return least, a ^ b ^ least if a.lanes * a.dtype.itemsize == 64 else a.intrinsic("smax", b)


def _network(vectors: list[Value]) -> list[Value]:
    """Sorts the elements of `vectors`.

    Neighbouring wires lie in one lane of different vectors, so that most stages need no shuffle.
    The result is then transposed.
    """
    count, lanes = len(vectors), np.arange(vectors[0].lanes)
    for low, high in _odd_even_pairs(count):
        vectors[low], vectors[high] = _ordered(vectors[low], vectors[high])
    for stage in _merge_stages(count, count * len(lanes)):
        top, (lane_change, change) = 1 << stage.bit_length() - 1, divmod(stage, count)
        is_upper = lanes & top // count > 0
        picks, across = (lanes + len(lanes) * is_upper).tolist(), (lanes ^ lane_change).tolist()
        for i in (i for i in range(count) if i <= i ^ change):
            other = vectors[i ^ change].shuffle(across) if lane_change else vectors[i ^ change]
            least, most = _ordered(vectors[i], other)
            if not lane_change:
                vectors[i], vectors[i ^ change] = least, most
                continue
            vectors[i ^ change] = most.shuffle([picks[lane] for lane in across], least)
            vectors[i] = least.shuffle(picks, most)
    halves = np.stack([lanes, lanes + len(lanes)], 1).reshape(2, -1).tolist()
    for _ in range(count.bit_length() - 1):
        pairs = zip(vectors[: count // 2], vectors[count // 2 :], strict=True)
        vectors = [a.shuffle(half, b) for a, b in pairs for half in halves]
    return vectors
