"""When the CPU uses Winograd's algorithm, and how it cuts the work into blocks and shares."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, cast

from numflow._memory import round_up
from numflow.backends.cpu.kernels.convolution import winograd
from numflow.backends.cpu.kernels.convolution.winograd import (
    Buffer,
    Image,
    Settings,
    WinogradKernel,
)
from numflow.backends.cpu.llvm import processor
from numflow.backends.cpu.llvm.builder import CACHE_LINE
from numflow.backends.cpu.run.tasks import Task, TaskContext, ranged_task, strided
from numflow.compiler.plan import Call, View
from numflow.graph.shapes import Shape
from numflow.ops.shape.padding import Widths
from numflow.ops.shape.windows import Window

MIN_CHANNELS = 16  # They must fill a vector on any processor.
_TRANSFORM_COST = {2: (4, 3), 4: (8, 6)}  # By side, of an input and of a result, in products.
_DIRECT_COST = 0.8  # The share of a direct convolution's products that Winograd must stay under.
_RESIDENT_BYTES = 640 * 1024  # Transformed weights up to this size stay in the cache.
_TILES_BYTES = 1024 * 1024  # Of transformed inputs, which otherwise stay there.
_BLOCK = 64  # The channels and the filters of a block of weights.
_FEW_TILES, _MANY_TILES = 16, 64
_MOST_PARTS = 64
_PART_TILES = 1024  # Longer sums would round too much.


def side_for(y: Shape, weights: Shape, spans: Sequence[Window]) -> int | None:
    """The side of the tiles that suit a convolution best, or `None` if Winograd does not pay.

    The batch size has no say, so that it changes no example's result.
    """
    if tuple(spans) != (Window(3),) * 2 or len(weights) != 4 or None in weights:
        return None
    channels, filters = cast(tuple[int, int], weights[2:])
    if min(channels, filters) < MIN_CHANNELS:
        return None

    def cost(side: int) -> float:
        covered = math.prod(round_up(n, side) / n for n in y[1:3] if n)
        each = 1 + _TRANSFORM_COST[side][0] / filters + _TRANSFORM_COST[side][1] / channels
        covered *= round_up(channels, MIN_CHANNELS) / channels
        return covered * each * (side + 2) ** 2 / (9 * side**2)

    best = min(_TRANSFORM_COST, key=cost)
    return best if cost(best) < _DIRECT_COST else None


def _tile_grid(y: Shape, side: int) -> tuple[int, int]:
    rows, columns = (-(-cast(int, n) // side) for n in y[1:3])
    return rows, columns


def is_by_example(y: Shape, weights: Shape, side: int) -> bool:
    """Whether each example has enough tiles to get sums of its own for the weights' gradient."""
    if None in y[1:]:
        return False
    least = max(_MANY_TILES, math.prod(cast(tuple[int, int], weights[2:])) // _BLOCK)
    return math.prod(_tile_grid(y, side)) >= least


def part_counts(y: Shape, weights: Shape, side: int, by_example: bool) -> Shape:
    """The leading axes of the partial sums of the weights' gradient: groups, and parts of each."""
    if None in y[by_example:]:
        return y[0] if by_example else 1, None
    tiles = math.prod(_tile_grid(y, side)) * (1 if by_example else cast(int, y[0]))
    return y[0] if by_example else 1, -(-tiles // _part_tiles(tiles, weights, by_example))


def _part_tiles(tiles: int, weights: Shape, by_example: bool) -> int:
    """The tiles of a part. Each part costs a transform and memory, but can have its own thread."""
    least = max(_MANY_TILES * (1 + 3 * by_example), math.prod(filter(None, weights[2:])) // _BLOCK)
    parts = max(min(tiles // least, _MOST_PARTS), tiles // max(_PART_TILES, least), 1)
    return max(-(-tiles // parts), 1)


class _Layer(NamedTuple):
    """A bound convolution. Channels and filters are counted in vectors."""

    x: View
    y: View
    widths: Widths
    kernel: WinogradKernel
    channels: int
    filters: int

    @staticmethod
    def of(x: View, y: View, widths: Widths, side: int, is_gradient: bool) -> _Layer:
        lanes = processor.vector_bytes() // x.dtype.itemsize
        channels, filters = (-(-view.shape[-1] // lanes) for view in (x, y))
        vectors = 1 if filters in (1, 3) else 2
        kernel = WinogradKernel(x.dtype.name, side, vectors, is_gradient)
        return _Layer(x, y, widths, kernel, channels, round_up(filters, vectors))

    @property
    def lanes(self) -> int:
        return processor.vector_bytes() // self.x.dtype.itemsize

    @property
    def tile_bytes(self) -> int:
        """The size of one transformed tile of one vector."""
        return (self.kernel.side + 2) ** 2 * processor.vector_bytes()

    @property
    def cycles(self) -> float:
        """An estimate for each tile."""
        products = self.channels * self.filters * self.lanes / 2
        return (self.kernel.side + 2) ** 2 * (products + 4 * (self.channels + self.filters))

    @property
    def row_bytes(self) -> int:
        return sum(view.strides[0] * view.dtype.itemsize for view in (self.x, self.y))

    def is_resident(self, filters: int) -> bool:
        return self.channels * self.lanes * filters * self.tile_bytes <= _RESIDENT_BYTES

    def table(self, context: TaskContext, share: int, tile_vectors: int, **own: Any) -> list[int]:
        """The kernel's table. `tile_vectors` are the vectors of inputs to transform at a time."""
        x, y, size, ((top, _), (left, _)) = self.x, self.y, processor.vector_bytes(), self.widths
        outside = round_up(max(self.channels, self.filters) * size, CACHE_LINE)
        images = (
            (strided(context, x, ()).address, *x.shape[1:], top, left, 0),
            (strided(context, y, ()).address, *y.shape[1:], 0, 0, outside),
        )
        end, buffers = 2 * outside, []
        for vectors, rows in (
            (tile_vectors, own["tile_block"]),
            (own["filter_block"], own["tile_block"]),
            (own["filter_block"], own["channel_block"] * self.lanes),
        ):
            # An odd number of cache lines spreads the positions over the sets of the cache.
            stride = round_up(vectors * rows * size, CACHE_LINE) | CACHE_LINE
            buffers.append(Buffer(end, stride, rows * size))
            end += stride * (self.kernel.side + 2) ** 2
        if own.get("is_resident"):  # Each position's products replace the inputs of the one before.
            stride = max(b.position_stride for b in buffers[:2])
            buffers[0] = buffers[0]._replace(offset=2 * outside + stride, position_stride=stride)
            buffers[1] = buffers[1]._replace(offset=2 * outside, position_stride=stride)
        rows, columns = _tile_grid(y.shape, self.kernel.side)
        settings = Settings(
            context.scratch(share, end), tile_rows=rows, tile_columns=columns, **own
        )
        return list(itertools.chain(settings, *map(Image._make, images), *buffers))


def convolution_task(
    side: int, is_transposed: bool, call: Call[View], context: TaskContext
) -> Task:
    """The task of a convolution, or of its input's gradient, which `is_transposed`.

    Its axes are the examples, the rows of tiles, and the filters.
    """
    (x, weights), (y,), widths = call.inputs, call.outputs, call.node.attrs["widths"]
    margins = tuple((2 - before, 2 - after) for before, after in widths)
    layer = _Layer.of(x, y, margins if is_transposed else widths, side, is_gradient=False)
    (rows, columns), vectors = _tile_grid(y.shape, side), layer.kernel.vectors
    height = winograd.tile_height(vectors, processor.vector_bytes())

    def prepare(ranges: list[range], share: int) -> tuple[WinogradKernel, Iterable[int]]:
        examples, own_rows, panels = ranges
        groups = 1 if len(own_rows) == rows else len(examples)
        tiles = len(examples) * len(own_rows) * columns // groups
        if is_resident := layer.is_resident(len(panels) * vectors):
            most, channel_block, filter_block = _FEW_TILES, layer.channels, len(panels) * vectors
        else:
            most = max(_TILES_BYTES // (layer.channels * layer.tile_bytes), _MANY_TILES // 2)
            channel_block, filter_block = _BLOCK // layer.lanes, _BLOCK // 2 // layer.lanes
        return layer.kernel, layer.table(
            context,
            share,
            layer.channels,
            weights=strided(context, weights, ()).address,
            first_tile=(examples.start * rows + own_rows.start) * columns,
            groups=groups,
            group_tiles=tiles,
            group_stride=rows * columns,
            channel_stop=layer.channels,
            first_filter=panels.start * vectors,
            filter_stop=panels.stop * vectors,
            tile_block=round_up(-(-tiles // -(-tiles // most)), height),
            channel_block=channel_block,
            filter_block=filter_block,
            is_resident=is_resident,
            is_transposed=is_transposed,
        )

    panels = layer.filters // vectors
    common_bytes = math.prod(weights.shape) * weights.dtype.itemsize
    cycles = layer.cycles * columns / panels
    return ranged_task((y.shape[0], rows, panels), prepare, cycles, layer.row_bytes, common_bytes)


def gradient_task(call: Call[View], context: TaskContext) -> Task:
    """The task of partial sums. Its axes are groups, their parts, the channels and the filters."""
    (x, dy), (sums,), node = call.inputs, call.outputs, call.node
    side = node.attrs["side"]
    layer = _Layer.of(x, dy, node.attrs["widths"], side, is_gradient=True)
    by_example, vectors = node.attrs["by_example"], layer.kernel.vectors
    tiles = math.prod(_tile_grid(dy.shape, side)) * (1 if by_example else dy.shape[0])
    part_tiles, block = _part_tiles(tiles, sums.shape[2:], by_example), _BLOCK // layer.lanes

    def prepare(ranges: list[range], share: int) -> tuple[WinogradKernel, Iterable[int]]:
        groups, parts, channels, panels = ranges
        first, item = (
            groups.start * sums.strides[0] + parts.start * sums.strides[1],
            x.dtype.itemsize,
        )
        channel_block, filter_block = min(len(channels), block), min(len(panels) * vectors, block)
        return layer.kernel, layer.table(
            context,
            share,
            channel_block,
            weights=strided(context, sums, ()).address + first * item,
            first_tile=groups.start * tiles + parts.start * part_tiles,
            groups=len(groups),
            group_tiles=min(parts.stop * part_tiles, tiles) - parts.start * part_tiles,
            group_stride=tiles,
            part_tiles=part_tiles,
            group_bytes=sums.strides[0] * item,
            first_channel=channels.start,
            channel_stop=channels.stop,
            first_filter=panels.start * vectors,
            filter_stop=panels.stop * vectors,
            tile_block=_MANY_TILES // 2,
            channel_block=channel_block,
            filter_block=filter_block,
        )

    shape = *sums.shape[:2], layer.channels, layer.filters // vectors
    return ranged_task(
        shape, prepare, layer.cycles * part_tiles / math.prod(shape[2:]), layer.row_bytes
    )
