"""What an accumulator asks of a back end: to hold a running sum, add to it and divide it.

A sum knows nothing of counts, steps or threads. Its accumulator calls it from one thread at a time,
with checked, C-contiguous host arrays. Values have the sum's dtype, float32 or float64, and
positions are int64. Weights and divisors are positive, and are rounded to the sum's dtype. Each
product, sum and quotient is rounded separately, so that NumPy gives the same bits.

Resetting a sum after a take costs no pass over memory, because the next add overwrites it. Dividing
therefore changes nothing: an interrupted take can be undone, and a checkpoint is a division by 1.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from numflow._memory import Array

# An add has two halves. The method `add` does all that can fail (compiling, allocating, copying to
# the device), leaves the sum as it was, and returns a commit function. The accumulator then counts
# the gradient and calls the commit, which must not fail or be stopped half-way by Ctrl-C. The
# arguments of `add` stay alive until the commit returns.
Commit = Callable[[], object]


@dataclass(frozen=True, slots=True)
class Staging:
    """A shortcut for `DenseSum.add`, for a sum so small that Python's calls outweigh the adding.

    To add a gradient of this `shape` with the weight 1, copy it into `values` and call `add`, or
    `overwrite` if it is the first.
    """

    shape: tuple[int, ...]
    values: Array
    add: Commit
    overwrite: Commit


class DenseSum(Protocol):
    """A running sum of arrays of one shape."""

    staging: Staging | None  # It may change at any first add.

    def add(self, values: Array, weight: float, is_first: bool) -> Commit:
        """sum += weight * values. The first add overwrites the sum, and may change its shape."""

    def divided(self, divisor: float) -> Array:
        """sum / divisor, as a host array that belongs to the caller."""


class SparseSum(Protocol):
    """A running sum of rows, in a growing matrix. The accumulator maps indices to its rows."""

    def add(
        self, values: Array, order: Array, bounds: Array, rows: Array, held: int, weight: float
    ) -> Commit:
        """Adds rows of `values`. For each i, and each j of order[bounds[i]:bounds[i + 1]] in order:

            sum[rows[i]] += weight * values[j]

        The `rows` are distinct, and each has at least one j. Rows from `held` on are new: they
        follow the held ones without a gap, and their first add overwrites. If `held` is 0, the
        width may change.
        """

    def divided(self, rows: Array, divisors: Array) -> Array:
        """sum[rows] / divisors[:, None], as a host array that belongs to the caller."""
