"""The accumulator of gradients that touch only some rows."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from numflow._memory import Array
from numflow.backends.interface import Backend
from numflow.errors import InvalidArgumentError
from numflow.graph import dtypes
from numflow.graph.dtypes import FLOAT64, INT64
from numflow.graph.shapes import fits, show
from numflow.runtime.accumulators.base import BaseAccumulator
from numflow.runtime.accumulators.directory import EMPTY, Directory
from numflow.runtime.accumulators.pending import (
    AccumulatorSettings,
    Round,
    Sizes,
    State,
    bad_state,
    dense_array,
    entry,
)

_in_context = "The gradient {}.".format
_SHORT_SUM = 2048  # More repeats of a row than this are first summed in float64.


class IndexedSlices(NamedTuple):
    """Some rows of an array of the shape `dense_shape`, whose other rows are zero.

    Row `indices[i]` is `values[i]`. The first size in `dense_shape` is -1 if it is not known.
    """

    indices: Any
    values: Any
    dense_shape: Any


class SparseRound(Round):
    """A round of sparse gradients. `shape` is that of a row.

    It saves the sorted `indices`, and their `sum` and `row_weights`.
    """

    KEYS = "indices", "sum", "row_weights"

    def __init__(self, settings: AccumulatorSettings, backend: Backend) -> None:
        super().__init__(settings, backend)
        self._sum = backend.sparse_sum(settings.sum_dtype)
        self._directory = EMPTY
        self._weights = np.zeros(0, FLOAT64)  # By row, the weight of the gradients that named it.
        self.divides_by_total = False

    @property
    def _held(self) -> Directory:
        return self._directory if self.weight else EMPTY

    def check(self, shape: Sizes) -> None:
        declared = self.settings.shape
        if declared and not fits(shape, declared[1:]):
            wanted = f"the accumulator's shape is {show(declared)}"
        elif self.count and self.shape is not None and shape != self.shape:
            wanted = f"those held have {show(self.shape)}"
        else:
            return
        raise InvalidArgumentError(
            _in_context(f"has rows of the shape {show(shape)}, but {wanted}")
        )

    def add(self, gradient: tuple[Array, Array], weight: float) -> None:
        self._add(*gradient, 1, weight, weight, weight)

    def _add(
        self, indices: Array, values: Array, count: int, weight: float, scale: float, each: Any
    ) -> None:
        """Adds `scale * values`, and `each` to the weight of every row that is named."""
        held, shape, commit = self._held, values.shape[1:], None
        rows, row_weights = np.zeros(0, INT64), np.zeros(0, FLOAT64)
        if weight and len(indices):
            order = indices.argsort(kind="stable")
            ordered = indices[order]
            bounds = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1], [True]]))
            before = held.size
            held, rows = held.including(ordered[bounds[:-1]])
            if held.size > len(self._weights):
                self._weights = np.concatenate([self._weights[:before], np.zeros(held.size)])
            row_weights = np.where(rows < before, self._weights[rows], 0.0) + each
            matrix = values.reshape(len(values), math.prod(shape))
            if len(order) > _SHORT_SUM and np.diff(bounds).max() > _SHORT_SUM:
                sums = np.add.reduceat(matrix[order], bounds[:-1], dtype=FLOAT64)
                matrix, bounds = sums.astype(matrix.dtype), np.arange(len(bounds))
                order = bounds[:-1]
            commit = self._sum.add(matrix, order, bounds, rows, before, scale)
        new = row_weights, held, shape, self.count + count, self.weight + weight
        self._weights[rows], self._directory, self.shape, self.count, self.weight = new
        if commit:
            commit()

    def result(self) -> IndexedSlices:
        (indices, rows), (_, declared, reduction) = self._held.in_order(), self.settings
        divisors = self.weight if self.divides_by_total else self._weights[rows]
        values = self.narrowed(self._divided(rows, divisors if reduction == "MEAN" else 1.0))
        length = declared[0] if declared and declared[0] is not None else -1
        dense_shape = np.array([length, *values.shape[1:]], INT64)
        return IndexedSlices(indices, values, dense_shape)

    def save(self) -> State:
        indices, rows = self._held.in_order()
        total = self._divided(rows, 1.0)
        return {"indices": indices, "sum": total, "row_weights": self._weights[rows]}

    def check_saved(self, state: Mapping[str, Any], count: int, weight: float) -> Sizes:
        indices = entry(state, "indices", INT64, (None if weight else 0,))
        weights = entry(state, "row_weights", FLOAT64, indices.shape)
        total = entry(state, "sum", self.settings.sum_dtype, None if count else (0,))
        if total.shape[:1] != indices.shape:
            raise bad_state(f"'sum' is {show(total.shape)}, for {len(indices)} indices")
        if (indices[1:] <= indices[:-1]).any():
            raise bad_state("'indices' do not increase")
        if complaint := _out_of_range(indices, (self.settings.shape or (None,))[0]):
            raise bad_state(f"it {complaint}")
        if not ((weights >= np.finfo(total.dtype).tiny) & (weights <= weight)).all():
            raise bad_state(f"'row_weights' must be positive, and at most the total, {weight}")
        return total.shape[1:]

    def merge(self, state: Mapping[str, Any], count: int, weight: float) -> None:
        total = entry(state, "sum", self.settings.sum_dtype)
        self._add(state["indices"], total, count, weight, 1.0, state["row_weights"])

    def _divided(self, rows: Array, divisors: Any) -> Array:
        dtype = self.settings.sum_dtype
        shape = len(rows), *(self.shape if self.count and self.shape else ())
        if not len(rows):
            return np.zeros(shape, dtype)
        return self._sum.divided(rows, np.full(len(rows), divisors, dtype)).reshape(shape)


def _out_of_range(indices: Array, length: int | None) -> str | None:
    if len(indices) and (low := indices.min()) < 0:
        return f"has the negative index {low}"
    if len(indices) and length is not None and (high := indices.max()) >= length:
        return f"has the index {high}, which is out of range for {length} rows"
    return None


def _integers(what: str, value: Any) -> Array:
    if type(value) is np.ndarray and value.dtype is INT64 and value.ndim == 1:
        return value
    in_context = f"The gradient's {what} {{}}.".format
    array = dtypes.numeric(value, in_context)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        complaint = f"must be a vector of integers, not {array.dtype}{show(array.shape)}"
        raise InvalidArgumentError(in_context(complaint))
    return dtypes.convert(array, INT64, in_context)


class SparseAccumulator(BaseAccumulator[IndexedSlices]):
    """An `Accumulator` of some rows of an array whose whole shape is `shape`.

    A take gives the rows in the order of their indices. "MEAN" divides each by the weight of the
    gradients that named it, so it is not the mean of the same gradients made dense.
    """

    _round_type = SparseRound
    _divides_by_total = False

    def apply_grad(
        self,
        indices: Any,
        values: Any,
        dense_shape: Any = None,
        local_step: int | None = None,
        weight: float = 1.0,
    ) -> bool:
        """Adds a gradient, as `Accumulator.apply_grad` does. `values` has a row for each index.

        Indices come in any order, and the rows of a repeated one are summed. `dense_shape` is only
        checked.
        """
        indices = _integers("indices", indices)
        values = dense_array(values, self._sum_dtype, _in_context)
        if values.shape[:1] != indices.shape:
            complaint = f"has {len(indices)} indices, but values of the shape {show(values.shape)}"
            raise InvalidArgumentError(_in_context(complaint))
        length = (self._settings.shape or (None,))[0]
        if dense_shape is not None:
            given = tuple(_integers("dense_shape", dense_shape).tolist())
            if not given or given[0] < -1 or given[1:] != values.shape[1:]:
                complaint = f"has the dense_shape {show(given)}, but values of {show(values.shape)}"
                raise InvalidArgumentError(_in_context(complaint))
            if length is not None and given[0] not in (-1, length):
                complaint = f"has the dense_shape {show(given)}, but the accumulator {length} rows"
                raise InvalidArgumentError(_in_context(complaint))
            length = length if given[0] == -1 else given[0]
        if problem := _out_of_range(indices, length):
            raise InvalidArgumentError(_in_context(problem))
        return self._apply((indices, values), values.shape[1:], local_step, weight)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"divides_by_total": self._divides_by_total}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self._divides_by_total = saved.pop("divides_by_total")
        super().__setstate__(saved)

    def _divide_by_total(self) -> None:
        """Makes "MEAN" divide every row by the total weight, as the dense mean does.

        Call it before the first gradient.
        """
        self._divides_by_total = True
        self._reset()

    def _new_round(self) -> Round:
        made = SparseRound(self._settings, self._backend)
        made.divides_by_total = self._divides_by_total
        return made
