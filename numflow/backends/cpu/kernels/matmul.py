"""The matrix product: one kernel per dtype, for any sizes, strides and epilogue.

The innermost loop keeps a tile of 6 rows by 2 vectors in registers, or two such with AVX-512. A is
only ever broadcast, so it may have any strides. B is read in panels as wide as a tile, copied
("packed") if they are large or transposed. Finished tiles go to a small buffer, and while that is
in the cache the epilogue, an ordinary map kernel, takes them to their destination.

For a tensordot, A is indirect: each of its rows and each k has an offset in a table.

Each element is summed in the order of k, in blocks whose length follows from K alone. In a very
deep product the sums of groups of blocks are added in float64. Nothing else here (tiles, packing,
threads) can change a bit of the result.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from numflow._memory import round_up
from numflow.backends.cpu.kernels.blocks import block_copier
from numflow.backends.cpu.llvm.builder import CACHE_LINE, WORD, Code
from numflow.backends.llvm_ir.values import Value, fma, greater, lesser, select
from numflow.graph.dtypes import FLOAT64

Length = TypeVar("Length", int, Value)

TILE_ROWS = 6
TILE_VECTORS = 2
_NARROW_ROWS = 9  # For a product that is one vector wide: 6 sums would leave the adders idle.
_STRIP_LANES = 8  # A vector that covers the rows of a tile.
_PACK_AHEAD = 8

DEPTH_BLOCK = 512
DEPTH_GROUP = 128  # Blocks that are added in the product's own dtype.
ROW_BLOCK = 1056
# By the bytes of a vector: how much packed B stays in the second-level cache while A passes by.
PACKED_B_BYTES = {16: 128 * 1024, 32: 128 * 1024, 64: 512 * 1024}
TILE_BUFFER_BYTES = 8 * 1024
IN_PLACE_BYTES = 32 * 1024  # Operands up to this size gain nothing from packing.


class MatmulSettings(NamedTuple):
    """The words between a table's sizes and its matrices, which are A, B and the epilogue's.

    An indirect A is followed by the offsets of its rows.
    """

    depth: Any
    a_depth_stride: Any
    b_depth_stride: Any
    tile_rows: Any
    depth_block: Any
    row_block: Any
    column_block: Any
    packs_a: Any
    packs_b: Any
    packs_ragged: Any
    buffer_rows: Any
    buffer_stride: Any
    is_flat: Any  # The buffer's rows touch, and the epilogue takes them as one long row.
    repeats: Any  # The number, from 1, of an epilogue's matrix whose one row is repeated for that.
    packed_a: Any  # This and the next four: offsets in the scratch space, where packed B is first.
    buffer: Any
    repeated: Any
    partial: Any
    totals: Any  # Of the groups of blocks so far, or 0 if there is only one group.
    partial_stride: Any
    scratch: Any = 0  # The address of the word that holds the scratch space's address.
    epilogue: Any = 0
    epilogue_table: Any = 0
    epilogue_matrices: Any = 0  # Where they are in its table. The product is the first.
    matrix_count: Any = 0  # Without the product.
    depth_offsets: Any = 0  # The address of their table, for an indirect A.
    dense_kernel: Any = 0  # This and the rest are for the kernel that skips zeros.
    a_lines: Any = 0  # The rows of A in one block.
    # Skipping A's zeros pays only if fewer than this many sampled elements are nonzero.
    a_most: Any = 0
    b_lines: Any = 0  # The same two settings, for the columns of B.
    b_most: Any = 0


def _even_blocks(size: int, largest: int, unit: int) -> int:
    size = max(size, 1)
    return round_up(-(-size // -(-size // largest)), unit)


def choose_settings(
    sizes: tuple[int, int, int],
    a_strides: tuple[int, int],
    b_strides: tuple[int, int],
    itemsize: int,
    vector_bytes: int,
    uneven: Mapping[int, bool],
    b_has_margin: bool,
) -> tuple[MatmulSettings, int]:
    """Blocking for an (M, N, K) product, and the bytes of scratch space that it needs.

    `uneven` has the numbers of the epilogue's matrices whose rows do not follow each other in
    memory, and whether each is one dense row of the product's dtype, as a bias is. With
    `b_has_margin`, a panel may be read past the end of B.
    """
    rows, columns, depth = sizes
    panel = TILE_VECTORS * vector_bytes // itemsize
    depth_block = _even_blocks(depth, DEPTH_BLOCK, 1)
    row_block = _even_blocks(rows, ROW_BLOCK, TILE_ROWS)
    panels = max(PACKED_B_BYTES[vector_bytes] // (depth_block * panel * itemsize), 1)
    column_block = _even_blocks(columns, min(panels, 64) * panel, panel)
    lanes = vector_bytes // itemsize
    tile_rows = _NARROW_ROWS if columns <= lanes else TILE_ROWS
    # Short rows are slow, so a bias is repeated to make them one long row.
    is_long = columns < 4 * lanes and rows * columns * itemsize > 2 * TILE_BUFFER_BYTES
    repeats = is_long and list(uneven.values()) == [True]
    is_flat = repeats or (not uneven and columns <= column_block)
    buffer_stride = (columns if is_flat else column_block) * itemsize
    buffer_rows = max(TILE_BUFFER_BYTES // buffer_stride, tile_rows)
    a_is_large = depth_block * abs(a_strides[1]) > IN_PLACE_BYTES
    packs_a = a_strides[0] == itemsize and a_is_large and columns > panel
    b_is_large = depth_block * abs(b_strides[0]) > IN_PLACE_BYTES and rows > TILE_ROWS
    packs_b = b_strides[1] != itemsize or b_is_large
    # Rows that straddle cache lines cost a little on each use.
    packs_ragged = packs_b or not b_has_margin or rows > 8 * TILE_ROWS
    partial_stride = round_up(columns, panel) * itemsize + CACHE_LINE
    is_deep = depth > DEPTH_GROUP * depth_block
    padded, offsets = _padded(depth_block, lanes), [0]
    for size in (
        column_block * padded * itemsize,
        packs_a * (row_block + 2 * TILE_ROWS) * padded * itemsize,
        buffer_rows * buffer_stride + panel * itemsize,
        repeats * (buffer_rows * buffer_stride + panel * itemsize),
        (depth > depth_block) * row_block * partial_stride,
        is_deep * row_block * partial_stride * FLOAT64.itemsize // itemsize,
    ):
        offsets.append(offsets[-1] + round_up(size, CACHE_LINE))
    settings = MatmulSettings(
        depth=depth,
        a_depth_stride=a_strides[1],
        b_depth_stride=b_strides[0],
        tile_rows=tile_rows,
        depth_block=depth_block,
        row_block=row_block,
        column_block=column_block,
        packs_a=packs_a,
        packs_b=packs_b,
        packs_ragged=packs_ragged,
        buffer_rows=buffer_rows,
        buffer_stride=buffer_stride,
        is_flat=is_flat,
        repeats=min(uneven) + 1 if repeats else 0,
        packed_a=offsets[1],
        buffer=offsets[2],
        repeated=offsets[3],
        partial=offsets[4],
        totals=offsets[5] if is_deep else 0,
        partial_stride=partial_stride,
    )
    return settings, offsets[6]


def _padded(depth: Length, lanes: int) -> Length:
    """The length of a packed panel or strip: room for whole vectors, and not a power of two."""
    return (depth | (max(lanes, _STRIP_LANES) - 1)) + 2


class MatmulKernel(NamedTuple):
    dtype: str
    is_indirect: bool = False

    def emit(self, code: Code) -> None:
        _Dense(code, np.dtype(self.dtype), self.is_indirect).emit()


class Product:
    """What the kernels for a product share: the table, and the call of the epilogue."""

    def __init__(self, code: Code, dtype: np.dtype[Any], is_indirect: bool = False) -> None:
        self.code, self.dtype, self.item = code, dtype, dtype.itemsize
        self.lanes = code.vector_bytes // dtype.itemsize
        self.panel = TILE_VECTORS * self.lanes
        self.rows, self.columns = code.read(2)
        self.s = MatmulSettings(*code.read(len(MatmulSettings._fields)))
        self.is_indirect, self.factors = is_indirect, code.read_matrices(2 + is_indirect)
        self.a, self.b = self.factors[0], self.factors[-1]
        self.matrices = code.table + WORD * (
            2 + len(MatmulSettings._fields) + 3 * len(self.factors)
        )
        self.scratch = code.load(self.s.scratch)
        self.copy = block_copier(code, dtype)

    def epilogue(self, buffer: Value, stride: Value | int, *block: Value) -> None:
        """Finishes the results in `buffer`, which are the block (top, rows, left, columns)."""
        code, s, (top, rows, left, columns) = self.code, self.s, block
        is_flat = (s.is_flat != 0) & (columns == self.columns) & (columns * self.item == stride)
        code.store(s.epilogue_table, select(is_flat, 1, rows))
        code.store(s.epilogue_table + WORD, select(is_flat, rows * columns, columns))
        code.store(s.epilogue_matrices, buffer)
        code.store(s.epilogue_matrices + WORD, stride)
        with code.range(0, s.matrix_count * (3 * WORD), 3 * WORD) as offset:
            address, down, across = (code.load(self.matrices + offset + WORD * i) for i in range(3))
            corner = address + top * down + left * across
            code.store(s.epilogue_matrices + 3 * WORD + offset, corner)
        with code.when(s.repeats != 0):
            code.store(s.epilogue_matrices + s.repeats * (3 * WORD), self.scratch + s.repeated)
        code.call(s.epilogue, s.epilogue_table)


class _Dense(Product):
    """Loops, outermost first: blocks of rows, of depth and of columns; strips of rows; panels."""

    def emit(self) -> None:
        code, s = self.code, self.s
        self.strips = {
            rows: code.subroutine(functools.partial(self._strip, rows), 1)
            for rows in (_NARROW_ROWS, *range(TILE_ROWS, 0, -1))
        }
        with code.when(s.repeats != 0):
            row = code.load(self.matrices + (s.repeats - 1) * (3 * WORD)), 0, self.item
            self.copy(*row, s.buffer_rows, self.columns, self.scratch + s.repeated, s.buffer_stride)
        with code.range(0, self.rows, s.row_block) as self.top:
            self.bottom = lesser(self.top + s.row_block, self.rows)
            with code.range(0, greater(s.depth, 1), s.depth_block) as self.front:
                self.depth = lesser(s.depth - self.front, s.depth_block)
                self.is_last = self.front + self.depth == s.depth
                if self.dtype.kind == "f":
                    with code.when(s.totals != 0, likely=False):
                        self._close_group()
                if not self.is_indirect:
                    with code.when(s.packs_a != 0):
                        self._pack_a()
                with code.range(0, self.columns, s.column_block) as self.left:
                    self.right = lesser(self.left + s.column_block, self.columns)
                    self._pack_b()
                    self._block()

    def _close_group(self) -> None:
        """After a group of blocks, moves the partial sums to the totals; before the last, back."""
        code, s, dtype, lanes = self.code, self.s, self.dtype, self.lanes
        group = s.depth_block * DEPTH_GROUP
        with (
            code.when((self.front > 0) & (self.is_last | (self.front % group == 0))),
            code.range(0, (self.bottom - self.top) * s.partial_stride, code.vector_bytes) as offset,
        ):
            partial = self.scratch + s.partial + offset
            total = self.scratch + s.totals + offset * (FLOAT64.itemsize // self.item)
            both = select(self.front > group, code.load(total, FLOAT64, lanes), 0)
            both += code.load(partial, dtype, lanes).astype(FLOAT64)
            code.store(total, both)
            code.store(partial, select(self.is_last, both, 0).astype(dtype))

    def _height(self, row: Value) -> Value:
        """The last two strips share their rows, because a low tile cannot keep the adders busy."""
        left = self.bottom - row
        halved = select(left > TILE_ROWS, (left + 1) >> 1, left)
        low = select(left >= 2 * TILE_ROWS, TILE_ROWS, halved)
        return select((self.s.tile_rows > TILE_ROWS) & (left >= _NARROW_ROWS), _NARROW_ROWS, low)

    def _a_at(self, row: Value, k: Value | int) -> Value:
        stride: Value = self.s.a_depth_stride
        return self.a.at(row) + (self.front + k) * stride

    def _b_at(self, k: Value | int, column: Value) -> Value:
        stride: Value = self.s.b_depth_stride
        return self.b.at(0, column) + (self.front + k) * stride

    def _strip_bytes(self) -> Value:
        return _padded(self.depth, self.lanes) * (TILE_ROWS * self.item)

    def _panel_bytes(self) -> Value:
        return _padded(self.depth, self.lanes) * (self.panel * self.item)

    def _pack_a(self) -> None:
        """Packs a transposed A. Each store spills into the next k, which then overwrites it."""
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
        """All of the block's panels, or only a ragged last one, or none."""
        code, panel, size = self.code, self.panel, self.panel * self.item
        whole, is_dense = self.right & -panel, self.b.column_stride == self.item
        target = code.cell(self.scratch)
        # Row by row, which reads memory in order.
        with (
            code.when(is_dense & (self.s.packs_b != 0) & (self.left < whole)),
            code.range(self.depth) as k,
        ):
            target.set(self.scratch)
            with code.range(self.left, whole, panel) as column:
                code.prefetch(self._b_at(k + _PACK_AHEAD, column))
                row = code.load(self._b_at(k, column), self.dtype, panel)
                code.store(target.get() + k * size, row)
                target.add(self._panel_bytes())
        self.ragged = self.scratch + (whole - self.left) // panel * self._panel_bytes()
        target.set(select(is_dense, self.ragged, self.scratch))
        stop = select(self.s.packs_ragged != 0, self.right, whole)
        with code.range(select(is_dense, whole, self.left), stop, panel) as column:
            source = self._b_at(0, column), self.s.b_depth_stride, self.b.column_stride
            self.copy(*source, self.depth, lesser(self.right - column, panel), target.get(), size)
            target.add(self._panel_bytes())

    def _block(self) -> None:
        code, s, item = self.code, self.s, self.item
        row, flushed = code.cell(self.top), code.cell(self.top)
        strip, table = code.cell(self.scratch + s.packed_a), code.reserve(WORD * _PLACES)
        a_is_packed, b_is_packed, buffer = s.packs_a != 0, s.packs_b != 0, self.scratch + s.buffer

        def put(**words: Any) -> None:
            for name, word in words.items():
                code.store(table + WORD * _Places._fields.index(name), word)

        put(
            depth=self.depth,
            a_row=select(a_is_packed, item, self.a.row_stride),
            a_step=select(a_is_packed, TILE_ROWS * item, s.a_depth_stride),
            b=select(b_is_packed, self.scratch, self._b_at(0, self.left)),
            b_step=select(b_is_packed, self.panel * item, s.b_depth_stride),
            b_panel=select(b_is_packed, self._panel_bytes(), self.panel * item),
            whole=((self.right & -self.panel) - self.left) * item,
            rest=(self.right & (self.panel - 1)) * item,
            ragged=select(
                s.packs_ragged != 0, self.ragged, self._b_at(0, self.right & -self.panel)
            ),
            ragged_step=select(s.packs_ragged != 0, self.panel * item, s.b_depth_stride),
            partial_row=s.partial_stride,
            out_row=select(self.is_last, s.buffer_stride, s.partial_stride),
        )
        if self.is_indirect:
            put(a=self.a.address, a_row=self.factors[1].row_stride)
            put(a_step=s.depth_offsets + self.front * WORD)
        with code.repeat_while(lambda: row.get() < self.bottom):
            height, down = self._height(row.get()), row.get() - self.top
            partial = self.scratch + s.partial + down * s.partial_stride + self.left * item
            slot = buffer + (row.get() - flushed.get()) * s.buffer_stride
            put(partial=select(self.front > 0, partial, 0), out=select(self.is_last, slot, partial))
            if self.is_indirect:
                put(row_offsets=self.factors[1].at(row.get()))
            else:
                put(a=select(a_is_packed, strip.get(), self._a_at(row.get(), 0)))
            for rows, multiply in self.strips.items():
                with code.when(height == rows):
                    multiply(table)
            row.add(height)
            strip.add(self._strip_bytes())
            held = row.get() - flushed.get()
            is_full = held + s.tile_rows > s.buffer_rows
            with code.when(self.is_last & (is_full | (row.get() == self.bottom))):
                columns = self.left, self.right - self.left
                self.epilogue(buffer, s.buffer_stride, flushed.get(), held, *columns)
                flushed.set(row.get())

    def _strip(self, rows: int, code: Code, table: Value) -> None:
        """`rows` rows of A times the block of B. Spare registers take more panels at once."""
        at = _Places(*(code.load(table + WORD * i) for i in range(_PLACES)))
        size = TILE_VECTORS * code.vector_bytes
        # In a flat buffer a row's excess lands on the next, so the ragged panel must come first.
        ragged = at.ragged, at.ragged_step, at.b_panel
        if rows == _NARROW_ROWS:
            self._tile(code, at, at.whole, rows, 1, *ragged)
            return
        with code.when(at.rest > code.vector_bytes):
            self._tile(code, at, at.whole, rows, TILE_VECTORS, *ragged)
        with code.when((at.rest > 0) & (at.rest <= code.vector_bytes)):
            self._tile(code, at, at.whole, rows, 1, *ragged)
        done, b = code.cell(0), code.cell(at.b)
        most = 4 if rows == 1 else 2 if rows <= 3 or code.vector_bytes == 64 else 1
        for panels in sorted({most, 1}, reverse=True):
            with code.range(done.get(), at.whole - (panels - 1) * size, panels * size) as across:
                steps = b.get(), at.b_step, at.b_panel
                self._tile(code, at, across, rows, panels * TILE_VECTORS, *steps)
                done.set(across + panels * size)
                b.add(at.b_panel * panels)

    def _tile(
        self, code: Code, at: _Places, across: Value, rows: int, vectors: int, *panels: Value
    ) -> None:
        dtype, lanes, size, (first, b_step, b_panel) = (
            self.dtype,
            self.lanes,
            code.vector_bytes,
            panels,
        )
        zero = code.constant(0, dtype, lanes)
        sums = {(i, j): code.cell(zero) for i in range(rows) for j in range(vectors)}
        below: list[Value | int]
        if self.is_indirect:  # Then `a` walks the offsets of k.
            a, a_step = code.cell(at.a_step), code.constant(WORD)
            offsets = (code.load(at.row_offsets + at.a_row * i) for i in range(rows))
            below = [code.opaque(at.a + offset) for offset in offsets]
        else:
            a, a_step = code.cell(at.a), at.a_step
            # Left to itself, LLVM reaches the rows by a chain of additions inside the loop.
            below = [0, *(code.opaque(at.a_row * i) for i in range(1, rows))]
        b = code.cell(first)
        beside = [b_panel * (j // TILE_VECTORS) + j % TILE_VECTORS * size for j in range(vectors)]

        def step() -> None:
            column = code.load(a.get()) if self.is_indirect else a.get()
            right = [code.load(b.get() + offset, dtype, lanes) for offset in beside]
            for i in range(rows):
                left = code.load(column + below[i], dtype).splat(lanes)
                for j in range(vectors):
                    sums[i, j].set(fma(left, right[j], sums[i, j].get()))
            a.set(code.opaque(a.get() + a_step))
            b.set(code.opaque(b.get() + b_step))

        if unrolls := (rows, vectors) == (TILE_ROWS, TILE_VECTORS):
            with code.range(at.depth >> 1):
                step()
                step()
        with code.range(at.depth & 1 if unrolls else at.depth):
            step()
        with code.when(at.partial != 0):
            for (i, j), total in sums.items():
                earlier = at.partial + at.partial_row * i + across + j * size
                total.add(code.load(earlier, dtype, lanes))
        # In a flat buffer the rows must go in order too.
        # Adding 0 turns the -0 of an underflow into 0, whichever zeros were multiplied after it.
        for (i, j), total in sums.items():
            code.store(at.out + at.out_row * i + across + j * size, total.get() + 0)


class _Places(NamedTuple):
    """The words that say where a strip's operands and results are. Widths are in bytes.

    For an indirect A, `a_row` is the stride of `row_offsets`, and `a_step` the offsets of k.
    """

    depth: Value
    a: Value
    a_row: Value
    a_step: Value
    row_offsets: Value
    b: Value
    b_step: Value
    b_panel: Value
    whole: Value  # The width of the whole panels,
    rest: Value  # and of the ragged one.
    ragged: Value
    ragged_step: Value
    partial: Value  # The sums of earlier blocks of depth, or 0.
    partial_row: Value
    out: Value
    out_row: Value


_PLACES = len(_Places._fields)
