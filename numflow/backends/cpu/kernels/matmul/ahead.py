"""The list of memory that a grid of tiles prefetches, since memory is idle while they compute.

Each entry is the start of a *piece*, which is as long as the grid is wide. Each tile takes the part
of a piece that lies under it.
"""

from __future__ import annotations

from numflow.backends.cpu.kernels.matmul import tiles
from numflow.backends.cpu.kernels.matmul.product import Lines
from numflow.backends.cpu.kernels.matmul.tiles import Words
from numflow.backends.cpu.llvm.builder import WORD, Code
from numflow.backends.llvm_ir.values import Value, greater, lesser, select

_MOST_ENTRIES = 1024
_LEAST_STEPS = 3  # Of depth for each entry. Memory could not keep up with more entries.


def _add_runs(code: Code, *arguments: Value) -> None:
    """Lists the pieces of some runs of memory. `state` holds the list's end, limit and piece."""
    state, first, stride, runs, length = arguments
    end, limit, piece = code.cell(code.load(state)), *(code.load(state + i * WORD) for i in (1, 2))
    touches = stride == length
    runs, length = select(touches, lesser(runs, 1), runs), select(touches, runs * length, length)
    with code.range(runs) as run:
        # A short rest is left to the processor's own prefetching.
        start = first + run * stride
        with code.range(start, start + length - (piece >> 2), piece) as address:
            code.store(end.get(), address)
            end.set(lesser(end.get() + WORD, limit))
    code.store(state, end.get())


class Ahead:
    """Emits the code that fills the list, from `start` to `finish`, for each grid."""

    def __init__(self, code: Code, item: int) -> None:
        self._code, self._item = code, item
        self._list, self._state = code.reserve(WORD * (_MOST_ENTRIES + 1)), code.reserve(3 * WORD)
        self._add = code.subroutine(_add_runs, 5)

    def start(self, width: Value, depth: Value, strips: Value) -> None:
        """Empties the list, for a grid of so many columns, steps and strips."""
        tile = tiles.most_sums(self._code.vector_bytes) // tiles.TILE_ROWS * self._code.vector_bytes
        most = lesser(depth // _LEAST_STEPS * strips, _MOST_ENTRIES)
        words = self._list, self._list + most * WORD, greater(width * self._item & -tile, tile)
        for i, word in enumerate(words):
            self._code.store(self._state + i * WORD, word)

    def add_rows(self, first: Value, stride: Value, rows: Value, columns: Value) -> None:
        self._add(self._state, first, stride, rows, columns * self._item)

    def add_part(self, x: Lines, block: tuple[Value, ...], part: tuple[Value | int, ...]) -> None:
        """Adds a part (start, stop, whole) of a factor's block (line, lines, front, depth)."""
        (line, lines, front, depth), (start, stop, whole) = block, part
        by_depth = x.line_stride == self._item
        runs, stride = (
            select(by_depth, depth, lines),
            select(by_depth, x.depth_stride, x.line_stride),
        )
        first, last = runs * start // whole, runs * stop // whole
        with self._code.when(by_depth | (x.depth_stride == self._item)):
            address = x.at(line, front) + first * stride
            self.add_rows(address, stride, last - first, select(by_depth, lines, depth))

    def finish(self, grid: Words, strips: Value) -> None:
        with self._code.when((size := self._code.load(self._state) - self._list) >= strips * WORD):
            count = size // (strips * WORD)
            grid.put(ahead=self._list, ahead_count=count, ahead_turns=grid.depth // count)
