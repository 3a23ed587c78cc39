"""The kernel for a depthwise convolution over two axes, and for both of its gradients.

A vector holds channels, and goes along a row of the image with its weights in registers. As in
Winograd's kernels, the last vector overlaps the one before it, and pixels outside the image are
read from a row of zeros or written to a spare row.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numflow.backends.cpu.kernels.convolution.tables import records
from numflow.backends.cpu.kernels.matmul.tiles import Words
from numflow.backends.cpu.llvm.builder import CACHE_LINE, Code
from numflow.backends.llvm_ir.values import Value, fma, lesser, select

SEGMENT = 256  # The steps across that are done for all channels before the next ones.
_Place = Callable[[int, int], Value]  # Gives the address of a pixel, by its offsets within a step.


class Stencil(NamedTuple):
    """What the kernel does along one axis, in each of its *steps*.

    Attributes:
        stride: The inputs from one step to the next.
        phases: For each of a step's consecutive results, its terms: the number of a weight, and the
            offset of an input. Only the gradient of a strided convolution has more than one phase.
    """

    stride: int
    phases: tuple[tuple[tuple[int, int], ...], ...]

    @property
    def size(self) -> int:
        """The number of weights."""
        return sum(map(len, self.phases))

    @property
    def offsets(self) -> list[int]:
        return sorted({offset for phase in self.phases for _, offset in phase})


class Image(NamedTuple):
    """A batch of images, as the kernel's table has it."""

    pixels: Any
    height: Any
    width: Any
    top: Any  # The rows of step 0 that lie before the image,
    left: Any  # and the columns.
    outside: Any  # The offset in the scratch space of the row that stands for all outside.
    ahead: Any  # The bytes from a step's corner to what should be prefetched.


class Settings(NamedTuple):
    """The start of the kernel's table. Rows and columns count steps.

    Two `Image`s follow: the input, and the result or, for the weights' gradient, its gradient.
    """

    scratch: Any
    weights: Any  # Or the first of the sums for their gradient.
    channels: Any
    examples: Any
    first_row: Any
    row_stop: Any
    first_column: Any
    column_stop: Any
    first_inner: Any  # The columns between these two touch nothing outside the images.
    inner_stop: Any
    band: Any  # The gradient has a sum for each segment of each band of so many rows.
    bands: Any
    segments: Any


class DepthwiseKernel(NamedTuple):
    """Computes results, or sums for the weights' gradient. `lanes` is at most the channels."""

    dtype: str
    lanes: int
    down: Stencil
    across: Stencil
    is_gradient: bool

    def emit(self, code: Code) -> None:
        code.is_tuned = True
        _Depthwise(code, self).emit()


class _Cursor:
    """Where the rows of one image start that a segment of a row of steps touches."""

    def __init__(
        self, kernel: _Depthwise, image: Words, strides: Sequence[int], rows: Iterable[int]
    ) -> None:
        self._code, self._image, self._pixel = kernel.code, image, kernel.pixel
        self._stride, self._area = strides[1], math.prod(strides)
        self._outside = kernel.scratch + image.outside
        top, row_bytes = kernel.row * strides[0] - image.top, image.width * kernel.pixel
        first = image.pixels + (kernel.example * image.height + top) * row_bytes
        self._starts = {
            i: select(
                (top + i >= 0) & (top + i < image.height), first + row_bytes * i, self._outside
            )
            for i in rows
        }
        self._ahead = self._code.cell(
            first + kernel.start * kernel.pixel * self._stride + image.ahead
        )

    def prefetch(self, vector_bytes: int) -> None:
        """Fetches a step's worth of later pixels. The processor would miss the other channels."""
        for line in range(0, self._area * vector_bytes, CACHE_LINE):
            self._code.prefetch(self._ahead.get() + line)
        self._ahead.add(self._area * vector_bytes)

    def checked(self, column: Value, offset: Value) -> _Place:
        """The places of a step that may reach outside the image, `offset` bytes into each pixel."""

        def place(i: int, j: int) -> Value:
            left = column * self._stride - self._image.left + j
            inside = (left >= 0) & (left < self._image.width)
            return select(inside, self._starts[i] + left * self._pixel + offset, self._outside)

        return place

    def walk(
        self, column: Value, offset: Value, columns: Iterable[int]
    ) -> tuple[_Place, Callable[[], None]]:
        """The places of steps inside the image, from `column` on, and what goes on to the next."""
        code, first = self._code, (column * self._stride - self._image.left) * self._pixel + offset
        rows = {i: code.cell(start + first) for i, start in self._starts.items()}
        apart = {j: code.opaque(self._pixel * j) if j else 0 for j in columns}

        def advance() -> None:
            for row in rows.values():
                row.set(code.opaque(row.get() + self._pixel * self._stride))

        return lambda i, j: rows[i].get() + apart[j], advance


