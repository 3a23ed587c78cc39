"""The public `Dataset`, which describes a sequence of batches."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, Self

from numflow import _nest
from numflow._arguments import integer, optional_seed
from numflow.data.in_memory import ArraySource
from numflow.data.stream import StreamSource
from numflow.declarations.readers import BatchSource, Readers
from numflow.graph.walk import graph_of


class Dataset:
    """The rows of an array, or of a tuple or dict of arrays of one length.

    Each method returns a new dataset. Whatever order they are called in, rows are sharded, then
    shuffled, then batched, and that is repeated. Dense arrays of a supported dtype, memory-mapped
    ones too, are read where they are and not copied.

    A batch's rows are computed from the number of batches drawn.
    """

    def __init__(self, arrays: Any, *, name: str | None = None) -> None:
        self._source: BatchSource = ArraySource.of(arrays, name)

    @staticmethod
    def from_iterable(
        make_iterable: Callable[[], Iterable[Any]],
        spec: Any,
        *,
        prefetch: int | None = None,
        name: str | None = None,
    ) -> Dataset:
        """The batches of `make_iterable()`, which a thread reads up to `prefetch` batches ahead.

        `spec` is `(dtype, shape)` for each array of a batch, nested as the batch is; `None` is a
        size that may vary. Each epoch, rewind and resume calls `make_iterable` again. The result
        has `repeat`, `shard` (which takes whole batches) and `next`.

        By default the thread is 2 batches ahead. Between the hooks of a fast loop it is up to 8 ms
        ahead, within 8 MiB, unless the iterable uses the session.
        """
        dataset = Dataset.__new__(Dataset)
        dataset._source = StreamSource.of(make_iterable, spec, prefetch, name)
        return dataset

    def shuffle(self, seed: int | None = None) -> Self:
        """The rows in a new order each epoch. Without a `seed`, the session's decides."""
        self._require_arrays("cannot be shuffled; shuffle in the iterable")
        return self._with(shuffles=True, seed=optional_seed(seed))

    def repeat(self, epochs: int | None = None) -> Self:
        """The data `epochs` times, or without end."""
        if epochs is None:
            return self._with(epochs=None)
        epochs, so_far = integer("epochs", epochs), self._source.epochs
        return self._with(epochs=None if so_far is None else epochs * so_far)

    def batch(self, n: int, drop_remainder: bool = False) -> Self:
        """`n` rows at a time. An epoch's last batch is short, or dropped; none spans two epochs."""
        if self._require_arrays("is already batched").batch_size is not None:
            raise self._source.error("is already batched")
        size = integer("The batch size", n, 1)
        return self._with(batch_size=size, drops_remainder=drop_remainder)

    def shard(self, i: int, n: int) -> Self:
        """Every `n`-th row, from row `i`."""
        n = integer("The number of shards", n, 1)
        return self._with(shard=self._source.shard[integer("The shard", i, 0, n - 1) :: n])

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches in one pass over the rows."""
        return self._require_arrays("is a stream, whose length is not known").steps_per_epoch

    def next(self) -> Any:
        """The tensors of a batch, nested like the arrays. Their first axis has a run-time size.

        In one graph, a dataset always gives the same tensors.
        """
        batch = Readers.of(graph_of()).add(self, self._source).batch
        return _nest.map_leaves(lambda tensor: tensor, batch)  # The caller may change its nest.

    def __repr__(self) -> str:
        return repr(self._source)

    def _require_arrays(self, complaint: str) -> ArraySource:
        """Returns the source, or raises `complaint` for a stream, which has no rows to work on."""
        if not isinstance(self._source, ArraySource):
            raise self._source.error(complaint)
        return self._source

    def _with(self, **changes: Any) -> Self:
        changed = copy.copy(self)
        changed._source = dataclasses.replace(self._source, **changes)
        return changed
