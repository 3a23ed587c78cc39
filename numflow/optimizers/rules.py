"""The built-in update rules. In the equations, w is the weight and g is its gradient."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import cast

from numflow._arguments import integer, real
from numflow.errors import InvalidArgumentError
from numflow.graph.core import Tensor, Variable
from numflow.graph.dtypes import FLOAT64, DType
from numflow.graph.variables import is_embedding, one_member
from numflow.graph.walk import explain
from numflow.ops import api as ops
from numflow.ops.linalg.norms import vector_norm
from numflow.ops.math import scalars
from numflow.optimizers.sparse import gradients as sparse_gradients
from numflow.optimizers.update_rule import LearningRate, Rule

State = dict[str, Tensor]


class SGD(Rule):
    """Gradient descent with momentum: v' = momentum v + g;  w' = w - rate v'."""

    def __init__(
        self,
        learning_rate: LearningRate,
        momentum: float = 0.0,
        *,
        clip_norm: float | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, clip_norm=clip_norm, name=name)
        self.momentum = real("The momentum", momentum, below=1)

    def init(self, weight: Variable) -> State:
        return {"velocity": ops.zeros_like(weight)} if self.momentum else {}

    def update(
        self, gradient: Tensor, weight: Tensor, state: State, rate: Tensor, step: Tensor
    ) -> tuple[Tensor, State]:
        if not self.momentum:
            return weight - rate * gradient, {}
        velocity = self.momentum * state["velocity"] + gradient
        return weight - rate * velocity, {"velocity": velocity}


class Adam(Rule):
    """m' = b1 m + (1 - b1) g;  v' = b2 v + (1 - b2) g²;  w' = w - rate m'/c1 / (sqrt(v'/c2) + eps).

    c1 = 1 - b1^t and c2 = 1 - b2^t, where t counts this optimizer's updates of w, from 1.
    """

    _is_known_to_read_step = True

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
        super().__init__(learning_rate, clip_norm=clip_norm, name=name)
        self.b1, self.b2 = real("b1", b1, below=1), real("b2", b2, below=1)
        self.eps = real("eps", eps)
        self._corrections: dict[tuple[Tensor, Tensor, DType], tuple[Tensor, Tensor]] = {}

    def init(self, weight: Variable) -> State:
        return {"m": ops.zeros_like(weight), "v": ops.zeros_like(weight)}

    def update(
        self, gradient: Tensor, weight: Tensor, state: State, rate: Tensor, step: Tensor
    ) -> tuple[Tensor, State]:
        rate, eps = self._corrected(rate, step, weight.dtype)
        m = self.b1 * state["m"] + (1 - self.b1) * gradient
        v = self.b2 * state["v"] + (1 - self.b2) * ops.square(gradient)
        return weight - rate * m / (ops.sqrt(v) + eps), {"m": m, "v": v}

    def _corrected(self, rate: Tensor, step: Tensor, dtype: DType) -> tuple[Tensor, Tensor]:
        """The rate and eps with the bias corrections folded in, which saves two divisions.

        They are computed for the whole vector that `step` is packed in, so that all variables share
        one kernel. A subclass may pass a step or a rate of its own, which is then taken as it is.
        """
        rate = _in_float64(rate)
        if step not in self._step_places or rate.shape:
            return self._correct(rate, step, dtype)
        steps, position = self._step_places[step]
        if (key := (rate, steps, dtype)) not in self._corrections:
            # With its factors multiplied for the whole vector, the rate needs no kernel of its own.
            first, *others = rate.inputs if rate.op is scalars.MULTIPLY else (rate,)
            rates = functools.reduce(operator.mul, others, ops.broadcast_to(first, steps.shape))
            self._corrections[key] = self._correct(rates, steps, dtype)
        rates, epsilons = self._corrections[key]
        return rates[position], epsilons[position]

    def _correct(self, rate: Tensor, step: Tensor, dtype: DType) -> tuple[Tensor, Tensor]:
        t = ops.cast(step, FLOAT64)
        c1, c2 = (-ops.expm1(t * (math.log(b) if b else -math.inf)) for b in (self.b1, self.b2))
        root = ops.sqrt(c2)
        return (rate * root / c1).astype(dtype), (self.eps * root).astype(dtype)


