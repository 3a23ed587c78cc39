"""Refuses a gradient through `eigh` or `svd` that repeated values leave incomplete.

At repeated values the vectors have no derivative. A loss that uses only the values, or only spans
of the vectors, still gets its exact gradient. One that uses both, as `V * f(w) @ V.mT` does, needs
the derivative of `f` between the repeated values, which neither result's gradient holds.
"""

from __future__ import annotations

import collections

from numflow.graph.build import sibling
from numflow.graph.core import Tensor
from numflow.graph.op import RESULT, Op
from numflow.ops import sources
from numflow.ops.linalg import lapack
from numflow.ops.linalg.diagonal import offsets
from numflow.ops.math import elementwise, reductions

_VALUES = {lapack.EIGH: 0, lapack.SVD: 1}  # Which result the values are.


class Spectra:
    """The results of `eigh` and `svd` that one differentiation has passed through so far."""

    def __init__(self) -> None:
        self._seen: dict[tuple[Op, Tensor], dict[Tensor, Tensor]] = collections.defaultdict(dict)

    def checked(self, y: Tensor, dy: Tensor) -> Tensor:
        """`dy`, the gradient or the slope of `y`, in a run that fails if it is not enough."""
        if y.op not in _VALUES:
            return dy
        seen = self._seen[y.op, y.inputs[0]]
        seen[y] = dy
        if len({x.attrs[RESULT] == _VALUES[y.op] for x in seen}) < 2:
            return dy
        values = sibling(y, _VALUES[y.op])
        pairs = _is_near(values[..., None], values[..., None, :], values)
        # A gradient of 0 may be chance. But if all values are equal, a repeated one is in use.
        is_used = reductions.all(pairs, -1)
        for pair in seen.items():
            is_used |= _is_used(*pair, values)
        message = (
            f"failed: {y.op.name} got a matrix with repeated values, where a loss that uses both "
            "the values and the vectors has no reliable gradient. Separate them, as by adding "
            "distinct small numbers to the diagonal, or by using float64"
        )
        is_sound = ~reductions.any(_is_repeated(values, pairs) & is_used, -1)
        return lapack.once_checked(elementwise.require(is_sound, message), dy)


def _is_near(a: Tensor, b: Tensor | int, values: Tensor) -> Tensor:
    gaps, least = abs(a - b), lapack.resolution(values)
    return gaps <= least[(..., *[None] * (gaps.ndim - least.ndim))]


def _is_repeated(values: Tensor, pairs: Tensor) -> Tensor:
    """For each value, whether it equals another. A matrix that is not square has further zeros."""
    is_repeated = reductions.any(pairs & (offsets(pairs) != 0), -1)
    if values.op is lapack.SVD:
        rows, columns = (sources.size_of(values.inputs[0], axis) for axis in (-2, -1))
        is_repeated |= (rows != columns) & _is_near(values, 0, values)
    return is_repeated


def _is_used(y: Tensor, dy: Tensor, values: Tensor) -> Tensor:
    """For each value, whether `dy` is other than 0 at it, or at its vector in `y`."""
    if y.attrs[RESULT] == _VALUES[y.op]:
        return dy != 0
    sizes = reductions.sum(abs(dy), -1 if y.attrs[RESULT] == 2 else -2)
    return lapack.first_columns(sizes[..., None, :], values)[..., 0, :] != 0
