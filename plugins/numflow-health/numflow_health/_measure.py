"""Measures one update of an optimizer: its gradients, and how far it moved each layer."""

from __future__ import annotations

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

    The run that applies the update also computes the dense gradients' norms, and copies the old
    weights. Of a sparse table only the rows with a gradient are read, so its size does not matter.

    Attributes:
        fetches: What `measure` needs from that run.
    """

    def __init__(self, update: nf.optimizers.Update) -> None:
        self._update = update
        dense = [(g, w) for g, w in update.gradients if isinstance(g, nf.Tensor)]
        sparse = [(g, w) for g, w in update.gradients if not isinstance(g, nf.Tensor)]
        self._layers = list(dict.fromkeys(layer_of(w) for _, w in update.gradients))
        self._dense = [w for _, w in dense]
        self._dense_layers = [layer_of(w) for w in self._dense]
        # A synchronous worker learns the gradients only when its variables have been updated, so
        # whatever it computes from both is too late to see the old weights.
        self._copies_tables = _is_synchronous(update.optimizer)
        # For each sparse table, a placeholder for some indices, and the table's rows at those.
        self._lookups: dict[nf.Variable, tuple[nf.Tensor, nf.Tensor]] = {}
        with update.rate.graph:
            is_applied = nf.cast(
                True if update.is_applied is None else update.is_applied, "float64"
            )
            # Two vectors, so that the weights' norms do not wait for the gradients.
            gradients = nf.concatenate([is_applied, *(_squares(g) for g, _ in dense)], axis=None)
            weights = nf.concatenate([np.float64(0), *map(_squares, self._dense)], axis=None)
            self.fetches = [gradients, weights, *self._dense]
            for g, w in sparse:
                indices = nf.placeholder("int64", [None])
                self._lookups[w] = indices, nf.take(w, indices, axis=0)
                old = w if self._copies_tables else nf.take(w, g.indices, axis=0)
                self.fetches += g.indices, g.values, old

    def measure(self, session: nf.Session, values: list[Any]) -> dict[str, LayerHealth] | None:
        """Each layer's figures, or `None` if the run that gave `values` only accumulated."""
        gradients, weights = values[0].tolist(), values[1].tolist()
        if not gradients[0]:
            return None
        # The sums of squares of each layer's gradient, old weights and change.
        sums = {layer: [0.0, 0.0, 0.0] for layer in self._layers}
        with np.errstate(all="ignore"):
            for i, new in enumerate(session.get(self._dense)):
                own = sums[self._dense_layers[i]]
                own[0] += gradients[1 + i]
                own[1] += weights[1 + i]
                own[2] += _sum_of_squares(new - values[2 + i])
            for i, table in enumerate(self._lookups):
                start = 2 + len(self._dense) + 3 * i
                for j, array in enumerate(self._rows(session, table, *values[start : start + 3])):
                    sums[layer_of(table)][j] += _sum_of_squares(array)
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


def _squares(x: nf.Tensor) -> nf.Tensor:
    """`_sum_of_squares`, in the graph."""
    return nf.sum(nf.square(x.astype("float64")))


def _sum_of_squares(array: NDArray[Any]) -> float:
    """Sums in float64, since the squares of very large or small numbers leave float32's range."""
    wide = array.astype(np.float64)
    return float(np.vdot(wide, wide))


def _ratio(change: float, weights: float) -> float:
    """The ratio of two norms, from their squares. Weights that start at 0 change infinitely."""
    if weights == 0:
        return math.inf if change > 0 else change
    return math.sqrt(change / weights)
