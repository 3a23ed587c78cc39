"""The update rules, and what they share: the learning rate and clipping."""

from __future__ import annotations

import abc
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import numflow as nf
from numflow._arguments import real
from numflow._memory import Array
from numflow.errors import InvalidArgumentError
from numflow.graph import context
from numflow.graph.graph import Graph
from numflow.graph.node import Node, explain
from numflow.graph.tensor import Tensor, type_of
from numflow.ops.math import scalars
from numflow.ops.stateful import state
from numflow.ops.stateful.state import Variable
from numflow.optimizers import sparse
from numflow.optimizers.optimizer import Optimizer, Pairs
from numflow.runtime.checkpoints.packed import Packed

LearningRate = float | Tensor | Callable[[Tensor], Any]
Reader = Callable[[Variable], Tensor]
Updates = Iterator[tuple[Variable, Tensor]]


class Rule(Optimizer):
    """`learning_rate` is a number, a scalar tensor, or a function from the global step to either.

    With `clip_norm`, gradients whose joint L2 norm is larger are first scaled down to it. 0, like
    `None`, turns that off.
    """

    def __init__(
        self, learning_rate: LearningRate, clip_norm: float | None, name: str | None
    ) -> None:
        super().__init__(name)
        if not isinstance(learning_rate, Tensor) and not callable(learning_rate):
            learning_rate = real("The learning rate", learning_rate)
        self.learning_rate = learning_rate
        self.clip_norm = None if clip_norm is None else real("clip_norm", clip_norm) or None

    @abc.abstractmethod
    def _update(self, g: Tensor, w: Variable, old: Reader, rate: Tensor) -> Updates:
        """The new values of `w` and of its state. `rate` is a float64 scalar.

        `old` gives the part of a variable that `g` is for: all of it, or some rows.
        """

    def _count_update(self, variables: list[Variable], when: Tensor | None) -> list[Node]:
        """The ops that count one update of `variables`. It is called before their `_update`."""
        return []

    def _apply(self, pairs: Pairs, advance_step: bool, when: Tensor | None = None) -> list[Node]:
        """With `when`, runs where that boolean is false skip all of the work."""
        graph = pairs[0][1].graph
        with context.setting(context.SCOPE, f"{self._join(graph)}/"):
            gradients = [g if isinstance(g, Tensor) else sparse.summed(g, w) for g, w in pairs]
            scale, rate = self._clipping(gradients), self._rate(graph)
            ticks = self._count_update([w for _, w in pairs], when)
            writes = [
                write
                for gradient, (_, w) in zip(gradients, pairs, strict=True)
                for write in self._writes(gradient, w, scale, rate, when)
            ]
            if advance_step:
                ticks.append(state.tick(graph.global_step, when))
            return [*writes, *ticks]

    def _rate(self, graph: Graph) -> Tensor:
        given = self.learning_rate
        rate = nf.cast(given(graph.global_step) if callable(given) else given, "float64")
        if rate.shape:
            complaint = f"is {type_of(rate)}, but a learning rate must be a scalar"
            raise InvalidArgumentError(explain(rate, complaint))
        return rate * self.lr_scale

    def _clipping(self, gradients: list[Tensor | sparse.Rows]) -> Tensor | None:
        """What to scale the gradients by."""
        if self.clip_norm is None:
            return None
        once = [
            g if isinstance(g, Tensor) else nf.where(sparse.by_row(g.counts, g.sums), g.sums, 0)
            for g in gradients
        ]
        # In float64, because the gradients that need clipping most would overflow when squared.
        squares = [nf.sum(nf.square(gradient.astype("float64"))) for gradient in once]
        norm = nf.sqrt(functools.reduce(operator.add, squares))
        return self.clip_norm / nf.maximum(norm, self.clip_norm)

    def _writes(
        self,
        gradient: Tensor | sparse.Rows,
        w: Variable,
        scale: Tensor | None,
        rate: Tensor,
        when: Tensor | None,
    ) -> Iterator[Node]:
        g = gradient if isinstance(gradient, Tensor) else gradient.sums
        g = g if scale is None else g * scale.astype(w.dtype)
        if isinstance(gradient, Tensor):
            for variable, new in self._update(g, w, lambda whole: whole, rate):
                yield state.write(state.ASSIGN, variable, new, when=when)
        else:
            for variable, new in self._update(g, w, gradient.of, rate):
                yield state.write_rows(variable, gradient.indices, new, when)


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

    def _update(self, g: Tensor, w: Variable, old: Reader, rate: Tensor) -> Updates:
        if self.momentum:
            v = self._zeros_for(w, "velocity")
            yield v, (g := self.momentum * old(v) + g)
        yield w, old(w) - rate.astype(w.dtype) * g


