"""Accumulators' sums on a GPU. `backends/running_sums.py` describes their methods.

An add computes the new sums in a second buffer. So its commit, which must not fail, makes no call
to the GPU.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from numflow import _memory
from numflow._memory import Array
from numflow.backends.cuda.codegen import source
from numflow.backends.cuda.codegen.source import GridLaunch, SourceBuilder
from numflow.backends.cuda.driver import Gpu, Handle, Queue
from numflow.graph.dtypes import INT64, DType
from numflow.ops.math import scalars

_PER_THREAD = 4  # Loads in flight. One is too few to keep the memory busy.

_in_context = "An accumulator {}.".format


def dense_pass(
    how: str, dtype: DType, size: int, total: int, out: int, factor: float
) -> GridLaunch:
    """Generates a kernel that makes one pass over a dense sum.

    `how` says what `out` becomes: "add" is total + factor * out, "scale" is factor * out, and
    "divide" is total / factor.
    """
    code, threads = SourceBuilder(), source.THREADS
    stop, number = code.parameter(size), code.parameter(factor, dtype)
    old, new = code.pointer(total, dtype), code.pointer(out, dtype)

    def compute(*indices: str) -> None:
        values = []
        for i in indices:
            value = code.apply(
                scalars.routine(scalars.MULTIPLY, dtype, dtype), number, f"{new}[{i}]"
            )
            value = (
                code.apply(scalars.routine(scalars.ADD, dtype, dtype), f"{old}[{i}]", value)
                if how == "add"
                else value
            )
            values.append(code.let(f"{old}[{i}] / {number}" if how == "divide" else value))
        for i, value in zip(indices, values, strict=True):
            code.line(f"{new}[{i}] = {value}")

    first = code.let(f"block * {threads * _PER_THREAD} + t")
    with code.under(f"if {first} + {threads * (_PER_THREAD - 1)} < {stop}"):
        compute(*(f"{first} + {threads * i}" for i in range(_PER_THREAD)))
    with code.under("else"), code.range(first, stop, threads) as i:
        compute(i)
    return code.finish(size // (threads * _PER_THREAD) + 1)


class _Sum:
    """What both kinds of sum have: a GPU, a dtype, and a queue that is made on first use."""

    def __init__(self, gpu: Gpu, dtype: DType) -> None:
        self._gpu, self._dtype = gpu, dtype

    @functools.cached_property
    def _queue(self) -> Queue:
        return Queue(self._gpu)

    def _download(self, shape: tuple[int, ...], memory: Handle) -> Array:
        return self._queue.download(_memory.allocate(shape, self._dtype, _in_context), memory.value)


class CudaDenseSum(_Sum):
    """A `DenseSum` in a GPU's memory."""

    def __init__(self, gpu: Gpu, dtype: DType) -> None:
        super().__init__(gpu, dtype)
        self._shape: tuple[int, ...] = ()
        self._buffers: list[Handle] = []  # The sum, and room for a gradient or a result.

    def add(self, values: Array, weight: float, is_first: bool) -> Callable[[], object]:
        if is_first and (values.shape != self._shape or not self._buffers):
            self._buffers = []
            self._buffers = [self._gpu.allocate(values.nbytes, _in_context) for _ in range(2)]
            self._shape = values.shape
        self._queue.upload(self._buffers[1].value, values)
        self._pass("scale" if is_first else "add", weight)
        return self._buffers.reverse

    def divided(self, divisor: float) -> Array:
        self._pass("divide", divisor)
        return self._download(self._shape, self._buffers[1])

    def _pass(self, how: str, factor: float) -> None:
        total, out = (buffer.value for buffer in self._buffers)
        self._queue.launch(dense_pass(how, self._dtype, math.prod(self._shape), total, out, factor))


