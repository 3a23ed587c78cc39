"""Gradients that name only some rows of a variable. Their cost depends only on those rows.

Inside the optimizers, the index -1 is padding: its row of values is ignored.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from numflow.errors import InvalidArgumentError
from numflow.graph.build import error_context
from numflow.graph.core import Tensor, Variable, type_of
from numflow.graph.op import Kind
from numflow.graph.walk import ancestors, explain
from numflow.ops import api as ops
from numflow.ops import sources
from numflow.ops.math import elementwise, scalars
from numflow.ops.shape import indexing
from numflow.runtime.accumulators.sparse import IndexedSlices


def slices(indices: Tensor, values: Tensor, variable: Variable) -> IndexedSlices:
    """The sparse gradient of `variable` that has `values` in the rows `indices`."""
    return IndexedSlices(indices, values, sources.hold(np.array(variable.shape), variable.graph))


def as_slices(gradient: Tensor, variable: Variable) -> Tensor | IndexedSlices:
    """The rows of `gradient`, if `variable` was only ever looked up along its first axis."""
    indices, values, pending = [], [], [gradient]
    while pending:
        term = pending.pop()
        if term.op is scalars.ADD and all(x.shape == term.shape for x in term.inputs):
            pending += term.inputs
        elif term.op is indexing.SCATTER_ADD and term.attrs["axis"] == 0:
            indices.append(ops.reshape(indexing.checked(term.inputs[1], variable, 0), -1))
            values.append(ops.reshape(term.inputs[0], (-1, *variable.shape[1:])))
        else:
            return gradient
    all_indices, all_values = (
        x[0] if len(x) == 1 else ops.concatenate(x) for x in (indices, values)
    )
    return slices(all_indices, all_values, variable)


def without_padding(gradient: Tensor | IndexedSlices) -> Tensor | IndexedSlices:
    """`gradient` for users: each padding entry becomes a repeat of another index, with zeros."""
    if isinstance(gradient, Tensor):
        return gradient
    indices, values, shape = gradient
    is_real, spare = indices >= 0, ops.maximum(ops.max(indices), 0)
    values = ops.where(by_row(is_real, values), values, 0)
    return IndexedSlices(ops.where(is_real, indices, spare), values, shape)


def comes_from_a_scan(gradient: Tensor | IndexedSlices) -> bool:
    """Whether a gradient is dense because a part of it is summed over the steps of a scan."""
    roots = [gradient] if isinstance(gradient, Tensor) else []
    terms = ancestors(roots, lambda term: term.inputs if term.op is scalars.ADD else ())
    return any(term.op.kind is Kind.LOOP for term in terms)


def checked(gradient: IndexedSlices, variable: Variable) -> IndexedSlices:
    """`gradient` as tensors that fit `variable`. An index that is out of range fails the run."""
    indices, values = sources.as_tensor(gradient.indices), ops.cast(gradient.values, variable.dtype)
    if indices.ndim != 1 or indices.dtype.kind not in "iu":
        complaint = f"needs a vector of integers as its indices, not {type_of(indices)}"
        raise InvalidArgumentError(error_context("The gradient of", variable.name)(complaint))
    wanted = (*indices.shape, *variable.shape[1:])
    sizes = zip(values.shape, wanted, strict=False)
    if values.ndim != variable.ndim or any(None not in pair and len({*pair}) > 1 for pair in sizes):
        complaint = f"is {type_of(values)}, not rows of {variable!r} for {type_of(indices)}"
        raise InvalidArgumentError(explain(values, complaint))
    rows = variable.shape[0]
    message = "got the index {value}, which is out of range for {limit} rows"
    ok = elementwise.require((indices >= 0) & (indices < rows), message, indices, rows)
    values = ops.broadcast_to(values, (*ops.shape(indices), *variable.shape[1:]))
    return slices(ops.where(ok, indices.astype("int64"), 0), values, variable)


class Rows(NamedTuple):
    """A sparse gradient whose repeated rows are summed. Every repeat of a row has the whole sum.

    Attributes:
        last: For each entry, the position of the last entry with the same index.
        is_counted: True at one entry for each row, and never at padding.
    """

    indices: Tensor
    sums: Tensor
    last: Tensor
    is_counted: Tensor

    def of(self, variable: Tensor) -> Tensor:
        """The same rows of `variable`."""
        return indexing.gather(variable, ops.maximum(self.indices, 0))

    def without_repeats(self) -> Tensor:
        """The sums, with zeros in place of repeats and padding."""
        return ops.where(by_row(self.is_counted, self.sums), self.sums, 0)


def variable_behind(weight: Any) -> Any:
    """The variable that `Rows.of` cut `weight` from, or else `weight` itself."""
    return weight.inputs[0] if weight.op is indexing.GATHER else weight


def summed(gradient: IndexedSlices, variable: Variable) -> Rows:
    """Sums the repeated rows of `gradient`, without sorting."""
    indices, values, _ = gradient
    positions = sources.positions(indices, 0)
    # A table with an entry for each row, and one for padding. Only the named entries are touched.
    like = ops.broadcast_to(positions.graph.global_step, (variable.shape[0] or 0) + 1)
    last = indexing.gather(indexing.put(positions, indices + 1, like), indices + 1)
    sums = indexing.gather(indexing.scatter(values, last, values), last)
    return Rows(indices, sums, last, (last == positions) & (indices >= 0))


def by_row(x: Tensor, rows: Tensor) -> Tensor:
    """The vector `x`, in a shape that broadcasts along each of `rows`."""
    return ops.expand_dims(x, range(1, rows.ndim))
