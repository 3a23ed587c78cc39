"""The interface between computing gradients and applying an update.

One side builds a `Contribution`: from one batch, or with `Accumulate` from a window of batches.
The other side turns contributions into an update: a `Rule` at once, `SyncReplicas` together with
those of other threads, and `numflow.distributed` on parameter servers.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from numflow.graph.core import Node, Tensor, Variable
from numflow.graph.dtypes import FLOAT64
from numflow.graph.op import Effect
from numflow.ops import api as ops
from numflow.ops import sources
from numflow.runtime.accumulators.sparse import IndexedSlices

Gradient = Tensor | IndexedSlices
Pairs = list[tuple[Gradient, Variable]]


class StepSpec(NamedTuple):
    """What a training op is to do.

    Attributes:
        pairs: One batch's gradients, which fit their variables.
        loss: The scalar that they were derived from, if it is known.
        rate: The float64 learning rate.
        statistics: The running averages that it updates, if the loss samples them.
        frozen: The variables of `pairs` that have since been frozen, which it leaves alone.
        unfrozen: The variables that it was built without, and now trains too.
    """

    pairs: Pairs
    loss: Tensor | None
    rate: Tensor
    advance_step: bool
    statistics: frozenset[Variable] = frozenset()
    frozen: frozenset[Variable] = frozenset()
    unfrozen: frozenset[Variable] = frozenset()

    def without_frozen(self, pairs: Pairs) -> Pairs:
        return [(gradient, w) for gradient, w in pairs if w not in self.frozen]


class WeightedGradients(NamedTuple):
    """The gradients of one term of a loss, and the float64 weight that they are averaged by.

    `loss` is the term's value, as a float64 scalar, if it is known.
    """

    weight: Tensor
    pairs: Pairs
    loss: Tensor | None = None


class Contribution(NamedTuple):
    """The gradients that one worker hands in for one update.

    Attributes:
        terms: The gradients by term of the loss. Each term is averaged over all contributions by
            its own weight, and the update uses the sum of those means.
        is_due: If given, only the runs in which this boolean is true hand the gradients in.
        effects: The ops that must join every run, due or not.
        is_remainder: Whether this is a short window of an earlier contribution's gradients.
    """

    terms: list[WeightedGradients]
    is_due: Tensor | None = None
    effects: Sequence[Node] = ()
    is_remainder: bool = False

    @property
    def tensors(self) -> list[Tensor]:
        """The tensors of all gradients, term after term."""
        return [x for term in self.terms for x in tensors_in(term.pairs)]

    def own_variables(self) -> set[Tensor]:
        """The variables that `effects` write, which belong to one worker."""
        return {x.inputs[0] for x in self.effects if x.op.effect is Effect.WRITE}

    def weights(self) -> Tensor:
        """Builds the vector of the terms' weights."""
        return ops.concatenate([term.weight for term in self.terms], axis=None)

    def losses(self) -> Tensor:
        """Builds the vector of the terms' losses, with NaN for an unknown one."""
        unknown = sources.scalar(math.nan, FLOAT64, self.terms[0].weight.graph)
        return ops.concatenate(
            [unknown if x.loss is None else x.loss for x in self.terms], axis=None
        )

    def loss(self, like: Tensor | None) -> Tensor | None:
        """Builds the sum of the terms' losses, in the type of `like`; if unknown, it is `like`."""
        known = [term.loss for term in self.terms if term.loss is not None]
        if like is None or len(known) < len(self.terms):
            return like
        return ops.reshape(functools.reduce(operator.add, known).astype(like.dtype), like.shape)

    def total(self) -> Pairs:
        """Builds the sum of the terms' gradients, for each variable."""
        return [
            (functools.reduce(_plus, [g for g, _ in column]), column[0][1])
            for column in zip(*(term.pairs for term in self.terms), strict=True)
        ]


def tensors_of(gradient: Gradient) -> tuple[Tensor, ...]:
    """A dense gradient alone, or the indices and then the values of a sparse one."""
    return gradient[:2] if isinstance(gradient, IndexedSlices) else (gradient,)


def tensors_in(pairs: Pairs) -> list[Tensor]:
    """The tensors of all the gradients in `pairs`."""
    return [x for gradient, _ in pairs for x in tensors_of(gradient)]


def placeholder_like(gradient: Gradient, w: Variable) -> Gradient:
    """Placeholders for a gradient of `w` that is dense or sparse as `gradient` is."""
    if isinstance(gradient, Tensor):
        return ops.placeholder(w.dtype, w.shape)
    indices, rows = ops.placeholder("int64", [None]), ops.placeholder(w.dtype, (None, *w.shape[1:]))
    return gradient._replace(indices=indices, values=rows)


def _plus(a: Any, b: Any) -> Any:
    if isinstance(a, Tensor):
        return a + b
    indices = ops.concatenate([a.indices, b.indices])
    return a._replace(indices=indices, values=ops.concatenate([a.values, b.values]))
