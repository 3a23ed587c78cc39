"""Copying a block of a matrix with any strides to memory where its rows are dense."""

from __future__ import annotations

import functools
from collections.abc import Callable

from numflow.backends.cpu.llvm.builder import Code
from numflow.backends.llvm_ir.values import Value, lesser
from numflow.graph.dtypes import DType

SEGMENT_BYTES = 16  # Shuffles that stay within such parts of a vector are the cheap ones.
_ROWS_AHEAD = 8


def block_copier(code: Code, dtype: DType) -> Callable[..., None]:
    """`copy(source, down, across, rows, columns, target, target_down)`, with strides in bytes.

    It fills the target's rows up to whole vectors, with zeros or with the last column.
    """
    return code.subroutine(functools.partial(_copy, dtype), 7)


def _copy(dtype: DType, code: Code, *arguments: Value) -> None:
    source, down, across, rows, columns, target, target_down = arguments
    item = dtype.itemsize
    lanes, side = code.vector_bytes // item, SEGMENT_BYTES // item
    with code.either(across == item) as (dense, other):
        with dense, code.range(rows) as row:
            start, end, whole = source + row * down, target + row * target_down, columns & -lanes
            with code.range(0, whole * item, code.vector_bytes) as offset:
                code.prefetch(start + offset + down * _ROWS_AHEAD)
                code.store(end + offset, code.load(start + offset, dtype, lanes))
            with code.when(whole < columns):
                mask = code.first_lanes(columns - whole, lanes)
                code.store(end + whole * item, code.load(start + whole * item, dtype, lanes, mask))
        # From right to left: if the target's rows touch, a row's excess lands on the next.
        with other, code.range(0, columns, lanes) as done:
            column = ((columns - 1) & -lanes) - done
            first, last, end = (
                source + column * across,
                columns - 1 - column,
                target + column * item,
            )
            with code.either((down == item) & (rows >= side)) as (transposes, gathers):
                with transposes:
                    starts = [first + lesser(last, i) * across for i in range(lanes)]
                    with code.range(0, rows, side) as next_row:
                        row = lesser(next_row, rows - side)  # The last rows may be copied twice.
                        pieces = [code.load(start + row * item, dtype, side) for start in starts]
                        for i, vector in enumerate(transposed(pieces)):
                            code.store(end + (row + i) * target_down, vector)
                with gathers, code.range(rows) as row, code.range(lanes) as lane:
                    at = first + row * down + lesser(lane, last) * across
                    code.store(end + row * target_down + lane * item, code.load(at, dtype))


def transposed(pieces: list[Value]) -> list[Value]:
    """Vectors whose i-th holds element i of each piece. Each segment is turned over on its own."""
    side, lanes = pieces[0].lanes, len(pieces)
    vectors = [joined(pieces[i::side]) for i in range(side)]
    for _ in range(side.bit_length() - 1):
        vectors = [
            vectors[i].shuffle(
                [j - j % side + half + j % side // 2 + j % 2 * lanes for j in range(lanes)], second
            )
            for i, second in enumerate(vectors[side // 2 :])
            for half in (0, side // 2)
        ]
    return vectors


def joined(pieces: list[Value]) -> Value:
    while len(pieces) > 1:
        pairs = zip(pieces[::2], pieces[1::2], strict=True)
        pieces = [a.shuffle(range(2 * a.lanes), b) for a, b in pairs]
    return pieces[0]
