"""Arrays in memory as a stream of batches."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import numpy as np

from numflow import _nest
from numflow._arguments import INT64_MAX, integer, optional_name, optional_seed
from numflow._memory import Array, Blame
from numflow.errors import InvalidArgumentError
from numflow.graph import context, dtypes
from numflow.graph.build import apply, blaming
from numflow.graph.dtypes import INT64
from numflow.graph.graph import Graph
from numflow.graph.node import ancestors
from numflow.graph.tensor import Tensor
from numflow.ops import sources
from numflow.ops.math import elementwise
from numflow.ops.shape import indexing, views
from numflow.ops.stateful import hashing, state
from numflow.runtime.checkpoints.training_data import slot_name


class Dataset:
    """The rows of an array, or of a tuple or dict of arrays of one length.

    Each method returns a new dataset. Whatever order they are called in, rows are sharded, then
    shuffled, then batched, and that is repeated. Dense arrays of a supported dtype, memory-mapped
    ones too, are read where they are and not copied.

    A batch's rows are computed from the number of batches drawn.
    """

    _is_stream = False

    def __init__(self, arrays: Any, *, name: str | None = None) -> None:
        self._name = optional_name(name) or "dataset"
        self._blame = blame = blaming("The dataset", name)
        self._arrays = _nest.map_leaves(lambda v: _usable(v, blame), arrays, (tuple, Mapping))
        lengths = [len(array) for array in _nest.leaves(self._arrays)]
        if len(set(lengths)) != 1:
            complaint = (
                f"has arrays of different lengths: {lengths}" if lengths else "has no arrays"
            )
            raise InvalidArgumentError(blame(complaint))
        self._rows = range(lengths[0])
        self._shuffles = self._drops_remainder = False
        self._seed: int | None = None
        self._epochs: int | None = 1
        self._batch: int | None = None

    @staticmethod
    def from_iterable(
        make_iterable: Callable[[], Iterable[Any]],
        spec: Any,
        *,
        prefetch: int = 2,
        name: str | None = None,
    ) -> Dataset:
        """The batches of `make_iterable()`, which a thread reads up to `prefetch` batches ahead.

        `spec` is `(dtype, shape)` for each array of a batch, nested as the batch is; `None` is a
        size that may vary. Each epoch, rewind and resume calls `make_iterable` again. The result
        has `repeat`, `shard` (which takes whole batches) and `next`.
        """
        from numflow.data.stream import Stream  # It is a subclass.

        return Stream(make_iterable, spec, prefetch, name)

    def shuffle(self, seed: int | None = None) -> Self:
        """The rows in a new order each epoch. Without a `seed`, the session's decides."""
        return self._with(_shuffles=True, _seed=optional_seed(seed))

    def repeat(self, epochs: int | None = None) -> Self:
        """The data `epochs` times, or without end."""
        if epochs is not None:
            epochs = integer("epochs", epochs)
        endless = epochs is None or self._epochs is None
        return self._with(_epochs=None if endless else (epochs or 0) * (self._epochs or 0))

    def batch(self, n: int, drop_remainder: bool = False) -> Self:
        """`n` rows at a time. An epoch's last batch is short, or dropped; none spans two epochs."""
        if self._batch is not None:
            raise InvalidArgumentError(self._blame("is already batched"))
        return self._with(_batch=integer("The batch size", n, 1), _drops_remainder=drop_remainder)

    def shard(self, i: int, n: int) -> Self:
        """Every `n`-th row, from row `i`."""
        n = integer("The number of shards", n, 1)
        return self._with(_rows=self._rows[integer("The shard", i, 0, n - 1) :: n])

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches in one pass over the rows."""
        whole, rest = divmod(len(self._rows), self._batch or 1)
        return whole + (rest > 0 and not self._drops_remainder)

    def next(self) -> Any:
        """The tensors of a batch, nested like the arrays. Their first axis has a run-time size.

        In one graph, a dataset always gives the same tensors.
        """
        graph = context.graph_of()
        if self not in graph._readers:
            graph._readers[self] = self._join(graph)
        return _nest.map_leaves(lambda tensor: tensor, graph._readers[self][1])

    def __repr__(self) -> str:
        return f"<Dataset {self._name!r} of {len(self._rows)} rows>"

    @property
    def _batches(self) -> int:
        """How many it has in all; `INT64_MAX` if it has no end."""
        epochs = self._epochs
        return INT64_MAX if epochs is None else min(epochs * self.steps_per_epoch, INT64_MAX)

    def _with(self, **changes: Any) -> Self:
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def _join(self, graph: Graph) -> tuple[Tensor, Any]:
        """Its draw in `graph`, and the batch."""
        self._check_size()
        path = graph._paths.claim(self._name)
        draw = state.draw(graph, path)
        rows = self._rows_of(draw, graph, path)
        graph._unfeedable.update(ancestors([rows]))

        def read(array: Array) -> Tensor:
            batch = indexing.gather(sources.hold(array, graph), rows)
            return views.squeeze(batch, 0) if self._batch is None else batch

        with context.setting(context.SCOPE, f"{path}/"):
            return draw, _nest.map_leaves(read, self._arrays)

    def _check_size(self) -> None:
        rows = len(self._rows)
        if self.steps_per_epoch == 0 and self._epochs not in (0, 1):
            cause = f"drop_remainder drops all {rows} rows, which are fewer than {self._batch}"
            complaint = f"repeats, but has no batch in it: {cause if rows else 'it has no rows'}"
            raise InvalidArgumentError(self._blame(complaint))
        if self._shuffles and rows > hashing.SHUFFLE_MAX_ROWS:
            complaint = f"has {rows:,} rows; at most {hashing.SHUFFLE_MAX_ROWS:,} can be shuffled"
            raise InvalidArgumentError(self._blame(complaint))

    def _rows_of(self, draw: Tensor, graph: Graph, path: str) -> Tensor:
        """The row numbers of the batch numbered `draw`.

        After a resume at another batch size, the batches of one epoch are shifted so that they go
        on from the same row. The shuffle's key is state too, so that a dataset keeps its orders if
        adding another changes its name.
        """

        def slot(role: str, initial: int = 0) -> Tensor:
            with graph, context.setting(context.SCOPE, ""):
                return state.Slot(np.int64(initial), slot_name(path, role), trainable=False)

        rows, steps = len(self._rows), max(self.steps_per_epoch, 1)
        batch, epoch = min(self._batch or 1, rows), draw // steps
        shift = elementwise.where(epoch == slot("shifted_epoch"), slot("shift"), 0)
        start = elementwise.maximum((draw - epoch * steps) * batch + shift, 0)
        count = elementwise.where(draw < self._batches, elementwise.minimum(rows - start, batch), 0)
        positions = start + apply(sources.EXTENT, [count], INT64)
        if self._shuffles and rows:
            key: Any = self._seed
            if key is None:
                key = hashing.mix(graph._seed_slot, slot("key", hashing.path_key(path)))
            positions = hashing.shuffle(positions, hashing.mix(key, epoch), rows)
        return positions * self._rows.step + self._rows.start


def _usable(value: Any, blame: Blame) -> Array:
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        complaint = "got a list of arrays: pass columns as a tuple, or join rows with np.stack"
        raise InvalidArgumentError(blame(complaint))
    array = dtypes.to_array(value, blame)
    if array.ndim == 0:
        raise InvalidArgumentError(blame(f"needs arrays with rows, not the scalar {array}"))
    return array if array.flags.c_contiguous else sources.snapshot(array, blame)
