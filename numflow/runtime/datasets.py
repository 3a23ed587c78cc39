"""What the runtime, the hooks and the optimizers may know of the datasets in a graph."""

from __future__ import annotations

from typing import Any, NamedTuple

from numflow.errors import InvalidArgumentError
from numflow.graph.graph import Graph
from numflow.graph.tensor import Tensor


class DatasetInGraph(NamedTuple):
    dataset: Any
    draw: Tensor
    batch: Any

    @property
    def source(self) -> Any:
        return _Old(self.dataset)


class _Old:
    def __init__(self, d: Any) -> None:
        self.d, self.is_stream, self.epochs = d, d._is_stream, d._epochs
        self.steps_per_epoch = None if d._is_stream else d.steps_per_epoch
        self.total_batches = None if d._is_stream else d._batches

    @property
    def is_known_endless(self) -> Any:
        return self.d._is_stream and self.d._is_endless

    def is_last_batch(self, draw: Tensor, *, of_epoch: bool = False) -> Any:
        return self.d._is_last(draw, of_epoch=of_epoch) if self.is_stream else None

    def error(self, complaint: str) -> InvalidArgumentError:
        return InvalidArgumentError(self.d._blame(complaint))


def datasets_in(graph: Graph) -> list[DatasetInGraph]:
    return [DatasetInGraph(data, *reader) for data, reader in graph._readers.items()]
