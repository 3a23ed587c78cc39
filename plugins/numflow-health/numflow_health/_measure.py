"""Measures one update of an optimizer: its gradients, and how far it moved each layer."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import numflow as nf


class LayerHealth(NamedTuple):
    """The L2 norm of a layer's gradient, and that of its change over that of its weights."""

    gradient_norm: float
    update_ratio: float


def layer_of(variable: nf.Variable) -> str:
    """The path of the variable's layer. A variable outside any layer stands for itself."""
    return variable.name.rpartition("/")[0] or variable.name


class Probe:
    """Measures `update`.

    The run that applies the update computes the norms itself where it has the new weights. For
    other variables it gives the gradient and the old weights, and the new ones are read afterwards.
    Of a sparse table only the rows with a gradient are read, so its size does not matter.

    Attributes:
        fetches: What `measure` needs from that run.
    """

    def __init__(self, update: nf.optimizers.Update) -> None:
        self.update = update
        self._layers = list(dict.fromkeys(layer_of(w) for _, w in update.gradients))
        # A synchronous worker learns the gradients only when its variables have been updated, so
        # whatever it computes from both is too late to see the old weights.
        self._copies_tables = _is_synchronous(update.optimizer)
        self._others: list[nf.Variable] = []  # The variables that the run does not measure.
        # For each sparse table, a placeholder for some indices, and the table's rows at those.
        self._lookups: dict[nf.Variable, tuple[nf.Tensor, nf.Tensor]] = {}
        new, parts = {w: x for x, w in update.new_weights}, list[nf.Tensor]()
        with update.rate.graph:
            # In float64, since the squares of very large or small numbers leave float32's range.
            sums: dict[str, list[Any]] = {layer: [np.float64(0)] * 3 for layer in self._layers}
            for g, w in update.gradients:
                if w in new:
                    for i, x in enumerate((g, w, new[w] - w)):
                        sums[layer_of(w)][i] += nf.sum(nf.square(x.astype("float64")))
                    continue
                self._others.append(w)
                if isinstance(g, nf.Tensor):
                    parts += g, w
                else:
                    indices = nf.placeholder("int64", [None])
                    self._lookups[w] = indices, nf.take(w, indices, axis=0)
                    old = w if self._copies_tables else nf.take(w, g.indices, axis=0)
                    parts += g.indices, g.values, old
            is_applied = True if update.is_applied is None else update.is_applied
            numbers = [nf.cast(is_applied, "float64"), *itertools.chain(*sums.values())]
            self.fetches = [nf.concatenate(numbers, axis=None), *parts]

    def measure(self, session: nf.Session, values: list[Any]) -> dict[str, LayerHealth] | None:
        """Each layer's figures, or `None` if the run that gave `values` only accumulated."""
        is_applied, *numbers = values[0].tolist()
        if not is_applied:
            return None
        # The sums of squares of each layer's gradient, old weights and change.
        sums = {layer: numbers[3 * i : 3 * i + 3] for i, layer in enumerate(self._layers)}
        parts = iter(values[1:])
        for w in self._others:
            with np.errstate(all="ignore"):
                if w in self._lookups:
                    arrays = self._rows(session, w, *itertools.islice(parts, 3))
                else:
                    arrays = next(parts), (old := next(parts)), session.get(w) - old
                for i, array in enumerate(arrays):
                    sums[layer_of(w)][i] += float(np.square(array, dtype=np.float64).sum())
        return {
            layer: LayerHealth(math.sqrt(gradient), _ratio(change, weights))
            for layer, (gradient, weights, change) in sums.items()
        }

    def _rows(
        self, session: nf.Session, table: nf.Variable, *fetched: NDArray[Any]
    ) -> tuple[NDArray[Any], ...]:
        """The gradient, the old value and the change of each distinct row that was updated."""
        indices, values, old = fetched
        rows, first, places = np.unique(indices, return_index=True, return_inverse=True)
        gradient = np.zeros((len(rows), *values.shape[1:]))
        np.add.at(gradient, places, values)
        wanted, lookup = self._lookups[table]
        old = old[rows if self._copies_tables else first]
        return gradient, old, session.run(lookup, {wanted: rows}) - old


def _is_synchronous(optimizer: object) -> bool:
    if isinstance(optimizer, nf.optimizers.Accumulate):
        optimizer = optimizer.optimizer
    return isinstance(optimizer, nf.optimizers.SyncReplicas)


def _ratio(change: float, weights: float) -> float:
    """The ratio of two norms, from their squares. Weights that start at 0 change infinitely."""
    if weights == 0:
        return math.inf if change > 0 else change
    return math.sqrt(change / weights)
