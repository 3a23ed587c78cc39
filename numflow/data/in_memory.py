"""Batches from arrays in memory. A batch's rows are computed from the number of batches drawn."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from numflow import _nest
from numflow._arguments import INT64_MAX, optional_name
from numflow._memory import Array, ErrorContext
from numflow.declarations.readers import BatchSource, SourceContents
from numflow.errors import InvalidArgumentError
from numflow.graph import context, dtypes
from numflow.graph.build import apply, error_context
from numflow.graph.core import Graph, Node, Slot, Tensor, contents
from numflow.graph.dtypes import INT64
from numflow.graph.walk import ancestors
from numflow.ops import sources
from numflow.ops.math import elementwise
from numflow.ops.shape import indexing, views
from numflow.ops.stateful import hashing, state
from numflow.runtime.checkpoints.training_data import slot_name


@dataclass(eq=False, kw_only=True, repr=False)
class ArraySource(BatchSource):
    """Nested arrays of one length, which native code gathers its batches from.

    Attributes:
        seed: The shuffle's own seed, or `None` to use the session's.
        batch_size: `None` if each draw gives one row, without a batch axis.
    """

    arrays: Any
    shuffles: bool = False
    seed: int | None = None
    batch_size: int | None = None
    drops_remainder: bool = False

    @classmethod
    def of(cls, arrays: Any, name: str | None) -> Self:
        """Checks the user's `arrays`, and returns a source that gives each row once, in order."""
        own_name, in_context = optional_name(name) or "dataset", error_context("The dataset", name)
        arrays = _nest.map_leaves(lambda v: _usable(v, in_context), arrays, (tuple, Mapping))
        lengths = [len(array) for array in _nest.leaves(arrays)]
        if len(set(lengths)) != 1:
            complaint = (
                f"has arrays of different lengths: {lengths}" if lengths else "has no arrays"
            )
            raise InvalidArgumentError(in_context(complaint))
        return cls(name=own_name, in_context=in_context, shard=range(lengths[0]), arrays=arrays)

    @property
    def steps_per_epoch(self) -> int:
        whole, rest = divmod(len(self.shard), self.batch_size or 1)
        return whole + (rest > 0 and not self.drops_remainder)

    @property
    def total_batches(self) -> int:
        epochs = self.epochs
        return INT64_MAX if epochs is None else min(epochs * self.steps_per_epoch, INT64_MAX)

    def contents(self) -> SourceContents:
        seed = "session" if self.seed is None else self.seed
        return SourceContents(
            self.arrays, "", seed if self.shuffles else None, self.batch_size or 1
        )

    def build(self, graph: Graph) -> tuple[Tensor, Any, Iterable[Node]]:
        self._check_size()
        path = contents(graph).claim_path(self.name)
        draw = state.draw(graph, path)
        rows = self._row_numbers(draw, graph, path)

        def read(array: Array) -> Tensor:
            batch = indexing.gather(sources.hold(array, graph), rows)
            return views.squeeze(batch, 0) if self.batch_size is None else batch

        with context.setting(context.SCOPE, f"{path}/"):
            return draw, _nest.map_leaves(read, self.arrays), ancestors([rows])

    def __repr__(self) -> str:
        return f"<Dataset {self.name!r} of {len(self.shard)} rows>"

    def _check_size(self) -> None:
        rows = len(self.shard)
        if self.steps_per_epoch == 0 and self.epochs not in (0, 1):
            cause = f"drop_remainder drops all {rows} rows, which are fewer than {self.batch_size}"
            raise self.error(
                f"repeats, but has no batch in it: {cause if rows else 'it has no rows'}"
            )
        if self.shuffles and rows > hashing.SHUFFLE_MAX_ROWS:
            raise self.error(
                f"has {rows:,} rows; at most {hashing.SHUFFLE_MAX_ROWS:,} can be shuffled"
            )

    def _row_numbers(self, draw: Tensor, graph: Graph, path: str) -> Tensor:
        """Builds the row numbers of the batch numbered `draw`.

        After a resume at another batch size, the batches of the epoch "shifted_epoch" are moved by
        "shift" rows, so that they go on from the same row. The shuffle's "key" is state too, so
        that a dataset keeps its orders if adding another dataset changes its name.
        """

        def slot(role: str, initial: int = 0) -> Tensor:
            with graph, context.setting(context.SCOPE, ""):
                return Slot(np.int64(initial), slot_name(path, role), trainable=False)

        rows, steps = len(self.shard), max(self.steps_per_epoch, 1)
        batch, epoch = min(self.batch_size or 1, rows), draw // steps
        shift = elementwise.where(epoch == slot("shifted_epoch"), slot("shift"), 0)
        start = elementwise.maximum((draw - epoch * steps) * batch + shift, 0)
        has_batch = draw < self.total_batches
        count = elementwise.where(has_batch, elementwise.minimum(rows - start, batch), 0)
        positions = start + apply(sources.BATCH_RANGE, [count], INT64)
        if self.shuffles and rows:
            key: Any = self.seed
            if key is None:
                key = hashing.mix(contents(graph).seed_slot, slot("key", hashing.path_key(path)))
            positions = hashing.shuffle(positions, hashing.mix(key, epoch), rows)
        return positions * self.shard.step + self.shard.start


def _usable(value: Any, in_context: ErrorContext) -> Array:
    """Converts one of the user's arrays to a contiguous array with rows, copying only if needed."""
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        complaint = "got a list of arrays: pass columns as a tuple, or join rows with np.stack"
        raise InvalidArgumentError(in_context(complaint))
    array = dtypes.to_array(value, in_context)
    if array.ndim == 0:
        raise InvalidArgumentError(in_context(f"needs arrays with rows, not the scalar {array}"))
    return array if array.flags.c_contiguous else sources.snapshot(array, in_context)
