"""The kernel for a dense product.

It cuts a product into blocks that fit the caches, as `settings` decides, and the blocks into tiles.
It copies ("packs") a factor that is large, and a B whose rows are not dense. Finished tiles go to a
small buffer, and while that is in the cache the epilogue, an ordinary map kernel, takes them to
their destination.

A result with few columns would leave most lanes idle, so it is *turned*: the kernel computes
B.T @ A.T, and transposes the buffer for the epilogue.

For a tensordot, A is indirect: each of its rows and each k has an offset in a table.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from numflow.backends.cpu.kernels.matmul import tiles
from numflow.backends.cpu.kernels.matmul.ahead import Ahead
from numflow.backends.cpu.kernels.matmul.product import MATRIX_BYTES, Product
from numflow.backends.cpu.kernels.matmul.settings import (
    DEPTH_GROUP,
    LEFT,
    RESULTS,
    RIGHT,
    STRIP_LANES,
)
from numflow.backends.cpu.kernels.matmul.tiles import GRID, HEIGHTS, PANEL_VECTORS, TILE_ROWS, Words
from numflow.backends.cpu.kernels.matmul.zero_rows import ZeroRows
from numflow.backends.cpu.llvm.builder import WORD, Code
from numflow.backends.llvm_ir.values import Value, greater, lesser, select
from numflow.graph.dtypes import FLOAT64

_PACK_AHEAD = 8
_LAST_ROWS = 192  # What is prefetched sooner may leave the cache again before its use.
_SHAPES = 16  # More than a tile's vectors, to make one number of its shape.


class MatmulKernel(NamedTuple):
    dtype: str
    is_indirect: bool = False

    def emit(self, code: Code) -> None:
        code.is_tuned = True
        _Dense(code, np.dtype(self.dtype), self.is_indirect).emit()


class _Dense(Product):
    """Loops, outermost first: blocks of rows, of depth and of columns; strips; grids of tiles."""

    def emit(self) -> None:
        code, s = self.code, self.s
        self.panel = PANEL_VECTORS * self.lanes
        self.routines = tiles.grid_routines(code, self.dtype, self.is_indirect)
        self.grid = Words(code, code.reserve(WORD * len(GRID)), GRID)
        self.ahead = Ahead(code, self.item)
        if not self.is_indirect:
            self.a, self.b = self.factors(s.turns != 0)
        is_searched = self.dtype.kind == "f" and not self.is_indirect
        self.zeros = ZeroRows(code, self.dtype, self.a, self.b) if is_searched else None
        with code.when(s.repeats != 0):
            row = code.load(self.matrices + (s.repeats - 1) * MATRIX_BYTES), 0, self.item
            target = self.scratch + s.repeated, self.columns * self.item
            self.copy(*row, s.repeated_rows, self.columns, *target)
        with code.range(0, self.a.size, s.row_block) as self.top:
            self.bottom = lesser(self.top + s.row_block, self.a.size)
            with code.range(0, greater(s.depth, 1), s.depth_block) as self.front:
                self.depth = lesser(s.depth - self.front, s.depth_block)
                self.is_last = self.front + self.depth == s.depth
                if self.dtype.kind == "f":
                    with code.when(s.totals != 0, likely=False):
                        self._close_group()
                if self.zeros:
                    block = self.top, self.bottom - self.top, self.front, self.depth
                    self.depth = self.zeros.list_depth(s.skips_b_rows != 0, *block)
                if not self.is_indirect:
                    with code.when(s.packs_a != 0):
                        self._pack_a()
                with code.range(0, self.b.size, s.column_block) as self.left:
                    self.width = lesser(self.b.size - self.left, s.column_block)
                    self.packed_b, is_packed = self._place_of_b()
                    with code.when(~is_packed):
                        self._pack_b()
                    self._block()
        with code.when(s.kept != 0):
            code.store(s.is_kept, 1)

    def _place_of_b(self) -> tuple[Value, Value]:
        """Where the block of B is packed, and whether an earlier call has left it there."""
        code, s = self.code, self.s
        place, is_packed = code.cell(self.scratch), code.cell(0)
        with code.when(s.kept != 0):
            panels = (self.b.size + (self.panel - 1)) // self.panel
            before = self.front // s.depth_block * panels + self.left // self.panel
            place.set(code.load(s.kept) + s.kept_offset + before * s.panel_bytes)
            is_packed.set(code.load(s.is_kept))
        return place.get(), is_packed.get() != 0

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

    def _k(self, number: Value) -> Value:
        """The k that has this number in the packed factors."""
        return self.front + (self.zeros.listed(number) if self.zeros else number)

    def _height(self, row: Value) -> Value:
        """The rows of the strip that starts at `row`.

        A low tile cannot keep the adders busy, so the last strip takes rows from the one before.
        """
        left, usual = self.bottom - row, self.s.tile_rows
        return select(left <= usual, left, select(left < 2 * usual - 3, usual - 2, usual))

    def _pack_a(self) -> None:
        """Packs a transposed A. Each store spills into the next k, which then overwrites it."""
        code, s = self.code, self.s
        with code.range(0, self.depth, _PACK_AHEAD) as first:
            row, strip = code.cell(self.top), code.cell(self.scratch + s.packed_a)
            with code.repeat_while(lambda: row.get() < self.bottom):
                height = self._height(row.get())
                mask = code.first_lanes(height, STRIP_LANES)
                with code.range(first, lesser(first + _PACK_AHEAD, self.depth)) as k:
                    source = self.a.at(row.get(), self._k(k))
                    code.prefetch(source + self.a.depth_stride * _PACK_AHEAD)
                    column = code.load(source, self.dtype, STRIP_LANES, mask)
                    code.store(strip.get() + k * (TILE_ROWS * self.item), column)
                row.add(height)
                strip.add(s.strip_bytes)

    def _pack_b(self) -> None:
        """Packs all of the block's panels, or only a ragged last one, or none."""
        code, s, b, panel = self.code, self.s, self.b, self.panel
        size, whole, is_dense = panel * self.item, self.width & -panel, b.line_stride == self.item
        target, panel_bytes = code.cell(self.packed_b), s.panel_bytes
        # Row by row, which reads memory in order.
        with code.when(is_dense & (s.packs_b != 0) & (whole > 0)), code.range(self.depth) as k:
            target.set(self.packed_b)
            row = b.at(self.left, self._k(k))
            with code.range(row, row + whole * self.item, size) as source:
                code.prefetch(source + b.depth_stride * _PACK_AHEAD)
                code.store(target.get() + k * size, code.load(source, self.dtype, panel))
                target.add(panel_bytes)
        with (
            code.when((s.packs_b | s.packs_ragged) != 0),
            code.range(select(is_dense, whole, 0), self.width, panel) as column,
        ):
            together = select(self.zeros.is_listed, 1, self.depth) if self.zeros else self.depth
            with code.range(0, self.depth, together) as k:
                source, place = b.at(self.left + column, self._k(k)), target.get() + k * size
                sizes = together, lesser(self.width - column, panel)
                self.copy(source, b.depth_stride, b.line_stride, *sizes, place, size)
            target.add(panel_bytes)

    def _block(self) -> None:
        """Multiplies the block's strips, several at once if they are equal and fit the buffer."""
        code, s, a, item = self.code, self.s, self.a, self.item
        row, first = code.cell(self.top), code.cell(self.top)  # The buffer starts at `first`.
        strip, is_packed = code.cell(self.scratch + s.packed_a), s.packs_a != 0
        self.grid.put(depth=self.depth, partial_row=s.partial_stride)
        if self.zeros:
            self.zeros.start_block()
        if self.is_indirect:
            self.grid.put(a_origin=self.origin, a_row=a.line_stride)
            self.grid.put(a_step=self.depth_offsets + self.front * WORD)
        else:
            self.grid.put(a_row=select(is_packed, item, a.line_stride))
            self.grid.put(a_step=select(is_packed, TILE_ROWS * item, a.depth_stride))
        with code.repeat_while(lambda: row.get() < self.bottom):
            start, height, strips = row.get(), self._height(row.get()), code.cell(0)
            limit = lesser(first.get() + s.buffer_rows, self.bottom)
            with code.repeat_while(
                lambda: (row.get() + height <= limit) & (self._height(row.get()) == height)
            ):
                row.add(height)
                strips.add(1)
            self.grid.put(
                height=height,
                strips=strips.get(),
                a=select(is_packed, strip.get(), a.at(start, self.front)),
                a_strip=select(is_packed, s.strip_bytes, a.line_stride * height),
            )
            strip.add(strips.get() * s.strip_bytes)
            if self.zeros:
                rows, block = (
                    (start, row.get() - start),
                    (self.left, self.width, self.front, self.depth),
                )
                self.grid.put(depth=self.zeros.strip_depth(s.skips_a_rows != 0, rows, *block))
            self.grid.put(ahead_count=0)
            with code.when(s.prefetches != 0):
                self._list_ahead(start, row.get() - start, strips.get())
            self._grids(height, *self._destination(start, first.get()))
            with code.when((row.get() == limit) | (row.get() + self._height(row.get()) > limit)):
                with code.when(self.is_last & (s.skips_epilogue == 0)):
                    self._finish(first.get(), row.get() - first.get())
                first.set(row.get())

    def _list_ahead(self, top: Value, rows: Value, strips: Value) -> None:
        """Lists what the tiles of some rows prefetch, most urgent first."""
        code, s, ahead = self.code, self.s, self.ahead
        ahead.start(self.width, self.grid.depth, strips)
        with code.when((s.prefetches & RESULTS) != 0):
            with code.when(~self.is_last | (self.front > 0)):
                ahead.add_rows(self._partial(top + rows), s.partial_stride, rows, self.width)
            with code.range(0, select(self.is_last, s.matrix_count, 0)) as number:
                x = self.matrix(self.matrices + number * MATRIX_BYTES)
                with code.when((x.row_stride != 0) & (x.column_stride == self.item)):
                    ahead.add_rows(x.at(top, self.left), x.row_stride, rows, self.width)
        if not self.is_indirect:
            self._list_factors(top, rows)
        ahead.finish(self.grid, strips)

    def _list_factors(self, top: Value, rows: Value) -> None:
        """Lists the next rows of A, and during a block's last rows, the next block's factors."""
        code, s, a, b = self.code, self.s, self.a, self.b
        fetches_a, is_by_rows = (s.prefetches & LEFT) != 0, a.depth_stride == self.item
        with code.when(fetches_a & is_by_rows):
            self.ahead.add_rows(a.at(top + rows, self.front), a.line_stride, rows, self.depth)
        window = lesser(self.bottom - self.top, _LAST_ROWS)
        done = top - (self.bottom - window)
        with code.when(done + rows > 0):
            part = greater(done, 0), done + rows, window
            ends_width = self.left + self.width == b.size
            ends_depth = ends_width & self.is_last
            ends_all = ends_depth & (self.bottom == a.size)
            left = select(ends_width, 0, self.left + self.width)
            front = select(ends_depth, 0, self.front + select(ends_width, s.depth_block, 0))
            depth = lesser(s.depth - front, s.depth_block)
            with code.when(((s.prefetches & RIGHT) != 0) & (~ends_all | (s.b_next != 0))):
                block = left, lesser(b.size - left, s.column_block), front, depth
                following = b._replace(address=b.address + select(ends_all, s.b_next, 0))
                self.ahead.add_part(following, block, part)
            with code.when(fetches_a & ~is_by_rows & ends_width & (~ends_all | (s.a_next != 0))):
                row = select(ends_all, 0, select(ends_depth, self.bottom, self.top))
                block = row, lesser(a.size - row, s.row_block), front, depth
                following = a._replace(address=a.address + select(ends_all, s.a_next, 0))
                self.ahead.add_part(following, block, part)

    def _partial(self, row: Value) -> Value:
        """The address of a row's sums over the earlier blocks of depth."""
        s = self.s
        return (
            self.scratch + s.partial + (row - self.top) * s.partial_stride + self.left * self.item
        )

    def _destination(self, row: Value, first: Value) -> tuple[Value, Value]:
        """The addresses of a row's partial sums and of its new sums. Sets the latter's stride."""
        s, result, partial = self.s, self.matrix(self.matrices), self._partial(row)
        buffered = self.scratch + s.buffer + (row - first) * s.buffer_stride
        skips = s.skips_epilogue != 0
        stride = select(skips, result.row_stride, s.buffer_stride)
        self.grid.put(out_row=select(self.is_last, stride, s.partial_stride))
        return partial, select(
            self.is_last, select(skips, result.at(row, self.left), buffered), partial
        )

    def _grids(self, height: Value, partial: Value, out: Value) -> None:
        """Covers the block's width with tiles, from right to left.

        The right edge comes first, because in a flat buffer its excess lands on the next row.
        """
        code, s, size = self.code, self.s, self.code.vector_bytes
        rows = select((height > 1) & (height < tiles.TALLEST_ROWS), height + (height & 1), height)
        b_is_packed, panel_row = s.packs_b != 0, PANEL_VECTORS * size
        b_panel = select(b_is_packed, s.panel_bytes, panel_row)
        b = select(b_is_packed, self.packed_b, self.b.at(self.left, self.front))
        # The vectors of each row that remain, and those in whole panels.
        remaining = code.cell((self.width + (self.lanes - 1)) >> (self.lanes.bit_length() - 1))
        in_panels = (self.width >> (self.panel.bit_length() - 1)) * PANEL_VECTORS
        with code.repeat_while(lambda: remaining.get() > 0):
            end = remaining.get()
            is_apart = (s.packs_ragged != 0) & (end > in_panels)
            start, vectors = self._last_grid(rows, end)
            start = select(is_apart, in_panels, start)
            vectors = select(is_apart, end - in_panels, vectors)
            self.grid.put(
                width=(end - start) * size,
                b=select(is_apart, self.scratch, b + (start >> 1) * b_panel),
                b_step=select(is_apart | b_is_packed, panel_row, self.b.depth_stride),
                b_panel=b_panel,
                partial=select(self.front > 0, partial + start * size, 0),
                out=out + start * size,
                ahead_offset=start * size,
            )
            for (its_rows, its_vectors), routine in self.routines.items():
                with code.when(rows * _SHAPES + vectors == its_rows * _SHAPES + its_vectors):
                    routine(self.grid.address)
            remaining.set(start)

    def _last_grid(self, rows: Value, end: Value) -> tuple[Value, Value]:
        """Where the grid that ends at vector `end` starts, and the vectors of each of its tiles.

        It is one tile wide if that leaves room for a whole number of the widest tiles, or if it
        holds a ragged edge.
        """
        widest = self.code.constant(4)  # Tall tiles are only for products that are narrower.
        for height in (x for x in HEIGHTS if x <= TILE_ROWS):
            most = max(tiles.tile_widths(height, self.code.vector_bytes))
            widest = select(rows == height, most, widest)
        last = ((end - 1) & (widest - 1)) + 1
        is_alone = (last < widest) | (end * self.lanes > self.width)
        vectors = select(is_alone & (last > 4), last - 4, last)  # No tile has 5 to 7.
        return select(is_alone, end - vectors, 0), vectors

    def _finish(self, top: Value, rows: Value) -> None:
        """Hands the buffer to the epilogue, transposed if the product is turned."""
        code, s, item = self.code, self.s, self.item
        buffer, turns = code.cell(self.scratch + s.buffer), s.turns != 0
        with code.when(turns & (rows > 1)):  # One row is the same as one column.
            target = self.scratch + s.turned_back
            self.copy(buffer.get(), item, s.buffer_stride, self.width, rows, target, rows * item)
            buffer.set(target)
        block = top, rows, self.left, self.width
        turned = (select(turns, y, x) for x, y in zip(block, (*block[2:], *block[:2]), strict=True))
        self.epilogue(buffer.get(), select(turns, rows * item, s.buffer_stride), *turned)
