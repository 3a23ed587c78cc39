"""The kernel for a depthwise convolution over two axes, and for both of its gradients.

A vector holds channels, and goes along a row of the image with its weights in registers. As in
Winograd's kernels, the last vector overlaps the one before it, and pixels outside the image are
read from a row of zeros or written to a spare row.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numflow.backends.cpu.kernels.matmul.tiles import Words
from numflow.backends.cpu.llvm.builder import CACHE_LINE, Code
from numflow.backends.llvm_ir.values import Value, fma, lesser, select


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


class Settings(NamedTuple):
    """The kernel's table. `x` is the input. `y` is the result, or the gradient for it."""

    scratch: Any
    x: Any
    y: Any
    weights: Any  # Or the first of the sums for their gradient.
    channels: Any
    x_height: Any
    x_width: Any
    x_top: Any  # The padding before the first row,
    x_left: Any  # and before the first column.
    y_height: Any
    y_width: Any
    y_top: Any  # The results of step 0 that are left out.
    y_left: Any
    examples: Any
    first_row: Any  # These and the following count steps.
    row_stop: Any
    band: Any  # The rows that the weights' gradient sums before it starts another sum.
    example_bytes: Any  # Of those sums.
    columns: Any
    first_inner: Any  # The columns between these two touch nothing outside the images.
    inner_stop: Any
    spare_row: Any  # Its offset in the scratch space, which starts with the zeros.


class DepthwiseKernel(NamedTuple):
    """Computes `y`, or with `is_gradient` sums for the weights. `lanes` is at most the channels."""

    dtype: str
    lanes: int
    down: Stencil
    across: Stencil
    is_gradient: bool

    def emit(self, code: Code) -> None:
        code.is_tuned = True
        _Depthwise(code, code.table, self).emit()


