"""Accumulators' sums on the CPU: their memory, and the calls of `written/accumulators.py`.

`backends/running_sums.py` describes their methods.
"""

from __future__ import annotations

import array
import ctypes
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numflow import _memory, _system
from numflow._memory import Array
from numflow.backends.cpu.kernels import written
from numflow.backends.cpu.llvm import loader
from numflow.backends.cpu.llvm.builder import CACHE_LINE, WORD
from numflow.backends.cpu.run.meetings import ForkKernel
from numflow.backends.cpu.run.thread_team import ThreadTeam
from numflow.backends.running_sums import Commit, Staging
from numflow.graph.dtypes import DType

STAGED_BYTES = 2**14  # Up to this size, copying an array takes less time than finding its address.
MIN_SHARE_BYTES = 2**20  # A smaller share is done before a sleeping helper has woken.
STREAM_BYTES = 2**24  # An array this large leaves the cache before it is used again.
_MAX_SHARES = 16  # The work is bound by memory bandwidth, which a few cores saturate.
_LARGE = 2 * MIN_SHARE_BYTES
# Positions in the table of a dense kernel, which takes two vectors and a number.
_TARGET, _SOURCE, _FACTOR = 0, 2, 4

# Gives the arguments of a kernel for the items from a start to a stop.
_ShareArguments = Callable[[int, int], Sequence[written.Argument]]

_in_context = "An accumulator {}.".format
_teams: weakref.WeakValueDictionary[int, ThreadTeam] = weakref.WeakValueDictionary()


@functools.cache
def _function(address: int, keeps_gil: bool = False) -> Any:
    """A kernel as a Python function. Releasing the GIL takes longer than a small add."""
    return (ctypes.PYFUNCTYPE if keeps_gil else ctypes.CFUNCTYPE)(None)(address)


class _Table:
    """A kernel's table. Its arguments can be changed through the views `words` and `floats`."""

    def __init__(self, words: list[int]) -> None:
        self._memory = (ctypes.c_int64 * len(words))()
        self._memory[:], self.address = [*words], ctypes.addressof(self._memory)
        view = memoryview(self._memory).cast("B")
        self.words, self.floats = view.cast("q"), view.cast("d")

    def call(self, kernel: loader.Kernel, keeps_gil: bool = False) -> Commit:
        """A call of `kernel` on this table. It runs no Python code, so Ctrl-C cannot stop it."""
        function = _function(loader.obtain(kernel), keeps_gil)
        return functools.partial(function, ctypes.byref(self._memory))


class _Fork(NamedTuple):
    """A native call that runs a kernel on several threads.

    Attributes:
        shares: For each thread, where its arguments start in `table`, and its first item.
    """

    run: Commit
    table: _Table
    shares: list[tuple[int, int]]


