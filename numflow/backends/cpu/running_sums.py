"""Accumulators' sums on the CPU. `backends/running_sums.py` describes their methods."""

from __future__ import annotations

import ctypes
import functools
import struct
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from numflow import _memory, _system
from numflow._memory import Array
from numflow.backends.cpu.kernels.accumulators import AddRowsKernel, DenseKernel, DivideRowsKernel
from numflow.backends.cpu.llvm import loader
from numflow.backends.cpu.llvm.builder import WORD
from numflow.backends.cpu.run.interpreter import ForkKernel
from numflow.backends.cpu.run.thread_team import ThreadTeam
from numflow.graph.dtypes import DType

MIN_SHARE_BYTES = 2**20  # A smaller share is done before a sleeping helper has woken.
_MAX_SHARES = 16  # The work is bound by memory bandwidth, which a few cores saturate.
_LARGE = 2 * MIN_SHARE_BYTES

_Function = ctypes.CFUNCTYPE(None)
_in_context = "An accumulator {}.".format
_dense_table = struct.Struct("5qd").pack
_teams: weakref.WeakValueDictionary[int, ThreadTeam] = weakref.WeakValueDictionary()


def _native(kernel: loader.Kernel) -> Any:
    """The kernel as a Python function, which runs without the GIL.

    The function takes its table as bytes, which ctypes passes faster than an address.
    """
    return _Function(loader.obtain(kernel))


class _Sum:
    """The memory of a sum, and the threads that work on it if it is large."""

    def __init__(self, dtype: DType) -> None:
        self._sum: Array = np.empty((0, 0), dtype)
        # All large sums share one team of threads, which ends when the last of them is freed.
        self._team: ThreadTeam | None = None

    def _launch(self, kernel: loader.Kernel, table: bytes, size: int) -> Callable[[], object]:
        """Prepares a native call of `kernel`, on several threads if `size` bytes are worth it."""
        if size < _LARGE:
            return functools.partial(_native(kernel), table)
        if self._team is None:
            threads = min(_system.cores(), _MAX_SHARES)
            if (team := _teams.get(threads)) is None:
                (team := ThreadTeam(threads)).start_helpers(threads - 1)
                _teams[threads] = team
            self._team = team
        shares = min(size // MIN_SHARE_BYTES, len(self._team.mailboxes))
        return functools.partial(_native(ForkKernel()), _forked(kernel, table, shares, self._team))


def _forked(kernel: loader.Kernel, table: bytes, shares: int, team: ThreadTeam) -> Any:
    """A table for `ForkKernel`, followed by all that it points to."""
    own = memoryview(table).cast("q")[2:].tolist()
    first, each = 4 + shares, 5 + len(own)
    words = (ctypes.c_int64 * (first + shares * each))()
    base, function = ctypes.addressof(words), loader.obtain(kernel)
    words[:4] = [team.claim_address, team.mailboxes.ctypes.data, base + 4 * WORD, shares]
    for share, at in enumerate(range(first, len(words), each)):
        words[4 + share] = base + at * WORD
        words[at : at + each] = [1, function, base + (at + 3) * WORD, share, shares, *own]
    return words


class _Loan:
    """Lends memory to NumPy. Every array that views the memory keeps the loan alive."""

    def __init__(self, memory: Array) -> None:
        self._memory, self.__array_interface__ = memory, memory.__array_interface__


class CpuDenseSum(_Sum):
    """A `DenseSum` in host memory."""

    def __init__(self, dtype: DType) -> None:
        super().__init__(dtype)
        self._kernels = [DenseKernel(how, dtype.name) for how in ("add", "scale", "divide")]
        self._small: list[Any] = []  # The loaded functions of `_kernels`, if the sum is small.
        self._result = self._sum  # The memory of the last large result.
        self._loan: Callable[[], _Loan | None] = lambda: None  # A weak reference to its loan.

    def add(self, values: Array, weight: float, is_first: bool) -> Callable[[], object]:
        if is_first and (values.shape != self._sum.shape or not self._small):
            self._small = [_native(kernel) for kernel in self._kernels]
            self._sum = _memory.allocate(values.shape, values.dtype, _in_context)
        size = values.nbytes
        table = _dense_table(0, 1, size, id(values), id(self._sum), weight)
        if size < _LARGE:
            return functools.partial(self._small[is_first], table)
        return self._launch(self._kernels[is_first], table, size)

    def divided(self, divisor: float) -> Array:
        total = self._sum
        size = total.nbytes
        out = np.empty(total.shape, total.dtype) if size < _LARGE else self._recycled()
        table = _dense_table(0, 1, size, id(total), id(out), divisor)
        if size < _LARGE:
            self._small[2](table)
        else:
            self._launch(self._kernels[2], table, size)()
        return out

    def _recycled(self) -> Array:
        """An array for a large result. It reuses the last one's memory if no view of that is left.

        Touching new pages costs more than the division itself.
        """
        total = self._sum
        if self._result.shape != total.shape or self._loan() is not None:
            self._result = _memory.allocate(total.shape, total.dtype, _in_context)
        loan = _Loan(self._result)
        self._loan = weakref.ref(loan)
        return np.asarray(loan)


class CpuSparseSum(_Sum):
    """A `SparseSum` in host memory."""

    def add(
        self, values: Array, order: Array, bounds: Array, rows: Array, held: int, weight: float
    ) -> Callable[[], object]:
        needed, width = max(held, int(rows.max(initial=-1)) + 1), values.shape[1]
        if needed > len(self._sum) or width != self._sum.shape[1]:
            larger = _memory.allocate((max(needed, 2 * held), width), values.dtype, _in_context)
            if held:
                larger[:held] = self._sum[:held]
            self._sum = larger
        arrays = map(id, (values, order, bounds, rows, self._sum))
        table = struct.pack("10qd", 0, 1, len(rows), width * values.itemsize, held, *arrays, weight)
        return self._launch(AddRowsKernel(values.dtype.name), table, values.nbytes)

    def divided(self, rows: Array, divisors: Array) -> Array:
        total = self._sum
        out = _memory.allocate((len(rows), total.shape[1]), total.dtype, _in_context)
        arrays = map(id, (total, rows, divisors, out))
        table = struct.pack("8q", 0, 1, len(rows), total.shape[1] * total.itemsize, *arrays)
        self._launch(DivideRowsKernel(total.dtype.name), table, out.nbytes)()
        return out
