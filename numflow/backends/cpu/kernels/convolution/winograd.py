"""The kernels for a 3 x 3 convolution of stride 1, and for its weights' gradient, by Winograd.

Both transform a block of tiles at a time, and then do a small matrix product for each of a
transformed tile's *positions*. The transformed arrays are in scratch space. Their axes are:
position, vector of channels, row, lane. A row is a tile, or a channel of the weights' inputs.

There are no masks. The last vector of channels overlaps the one before it, and pixels outside the
image are read from a row of zeros or written to a spare one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numflow.backends.cpu.kernels.convolution import transforms
from numflow.backends.cpu.kernels.convolution.tables import records
from numflow.backends.cpu.kernels.matmul import tiles
from numflow.backends.cpu.kernels.matmul.blocks import block_copier
from numflow.backends.cpu.kernels.matmul.tiles import Words
from numflow.backends.cpu.llvm.builder import WORD, Code
from numflow.backends.llvm_ir.values import Value, fma, lesser, select
from numflow.graph.dtypes import INT64

_COLUMNS = 8  # A vector of addresses that covers a row of a tile.
_AHEAD = 8  # Channels of weights to prefetch, which are too far apart for the processor to guess.


class Image(NamedTuple):
    """A batch of images, and the padding before its first row and column."""

    pixels: Any
    height: Any
    width: Any
    channels: Any
    top: Any
    left: Any
    outside: Any  # The offset in the scratch space of the pixel that stands for all outside.


class Buffer(NamedTuple):
    """A transformed array: its offset in the scratch space, and its strides in bytes."""

    offset: Any
    position_stride: Any
    vector_stride: Any


class Settings(NamedTuple):
    """The start of a kernel's table. The two `Image`s and their `Buffer`s and the weights' follow.

    The tiles are numbered through `groups` of `group_tiles` each, which are `group_stride` apart
    in the numbering of the whole batch. Channels and filters are counted in vectors.
    """

    scratch: Any
    weights: Any  # Or the first part of their gradient.
    tile_rows: Any  # Of an image.
    tile_columns: Any
    first_tile: Any
    groups: Any
    group_tiles: Any
    group_stride: Any
    channel_stop: Any
    first_filter: Any
    filter_stop: Any
    tile_block: Any
    channel_block: Any
    filter_block: Any
    is_resident: Any = 0  # Whether the transformed weights are one block, which all tiles share.
    is_transposed: Any = 0  # Whether to mirror the weights, and swap their channels and filters.
    first_channel: Any = 0  # This and the rest are for the gradient.
    part_tiles: Any = 0  # The tiles of each sum.
    group_bytes: Any = 0  # From one group's sums to the next's.


def tile_height(vectors: int, vector_bytes: int) -> int:
    """How many tiles the innermost loop of a convolution multiplies by `vectors` of filters."""
    most = tiles.most_sums(vector_bytes)
    return (16 if most > 16 else most) // vectors


class WinogradKernel(NamedTuple):
    """The convolution or the gradient, for tiles of `side`², and `vectors` of filters at once."""

    dtype: str
    side: int
    vectors: int
    is_gradient: bool

    def emit(self, code: Code) -> None:
        code.is_tuned = True
        (_Gradient if self.is_gradient else _Convolution)(code, code.table, self).emit()


class _Winograd:
    """What the two kernels share. Each step is a subroutine, which has its own instance."""

    def __init__(self, code: Code, table: Value, kernel: WinogradKernel) -> None:
        self.code, self.table, self.kernel = code, table, kernel
        self.dtype, self.size = np.dtype(kernel.dtype), kernel.side + 2
        self.lanes = code.vector_bytes // self.dtype.itemsize
        self.matrices = transforms.matrices(kernel.side)
        own = records(code, table, Settings, Image, Image, Buffer, Buffer, Buffer)
        self.s, self.x, self.y, self.x_tiles, self.y_tiles, self.w_tiles = own

    def routine(self, step: Callable[..., None], count: int) -> Callable[..., None]:
        """A subroutine for the method `step`, which takes `count` words."""

        def emit(code: Code, table: Value, *words: Value) -> None:
            step(type(self)(code, table, self.kernel), *words)

        return functools.partial(self.code.subroutine(emit, count + 1), self.table)

    def scratch(self, offset: Value) -> Value:
        return self.code.load(self.s.scratch) + offset

    def load(self, address: Value) -> Value:
        return self.code.load(address, self.dtype, self.lanes)

    def first_of(self, vector: Value, channels: Value) -> Value:
        """The first channel of a vector."""
        return lesser(vector * self.lanes, channels - self.lanes)

    def clear(self, image: Words) -> None:
        start, zero = self.scratch(image.outside), self.code.constant(0, self.dtype, self.lanes)
        with self.code.range(0, image.channels * self.dtype.itemsize, self.code.vector_bytes) as i:
            self.code.store(start + i, zero)

    def move(
        self, matrix: Any, pixel: Callable[[int, int], Value], row: Value, stride: Value
    ) -> None:
        """Transforms between plain elements, and the positions of a buffer's `row`.

        A matrix with fewer rows than columns transforms back.
        """
        code, stride = self.code, self.code.opaque(stride)
        cursor = code.cell(row)

        def next_position() -> Value:  # Left to itself, LLVM keeps all 36 addresses on the stack.
            cursor.set(code.opaque((address := cursor.get()) + stride))
            if len(matrix) == self.size:  # Stores would wait for their cache lines one by one.
                code.prefetch(address + code.vector_bytes)
            return address

        if len(matrix) == self.size:
            transforms.transform(
                matrix,
                lambda i, j: self.load(pixel(i, j)),
                lambda i, j, value: code.store(next_position(), value),
            )
        else:  # Reading the positions in order transposes the tile, which storing undoes.
            transforms.transform(
                matrix,
                lambda i, j: self.load(next_position()),
                lambda i, j, value: code.store(pixel(j, i), value),
            )

    def move_tiles(self, image: Words, buffer: Words, matrix: Any, *span: Value) -> None:
        """Transforms `count` tiles from `first`, for the vectors from `start` to `stop`."""
        code, s, side, (first, count, start, stop) = self.code, self.s, self.kernel.side, span
        size = self.size if matrix.shape[0] == matrix.shape[1] else side
        height, width, channels = image.height, image.width, image.channels
        pixel_bytes, outside = channels * self.dtype.itemsize, self.scratch(image.outside)
        places, steps = code.reserve(size * _COLUMNS * WORD), code.constant(range(8), INT64, 8)
        offsets, rows, columns = steps * pixel_bytes, s.tile_rows, s.tile_columns
        example = code.cell(first // columns // rows)
        row, column = code.cell(first // columns % rows), code.cell(first % columns)
        origin, stride, step = (
            self.scratch(buffer.offset),
            buffer.position_stride,
            buffer.vector_stride,
        )
        with code.range(count) as tile:
            top, left = row.get() * side - image.top, column.get() * side - image.left
            corner = image.pixels + ((example.get() * height + top) * width + left) * pixel_bytes
            inside = (steps + left >= 0) & (steps + left < width)
            addresses = offsets + corner
            for i in range(size):
                with code.either((top + i >= 0) & (top + i < height)) as (within, beyond):
                    with within:
                        own = select(inside, addresses + width * pixel_bytes * i, outside)
                        code.store(places + i * _COLUMNS * WORD, own)
                    with beyond:
                        code.store(places + i * _COLUMNS * WORD, outside.splat(_COLUMNS))
            with code.range(start, stop) as vector:
                offset = self.first_of(vector, channels) * self.dtype.itemsize
                table = code.opaque(places)
                self.move(
                    matrix,
                    lambda i, j: code.load(table + (i * _COLUMNS + j) * WORD) + offset,
                    origin + (vector - start) * step + tile * code.vector_bytes,
                    stride,
                )
            column.add(1)
            with code.when(column.get() == columns):
                column.set(0)
                row.add(1)
                example.add((row.get() == rows).astype(INT64))
                row.set(select(row.get() == rows, 0, row.get()))

    def move_inputs(self, *span: Value) -> None:
        self.move_tiles(self.x, self.x_tiles, self.matrices.inputs, *span)

    def move_weights(
        self, matrix: Any, square: Callable[..., Sequence[Value]], *block: Value
    ) -> None:
        """Transforms the weights of some vectors of channels and of filters.

        `square` takes the first of a vector of each. It returns the address of their weights, and
        the strides from tap to tap and from channel to channel.
        """
        code, buffer, (channel, channel_stop, start, stop) = self.code, self.w_tiles, block
        origin, stride = self.scratch(buffer.offset), buffer.position_stride
        with code.range(channel, channel_stop) as own, code.range(start, stop) as vector:
            first = self.first_of(own, self.x.channels)
            corner, tap, down = square(first, self.first_of(vector, self.y.channels))
            rows = origin + (vector - start) * buffer.vector_stride
            # The lanes that an earlier vector has too are left out.
            with code.range(own * self.lanes - first, self.lanes) as lane:
                row = rows + ((own - channel) * self.lanes + lane) * code.vector_bytes
                at, apart = corner + lane * down, code.opaque(tap)
                for number in range(9):
                    code.prefetch(at + apart * number + down * _AHEAD, level=2)
                self.move(matrix, lambda i, j: at + apart * (3 * i + j), row, stride)

    def square(self, weights: Value, channel: Value, first_filter: Value) -> Sequence[Value]:
        """A `square` for `move_weights`, in place."""
        down = self.y.channels * self.dtype.itemsize
        return (
            weights + channel * down + first_filter * self.dtype.itemsize,
            self.x.channels * down,
            down,
        )

    def multiply(
        self,
        rows: int,
        row_stride: int,
        terms: Callable[[Callable[[Value, Value], None]], None],
        b_stride: Value,
        out: Value,
        out_stride: Value,
        goes_on: Value,
    ) -> None:
        """Emits one block of a product, whose sums are in registers.

        `terms(add)` emits the loop over the terms, and calls `add` with the addresses of the first
        factor's first row and of the second's first vector. If `goes_on`, sums start from `out`.
        """
        code, zero = self.code, self.code.constant(0, self.dtype, self.lanes)
        columns = [code.opaque(out + out_stride * j) for j in range(self.kernel.vectors)]
        sums = [
            [(code.cell(zero), at + i * code.vector_bytes) for at in columns] for i in range(rows)
        ]
        with code.when(goes_on):
            for total, address in (pair for row in sums for pair in row):
                total.set(self.load(address))

        def add(a: Value, b: Value) -> None:
            rights = [self.load(b + b_stride * j) for j in range(self.kernel.vectors)]
            for i, row in enumerate(sums):
                left = code.load(a + i * row_stride, self.dtype).splat(self.lanes)
                for right, (total, _) in zip(rights, row, strict=True):
                    total.set(fma(left, right, total.get()))

        terms(add)
        for total, address in (pair for row in sums for pair in row):
            code.store(address, total.get())

    def walk(
        self, add: Callable[[Value, Value], None], count: Value, *starts_and_steps: Any
    ) -> None:
        """Emits a loop that calls `add` with two addresses, each of which has its own step."""
        code, (a, a_step, b, b_step) = self.code, starts_and_steps
        a, b, turns = code.cell(a), code.cell(b), code.cell(count)
        with code.repeat_while(lambda: turns.get() != 0):
            add(a.get(), b.get())
            a.set(code.opaque(a.get() + a_step))
            b.set(code.opaque(b.get() + b_step))
            turns.add(-1)

    def at(self, buffer: Words, position: Value, vector: Value | int) -> Value:
        return (
            self.scratch(buffer.offset)
            + buffer.position_stride * position
            + buffer.vector_stride * vector
        )


class _Convolution(_Winograd):
    """Each result is summed in the order of the channels, whatever the blocks are."""

    def emit(self) -> None:
        code, s, own = self.code, self.s, _Convolution
        move_inputs, move_results = self.routine(own.move_inputs, 4), self.routine(own._results, 4)
        move_weights, product = self.routine(own._weights, 4), self.routine(own._product, 4)
        self.clear(self.x)
        with code.range(s.groups) as group, code.range(0, s.group_tiles, s.tile_block) as done:
            first = s.first_tile + group * s.group_stride + done
            count = lesser(s.group_tiles - done, s.tile_block)
            move_inputs(first, count, 0, s.channel_stop)
            with code.range(s.first_filter, s.filter_stop, s.filter_block) as start:
                stop = lesser(start + s.filter_block, s.filter_stop)
                with code.range(0, s.channel_stop, s.channel_block) as channel:
                    channel_stop = lesser(channel + s.channel_block, s.channel_stop)
                    with code.when((s.is_resident == 0) | (first == s.first_tile)):
                        move_weights(channel, channel_stop, start, stop)
                    product(count, channel, channel_stop, stop - start)
                move_results(first, count, start, stop)

    def _weights(self, *block: Value) -> None:
        code, s, item, size = self.code, self.s, self.dtype.itemsize, self.code.vector_bytes
        copy, room = block_copier(code, self.dtype), code.reserve(9 * self.lanes * size)

        def square(channel: Value, first_filter: Value) -> Sequence[Value]:
            own = self.square(s.weights, channel, first_filter)
            across = self.x.channels * item
            with code.when(s.is_transposed != 0), code.range(9) as tap:
                source = s.weights + (8 - tap) * own[1] + first_filter * across + channel * item
                copy(
                    source,
                    item,
                    across,
                    self.lanes,
                    self.lanes,
                    room + tap * self.lanes * size,
                    size,
                )
            pairs = zip((room, self.lanes * size, size), own, strict=True)
            return [select(s.is_transposed != 0, *pair) for pair in pairs]

        self.move_weights(self.matrices.weights, square, *block)

    def _results(self, *span: Value) -> None:
        self.move_tiles(self.y, self.y_tiles, self.matrices.results.T, *span)

    def _product(self, count: Value, channel: Value, channel_stop: Value, filters: Value) -> None:
        code, size, item = self.code, self.code.vector_bytes, self.dtype.itemsize
        rows = tile_height(self.kernel.vectors, size)
        with (
            code.range(self.size**2) as position,
            code.range(0, filters, self.kernel.vectors) as vector,
            code.range(0, count * size, rows * size) as top,
        ):

            def terms(add: Callable[[Value, Value], None]) -> None:
                with code.range(channel, channel_stop) as own:
                    lane = own * self.lanes - self.first_of(own, self.x.channels)
                    a = self.at(self.x_tiles, position, own) + top + lane * item
                    b = self.at(self.w_tiles, position, vector)
                    b += ((own - channel) * self.lanes + lane) * size
                    self.walk(add, self.lanes - lane, a, item, b, size)

            out = self.at(self.y_tiles, position, vector) + top
            strides = self.w_tiles.vector_stride, self.y_tiles.vector_stride
            self.multiply(rows, size, terms, strides[0], out, strides[1], channel > 0)


class _Gradient(_Winograd):
    """Stores a sum for each part of each group of tiles, in the order of the tiles."""

    def emit(self) -> None:
        code, s, own = self.code, self.s, _Gradient
        move_inputs, move_slopes = self.routine(own.move_inputs, 4), self.routine(own._slopes, 4)
        move_weights, product = self.routine(own._weights, 5), self.routine(own._product, 4)
        self.clear(self.x)
        self.clear(self.y)
        part_bytes = self.x.channels * self.y.channels * (9 * self.dtype.itemsize)
        with (
            code.range(s.groups) as group,
            code.range(0, s.group_tiles, s.part_tiles) as part,
            code.range(s.first_channel, s.channel_stop, s.channel_block) as channel,
            code.range(s.first_filter, s.filter_stop, s.filter_block) as start,
        ):
            channel_stop = lesser(channel + s.channel_block, s.channel_stop)
            stop = lesser(start + s.filter_block, s.filter_stop)
            length = lesser(s.group_tiles - part, s.part_tiles)
            with code.range(0, length, s.tile_block) as done:
                first = s.first_tile + group * s.group_stride + part + done
                count = lesser(length - done, s.tile_block)
                move_inputs(first, count, channel, channel_stop)
                move_slopes(first, count, start, stop)
                product(count, done, channel_stop - channel, stop - start)
            total = s.weights + group * s.group_bytes + part // s.part_tiles * part_bytes
            move_weights(total, channel, channel_stop, start, stop)

    def _slopes(self, *span: Value) -> None:
        self.move_tiles(self.y, self.y_tiles, self.matrices.results, *span)

    def _weights(self, total: Value, *block: Value) -> None:
        self.move_weights(self.matrices.weights.T, functools.partial(self.square, total), *block)

    def _product(self, count: Value, done: Value, channels: Value, filters: Value) -> None:
        code, size, item = self.code, self.code.vector_bytes, self.dtype.itemsize
        most = tile_height(self.kernel.vectors, size)
        rows = min(1 << most.bit_length() - 1, self.lanes)
        with (
            code.range(self.size**2) as position,
            code.range(0, filters, self.kernel.vectors) as vector,
            code.range(channels) as own,
            code.range(0, self.lanes, rows) as lane,
        ):
            a = self.at(self.x_tiles, position, own) + lane * item
            b = self.at(self.y_tiles, position, vector)
            self.multiply(
                rows,
                item,
                lambda add: self.walk(add, count, a, size, b, size),
                self.y_tiles.vector_stride,
                self.at(self.w_tiles, position, vector) + (own * self.lanes + lane) * size,
                self.w_tiles.vector_stride,
                done > 0,
            )
