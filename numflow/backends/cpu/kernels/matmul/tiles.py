"""The innermost loops of the matrix product, which keep a tile of the result in registers.

A tile is some rows by some vectors. For each k it loads a row of B, and multiplies that by one
element of A for each of its rows. So A may have any strides, and B's rows must be dense. B may be
stored in *panels*, which are two vectors wide. A *strip* is the rows of A that one tile reads.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from numflow.backends.cpu.llvm import processor
from numflow.backends.cpu.llvm.builder import CACHE_LINE, WORD, Cell, Code
from numflow.backends.llvm_ir.values import Value, fma
from numflow.graph.dtypes import DType

PANEL_VECTORS = 2
TILE_ROWS = 6
TALL_ROWS = 8  # For a product so narrow that the sums of 6 rows would leave the adders idle.
TALLEST_ROWS = 9  # For one that is a single vector wide. Each row takes an address register.
# For 3, 5 or 7 rows, the next higher tile computes its last row twice.
HEIGHTS = TALLEST_ROWS, TALL_ROWS, TILE_ROWS, 4, 2, 1
_FEW_SUMS = 12  # In a tile, on a processor with 16 vector registers.

# The table that describes a grid of equal tiles. Addresses are those of its top left corner.
GRID = (
    "depth",
    "height",  # The rows of each strip.
    "strips",  # The number of tiles down,
    "width",  # and the bytes across.
    "a",
    "a_row",
    "a_step",  # From one k to the next.
    "a_strip",
    "a_origin",  # An indirect A starts here. `a` is then in its rows' offsets, `a_step` in its k's.
    "b",
    "b_step",
    "b_panel",
    "partial",  # The sums of earlier blocks of depth, or 0.
    "partial_row",
    "out",
    "out_row",
    "ahead",  # A list of rows to prefetch, `ahead_count` for each strip, of which each tile takes
    "ahead_count",  # the part that is `ahead_offset` bytes further on than its own in the grid.
    "ahead_offset",
    "ahead_turns",  # The steps of depth after each of those rows.
)


class Words:
    """A table's words by name. Each use loads its word again, which costs less than a spill."""

    def __init__(self, code: Code, address: Value, names: Sequence[str]) -> None:
        self._code, self.address, self._names = code, address, names

    def __getattr__(self, name: str) -> Value:
        return self._code.load(self.address + WORD * self._names.index(name))

    def put(self, **words: Any) -> None:
        for name, word in words.items():
            self._code.store(self.address + WORD * self._names.index(name), word)


def most_sums(vector_bytes: int) -> int:
    """How many vectors a tile can have: three quarters of the registers."""
    return 24 if vector_bytes == 64 or not processor.IS_X86 else _FEW_SUMS


def tile_widths(rows: int, vector_bytes: int) -> Sequence[int]:
    """The widths, in vectors, of the tiles that have `rows` rows."""
    fitting = most_sums(vector_bytes) // rows
    if rows > TILE_ROWS:
        return range(1, fitting + 1) if rows == TALL_ROWS else (1,)
    return (1, 2, 3, 4, 8) if rows == 1 else (1, 2, 3, 4) if fitting >= 4 else (1, 2)


def grid_routines(
    code: Code, dtype: DType, is_indirect: bool
) -> dict[tuple[int, int], Callable[[Value], None]]:
    """For each shape of tile, as (rows, vectors), a subroutine that takes a `GRID` table."""
    return {
        (rows, vectors): code.subroutine(_Grid(dtype, is_indirect, rows, vectors).emit, 1)
        for rows in HEIGHTS
        for vectors in tile_widths(rows, code.vector_bytes)
    }


