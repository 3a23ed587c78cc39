"""The record of the datasets that a graph reads, and what other packages may know of them.

A `Dataset` is a thin public wrapper around a `BatchSource`. `numflow.data` defines two kinds of
source: arrays in memory, and a stream from a Python iterable.
"""

from __future__ import annotations

import abc
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from numflow._memory import ErrorContext
from numflow.errors import InvalidArgumentError
from numflow.graph.core import Graph, Node, Tensor
from numflow.graph.declarations import Declarations


class SourceContents(NamedTuple):
    """What a checkpoint recognises a source by.

    Attributes:
        arrays: The nested arrays; empty for a stream.
        spec: A stream's dtypes and shapes, as text.
        order: `None` if the rows are not shuffled, else the shuffle's own seed or "session".
        batch_size: The number of rows in a full batch; 0 for a stream.
    """

    arrays: Any = ()
    spec: str = ""
    order: int | str | None = None
    batch_size: int = 0


@dataclass(eq=False, kw_only=True)
class BatchSource(abc.ABC):
    """Where a dataset's batches come from. The defaults are those of a source of unknown length.

    Attributes:
        in_context: Turns a complaint about the dataset into a message that names it.
        shard: The items of each epoch that are used: rows of arrays, or batches of a stream.
        epochs: The number of passes over the data, or `None` if it repeats without end.
    """

    name: str
    in_context: ErrorContext
    shard: range
    epochs: int | None = 1

    @property
    def is_stream(self) -> bool:
        """Whether the number of batches is unknown until they have been read."""
        return self.steps_per_epoch is None

    @property
    def steps_per_epoch(self) -> int | None:
        """The number of batches in one epoch; `None` for a stream."""
        return None

    @property
    def total_batches(self) -> int | None:
        """The number of batches in all epochs, at most `INT64_MAX`; `None` for a stream."""
        return None

    @property
    def is_known_endless(self) -> bool:
        """Whether a single epoch is known never to end."""
        return False

    def can_be_read_twice(self) -> bool:
        """Whether a second session can read the batches without taking them from the first."""
        return True

    def is_last_batch(self, draw: Tensor, *, of_epoch: bool = False) -> Tensor | None:
        """Builds a stream's test of whether batch `draw` is the last, of all or of its epoch.

        Other sources return `None`, since their batch counts tell.
        """
        return None

    def error(self, complaint: str) -> InvalidArgumentError:
        """Returns an error that names the dataset and goes on with `complaint`."""
        return InvalidArgumentError(self.in_context(complaint))

    @abc.abstractmethod
    def contents(self) -> SourceContents: ...

    @abc.abstractmethod
    def build(self, graph: Graph) -> tuple[Tensor, Any, Iterable[Node]]:
        """Adds the nodes that read a batch to `graph`.

        Returns the draw, the nested tensors of the batch, and the nodes that may not be fed.
        """


class DatasetInGraph(NamedTuple):
    """A dataset that a graph reads, its source, the number of its current batch, and that batch."""

    dataset: Any
    source: BatchSource
    draw: Tensor
    batch: Any


class Readers(Declarations):
    """The datasets that a graph reads.

    Attributes:
        by_dataset: The source and the tensors of each dataset.
        draws: The `draw` of each dataset.
        row_nodes: The nodes that compute row numbers. Datasets trust them, so none can be fed.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.by_dataset: dict[Any, DatasetInGraph] = {}
        self.row_nodes: set[Node] = set()

    @property
    def draws(self) -> set[Tensor]:
        return {read.draw for read in self.by_dataset.values()}

    def add(self, dataset: Any, source: BatchSource) -> DatasetInGraph:
        """Makes the graph read `dataset` from `source`, unless it already does."""
        if dataset not in self.by_dataset:
            draw, batch, row_nodes = source.build(self.graph)
            self.by_dataset[dataset] = DatasetInGraph(dataset, source, draw, batch)
            self.row_nodes.update(row_nodes)
        return self.by_dataset[dataset]


def datasets_in(graph: Graph) -> list[DatasetInGraph]:
    """Returns the datasets that `graph` reads, in the order in which they were added."""
    return list(Readers.of(graph).by_dataset.values())