class _Depthwise:
    """Loops, outermost first: examples, rows, segments, vectors of channels, and columns."""

    def __init__(self, code: Code, kernel: DepthwiseKernel) -> None:
        self.code, self.kernel, self.dtype = code, kernel, np.dtype(kernel.dtype)
        self.s, self.x, self.y = records(code, code.table, Settings, Image, Image)
        self.scratch, self.pixel = code.load(self.s.scratch), self.s.channels * self.dtype.itemsize
        self.zero = code.constant(0, self.dtype, kernel.lanes)
        self.vector_bytes = kernel.lanes * self.dtype.itemsize

    def emit(self) -> None:
        code, s = self.code, self.s
        with code.range(0, self.y.outside, self.vector_bytes) as offset:
            code.store(self.scratch + offset, self.zero)
        with (
            code.range(s.examples) as self.example,
            code.range(s.first_row, s.row_stop) as self.row,
            code.range(s.first_column, s.column_stop, SEGMENT) as self.start,
        ):
            self._segment()

    def _load(self, address: Value) -> Value:
        return self.code.load(address, self.dtype, self.kernel.lanes)

    def _segment(self) -> None:
        code, s, (_, lanes, down, across, is_gradient) = self.code, self.s, self.kernel
        x = _Cursor(self, self.x, (down.stride, across.stride), down.offsets)
        y = _Cursor(self, self.y, (len(down.phases), len(across.phases)), range(len(down.phases)))
        weights, taps = s.weights, list(np.ndindex(down.size, across.size))
        if is_gradient:
            band = self.example * s.bands + self.row // s.band
            weights += (band * s.segments + self.start // SEGMENT) * len(taps) * self.pixel
        with code.range(0, s.channels, lanes) as channel:
            offset = lesser(channel, s.channels - lanes) * self.dtype.itemsize
            places = {tap: weights + offset + self.pixel * i for i, tap in enumerate(taps)}
            self.cells = {
                tap: code.cell(self.zero if is_gradient else self._load(at))
                for tap, at in places.items()
            }
            self._columns(x, y, offset)
            if is_gradient:
                # Lanes that an earlier vector has too are added only once.
                is_new = code.constant(range(lanes), lanes=lanes) >= channel + lanes - s.channels
                goes_on = self.row % s.band != 0
                for tap, at in places.items():
                    total = self._load(select(goes_on, at, self.scratch)) + self.cells[tap].get()
                    code.store(at, select(is_new, total, self._load(at)))

    def _columns(self, x: _Cursor, y: _Cursor, offset: Value) -> None:
        code, s, across = self.code, self.s, self.kernel.across
        column, stop = code.cell(self.start), lesser(self.start + SEGMENT, s.column_stop)
        inner_stop = lesser(s.inner_stop, stop)
        with code.repeat_while(lambda: column.get() < stop):
            first = column.get()
            with code.either((first >= s.first_inner) & (first < inner_stop)) as (inner, outer):
                with inner:
                    inputs, next_inputs = x.walk(first, offset, across.offsets)
                    results, next_results = y.walk(first, offset, range(len(across.phases)))
                    with code.range(first, inner_stop):
                        self._step((x, y), inputs, results)
                        next_inputs()
                        next_results()
                    column.set(inner_stop)
                with outer:
                    self._step((x, y), x.checked(first, offset), y.checked(first, offset))
                    column.add(1)

    def _step(self, cursors: Iterable[_Cursor], inputs: _Place, results: _Place) -> None:
        for cursor in cursors:
            cursor.prefetch(self.vector_bytes)
        load = functools.cache(lambda i, j: self._load(inputs(i, j)))
        phases = enumerate(self.kernel.down.phases), enumerate(self.kernel.across.phases)
        for (i, rows), (j, columns) in itertools.product(*phases):
            terms = [
                (self.cells[a, b], load(down, across)) for a, down in rows for b, across in columns
            ]
            if self.kernel.is_gradient:
                slope = self._load(results(i, j))
                for total, value in terms:
                    total.set(fma(value, slope, total.get()))
            else:
                result = self.zero
                for weight, value in terms:
                    result = fma(value, weight.get(), result)
                self.code.store(results(i, j), result)