class _Grid:
    """Computes a grid of tiles of one shape, each column of tiles from top to bottom."""

    def __init__(self, dtype: DType, is_indirect: bool, rows: int, vectors: int) -> None:
        self.dtype, self.is_indirect, self.rows, self.vectors = dtype, is_indirect, rows, vectors

    def emit(self, code: Code, table: Value) -> None:
        self.code, self.at = code, (at := Words(code, table, GRID))
        self.lanes, b = code.vector_bytes // self.dtype.itemsize, code.cell(at.b)
        with code.range(0, at.width, self.vectors * code.vector_bytes) as across:
            a, top = code.cell(at.a), code.cell(0)
            with code.range(at.strips) as strip:
                sums = self._sums(a.get(), b.get(), across, strip)
                with code.when(at.partial != 0, likely=False):
                    stride = at.partial_row
                    for total, address in self._places(sums, at.partial + across, top, stride):
                        total.add(code.load(address, self.dtype, self.lanes))
                for total, address in self._places(sums, at.out + across, top, at.out_row):
                    # Adding 0 turns the -0 of an underflow into 0, whichever zeros were skipped.
                    code.store(address, total.get() + 0)
                a.add(at.a_strip)
                top.add(at.height)
            b.add(at.b_panel * (self.vectors // PANEL_VECTORS))

    def _row_numbers(self) -> list[Value | int]:
        """The strip's row that each row of the tile computes."""
        return [*range(self.rows - 1), self.at.height - 1] if self.rows > 2 else [*range(self.rows)]

    def _places(
        self, sums: list[list[Cell]], address: Value, top: Cell, stride: Value
    ) -> Iterator[tuple[Cell, Value]]:
        """Each sum and its address, row by row: a row's last vector may reach into the next row."""
        first = address + top.get() * stride
        for number, row in zip(self._row_numbers(), sums, strict=True):
            start = self.code.opaque(first + stride * number)
            yield from ((total, start + j * self.code.vector_bytes) for j, total in enumerate(row))

    def _sums(
        self, first_a: Value, first_b: Value, across: Value, strip: Value
    ) -> list[list[Cell]]:
        """One tile's sums, each in the order of k."""
        code, at, dtype, lanes = self.code, self.at, self.dtype, self.lanes
        zero = code.constant(0, dtype, lanes)
        sums = [[code.cell(zero) for _ in range(self.vectors)] for _ in range(self.rows)]
        a_row, b_panel, depth = at.a_row, at.b_panel, at.depth
        below: list[Value | int]
        if self.is_indirect:  # Then `a` walks the offsets of k.
            a, a_step, origin = code.cell(at.a_step), code.constant(WORD), at.a_origin
            offsets = (code.load(first_a + a_row * i) for i in self._row_numbers())
            below = [code.opaque(origin + offset) for offset in offsets]
        else:
            a, a_step = code.cell(first_a), at.a_step
            # Left to itself, LLVM reaches the rows by a chain of additions inside the loop.
            below = [0, *(code.opaque(a_row * i) for i in self._row_numbers()[1:])]
        b, b_step = code.cell(first_b), at.b_step
        places = (divmod(j, PANEL_VECTORS) for j in range(self.vectors))
        beside = [b_panel * panel + vector * code.vector_bytes for panel, vector in places]

        def step() -> None:
            column = code.load(a.get()) if self.is_indirect else a.get()
            rights = [code.load(b.get() + offset, dtype, lanes) for offset in beside]
            for offset, row in zip(below, sums, strict=True):
                left = code.load(column + offset, dtype).splat(lanes)
                for right, total in zip(rights, row, strict=True):
                    total.set(fma(left, right, total.get()))
            a.set(code.opaque(a.get() + a_step))
            b.set(code.opaque(b.get() + b_step))

        # With few registers, the main tile is so small that counting each step would show.
        if in_pairs := self.rows * self.vectors == most_sums(code.vector_bytes) == _FEW_SUMS:
            with code.when((depth & 1) != 0):
                step()
        turns = code.cell(depth >> 1 if in_pairs else depth)

        def run(count: Cell) -> None:
            with code.repeat_while(lambda: count.get() != 0):  # Counting down saves a comparison.
                for _ in range(1 + in_pairs):
                    step()
                count.add(-1)

        if (self.rows, self.rows * self.vectors) == (TILE_ROWS, most_sums(code.vector_bytes)):
            first = at.ahead + strip * at.ahead_count * WORD
            with code.range(first, first + at.ahead_count * WORD, WORD) as entry:
                row = code.load(entry) + at.ahead_offset + across
                for offset in range(0, self.vectors * code.vector_bytes, CACHE_LINE):
                    code.prefetch(row + offset, level=2)
                some = at.ahead_turns >> int(in_pairs)
                turns.add(-some)
                run(code.cell(some))
        run(turns)
        return sums
