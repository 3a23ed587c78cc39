"""Accumulators' sums on a GPU: their memory, and the launches of `written/accumulators.py`.

`backends/running_sums.py` describes their methods. An add computes the new sums in a second buffer.
So its commit, which must not fail, makes no call to the GPU.
"""

from __future__ import annotations

import functools
import math

from numflow import _memory
from numflow._memory import Array
from numflow.backends.cuda.codegen import written_call
from numflow.backends.cuda.codegen.source import GridLaunch
from numflow.backends.cuda.codegen.written_call import Argument, Pointer
from numflow.backends.cuda.driver import Gpu, Handle, Queue
from numflow.backends.running_sums import Commit, Staging
from numflow.graph.dtypes import DType

_in_context = "An accumulator {}.".format


def dense_launch(
    name: str, dtype: DType, size: int, out: int, total: int, factor: float, *rest: int
) -> GridLaunch:
    """The launch of the dense kernel `name`, on two arrays at the addresses `out` and `total`."""
    arguments: list[Argument] = [
        Pointer(out, dtype),
        Pointer(total, dtype),
        size,
        dtype.type(factor),
    ]
    return written_call.launch(f"accumulators.{name}", -(-size // 4), *arguments, *rest)


class _Sum:
    """What both kinds of sum have: a GPU, a dtype, and a queue that is made on first use."""

    def __init__(self, gpu: Gpu, dtype: DType) -> None:
        self._gpu, self._dtype = gpu, dtype

    @functools.cached_property
    def _queue(self) -> Queue:
        return Queue(self._gpu)

    def _download(self, shape: tuple[int, ...], address: int) -> Array:
        return self._queue.download(_memory.allocate(shape, self._dtype, _in_context), address)


class CudaDenseSum(_Sum):
    """A `DenseSum` in a GPU's memory."""

    staging: Staging | None = None

    def __init__(self, gpu: Gpu, dtype: DType) -> None:
        super().__init__(gpu, dtype)
        self._shape: tuple[int, ...] = ()
        self._buffers: list[Handle] = []  # The sum, and room for a gradient or a result.

    def add(self, values: Array, weight: float, is_first: bool) -> Commit:
        if is_first and (values.shape != self._shape or not self._buffers):
            self._buffers = []
            self._buffers = [self._gpu.allocate(values.nbytes, _in_context) for _ in range(2)]
            self._shape = values.shape
        self._queue.upload(self._buffers[1].value, values)
        self._launch("add", weight, is_first)
        return self._buffers.reverse

    def divided(self, divisor: float) -> Array:
        if divisor == 1:  # A signal handler may save the sum while the second buffer is in use.
            return self._download(self._shape, self._buffers[0].value)
        self._launch("average", divisor)
        return self._download(self._shape, self._buffers[1].value)

    def _launch(self, name: str, factor: float, *rest: int) -> None:
        size, (total, out) = math.prod(self._shape), (buffer.value for buffer in self._buffers)
        self._queue.launch(dense_launch(name, self._dtype, size, out, total, factor, *rest))


class _Buffers:
    """Arrays in a GPU's memory, by name. Each is kept for the next call, unless it is too small."""

    def __init__(self, queue: Queue) -> None:
        self._queue, self._memory = queue, dict[str, Handle]()

    def room(self, name: str, size: int, dtype: DType) -> Pointer:
        """An array of at least `size` elements."""
        size *= dtype.itemsize
        if name not in self._memory or size > self._memory[name].size:
            self._queue.wait()  # For what still uses the memory that this replaces.
            self._memory[name] = self._queue.gpu.allocate(size + size // 2, _in_context)
        return Pointer(int(self._memory[name].value), dtype)

    def send(self, name: str, array: Array) -> Pointer:
        """A copy of `array`."""
        pointer = self.room(name, array.size, array.dtype)
        self._queue.upload(pointer.address, array)
        return pointer


class CudaSparseSum(_Sum):
    """A `SparseSum` in a GPU's memory."""

    def __init__(self, gpu: Gpu, dtype: DType) -> None:
        super().__init__(gpu, dtype)
        self._width, self._sum = 0, Handle(0)
        # Committed adds whose rows are not in the sum yet. Repeating such a store does no harm.
        self._unsettled: list[GridLaunch] = []

    @functools.cached_property
    def _buffers(self) -> _Buffers:
        return _Buffers(self._queue)

    def add(
        self, values: Array, order: Array, bounds: Array, rows: Array, held: int, weight: float
    ) -> Commit:
        self._settle()
        self._width, buffers = values.shape[1], self._buffers
        self._grow(held, max(held, int(rows.max(initial=-1)) + 1))
        points, shared = self._row_arguments(buffers, rows)
        terms = map(buffers.send, ("values", "order", "bounds"), (values, order, bounds))
        own: list[Argument] = [*terms, held, self._dtype.type(weight)]
        self._queue.launch(written_call.launch("accumulators.add_rows", points, *shared, *own))
        store = written_call.launch("accumulators.store_rows", points, *shared)
        self._gpu.function(store.kernel)
        return functools.partial(self._unsettled.append, store)

    def divided(self, rows: Array, divisors: Array) -> Array:
        self._settle()
        buffers = _Buffers(self._queue)  # A signal handler may save while the others are in use.
        points, shared = self._row_arguments(buffers, rows)
        arguments = *shared, buffers.send("divisors", divisors.astype(self._dtype))
        self._queue.launch(written_call.launch("accumulators.average_rows", points, *arguments))
        return self._download((len(rows), self._width), shared[0].address)

    def _row_arguments(
        self, buffers: _Buffers, rows: Array
    ) -> tuple[int, tuple[Pointer, Pointer, Pointer, int, int]]:
        """The number of elements in `rows`, and the first arguments of each sparse kernel."""
        points, total = len(rows) * self._width, Pointer(self._sum.value, self._dtype)
        out = buffers.room("out", points, self._dtype)
        return points, (out, total, buffers.send("rows", rows), len(rows), self._width)

    def _settle(self) -> None:
        """Stores the rows of committed adds in the sum."""
        for store in self._unsettled:
            self._queue.launch(store)
        self._unsettled.clear()

    def _grow(self, held: int, needed: int) -> None:
        row = self._width * self._dtype.itemsize
        if needed * row > self._sum.size:
            larger = self._gpu.allocate(max(needed, 2 * held) * row, _in_context)
            if held:
                self._queue.copy(larger.value, self._sum.value, held * row)
                self._queue.wait()
            self._sum = larger