class CudaSparseSum(_Sum):
    """A `SparseSum` in a GPU's memory."""

    def __init__(self, gpu: Gpu, dtype: DType) -> None:
        super().__init__(gpu, dtype)
        self._width = 0
        self._memory: dict[str, Handle] = {"sum": Handle(0)}
        # Committed adds whose rows are not in the sum yet. Repeating such a store does no harm.
        self._unsettled: list[GridLaunch] = []

    def add(
        self, values: Array, order: Array, bounds: Array, rows: Array, held: int, weight: float
    ) -> Callable[[], object]:
        self._settle()
        self._width, dtype = values.shape[1], self._dtype
        self._grow(held, max(held, int(rows.max(initial=-1)) + 1))
        code, i, column, place = self._begin(rows)
        terms = self._send(code, "values", values)
        order_, bounds_ = self._send(code, "order", order), self._send(code, "bounds", bounds)
        width, factor = code.parameter(self._width), code.parameter(weight, dtype)
        is_new = code.let(f"{place} >= {code.parameter(held * self._width)}")
        # Adding to minus zero gives the term itself, even a zero of either sign.
        total = code.let(f"{dtype}(-0.0) if {is_new} else {self._at(code, 'sum', place)}")
        with code.range(f"{bounds_}[{i}]", f"{bounds_}[{i} + 1]") as j:
            term = f"{terms}[{order_}[{j}] * {width} + {column}]"
            term = code.apply(scalars.routine(scalars.MULTIPLY, dtype, dtype), factor, term)
            code.line(
                f"{total} = {code.apply(scalars.routine(scalars.ADD, dtype, dtype), total, term)}"
            )
        code.line(f"{self._at(code, 'out', 'point')} = {total}")
        self._queue.launch(self._finish(code, rows))

        code, _, _, place = self._begin(rows, are_sent=True)
        code.line(f"{self._at(code, 'sum', place)} = {self._at(code, 'out', 'point')}")
        self._gpu.function((store := self._finish(code, rows)).kernel)
        return functools.partial(self._unsettled.append, store)

    def divided(self, rows: Array, divisors: Array) -> Array:
        self._settle()
        code, i, _, place = self._begin(rows)
        divisor = f"{self._send(code, 'values', divisors.astype(self._dtype))}[{i}]"
        code.line(f"{self._at(code, 'out', 'point')} = {self._at(code, 'sum', place)} / {divisor}")
        self._queue.launch(self._finish(code, rows))
        return self._download((len(rows), self._width), self._memory["out"])

    def _settle(self) -> None:
        """Stores the rows of committed adds in the sum."""
        for store in self._unsettled:
            self._queue.launch(store)
        self._unsettled.clear()

    def _grow(self, held: int, needed: int) -> None:
        row, old = self._width * self._dtype.itemsize, self._memory["sum"]
        if needed * row > old.size:
            larger = self._gpu.allocate(max(needed, 2 * held) * row, _in_context)
            if held:
                self._queue.copy(larger.value, old.value, held * row)
                self._queue.wait()
            self._memory["sum"] = larger

    def _room(self, name: str, size: int) -> int:
        """The address of the buffer `name`, which is replaced if it has under `size` bytes."""
        if name not in self._memory or size > self._memory[name].size:
            self._queue.wait()  # For what still uses the memory that this replaces.
            self._memory[name] = self._gpu.allocate(size + size // 2, _in_context)
        return int(self._memory[name].value)

    def _send(self, code: SourceBuilder, name: str, array: Array) -> str:
        self._queue.upload(address := self._room(name, array.nbytes), array)
        return code.pointer(address, array.dtype)

    def _at(self, code: SourceBuilder, name: str, index: str) -> str:
        return f"{code.pointer(self._memory[name].value, self._dtype)}[{index}]"

    def _begin(self, rows: Array, are_sent: bool = False) -> tuple[SourceBuilder, str, str, str]:
        """Starts a kernel with a thread for each element, called `point`, of the given rows.

        Also returns the names of the thread's index in `rows`, its column and its index in the sum.
        """
        code, points = SourceBuilder(), len(rows) * self._width
        self._room("out", points * self._dtype.itemsize)
        if not are_sent:
            self._queue.upload(self._room("rows", rows.nbytes), rows)
        width, numbers = (
            code.parameter(self._width),
            code.pointer(self._memory["rows"].value, INT64),
        )
        code.line(f"point = block * {source.THREADS} + t")
        with code.under(f"if point >= {code.parameter(points)}"):
            code.line("return")
        i, column = code.let(f"quotient(point, {width})"), code.let(f"modulo(point, {width})")
        return code, i, column, code.let(f"{numbers}[{i}] * {width} + {column}")

    def _finish(self, code: SourceBuilder, rows: Array) -> GridLaunch:
        return code.finish(len(rows) * self._width // source.THREADS + 1)
