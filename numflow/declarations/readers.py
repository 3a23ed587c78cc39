"""The record of the datasets that a graph reads."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from numflow.graph.core import Graph, Node, Tensor
from numflow.graph.declarations import Declarations


class DatasetTensors(NamedTuple):
    """A dataset's tensors in one graph: the number of the current batch, and the nested batch."""

    draw: Tensor
    batch: Any


class Readers(Declarations):
    """The datasets that a graph reads.

    Attributes:
        by_dataset: The tensors of each dataset.
        draws: The `draw` of each dataset.
        row_nodes: The nodes that compute row numbers. Datasets trust them, so none can be fed.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.by_dataset: dict[Any, DatasetTensors] = {}
        self.row_nodes: set[Node] = set()

    @property
    def draws(self) -> set[Tensor]:
        return {draw for draw, _ in self.by_dataset.values()}

    def add(self, dataset: Any, draw: Tensor, batch: Any, row_nodes: Iterable[Node] = ()) -> None:
        """Records that the graph reads `batch` from `dataset`."""
        self.by_dataset[dataset] = DatasetTensors(draw, batch)
        self.row_nodes.update(row_nodes)
