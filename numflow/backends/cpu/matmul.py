"""The matrix product: one kernel per dtype, for any sizes, strides and epilogue.

The innermost loop keeps a tile of 6 rows by 2 vectors in registers. A is only ever broadcast, so it
may have any strides. B is read in panels as wide as a tile, copied ("packed") if they are large,
transposed or ragged. Finished tiles go to a small buffer, and while that is in the cache the
epilogue, an ordinary map kernel, takes them to their destination.

For a tensordot, A is indirect: each of its rows and each k has an offset in a table.

Each element is summed in the order of k, in blocks whose length follows from K alone. Nothing else
here (tiles, packing, threads) can change a bit of the result.
"""

from __future__ import annotations

from typing import Any, NamedTuple, TypeVar

import numpy as np

from numflow._memory import round_up
from numflow.backends.cpu.code import CACHE_LINE, WORD, Code
from numflow.backends.cpu.values import Value, fma, greater, lesser, select

Length = TypeVar("Length", int, Value)

TILE_ROWS = 6
TILE_VECTORS = 2
_STRIP_LANES = 8  # A vector that covers the rows of a tile.
_PACK_AHEAD = 8

DEPTH_BLOCK = 512
ROW_BLOCK = 1056
PACKED_B_BYTES = 128 * 1024  # Stays in the second-level cache while the rows of A pass by.
TILE_BUFFER_BYTES = 8 * 1024
IN_PLACE_BYTES = 32 * 1024  # Operands up to this size gain nothing from packing.


class Settings(NamedTuple):
    """The words between a table's sizes and its matrices, which are A, B and the epilogue's.

    An indirect A is followed by the offsets of its rows.
    """

    depth: Any
    a_depth_stride: Any
    b_depth_stride: Any
    depth_block: Any
    row_block: Any
    column_block: Any
    packs_a: Any
    packs_b: Any
    buffer_rows: Any
    buffer_stride: Any
    is_flat: Any  # The buffer's rows touch, and the epilogue takes them as one long row.
    packed_a: Any  # This and the next two: offsets in the scratch space, where packed B is first.
    buffer: Any
    partial: Any
    partial_stride: Any
    scratch: Any = 0  # The address of the word that holds the scratch space's address.
    epilogue: Any = 0
    epilogue_table: Any = 0
    epilogue_matrices: Any = 0  # Where they are in its table. The product is the first.
    matrix_count: Any = 0  # Without the product.
    depth_offsets: Any = 0  # The address of their table, for an indirect A.


