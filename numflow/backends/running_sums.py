"""What an accumulator asks of a device: to hold a running sum, add to it and divide it.

A sum knows nothing of counts, steps or threads; its accumulator calls it from one thread at a time,
with checked, C-contiguous host arrays. Sums and values have the sum's dtype, float32 or float64,
and positions are int64. Weights and divisors are positive, and are rounded to that dtype. Each
product, sum and quotient is rounded by itself, so that NumPy gives the same bits.

The reset after a take costs no pass over memory: the next add overwrites. So dividing changes
nothing, a take that is interrupted can be undone, and a checkpoint is a division by 1.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol

from numflow._memory import Array
from numflow.backends import registry
from numflow.backends.cpu import running_sums as cpu
from numflow.graph.dtypes import DType

# An add has two halves. The method does all that can fail (compile, allocate, copy to the device)
# and leaves the sum as it was. The accumulator then counts the gradient and calls the commit, which
# must not fail, nor be stopped half-way by Ctrl-C. The arguments live until it returns.
Commit = Callable[[], object]


class DenseSum(Protocol):
    def add(self, values: Array, weight: float, is_first: bool) -> Commit:
        """sum += weight * values. The first overwrites the sum, and may give it a new shape."""

    def divided(self, divisor: float) -> Array:
        """sum / divisor, as a host array that belongs to the caller."""


class SparseSum(Protocol):
    """A matrix that grows by rows. The accumulator decides which index has which row."""

    def add(
        self, values: Array, order: Array, bounds: Array, rows: Array, held: int, weight: float
    ) -> Commit:
        """For each i and, in turn, each j in order[bounds[i]:bounds[i + 1]]:

            sum[rows[i]] += weight * values[j]

        `rows` are distinct, and each has some j. Those from `held` on are new: they follow the held
        ones without a gap, and their first add overwrites. If none is held, the width may change.
        """

    def divided(self, rows: Array, divisors: Array) -> Array:
        """sum[rows] / divisors[:, None], as a host array that belongs to the caller."""


class Sums(NamedTuple):
    """A device's makers of empty sums. They are cheap: memory is taken by the first add."""

    dense: Callable[[DType], DenseSum]
    sparse: Callable[[DType], SparseSum]


def sums_on(device: str) -> Sums:
    if (gpu := registry.find_gpu(device)) is None:
        return Sums(cpu.DenseSum, cpu.SparseSum)
    from numflow.backends.cuda import running_sums as cuda

    return Sums(functools.partial(cuda.DenseSum, gpu), functools.partial(cuda.SparseSum, gpu))
