"""The update rules."""

from __future__ import annotations

import math

import numflow as nf
from numflow._arguments import real
from numflow.graph.tensor import Tensor
from numflow.ops.state import Variable
from numflow.optimizers.optimizer import LearningRate, Optimizer


class SGD(Optimizer):
    """v' = momentum v + g;  w' = w - rate v'."""

    def __init__(
        self, learning_rate: LearningRate, momentum: float = 0.0, *, name: str | None = None
    ) -> None:
        super().__init__(learning_rate, name)
        self.momentum = real("The momentum", momentum, below=1)

    def _update(self, pairs: list[tuple[Tensor, Variable]], rate: Tensor) -> list[Tensor]:
        writes = []
        for gradient, w in pairs:
            direction = gradient
            if self.momentum:
                v = self._zeros_for(w, "velocity")
                writes.append(direction := v.assign(self.momentum * v + gradient))
            writes.append(w.assign(w - rate.astype(w.dtype) * direction))
        return writes


class Adam(Optimizer):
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
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, name)
        self.b1, self.b2 = real("b1", b1, below=1), real("b2", b2, below=1)
        self.eps = real("eps", eps)
        self._tick: Tensor | None = None

    def _update(self, pairs: list[tuple[Tensor, Variable]], rate: Tensor) -> list[Tensor]:
        if self._tick is None:  # One op for all updates, so that a run with several counts once.
            self._tick = self._variable("step", lambda: 0).assign_add(1)
        t = self._tick
        c1, c2 = (-nf.expm1(t.astype("float64") * _log(b)) for b in (self.b1, self.b2))
        # The corrections are folded into two scalars, which leaves one division per element.
        size, eps = rate * nf.sqrt(c2) / c1, self.eps * nf.sqrt(c2)
        writes = [t]
        for g, w in pairs:
            m, v = self._zeros_for(w, "m"), self._zeros_for(w, "v")
            new_m = m.assign(self.b1 * m + (1 - self.b1) * g)
            new_v = v.assign(self.b2 * v + (1 - self.b2) * nf.square(g))
            step = size.astype(w.dtype) * new_m / (nf.sqrt(new_v) + eps.astype(w.dtype))
            writes += [new_m, new_v, w.assign(w - step)]
        return writes


def _log(decay: float) -> float:
    return math.log(decay) if decay else -math.inf
