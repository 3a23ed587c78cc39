"""The update rules, and what they share: the learning rate and clipping."""

from __future__ import annotations

import abc
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numflow as nf
from numflow._arguments import real
from numflow.errors import InvalidArgumentError
from numflow.graph import context
from numflow.graph.graph import Graph
from numflow.graph.node import Node, explain
from numflow.graph.tensor import Tensor, type_of
from numflow.ops import state
from numflow.ops.state import Variable
from numflow.optimizers.optimizer import Optimizer, Pairs

LearningRate = float | Tensor | Callable[[Tensor], Any]
Updates = list[tuple[Variable, Tensor]]


class Rule(Optimizer):
    """`learning_rate` is a number, a scalar tensor, or a function from the global step to either.

    With `clip_norm`, gradients whose joint L2 norm is larger are first scaled down to it.
    """

    def __init__(
        self, learning_rate: LearningRate, clip_norm: float | None, name: str | None
    ) -> None:
        super().__init__(name)
        if not isinstance(learning_rate, Tensor) and not callable(learning_rate):
            learning_rate = real("The learning rate", learning_rate)
        self.learning_rate = learning_rate
        self.clip_norm = None if clip_norm is None else real("clip_norm", clip_norm)
        if self.clip_norm == 0:
            raise InvalidArgumentError("clip_norm must be above 0; None turns clipping off.")

    @abc.abstractmethod
    def _update(self, pairs: Pairs, rate: Tensor) -> Updates:
        """The new values after one step. `rate` is a float64 scalar."""

    def _counters(self) -> list[Variable]:
        """The rule's own counts of its updates."""
        return []

    def _apply(self, pairs: Pairs, advance_step: bool, when: Tensor | None = None) -> list[Node]:
        """With `when`, runs where that boolean is false skip all of the work."""
        graph = pairs[0][1].graph
        with context.setting(context.SCOPE, f"{self._join(graph)}/"):
            updates = self._update(self._clipped(pairs), self._rate(graph))
            counters = [*self._counters(), *([graph.global_step] if advance_step else [])]
            return [
                *(state.write(state.ASSIGN, old, new, when=when) for old, new in updates),
                *(state.tick(counter, when) for counter in counters),
            ]

    def _rate(self, graph: Graph) -> Tensor:
        given = self.learning_rate
        rate = nf.cast(given(graph.global_step) if callable(given) else given, "float64")
        if rate.shape:
            complaint = f"is {type_of(rate)}, but a learning rate must be a scalar"
            raise InvalidArgumentError(explain(rate, complaint))
        return rate * self.lr_scale

    def _clipped(self, pairs: Pairs) -> Pairs:
        if self.clip_norm is None:
            return pairs
        # In float64, because the gradients that need clipping most would overflow when squared.
        squares = [nf.sum(nf.square(gradient.astype("float64"))) for gradient, _ in pairs]
        norm = nf.sqrt(functools.reduce(operator.add, squares))
        scale = self.clip_norm / nf.maximum(norm, self.clip_norm)
        return [(gradient * scale.astype(w.dtype), w) for gradient, w in pairs]


class SGD(Rule):
    """v' = momentum v + g;  w' = w - rate v'."""

    def __init__(
        self,
        learning_rate: LearningRate,
        momentum: float = 0.0,
        *,
        clip_norm: float | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, clip_norm, name)
        self.momentum = real("The momentum", momentum, below=1)

    def _update(self, pairs: Pairs, rate: Tensor) -> Updates:
        updates = []
        for gradient, w in pairs:
            direction = gradient
            if self.momentum:
                v = self._zeros_for(w, "velocity")
                updates.append((v, direction := self.momentum * v + gradient))
            updates.append((w, w - rate.astype(w.dtype) * direction))
        return updates


class Adam(Rule):
    """m' = b1 m + (1 - b1) g;  v' = b2 v + (1 - b2) g²;  w' = w - rate m'/c1 / (sqrt(v'/c2) + eps).

    c1 = 1 - b1^t and c2 = 1 - b2^t, where t counts this optimizer's own updates from 1.
    """

    def __init__(
        self,
        learning_rate: LearningRate,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-8,
        *,
        clip_norm: float | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, clip_norm, name)
        self.b1, self.b2 = real("b1", b1, below=1), real("b2", b2, below=1)
        self.eps = real("eps", eps)

    def _counters(self) -> list[Variable]:
        return [self._variable("step", lambda: 0)]

    def _update(self, pairs: Pairs, rate: Tensor) -> Updates:
        t = self._counters()[0] + 1
        c1, c2 = (-nf.expm1(t.astype("float64") * _log(b)) for b in (self.b1, self.b2))
        # The corrections are folded into two scalars, which leaves one division per element.
        size, eps = rate * nf.sqrt(c2) / c1, self.eps * nf.sqrt(c2)
        updates = []
        for g, w in pairs:
            m, v = self._zeros_for(w, "m"), self._zeros_for(w, "v")
            new_m = self.b1 * m + (1 - self.b1) * g
            new_v = self.b2 * v + (1 - self.b2) * nf.square(g)
            step = size.astype(w.dtype) * new_m / (nf.sqrt(new_v) + eps.astype(w.dtype))
            updates += [(m, new_m), (v, new_v), (w, w - step)]
        return updates


def _log(decay: float) -> float:
    return math.log(decay) if decay else -math.inf
