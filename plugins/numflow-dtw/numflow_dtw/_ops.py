"""Soft DTW's dynamic programme and its gradient, as custom ops that Numba compiles."""

import math
import numbers
from typing import Any

import numpy as np

import numflow as nf

Array = np.ndarray[Any, Any]


@nf.custom_op(shape=lambda given, totals, costs: costs, name="numflow_dtw.shares")
def _shares(given: Array, totals: Array, costs: Array, out: Array) -> None:
    """The backward pass: each cell shares its gradient among its three predecessors."""
    batch, rows, columns = costs.shape
    for b in range(batch):
        for i in range(rows - 1, -1, -1):
            for j in range(columns - 1, -1, -1):
                out[b, i, j] += given[b, i, j]
                if out[b, i, j] == 0:
                    continue
                least = totals[b, i, j] - costs[b, i, j]
                for k, m in ((i - 1, j), (i, j - 1), (i - 1, j - 1)):
                    if k >= 0 and m >= 0:
                        out[b, k, m] += out[b, i, j] * math.exp(least - totals[b, k, m])


@nf.custom_op(
    shape=lambda costs: costs,
    gradient=lambda dy, y, costs: _shares(dy, y, costs),
    name="numflow_dtw.totals",
)
def _totals(costs: Array, out: Array) -> None:
    """The forward pass: each cell's cost, plus the soft minimum of its predecessors' totals."""
    batch, rows, columns = costs.shape
    for b in range(batch):
        for i in range(rows):
            for j in range(columns):
                up = out[b, i - 1, j] if i else math.inf
                left = out[b, i, j - 1] if j else math.inf
                both = out[b, i - 1, j - 1] if i and j else math.inf if i or j else 0.0
                least = min(up, left, both)
                weight = math.exp(least - up) + math.exp(least - left) + math.exp(least - both)
                out[b, i, j] = costs[b, i, j] + least - math.log(weight)


def soft_dtw(x: Any, y: Any, *, gamma: float = 1.0, name: str | None = None) -> nf.Tensor:
    """The soft minimum, over all alignments, of the squared distance of each pair of series.

    `x` is (batch, n, features) and `y` is (batch, m, features). As `gamma` goes to 0, the result
    goes to the cost of the best alignment.
    """
    if not isinstance(gamma, numbers.Real) or not 0 < gamma < math.inf:
        raise nf.errors.InvalidArgumentError(f"gamma must be positive and finite, not {gamma!r}.")
    ranks = [v.ndim if isinstance(v, nf.Tensor) else np.ndim(v) for v in (x, y)]
    if ranks != [3, 3]:
        raise nf.errors.InvalidArgumentError(
            f"soft_dtw takes two (batch, time, features), not {ranks[0]} and {ranks[1]} axes."
        )
    x, y = (v if isinstance(v, nf.Tensor) else np.asarray(v) for v in (x, y))
    gaps = nf.subtract(x[:, :, None], y[:, None])
    # In float64, because the gradient takes exp of differences between large totals.
    costs = nf.sum(nf.square(gaps if gaps.dtype.kind == "f" else gaps.astype("float32")), 3)
    total = _totals(costs.astype("float64") / gamma)[:, -1, -1] * gamma
    return nf.cast(total, costs.dtype, name=name)