def _even_blocks(size: int, largest: int, unit: int) -> int:
    size = max(size, 1)
    return round_up(-(-size // -(-size // largest)), unit)


def choose_settings(
    sizes: tuple[int, int, int],
    a_strides: tuple[int, int],
    b_strides: tuple[int, int],
    itemsize: int,
    vector_bytes: int,
    can_flatten: bool,
) -> tuple[Settings, int]:
    """Blocking for an (M, N, K) product, and the bytes of scratch space that it needs."""
    rows, columns, depth = sizes
    panel = TILE_VECTORS * vector_bytes // itemsize
    depth_block = _even_blocks(depth, DEPTH_BLOCK, 1)
    row_block = _even_blocks(rows, ROW_BLOCK, TILE_ROWS)
    panels = max(PACKED_B_BYTES // (depth_block * panel * itemsize), 1)
    column_block = _even_blocks(columns, min(panels, 16) * panel, panel)
    is_flat = can_flatten and columns <= panel
    buffer_stride = (columns if is_flat else column_block) * itemsize
    buffer_rows = max(TILE_BUFFER_BYTES // buffer_stride, TILE_ROWS)
    a_is_large = depth_block * abs(a_strides[1]) > IN_PLACE_BYTES
    packs_a = a_strides[0] == itemsize and a_is_large and columns > panel
    b_is_large = depth_block * abs(b_strides[0]) > IN_PLACE_BYTES and rows > TILE_ROWS
    partial_stride = round_up(columns, panel) * itemsize + CACHE_LINE
    padded, offsets = _padded(depth_block, vector_bytes // itemsize), [0]
    for size in (
        column_block * padded * itemsize,
        packs_a * (row_block + 2 * TILE_ROWS) * padded * itemsize,
        buffer_rows * buffer_stride + panel * itemsize,
        (depth > depth_block) * row_block * partial_stride,
    ):
        offsets.append(offsets[-1] + round_up(size, CACHE_LINE))
    settings = Settings(
        depth=depth,
        a_depth_stride=a_strides[1],
        b_depth_stride=b_strides[0],
        depth_block=depth_block,
        row_block=row_block,
        column_block=column_block,
        packs_a=packs_a,
        packs_b=b_strides[1] != itemsize or b_is_large,
        buffer_rows=buffer_rows,
        buffer_stride=buffer_stride,
        is_flat=is_flat,
        packed_a=offsets[1],
        buffer=offsets[2],
        partial=offsets[3],
        partial_stride=partial_stride,
    )
    return settings, offsets[4]


def _padded(depth: Length, lanes: int) -> Length:
    """The length of a packed panel or strip: room for whole vectors, and not a power of two."""
    return (depth | (max(lanes, _STRIP_LANES) - 1)) + 2


class MatmulKernel(NamedTuple):
    dtype: str
    is_indirect: bool = False

    def emit(self, code: Code) -> None:
        _Product(code, np.dtype(self.dtype), self.is_indirect).emit()


class _Product:
    """Loops, outermost first: blocks of rows, of depth and of columns; strips of rows; panels."""

    def __init__(self, code: Code, dtype: np.dtype[Any], is_indirect: bool) -> None:
        self.code, self.dtype, self.item = code, dtype, dtype.itemsize
        self.lanes = code.vector_bytes // dtype.itemsize
        self.panel = TILE_VECTORS * self.lanes
        self.rows, self.columns = code.read(2)
        self.s = Settings(*code.read(len(Settings._fields)))
        self.is_indirect, self.factors = is_indirect, code.read_matrices(2 + is_indirect)
        self.a, self.b = self.factors[0], self.factors[-1]
        self.scratch = code.load(self.s.scratch)

    def emit(self) -> None:
        code, s = self.code, self.s
        with code.range(0, self.rows, s.row_block) as self.top:
            self.bottom = lesser(self.top + s.row_block, self.rows)
            with code.range(0, greater(s.depth, 1), s.depth_block) as self.front:
                self.depth = lesser(s.depth - self.front, s.depth_block)
                self.is_last = self.front + self.depth == s.depth
                if not self.is_indirect:
                    with code.when(s.packs_a != 0):
                        self._pack_a()
                with code.range(0, self.columns, s.column_block) as self.left:
                    self.right = lesser(self.left + s.column_block, self.columns)
                    self._pack_b()
                    self._block()

    def _height(self, row: Value) -> Value:
        """The last two strips share their rows, because a low tile cannot keep the adders busy."""
        left = self.bottom - row
        halved = select(left > TILE_ROWS, (left + 1) >> 1, left)
        return select(left >= 2 * TILE_ROWS, TILE_ROWS, halved)

    def _a_at(self, row: Value, k: Value | int) -> Value:
        stride: Value = self.s.a_depth_stride
        return self.a.at(row) + (self.front + k) * stride

    def _b_at(self, k: Value | int, column: Value) -> Value:
        stride: Value = self.s.b_depth_stride
        return self.b.at(0, column) + (self.front + k) * stride

    def _strip_bytes(self) -> Value:
        return _padded(self.depth, self.lanes) * (TILE_ROWS * self.item)

    def _packed_b_at(self, k: Value | int, column: Value) -> Value:
        within = (column - self.left) & (self.panel - 1)
        before = (column - self.left - within) * _padded(self.depth, self.lanes)
        return self.scratch + (before + k * self.panel + within) * self.item

    def _pack_a(self) -> None:
        """For a transposed A. Each store overlaps the next k, which then overwrites the excess."""
        code = self.code
        with code.range(0, self.depth, _PACK_AHEAD) as first:
            row, strip = code.cell(self.top), code.cell(self.scratch + self.s.packed_a)
            with code.repeat_while(lambda: row.get() < self.bottom):
                height = self._height(row.get())
                mask = code.first_lanes(height, _STRIP_LANES)
                with code.range(first, lesser(first + _PACK_AHEAD, self.depth)) as k:
                    code.prefetch(self._a_at(row.get(), k + _PACK_AHEAD))
                    column = code.load(self._a_at(row.get(), k), self.dtype, _STRIP_LANES, mask)
                    code.store(strip.get() + k * (TILE_ROWS * self.item), column)
                row.add(height)
                strip.add(self._strip_bytes())

    def _pack_b(self) -> None:
        code, lanes = self.code, self.lanes
        whole = self.right & -self.panel
        self.packed_from = select(self.s.packs_b != 0, self.left, whole)
        is_dense = self.b.column_stride == self.item
        with code.either(is_dense) as (dense, other):
            with dense:
                self._pack_rows(whole)
            with other, code.range(self.left, self.right, lanes) as column:
                count = lesser(self.right - column, lanes)
                with code.either(self.s.b_depth_stride == self.item) as (transposed, strided):
                    with transposed:
                        self._pack_transposed(column, count)
                    with strided, code.range(self.depth) as k:
                        source, stride = self._b_at(k, column), self.b.column_stride
                        row = code.load_strided(source, stride, self.dtype, lanes, count)
                        code.store(self._packed_b_at(k, column), row)

    def _pack_rows(self, whole: Value) -> None:
        code, panel = self.code, self.panel
        with (
            code.when(self.packed_from < whole),
            code.range(self.depth) as k,
            code.range(self.packed_from, whole, panel) as column,
        ):
            code.prefetch(self._b_at(k + _PACK_AHEAD, column))
            row = code.load(self._b_at(k, column), self.dtype, panel)
            code.store(self._packed_b_at(k, column), row)
        with code.when(whole < self.right), code.range(self.depth) as k:
            mask = code.first_lanes(self.right - whole, panel)
            row = code.load(self._b_at(k, whole), self.dtype, panel, mask)
            code.store(self._packed_b_at(k, whole), row)

    def _pack_transposed(self, column: Value, count: Value) -> None:
        """Square blocks, turned over in registers by interleaving their halves again and again."""
        code, lanes, half = self.code, self.lanes, self.lanes // 2
        with code.range(0, self.depth, lanes) as k:
            mask = code.first_lanes(lesser(self.depth - k, lanes), lanes)
            sources = [self._b_at(k, column + lesser(i, count - 1)) for i in range(lanes)]
            block = [code.load(source, self.dtype, lanes, mask) for source in sources]
            for _ in range(lanes.bit_length() - 1):
                block = [
                    block[i].shuffle([h + j // 2 + j % 2 * lanes for j in range(lanes)], second)
                    for i, second in enumerate(block[half:])
                    for h in (0, half)
                ]
            target = self._packed_b_at(k, column)
            for i, row in enumerate(block):
                code.store(target + i * self.panel * self.item, row)

    def _block(self) -> None:
        code, s = self.code, self.s
        row, flushed = code.cell(self.top), code.cell(self.top)
        strip = code.cell(self.scratch + s.packed_a)
        with code.repeat_while(lambda: row.get() < self.bottom):
            height = self._height(row.get())
            with code.range(self.left, self.right, self.panel) as column:
                self._tile(row.get(), row.get() - flushed.get(), strip.get(), height, column)
            row.add(height)
            strip.add(self._strip_bytes())
            is_full = row.get() - flushed.get() + TILE_ROWS > s.buffer_rows
            with code.when(self.is_last & (is_full | (row.get() == self.bottom))):
                self._epilogue(flushed.get(), row.get() - flushed.get())
                flushed.set(row.get())

    def _tile(self, row: Value, slot: Value, strip: Value, height: Value, column: Value) -> None:
        code, s, item = self.code, self.s, self.item
        a_is_packed, b_is_packed = s.packs_a != 0, column >= self.packed_from
        partial = self.scratch + s.partial + (row - self.top) * s.partial_stride + column * item
        buffer = self.scratch + s.buffer + slot * s.buffer_stride + (column - self.left) * item
        places = _Places(
            row=row,
            a=select(a_is_packed, strip, self._a_at(row, 0)),
            a_row=select(a_is_packed, item, self.a.row_stride),
            a_step=select(a_is_packed, TILE_ROWS * item, s.a_depth_stride),
            b=select(b_is_packed, self._packed_b_at(0, column), self._b_at(0, column)),
            b_step=select(b_is_packed, self.panel * item, s.b_depth_stride),
            partial=partial,
            out=select(self.is_last, buffer, partial),
            out_row=select(self.is_last, s.buffer_stride, s.partial_stride),
        )
        is_wide = self.right - column > self.lanes
        for rows in range(TILE_ROWS, 0, -1):
            with code.when(height == rows), code.either(is_wide) as (wide, narrow):
                with wide:
                    self._multiply(places, rows, TILE_VECTORS, unroll=2)
                with narrow:
                    self._multiply(places, rows, 1, unroll=1)

    def _multiply(self, at: _Places, rows: int, vectors: int, unroll: int) -> None:
        code, dtype, lanes, size = self.code, self.dtype, self.lanes, self.code.vector_bytes
        zero = code.constant(0, dtype, lanes)
        sums = {(i, j): code.cell(zero) for i in range(rows) for j in range(vectors)}
        below: list[Value | int]
        if self.is_indirect:  # Then `a` walks the offsets of k.
            a, a_step = code.cell(self.s.depth_offsets + self.front * WORD), code.constant(WORD)
            offsets = (code.load(self.factors[1].at(at.row + i)) for i in range(rows))
            below = [code.opaque(self.a.address + offset) for offset in offsets]
        else:
            a, a_step = code.cell(at.a), at.a_step
            # Left to itself, LLVM reaches the rows by a chain of additions inside the loop.
            below = [0, *(code.opaque(at.a_row * i) for i in range(1, rows))]
        b = code.cell(at.b)

        def step() -> None:
            column = code.load(a.get()) if self.is_indirect else a.get()
            right = [code.load(b.get() + j * size, dtype, lanes) for j in range(vectors)]
            for i in range(rows):
                left = code.load(column + below[i], dtype).splat(lanes)
                for j in range(vectors):
                    sums[i, j].set(fma(left, right[j], sums[i, j].get()))
            a.set(code.opaque(a.get() + a_step))
            b.set(code.opaque(b.get() + at.b_step))

        with code.range(self.depth >> (unroll.bit_length() - 1)):
            for _ in range(unroll):
                step()
        if unroll > 1:
            with code.range(self.depth & (unroll - 1)):
                step()
        with code.when(self.front > 0):
            for (i, j), total in sums.items():
                total.add(
                    code.load(at.partial + self.s.partial_stride * i + j * size, dtype, lanes)
                )
        # In a flat buffer a row's excess lands on the next, so the rows must go in order.
        for (i, j), total in sums.items():
            code.store(at.out + at.out_row * i + j * size, total.get())

    def _epilogue(self, row: Value, rows: Value) -> None:
        code, s, columns = self.code, self.s, self.right - self.left
        code.store(s.epilogue_table, select(s.is_flat != 0, 1, rows))
        code.store(s.epilogue_table + WORD, select(s.is_flat != 0, rows * columns, columns))
        code.store(s.epilogue_matrices, self.scratch + s.buffer)
        own = code.table + WORD * (2 + len(Settings._fields) + 3 * len(self.factors))
        with code.range(0, s.matrix_count * (3 * WORD), 3 * WORD) as offset:
            address, down, across = (code.load(own + offset + WORD * i) for i in range(3))
            corner = address + row * down + self.left * across
            code.store(s.epilogue_matrices + 3 * WORD + offset, corner)
        code.call(s.epilogue, s.epilogue_table)


class _Places(NamedTuple):
    """The addresses of a tile's operands and result, and their strides."""

    row: Value
    a: Value
    a_row: Value
    a_step: Value
    b: Value
    b_step: Value
    partial: Value
    out: Value
    out_row: Value