class _Depthwise:
    def __init__(self, code: Code, table: Value, kernel: DepthwiseKernel) -> None:
        self.code, self.kernel, self.dtype = code, kernel, np.dtype(kernel.dtype)
        self.s = s = Words(code, table, Settings._fields)
        self.zeros, self.pixel = code.load(s.scratch), s.channels * self.dtype.itemsize
        self.zero = code.constant(0, self.dtype, kernel.lanes)
        self.taps = list(itertools.product(range(kernel.down.size), range(kernel.across.size)))

    def emit(self) -> None:
        code, s, kernel = self.code, self.s, self.kernel
        with code.range(0, s.spare_row, kernel.lanes * self.dtype.itemsize) as offset:
            code.store(self.zeros + offset, self.zero)
        with code.range(s.examples) as example, code.range(s.first_row, s.row_stop) as row:
            self._row(example, row)

    def _load(self, address: Value) -> Value:
        return self.code.load(address, self.dtype, self.kernel.lanes)

    def _row(self, example: Value, row: Value) -> None:
        code, s, (_, lanes, down, across, is_gradient) = self.code, self.s, self.kernel
        x_row, y_row, spare = (
            s.x_width * self.pixel,
            s.y_width * self.pixel,
            self.zeros + s.spare_row,
        )

        def start_of(
            number: Value, first: Value, height: Value, size: Value, other: Value
        ) -> Value:
            address = first + (example * height + number) * size
            return select((number >= 0) & (number < height), address, other)

        x_top, y_top = row * down.stride - s.x_top, row * len(down.phases) - s.y_top
        xs = {i: start_of(x_top + i, s.x, s.x_height, x_row, self.zeros) for i in down.offsets}
        ys = [start_of(y_top + i, s.y, s.y_height, y_row, spare) for i in range(len(down.phases))]
        weights = s.weights
        if is_gradient:
            weights += example * s.example_bytes + row // s.band * len(self.taps) * self.pixel
        # The processor cannot prefetch for a loop that skips the other channels.
        x_ahead = code.cell(s.x + (example * s.x_height + x_top + down.offsets[-1] + 1) * x_row)
        y_ahead = code.cell(s.y + (example * s.y_height + y_top + len(ys)) * y_row)
        streams = (x_ahead, down.stride * across.stride), (y_ahead, len(ys) * len(across.phases))

        with code.range(0, s.channels, lanes) as channel:
            offset = lesser(channel, s.channels - lanes) * self.dtype.itemsize
            places = {tap: weights + offset + self.pixel * i for i, tap in enumerate(self.taps)}
            cells = {
                tap: code.cell(self.zero if is_gradient else self._load(at))
                for tap, at in places.items()
            }

            def step(x: Callable[[int, int], Value], y: Callable[[int, int], Value]) -> None:
                for ahead, vectors in streams:
                    for line in range(0, vectors * lanes * self.dtype.itemsize, CACHE_LINE):
                        code.prefetch(ahead.get() + line)
                    ahead.add(vectors * lanes * self.dtype.itemsize)
                self._step(cells, functools.cache(lambda i, j: self._load(x(i, j))), y)

            self._columns({i: x + offset for i, x in xs.items()}, [y + offset for y in ys], step)
            if is_gradient:
                # Lanes that an earlier vector has too are added only once.
                numbers = code.constant(range(lanes), lanes=lanes)
                is_new = numbers >= channel + lanes - s.channels
                goes_on = row % s.band != 0
                for tap, at in places.items():
                    before = self._load(select(goes_on, at, self.zeros))
                    code.store(at, select(is_new, before + cells[tap].get(), self._load(at)))

    def _columns(self, xs: dict[int, Value], ys: list[Value], step: Callable[..., None]) -> None:
        """Calls `step` with two functions, which give the addresses of inputs and of results."""
        code, s, across, pixel = self.code, self.s, self.kernel.across, self.pixel
        phases, column = len(across.phases), code.cell(0)

        def checked(
            rows: Any, left: Value, width: Value, other: Value
        ) -> Callable[[int, int], Value]:
            return lambda i, j: select(
                (left + j >= 0) & (left + j < width), rows[i] + (left + j) * pixel, other
            )

        with code.repeat_while(lambda: column.get() < s.columns):
            x_left, y_left = (
                column.get() * across.stride - s.x_left,
                column.get() * phases - s.y_left,
            )
            with code.either((column.get() == s.first_inner) & (s.first_inner < s.inner_stop)) as (
                inner,
                outer,
            ):
                with inner:
                    x_at = {i: code.cell(x + x_left * pixel) for i, x in xs.items()}
                    y_at = [code.cell(y + y_left * pixel) for y in ys]
                    apart = {
                        j: code.opaque(pixel * j) if j else 0
                        for j in {*across.offsets, *range(phases)}
                    }
                    with code.range(s.inner_stop - s.first_inner):
                        step(
                            lambda i, j: x_at[i].get() + apart[j],
                            lambda i, j: y_at[i].get() + apart[j],
                        )
                        for cells, count in (x_at.values(), across.stride), (y_at, phases):
                            for cell in cells:
                                cell.set(code.opaque(cell.get() + pixel * count))
                    column.set(s.inner_stop)
                with outer:
                    step(
                        checked(xs, x_left, s.x_width, self.zeros),
                        checked(ys, y_left, s.y_width, self.zeros + s.spare_row),
                    )
                    column.add(1)

    def _step(
        self, cells: Any, x: Callable[[int, int], Value], y: Callable[[int, int], Value]
    ) -> None:
        """Emits one step's arithmetic. `x` loads an input, and `y` gives a result's address."""
        kernel = self.kernel
        for (i, rows), (j, columns) in itertools.product(
            enumerate(kernel.down.phases), enumerate(kernel.across.phases)
        ):
            terms = [(cells[a, b], x(down, across)) for a, down in rows for b, across in columns]
            if kernel.is_gradient:
                slope = self._load(y(i, j))
                for total, value in terms:
                    total.set(fma(value, slope, total.get()))
            else:
                result = self.zero
                for weight, value in terms:
                    result = fma(value, weight.get(), result)
                self.code.store(y(i, j), result)
