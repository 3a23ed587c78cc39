"""Measuring a model on a whole epoch of held-out data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from numflow import _nest
from numflow.compiler.passes.partial_feeds import mixed_batches
from numflow.compiler.passes.prune import Pruned
from numflow.compiler.request import Request
from numflow.declarations.readers import datasets_in
from numflow.declarations.training import Trained
from numflow.errors import InvalidArgumentError
from numflow.graph.core import Graph, Tensor
from numflow.graph.walk import explain
from numflow.ops import sources
from numflow.ops.math import means
from numflow.ops.stateful import state
from numflow.runtime import requests
from numflow.runtime.checkpoints import training_data
from numflow.runtime.session import Session

MAX_STREAM_BATCHES = 1_000_000  # A stream with more batches is taken to be endless.


class Evaluation:
    """The averages of `metrics` over one epoch of the dataset that they come from.

    `metrics` is a dict from names to tensors. All elements of a tensor count alike, and a scalar
    counts as the mean of its batch, or by its total weight if it is a weighted mean. A pair
    `(values, weights)` gives a weighted mean. Metrics that read no dataset, such as those of
    `feeds`, take one run. Metrics that write a variable or read training data are refused, in
    messages that call the evaluation `name`.
    """

    def __init__(
        self,
        graph: Graph,
        metrics: Mapping[str, Any],
        feeds: Mapping[Any, Any] | None = None,
        *,
        name: str = "an Evaluation",
    ) -> None:
        if not isinstance(metrics, Mapping):
            raise InvalidArgumentError(f"metrics must be a dict of tensors, not {metrics!r}.")
        self._name, self._feeds = name, requests.values_for(graph, feeds)
        # For each metric, the terms that add up to it. A term is [values] or [values, weights].
        self._parts = {
            key: [_values_and_weights(graph, key, item)] for key, item in metrics.items()
        }
        tensors = tuple(_nest.leaves(self._parts))
        run = Pruned(Request(graph, tensors, (), tuple(self._feeds)))
        for variable in run.writes:
            raise InvalidArgumentError(explain(variable, f"would be written by {name}"))
        for mixed in mixed_batches(run):
            raise mixed.error()
        draws = {node for node in run.nodes if node.op is state.DRAW}
        self._counters = [draw.inputs[0] for draw in draws - Trained.of(graph).nodes]
        readers = [x for x in datasets_in(graph) if x.draw in draws]
        if len(readers) > 1:
            raise InvalidArgumentError(f"{_sentence(name)} reads one dataset, not {len(readers)}.")
        self._batches, self._rows, self._is_last, self._start = 1, None, None, {}
        self._stream: Any = None
        for reader in readers:
            dataset, draw, source = reader.dataset, reader.draw, reader.source
            if draw in Trained.of(graph).nodes:
                raise InvalidArgumentError(
                    f"The metrics of {name} read {dataset!r}, which is training data. "
                    "Call the model on a batch of another Dataset, or feed the batch."
                )
            batches = source.steps_per_epoch
            self._batches = MAX_STREAM_BATCHES if batches is None else batches
            if source.is_stream:
                self._stream, self._is_last = source, source.is_last_batch(draw, of_epoch=True)
            if not self._batches:
                raise InvalidArgumentError(
                    f"{_sentence(name)} reads {dataset!r}, which has no batch."
                )
            self._start = dict.fromkeys(training_data.position_slots(draw), 0)
            self._counters += self._start.keys() - self._counters
            first = _nest.leaves(reader.batch)[0]
            self._rows = sources.size_of(first, 0) if first.shape[:1] == (None,) else None
            self._parts = {key: _terms(*parts) for key, [parts] in self._parts.items()}

    def run(self, session: Session) -> dict[str, float]:
        """Computes the averages, by name. Afterwards no data position or counter has moved."""
        terms = [term for metric in self._parts.values() for term in metric]
        totals, fetches = np.zeros((len(terms), 2)), [self._rows, self._is_last, *terms]
        positions = dict(zip(self._counters, session.get(self._counters), strict=True))
        try:
            session.set(self._start)
            with np.errstate(all="ignore"):
                for count in range(1, self._batches + 1):
                    rows, is_last, *batch = session.run(fetches, self._feeds)
                    for total, parts in zip(totals, batch, strict=True):
                        total += _sums(1 if rows is None else rows, *parts)
                    if is_last:
                        break
                    if self._stream is not None:
                        self._require_an_end(count)
                averages = iter([float(total / weight) for total, weight in totals])
        finally:
            session.set(positions)
        return {name: sum(next(averages) for _ in metric) for name, metric in self._parts.items()}

    def _require_an_end(self, count: int) -> None:
        """Refuses a stream that has gone on for `count` batches, if it seems to be endless."""
        if self._stream.is_known_endless or count == self._batches:
            cause = f"has not ended after {count:,} batches"
            raise self._stream.error(
                f"{'never ends' if self._stream.is_known_endless else cause}, but {self._name} "
                "reads it to its end. Take a part, as in lambda: itertools.islice(batches(), 100)"
            )


def _sentence(text: str) -> str:
    """`text` with its first letter in upper case."""
    return text[:1].upper() + text[1:]


def _values_and_weights(graph: Graph, name: str, metric: Any) -> list[Tensor]:
    """A metric as it was given, as the list [values] or [values, weights]."""
    parts = metric if isinstance(metric, tuple | list) else [metric]
    if len(parts) not in (1, 2):
        raise InvalidArgumentError(f"The metric {name!r} must be a tensor, or (values, weights).")
    return [requests.find_tensor(graph, part) for part in parts]


def _terms(values: Tensor, weights: Tensor | None = None) -> list[list[Tensor]]:
    """Splits a scalar metric into terms, each with the weight by which it is averaged."""
    if weights is not None:
        return [[values, weights]]
    if any(size != 1 for size in values.shape) or values.dtype.kind != "f":
        return [[values]]
    return [[value] if weight is None else [value, weight] for value, weight in means.terms(values)]


def _sums(rows: int, values: Any, weights: Any = None) -> tuple[Any, Any]:
    """What one batch adds to a metric's total and to its weight."""
    if weights is None:
        if values.ndim:
            return values.sum(dtype=np.float64), values.size
        return float(values) * rows, rows
    values, weights = np.broadcast_arrays(values, np.float64(weights))
    return np.where(weights != 0, values * weights, 0).sum(), weights.sum()