class AdamW(Adam):
    """`Adam` with decoupled weight decay: it starts from w (1 - rate weight_decay) in place of w.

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
        self.weight_decay, self.decays = real("weight_decay", weight_decay), _test("decays", decays)

    def update(
        self, gradient: Tensor, weight: Tensor, state: State, rate: Tensor, step: Tensor
    ) -> tuple[Tensor, State]:
        return super().update(gradient, _decayed(self, weight, rate), state, rate, step)


class Muon(AdamW):
    """Momentum whose step is made nearly orthogonal, for matrices; `AdamW` for all else.

    v' = momentum v + (1 - momentum) g;  u = momentum v' + (1 - momentum) g, or v' without
    `nesterov`;  w' = w (1 - rate weight_decay) - rate 0.2 sqrt(max(rows, columns)) O(u).
    O brings the singular values near 1, by `iterations` of Newton and Schulz. The factor before it
    makes the step about as large as AdamW's, so that one rate serves the whole model.

    The last axis of a variable is the columns, and the others together are the rows, as suits a
    convolution's kernel. `orthogonalizes` is a function that says which variables count as
    matrices. By default those do that have several rows and several columns, except embeddings.
    Each member of an `Ensemble` is treated as it would be alone.
    """

    def __init__(
        self,
        learning_rate: LearningRate,
        momentum: float = 0.95,
        *,
        nesterov: bool = True,
        iterations: int = 5,
        orthogonalizes: Callable[[Variable], bool] | None = None,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        decays: Callable[[Variable], bool] | None = None,
        clip_norm: float | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(
            learning_rate,
            b1,
            b2,
            eps,
            weight_decay=weight_decay,
            decays=decays,
            clip_norm=clip_norm,
            name=name,
        )
        self.momentum, self.nesterov = real("The momentum", momentum, below=1), nesterov
        self.iterations = integer("iterations", iterations, 1, 100)
        self.orthogonalizes = _test("orthogonalizes", orthogonalizes)

    def init(self, weight: Variable) -> State:
        member = one_member(weight)
        is_chosen = self.orthogonalizes(weight) if self.orthogonalizes else not is_embedding(member)
        if is_chosen and min(_as_matrix(member)) > 1:
            return {"velocity": ops.zeros_like(weight)}
        return super().init(weight)

    def update(
        self, gradient: Tensor, weight: Tensor, state: State, rate: Tensor, step: Tensor
    ) -> tuple[Tensor, State]:
        if "velocity" not in state:
            return super().update(gradient, weight, state, rate, step)
        if (variable := sparse_gradients.variable_behind(weight)) is not weight:
            complaint = (
                "has a sparse gradient, which Muon cannot orthogonalize. Leave it out of "
                "`orthogonalizes`, or make its gradient dense"
            )
            raise InvalidArgumentError(explain(variable, complaint))
        member = one_member(cast(Variable, variable))
        fresh, sizes = (1 - self.momentum) * gradient, _as_matrix(member)
        velocity = self.momentum * state["velocity"] + fresh
        direction = self.momentum * velocity + fresh if self.nesterov else velocity
        matrices = ops.reshape(direction, (*weight.shape[: weight.ndim - member.ndim], *sizes))
        change = _orthogonalized(matrices, self.iterations)
        change = ops.reshape(change, weight.shape) * (rate * (0.2 * math.sqrt(max(sizes))))
        return _decayed(self, weight, rate) - change, {"velocity": velocity}


class Lion(Rule):
    """w' = w (1 - rate weight_decay) - rate sign(b1 m + (1 - b1) g);  m' = b2 m + (1 - b2) g.

    Every element moves by the whole rate, so use a third to a tenth of Adam's. `decays` is as in
    `AdamW`.
    """

    def __init__(
        self,
        learning_rate: LearningRate,
        b1: float = 0.9,
        b2: float = 0.99,
        *,
        weight_decay: float = 0.0,
        decays: Callable[[Variable], bool] | None = None,
        clip_norm: float | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, clip_norm=clip_norm, name=name)
        self.b1, self.b2 = real("b1", b1, below=1), real("b2", b2, below=1)
        self.weight_decay, self.decays = real("weight_decay", weight_decay), _test("decays", decays)

    def init(self, weight: Variable) -> State:
        return {"m": ops.zeros_like(weight)}

    def update(
        self, gradient: Tensor, weight: Tensor, state: State, rate: Tensor, step: Tensor
    ) -> tuple[Tensor, State]:
        direction = ops.sign(self.b1 * state["m"] + (1 - self.b1) * gradient)
        m = self.b2 * state["m"] + (1 - self.b2) * gradient
        return _decayed(self, weight, rate) - rate * direction, {"m": m}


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
        super().__init__(learning_rate, clip_norm=clip_norm, name=name)
        self.decay, self.eps = real("decay", decay, below=1), real("eps", eps)
        self.momentum, self.centered = real("The momentum", momentum, below=1), centered

    def init(self, weight: Variable) -> State:
        is_needed = {"square": True, "m": self.centered, "velocity": self.momentum}
        return {key: ops.zeros_like(weight) for key in is_needed if is_needed[key]}

    def update(
        self, gradient: Tensor, weight: Tensor, state: State, rate: Tensor, step: Tensor
    ) -> tuple[Tensor, State]:
        spread = self.decay * state["square"] + (1 - self.decay) * ops.square(gradient)
        new = {"square": spread}
        if self.centered:
            new["m"] = self.decay * state["m"] + (1 - self.decay) * gradient
            spread = ops.maximum(spread - ops.square(new["m"]), 0)  # Rounding can take it below 0.
        direction = gradient / (ops.sqrt(spread) + self.eps)
        if self.momentum:
            new["velocity"] = direction = self.momentum * state["velocity"] + direction
        return weight - rate * direction, new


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
        super().__init__(learning_rate, clip_norm=clip_norm, name=name)
        self.initial_sum, self.eps = real("initial_sum", initial_sum), real("eps", eps)

    def init(self, weight: Variable) -> State:
        return {"square": ops.zeros_like(weight) + self.initial_sum}

    def update(
        self, gradient: Tensor, weight: Tensor, state: State, rate: Tensor, step: Tensor
    ) -> tuple[Tensor, State]:
        total = state["square"] + ops.square(gradient)
        return weight - rate * gradient / (ops.sqrt(total) + self.eps), {"square": total}


def _test(what: str, given: Callable[[Variable], bool] | None) -> Callable[[Variable], bool] | None:
    if not (given is None or callable(given)):
        raise InvalidArgumentError(f"{what} must be a function of a variable, not {given!r}.")
    return given


def _decayed(rule: AdamW | Lion, weight: Tensor, rate: Tensor) -> Tensor:
    if rule.decays is None or rule.decays(sparse_gradients.variable_behind(weight)):
        return weight * (1 - _in_float64(rate) * rule.weight_decay).astype(weight.dtype)
    return weight


def _as_matrix(weight: Tensor) -> tuple[int, int]:
    *rows, columns = (size or 0 for size in (1, 1, *weight.shape))
    return math.prod(rows), columns


def _orthogonalized(x: Tensor, iterations: int) -> Tensor:
    """The matrices `x` with their singular values moved to about 0.7 to 1.2, unless they are tiny.

    The polynomial is that of Muon's authors, which gives up converging to rise steeply from 0.
    """
    is_tall = (x.shape[-2] or 0) > (x.shape[-1] or 0)
    x = x / ops.maximum(vector_norm(x, axis=(-2, -1), keepdims=True), 1e-7)
    for _ in range(iterations):
        gram = x.mT @ x if is_tall else x @ x.mT
        factor = 2.0315 * (gram @ gram) - 4.775 * gram
        x = 3.4445 * x + (x @ factor if is_tall else factor @ x)
    return x


def _in_float64(rate: Tensor) -> Tensor:
    """The rate as it was before it was rounded to the weight's dtype."""
    if isinstance(rate, Tensor) and rate.op is scalars.CAST and rate.inputs[0].dtype == FLOAT64:
        return rate.inputs[0]
    return ops.cast(rate, FLOAT64)