class _Sum:
    """The memory of a sum, and the threads that work on it if it is large."""

    def __init__(self, dtype: DType) -> None:
        self._sum: Array = np.empty((0, 0), dtype)
        # All large sums share one team of threads, which ends when the last of them is freed.
        self._team: ThreadTeam | None = None

    def _fork(
        self, function: str, count: int, size: int, arguments: _ShareArguments, unit: int = 1
    ) -> _Fork:
        """Shares out `count` items of `size` bytes in all, in multiples of `unit` items."""
        if (team := self._team) is None:
            threads = min(_system.cores(), _MAX_SHARES)
            if (team := _teams.get(threads)) is None:
                (team := ThreadTeam(threads)).start_helpers(threads - 1)
                _teams[threads] = team
            self._team = team
        shares = min(size // MIN_SHARE_BYTES, len(team.mailboxes))
        cuts = [*(count * share // shares // unit * unit for share in range(shares)), count]
        calls = [written.bind(function, *arguments(*ends)) for ends in itertools.pairwise(cuts)]
        # The table of `ForkKernel` is followed by its list of shares, and by each share and table.
        first, each = 4 + shares, 3 + len(calls[0][1])
        table = _Table([0] * (first + shares * each))
        base, starts = table.address, range(first, len(table.words), each)
        words = [team.claim_address, team.mailboxes.ctypes.data, base + 4 * WORD, shares]
        words += (base + start * WORD for start in starts)
        for start, (kernel, own) in zip(starts, calls, strict=True):
            words += 1, loader.obtain(kernel), base + (start + 3) * WORD, *own
        table.words[:] = array.array("q", words)
        places = [(start + 3, item) for start, item in zip(starts, cuts, strict=False)]
        return _Fork(table.call(ForkKernel()), table, places)


class _Loan:
    """Lends memory to NumPy. Every array that views the memory keeps the loan alive."""

    def __init__(self, memory: Array) -> None:
        self._memory, self.__array_interface__ = memory, memory.__array_interface__


class CpuDenseSum(_Sum):
    """A `DenseSum` in host memory.

    Its calls are prepared once for each shape, and then only their arguments change. If the sum is
    small, gradients and results pass through a staging array, so that not even an address does.
    """

    def __init__(self, dtype: DType) -> None:
        super().__init__(dtype)
        self._shape: tuple[int, ...] | None = None
        self.staging: Staging | None = None
        self._adding = self._dividing = _Table([0])
        self._calls: list[Commit] = []  # Of `add`, `overwrite` and `average`, on those tables.
        self._forks: dict[str, _Fork] = {}  # In their place, if the sum is large.
        self._result = self._sum  # The memory of the last large result.
        self._loan: Callable[[], _Loan | None] = lambda: None  # A weak reference to its loan.

    def add(self, values: Array, weight: float, is_first: bool) -> Commit:
        if is_first and values.shape != self._shape:
            self._reshape(values.shape)
        if not self._calls:
            return self._large("overwrite" if is_first else "add", self._sum, values, weight)
        self._adding.floats[_FACTOR] = weight
        if self.staging is not None:
            self.staging.values[...] = values
        else:
            self._adding.words[_SOURCE] = written.address_of(values)
        return self._calls[is_first]

    def divided(self, divisor: float) -> Array:
        if not self._calls:
            self._large("average", out := self._recycled(), self._sum, divisor)()
            return out
        if divisor == 1.0:  # A signal handler may save the sum while the tables are in use.
            return self._sum.copy()
        self._dividing.floats[_FACTOR] = divisor
        if self.staging is not None:
            self._calls[2]()
            return self.staging.values.copy()
        out = np.empty(self._sum.shape, self._sum.dtype)
        self._dividing.words[_TARGET] = written.address_of(out)
        self._calls[2]()
        return out

    def _reshape(self, shape: tuple[int, ...]) -> None:
        """Allocates a sum of another shape, and prepares its calls."""
        self._shape, self.staging, self._calls, self._forks = None, None, [], {}
        total = self._sum = _memory.allocate(shape, self._sum.dtype, _in_context)
        if total.nbytes < _LARGE:
            is_small, one = total.nbytes <= STAGED_BYTES, total.dtype.type(1)
            other = _memory.allocate(shape, total.dtype, _in_context) if is_small else total
            add, words = written.bind("accumulators.add", total.ravel(), other.ravel(), one)
            overwrite = add._replace(function="accumulators.overwrite")
            average, reverse = written.bind(
                "accumulators.average", other.ravel(), total.ravel(), one
            )
            self._adding, self._dividing = _Table(words), _Table(reverse)
            self._calls = [self._adding.call(kernel, is_small) for kernel in (add, overwrite)]
            self._calls.append(self._dividing.call(average, is_small))
            if is_small:
                calls = (_Table(words).call(kernel, is_small) for kernel in (add, overwrite))
                self.staging = Staging(shape, other, *calls)
        self._shape = shape

    def _large(self, name: str, target: Array, source: Array, factor: float) -> Commit:
        """Points the call of the kernel `name` at a large target and source."""
        is_save = name == "average" and factor == 1.0  # It may interrupt a use of the kept call.
        if is_save or (fork := self._forks.get(name)) is None:
            streams = name != "add" and target.nbytes >= STREAM_BYTES
            function = f"accumulators.{name}{'_streaming' * streams}"
            items, one = target.ravel(), target.dtype.type(1)
            fork = self._fork(
                function,
                items.size,
                items.nbytes,
                lambda a, b: (items[a:b], items[a:b], one),
                CACHE_LINE,
            )
            if not is_save:
                self._forks[name] = fork
        words, to, origin = fork.table.words, written.address_of(target), written.address_of(source)
        for at, item in fork.shares:
            offset = item * target.itemsize
            words[at + _TARGET], words[at + _SOURCE] = to + offset, origin + offset
            fork.table.floats[at + _FACTOR] = factor
        return fork.run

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
    ) -> Commit:
        needed, width = max(held, int(rows.max(initial=-1)) + 1), values.shape[1]
        if needed > len(self._sum) or width != self._sum.shape[1]:
            larger = _memory.allocate((max(needed, 2 * held), width), values.dtype, _in_context)
            if held:
                larger[:held] = self._sum[:held]
            self._sum = larger
        total, factor = self._sum, values.dtype.type(weight)

        def arguments(start: int, stop: int) -> Sequence[written.Argument]:
            return total, values, order, bounds[start:], rows[start:stop], held, factor

        return self._prepare("accumulators.add_rows", len(rows), values.nbytes, arguments)

    def divided(self, rows: Array, divisors: Array) -> Array:
        total = self._sum
        out = _memory.allocate((len(rows), total.shape[1]), total.dtype, _in_context)

        def arguments(start: int, stop: int) -> Sequence[written.Argument]:
            return out[start:], total, rows[start:stop], divisors[start:]

        self._prepare("accumulators.average_rows", len(rows), out.nbytes, arguments)()
        return out

    def _prepare(self, function: str, count: int, size: int, arguments: _ShareArguments) -> Commit:
        """A native call of `function` on `count` rows, which have `size` bytes in all."""
        if size >= _LARGE:
            return self._fork(function, count, size, arguments).run
        kernel, words = written.bind(function, *arguments(0, count))
        table = array.array("q", words).tobytes()
        return functools.partial(_function(loader.obtain(kernel)), table)
