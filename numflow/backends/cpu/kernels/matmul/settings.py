"""How the kernel goes about a matrix product: which way round, in which blocks, with which copies.

The settings follow from sizes and strides alone. None of them changes a bit of the result.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from numflow._memory import round_up
from numflow.backends.cpu.kernels.matmul import tiles
from numflow.backends.cpu.kernels.matmul.tiles import PANEL_VECTORS, TALL_ROWS, TILE_ROWS
from numflow.backends.cpu.llvm.builder import CACHE_LINE
from numflow.graph.dtypes import FLOAT64, DType

DEPTH_BLOCK = 512
DEPTH_GROUP = 128  # Blocks that are added in the product's own dtype.
ROW_BLOCK = 1056
STRIP_LANES = 8  # A vector that covers the rows of a packed strip.
# By the bytes of a vector: how much packed B stays in the second-level cache while A passes by.
PACKED_B_BYTES = {16: 128 * 1024, 32: 128 * 1024, 64: 512 * 1024}
TILE_BUFFER_BYTES = 8 * 1024
IN_PLACE_BYTES = 32 * 1024  # Operands up to this size gain nothing from packing.
# Nor do larger ones with short steps from k to k, which come from the second-level cache in time.
_NEAR_STEP, _CACHED_BYTES = 1024, 2 * 1024 * 1024
_NEAR_BYTES = {16: IN_PLACE_BYTES, 32: 64 * 1024, 64: 256 * 1024}
_PREFETCHED_BYTES = 256 * 1024  # A smaller array is likely to be in the cache.
RESULTS, LEFT, RIGHT = 1, 2, 4  # What tiles may prefetch: the epilogue's matrices, A and B.
_LEAST_SEARCHED = 96  # With a shorter side, looking for rows of zeros would show in the time.
_MOST_TURNED_VECTORS = 3  # In the rows of a wider result, few lanes are idle.
_TRANSPOSING_CYCLES = {16: 2, 32: 3, 64: 5}  # For each vector, by its bytes.


class Factor(NamedTuple):
    """One factor of a product. A *line* is a row of A or a column of B. Strides are in bytes."""

    lines: int
    line_stride: int
    depth_stride: int
    has_margin: bool  # Whether a vector may be read past its end.
    next: int = 0  # The bytes to the next matrix of a stack.


class Problem(NamedTuple):
    """A product A @ B with its epilogue, as far as its settings depend on them.

    Attributes:
        depth_block: How many terms are added in sequence. It is at most `DEPTH_BLOCK`.
        uneven: The numbers of the epilogue's matrices whose rows do not follow each other in
            memory, and whether each is one dense row of the product's dtype, as a bias is.
        only_copies: Whether the epilogue just copies the product, to a matrix with dense rows.
        keeps_b: Whether the product is repeated with the same B, which then need be packed once.
        stacked: How many such products the call has.
    """

    a: Factor
    b: Factor
    depth: int
    depth_block: int
    dtype: DType
    vector_bytes: int
    is_indirect: bool
    uneven: Mapping[int, bool]
    only_copies: bool
    keeps_b: bool = False
    stacked: int = 1


class MatmulSettings(NamedTuple):
    """The words between a table's sizes and its matrices, which are A, B and the epilogue's.

    An indirect A is followed by the offsets of its rows and of its k's. In a turned product, the
    settings from `tile_rows` to `partial_stride` describe B.T @ A.T.
    """

    depth: Any
    depth_block: Any
    a_depth_stride: Any
    b_depth_stride: Any
    turns: Any  # Whether to compute B.T @ A.T, and transpose that for the epilogue.
    tile_rows: Any
    row_block: Any
    column_block: Any
    packs_a: Any
    packs_b: Any
    packs_ragged: Any  # Whether to pack just the last panel, if it is not whole.
    strip_bytes: Any  # Of a packed strip,
    panel_bytes: Any  # and of a packed panel.
    buffer_rows: Any
    buffer_stride: Any
    partial_stride: Any
    skips_epilogue: Any  # Tiles go straight to the epilogue's only matrix.
    skips_a_rows: Any  # These two: whether to look for rows of zeros. See `zero_rows.py`.
    skips_b_rows: Any
    prefetches: Any  # A sum of `RESULTS`, `LEFT` and `RIGHT`.
    a_next: Any  # The bytes from each factor to that of the next product in a stack, or 0.
    b_next: Any
    is_flat: Any  # The result's rows touch, and the epilogue takes them as one long row.
    repeats: Any  # The number, from 1, of an epilogue's matrix whose one row is repeated for that,
    repeated_rows: Any  # and how often.
    packed_a: Any  # This and the next five: offsets in the scratch space, where packed B is first.
    buffer: Any
    turned_back: Any
    repeated: Any
    partial: Any
    totals: Any  # Of the groups of blocks so far, or 0 if there is only one group.
    kept_bytes: Any  # The size of all of packed B, if it is kept from call to call. Else 0.
    kept: Any = 0  # These three: where it is kept, and whether it is there yet. See `tasks.Kept`.
    kept_offset: Any = 0
    is_kept: Any = 0
    scratch: Any = 0  # The address of the word that holds the scratch space's address.
    epilogue: Any = 0
    epilogue_table: Any = 0
    epilogue_matrices: Any = 0  # Where they are in its table. The product is the first.
    matrix_count: Any = 0  # Without the product.
    dense_kernel: Any = 0  # This and the rest are for the kernel that skips zeros.
    a_lines: Any = 0  # The rows of A in one block.
    # Skipping A's zeros pays only if fewer than this many sampled elements are nonzero.
    a_most: Any = 0
    b_lines: Any = 0  # The same two settings, for the columns of B.
    b_most: Any = 0


def _even_blocks(size: int, largest: int, unit: int) -> int:
    size = max(size, 1)
    return round_up(-(-size // -(-size // largest)), unit)


def _is_better_turned(problem: Problem) -> bool:
    """Whether vectors should run down the result's columns, because its rows are too short."""
    a, b, item = problem.a, problem.b, problem.dtype.itemsize
    lanes, each = problem.vector_bytes // item, _TRANSPOSING_CYCLES[problem.vector_bytes]
    if problem.is_indirect or b.lines > _MOST_TURNED_VECTORS * lanes:
        return False

    def cycles(left: Factor, right: Factor) -> float:
        vectors = -(-right.lines // lanes)
        # Two multiply-adds in a cycle, but only one if each needs its own load.
        multiplying = max(left.lines * vectors / 2, left.lines, vectors)
        is_kept = problem.keeps_b and right is b
        transposing = (right.line_stride != item and not is_kept) * vectors * each
        return problem.depth * (multiplying + transposing)

    turning_back = (b.lines > 1) * a.lines * -(-b.lines // lanes) * each
    return cycles(b, a) + turning_back < 0.9 * cycles(a, b)


def _tile_rows(rows: int, vectors: int, vector_bytes: int) -> int:
    """The usual height of the tiles for a result whose rows have so many vectors."""
    if vectors > tiles.most_sums(vector_bytes) // TALL_ROWS:
        return TILE_ROWS
    saves_a_strip = -(-rows // tiles.TALLEST_ROWS) < -(-rows // TALL_ROWS)
    return tiles.TALLEST_ROWS if vectors == 1 and saves_a_strip else TALL_ROWS


def _prefetches(problem: Problem) -> int:
    """Which arrays are so large, with the rest of their stack, that they are not in the cache."""
    a, b, depth = problem.a, problem.b, problem.depth
    sizes = {
        RESULTS: a.lines * b.lines * problem.stacked,
        LEFT: a.lines * depth * (problem.stacked if a.next else 1),
        RIGHT: b.lines * depth * (problem.stacked if b.next else 1) * (not problem.keeps_b),
    }
    item = problem.dtype.itemsize
    return sum(flag for flag, size in sizes.items() if size * item >= _PREFETCHED_BYTES)


def _packing(problem: Problem, a: Factor, b: Factor, keeps_b: bool) -> tuple[bool, bool]:
    """Whether to pack each factor. A copy pays if a tile's lines would crowd the cache."""
    depth, size, item = problem.depth_block, problem.vector_bytes, problem.dtype.itemsize
    a_step, b_step = abs(a.depth_stride), abs(b.depth_stride)

    def is_near(step: int) -> bool:
        return depth * step <= (_NEAR_BYTES[size] if step <= _NEAR_STEP else IN_PLACE_BYTES)

    # The lines of a shallow strip stay in the first-level cache, if they spread over its sets.
    a_spreads = size == 64 and a_step % (4 * CACHE_LINE) != 0 and depth <= DEPTH_BLOCK // 2
    a_is_reused = b.lines * item > PANEL_VECTORS * size
    packs_a = a.line_stride == item and a_is_reused and not (is_near(a_step) or a_spreads)
    # Nor does a copy pay if few strips use it, unless B is too large for the cache.
    strips = 6 if b_step <= 2 * _NEAR_STEP else 3 if problem.depth * b_step <= _CACHED_BYTES else 1
    b_is_far = not is_near(b_step) and a.lines > TILE_ROWS * (strips if size == 64 else 1)
    if keeps_b:
        b_is_far = depth * b_step > IN_PLACE_BYTES
    # Vectors that straddle cache lines cost a little on each use.
    straddles = b_step % size != 0 and a.lines > 8 * TILE_ROWS
    return packs_a, b.line_stride != item or b_is_far or straddles


def choose_settings(problem: Problem) -> tuple[MatmulSettings, int]:
    """The settings for a product, and the bytes of scratch space that they need."""
    turns, depth, item = _is_better_turned(problem), problem.depth, problem.dtype.itemsize
    a, b = (problem.b, problem.a) if turns else (problem.a, problem.b)
    rows, columns, lanes = a.lines, b.lines, problem.vector_bytes // item
    panel = PANEL_VECTORS * lanes
    depth_block = problem.depth_block

    keeps_b = problem.keeps_b and not turns
    packs_a, packs_b = _packing(problem, a, b, keeps_b)
    packs_ragged = not packs_b and not b.has_margin and columns % lanes != 0
    # Room for whole vectors, and not a power of two, which would crowd a few sets of the cache.
    padded = (depth_block | (max(lanes, STRIP_LANES) - 1)) + 2
    panel_bytes, strip_bytes = padded * panel * item, padded * TILE_ROWS * item

    tile_rows = (
        TILE_ROWS if packs_a else _tile_rows(rows, -(-columns // lanes), problem.vector_bytes)
    )
    row_block = _even_blocks(rows, ROW_BLOCK, tile_rows)
    if turns:  # All rows go in the buffer at once. They use a panel briefly, so it must stay near.
        column_bytes = max(rows, depth_block // 2 * (b.line_stride != item)) * item
        unit = 2 * panel
        column_block = round_up(min(max(TILE_BUFFER_BYTES // column_bytes, 1), columns), unit)
    else:
        panels = min(
            max(PACKED_B_BYTES[problem.vector_bytes] // (depth_block * panel * item), 1), 64
        )
        column_block = _even_blocks(columns, panels * panel, panel)

    # Short rows are slow, so a bias is repeated to make them one long row.
    width, uneven = problem.b.lines, problem.uneven
    is_long = width < 4 * lanes and rows * columns * item > 2 * TILE_BUFFER_BYTES
    repeats = is_long and list(uneven.values()) == [True]
    is_flat = (repeats or not uneven) and (turns or columns <= column_block)
    buffer_stride = (columns if is_flat and not turns else column_block) * item
    buffer_rows = rows if turns else max(TILE_BUFFER_BYTES // buffer_stride, tile_rows)
    buffer_bytes = buffer_rows * buffer_stride + problem.vector_bytes

    partial_stride = round_up(columns, panel) * item + CACHE_LINE
    partial_bytes = min(rows, row_block) * partial_stride
    is_deep = depth > DEPTH_GROUP * depth_block
    offsets = [0]
    for size in (
        (column_block // panel if packs_b else packs_ragged) * panel_bytes,
        packs_a * (row_block // TILE_ROWS + 2) * strip_bytes,
        buffer_bytes,
        turns * buffer_bytes,
        repeats * buffer_bytes,
        (depth > depth_block) * partial_bytes,
        is_deep * partial_bytes * FLOAT64.itemsize // item,
    ):
        offsets.append(offsets[-1] + round_up(size, CACHE_LINE))
    is_searched = min(rows, columns, depth) >= _LEAST_SEARCHED
    b_is_dense = item in (b.line_stride, b.depth_stride)
    settings = MatmulSettings(
        depth=depth,
        depth_block=depth_block,
        a_depth_stride=problem.a.depth_stride,
        b_depth_stride=problem.b.depth_stride,
        turns=turns,
        tile_rows=tile_rows,
        row_block=row_block,
        column_block=column_block,
        packs_a=packs_a,
        packs_b=packs_b,
        packs_ragged=packs_ragged,
        strip_bytes=strip_bytes,
        panel_bytes=panel_bytes,
        buffer_rows=buffer_rows,
        buffer_stride=buffer_stride,
        partial_stride=partial_stride,
        skips_epilogue=problem.only_copies and not turns and columns % lanes == 0,
        skips_a_rows=is_searched and a.depth_stride == item and not packs_a and b_is_dense,
        skips_b_rows=is_searched and b.line_stride == item and packs_a and packs_b and not keeps_b,
        prefetches=0 if turns else _prefetches(problem),
        a_next=a.next,
        b_next=b.next,
        is_flat=is_flat,
        repeats=min(uneven) + 1 if repeats and is_flat else 0,
        repeated_rows=column_block if turns else buffer_rows,
        packed_a=offsets[1],
        buffer=offsets[2],
        turned_back=offsets[3],
        repeated=offsets[4],
        partial=offsets[5],
        totals=offsets[6] if is_deep else 0,
        kept_bytes=keeps_b
        * packs_b
        * -(-depth // depth_block)
        * -(-columns // panel)
        * panel_bytes,
    )
    return settings, offsets[7]