class Adam(Rule):
    """m' = b1 m + (1 - b1) g;  v' = b2 v + (1 - b2) g²;  w' = w - rate m'/c1 / (sqrt(v'/c2) + eps).

    c1 = 1 - b1^t and c2 = 1 - b2^t, where t counts this optimizer's updates of w, from 1.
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
        self._counts: dict[Variable, tuple[Packed, int]] = {}  # A vector, and a position in it.

    def _count_update(self, variables: list[Variable], when: Tensor | None) -> list[Node]:
        # Variables that are first updated together share a vector, and so the kernels that count
        # and that compute the corrections.
        if new := [w for w in variables if w not in self._counts]:
            path = self._join(graph := new[0].graph)
            role = f"steps_{len(self._counts)}" if self._counts else "steps"
            with graph, context.setting(context.SCOPE, f"{path}/"):
                vector = Packed([f"{path}/{w.name}/step" for w in new], role)
            graph._bookkeeping.add(vector)
            self._counts |= {w: (vector, i) for i, w in enumerate(new)}
        amounts: dict[Variable, Array] = {}
        for vector, i in map(self._counts.__getitem__, variables):
            amounts.setdefault(vector, np.zeros(len(vector.names), "int64"))[i] = 1
        return [state.write(state.ASSIGN_ADD, v, x, when=when) for v, x in amounts.items()]

    def _update(self, g: Tensor, w: Variable, old: Reader, rate: Tensor) -> Updates:
        counts, i = self._counts[w]
        t = counts.astype("float64") + 1
        c1, c2 = (-nf.expm1(t * _log(b)) for b in (self.b1, self.b2))
        # Multiplied out for the whole vector, the rate needs no kernel of its own.
        first, *others = rate.inputs if rate.op is scalars.MULTIPLY else (rate,)
        rates = functools.reduce(operator.mul, others, nf.broadcast_to(first, counts.shape))
        # The corrections are folded into two scalars, which leaves one division per element.
        folded = rates * nf.sqrt(c2) / c1, self.eps * nf.sqrt(c2)
        size, eps = (x.astype(w.dtype)[i] for x in folded)
        m, v = self._zeros_for(w, "m"), self._zeros_for(w, "v")
        yield m, (new_m := self.b1 * old(m) + (1 - self.b1) * g)
        yield v, (new_v := self.b2 * old(v) + (1 - self.b2) * nf.square(g))
        yield w, self._decayed(w, old, rate) - size * new_m / (nf.sqrt(new_v) + eps)

    def _decayed(self, w: Variable, old: Reader, rate: Tensor) -> Tensor:
        return old(w)


class AdamW(Adam):
    """`Adam` from w (1 - rate weight_decay) in place of w.

    `decays` is a function that says which variables decay, such as `lambda w: w.ndim > 1`. By
    default all do.
    """

    def __init__(
        self,
        learning_rate: LearningRate,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-8,
        *,
        weight_decay: float = 0.01,
        decays: Callable[[Variable], bool] | None = None,
        clip_norm: float | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, b1, b2, eps, clip_norm=clip_norm, name=name)
        if not (decays is None or callable(decays)):
            raise InvalidArgumentError(f"decays must be a function of a variable, not {decays!r}.")
        self.weight_decay, self.decays = real("weight_decay", weight_decay), decays

    def _decayed(self, w: Variable, old: Reader, rate: Tensor) -> Tensor:
        if self.decays is not None and not self.decays(w):
            return old(w)
        return old(w) * (1 - rate * self.weight_decay).astype(w.dtype)


class RMSProp(Rule):
    """s' = decay s + (1 - decay) g²;  v' = momentum v + g / (sqrt(s') + eps);  w' = w - rate v'.

    With `centered`, m' = decay m + (1 - decay) g, and the root is that of s' - m'².
    """

    def __init__(
        self,
        learning_rate: LearningRate,
        *,
        decay: float = 0.99,
        eps: float = 1e-8,
        momentum: float = 0.0,
        centered: bool = False,
        clip_norm: float | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, clip_norm, name)
        self.decay, self.eps = real("decay", decay, below=1), real("eps", eps)
        self.momentum, self.centered = real("The momentum", momentum, below=1), centered

    def _update(self, g: Tensor, w: Variable, old: Reader, rate: Tensor) -> Updates:
        s = self._zeros_for(w, "square")
        yield s, (spread := self.decay * old(s) + (1 - self.decay) * nf.square(g))
        if self.centered:
            m = self._zeros_for(w, "m")
            yield m, (mean := self.decay * old(m) + (1 - self.decay) * g)
            spread = nf.maximum(spread - nf.square(mean), 0)  # Rounding can take it below 0.
        direction = g / (nf.sqrt(spread) + self.eps)
        if self.momentum:
            v = self._zeros_for(w, "velocity")
            yield v, (direction := self.momentum * old(v) + direction)
        yield w, old(w) - rate.astype(w.dtype) * direction


class Adagrad(Rule):
    """s' = s + g²;  w' = w - rate g / (sqrt(s') + eps).  s starts at `initial_sum`."""

    def __init__(
        self,
        learning_rate: LearningRate,
        *,
        initial_sum: float = 0.0,
        eps: float = 1e-10,
        clip_norm: float | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, clip_norm, name)
        self.initial_sum, self.eps = real("initial_sum", initial_sum), real("eps", eps)

    def _update(self, g: Tensor, w: Variable, old: Reader, rate: Tensor) -> Updates:
        s = self._variable(f"{w.name}/square", lambda: nf.zeros_like(w) + self.initial_sum)
        yield s, (total := old(s) + nf.square(g))
        yield w, old(w) - rate.astype(w.dtype) * g / (nf.sqrt(total) + self.eps)


def _log(decay: float) -> float:
    return math.log(decay) if decay else -math.inf
