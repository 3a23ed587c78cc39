"""L-BFGS: a quasi-Newton optimizer, which evaluates the loss again within each update."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np

from numflow._arguments import integer
from numflow.declarations.training_ops import Update
from numflow.errors import InvalidArgumentError
from numflow.graph.build import error_context
from numflow.graph.core import Graph, Node, Operation, Tensor, Variable
from numflow.graph.dtypes import FLOAT64
from numflow.ops import api as ops
from numflow.ops import sources
from numflow.ops.stateful import hashing, state
from numflow.optimizers.contribution import Pairs, StepSpec, tensors_of
from numflow.optimizers.optimizer import Optimizer
from numflow.optimizers.quasi_newton import line_search
from numflow.optimizers.quasi_newton.line_search import Point
from numflow.optimizers.quasi_newton.trials import at_trial
from numflow.optimizers.variants import Variant
from numflow.transforms.reverse import gradients


class LBFGS(Optimizer):
    """Limited-memory BFGS with a strong-Wolfe line search, for smooth losses on a whole dataset.

    Each run of its op is one iteration. It evaluates the loss at trial points, on that run's batch
    and random draws, and moves only to a point where the loss is finite and lower, and all checks
    hold. If it finds none, it leaves the variables alone and forgets its history.

    Args:
        history: How many past steps it remembers. Each takes twice the memory of the variables.
        max_evaluations: The most trial points in one iteration.
        name: The prefix of the state's names.
    """

    def __init__(
        self, *, history: int = 20, max_evaluations: int = 25, name: str | None = None
    ) -> None:
        super().__init__(name)
        self.history = integer("history", history, 1)
        self.max_evaluations = integer("max_evaluations", max_evaluations, 1)
        self._state: dict[str, Variable] = {}

    @property
    def evaluations(self) -> Variable:
        """An int64 variable that counts the trial points of all iterations so far."""
        self._latest_update("evaluations")
        return self._kept("evaluations", dtype="int64")

    def apply_gradients(
        self,
        pairs: Iterable[tuple[Any, Variable]],
        *,
        advance_step: bool = True,
        name: str | None = None,
    ) -> Operation:
        """As for any optimizer, but only for unaltered gradients from `compute_gradients`."""
        in_context, pairs = error_context("LBFGS", name), list(pairs)
        if self._update is not None:
            raise InvalidArgumentError(in_context("has the history of one loss; make one for each"))
        given = (pair[0] for pair in pairs if isinstance(pair, tuple | list) and len(pair) == 2)
        losses = {self._gradient_losses.get(g) if isinstance(g, Tensor) else None for g in given}
        if None in losses or len(losses) > 1:
            complaint = "searches along one loss, so it takes only its own gradients; use minimize"
            raise InvalidArgumentError(in_context(complaint))
        return super().apply_gradients(pairs, advance_step=advance_step, name=name)

    def _gradients_of(self, loss: Tensor, variables: list[Variable]) -> Pairs:
        """Dense gradients, even for a sparse embedding, since a step moves all of its rows."""
        found = zip(gradients(loss, variables), variables, strict=True)
        pairs: Pairs = [(g, w) for g, w in found if g is not None]
        self._gradient_losses |= {tensors_of(g)[-1]: loss for g, _ in pairs}
        return pairs

    def _scheduled_rate(self, graph: Graph) -> Tensor:
        """The first step of each line search."""
        return ops.identity(self.lr_scale)

    def _apply(self, spec: StepSpec) -> Variant:
        pairs, effects = spec.without_frozen(spec.pairs), list[Node]()
        update = Update(self, pairs, spec.rate, spec.loss)
        if pairs:
            assert spec.loss is not None
            weights = [w for _, w in pairs]
            moved, effects = self._iteration(
                spec.loss, [cast(Tensor, g) for g, _ in pairs], weights, spec.rate
            )
            effects += (w.assign(new) for new, w in zip(moved, weights, strict=True))
            update = update._replace(new_weights=tuple(zip(moved, weights, strict=True)))
        if spec.advance_step:
            effects.append(state.tick(spec.rate.graph.global_step))
        return Variant(effects, update)

    def _iteration(
        self, loss: Tensor, slopes: list[Tensor], weights: list[Variable], rate: Tensor
    ) -> tuple[list[Tensor], list[Node]]:
        """The new weights, and the writes of the optimizer's state."""
        history, loss = _History(self, weights), ops.reshape(loss, ())
        direction = history.direction(slopes)
        resolution = max(float(np.finfo(x.dtype).eps) for x in (loss, *weights))

        def along(step: Tensor) -> list[Tensor]:
            return [w + step.astype(w.dtype) * d for w, d in zip(weights, direction, strict=True)]

        def point(step: Tensor, loss: Tensor, slopes: list[Tensor]) -> Point:
            return Point(step, loss.astype(FLOAT64), _dot(slopes, direction))

        def evaluate(step: Tensor) -> tuple[Point, list[Tensor]]:
            trial: dict[Tensor, Tensor] = dict(zip(weights, along(step), strict=True))
            (value, *found), is_valid = at_trial([loss, *slopes], trial)
            return point(step, ops.where(is_valid, value, np.nan), found), found

        start = point(sources.scalar(0, FLOAT64, loss.graph), loss, slopes)
        end = line_search.search(evaluate, start, slopes, rate, self.max_evaluations, resolution)
        has_moved = end.best.step > 0
        moved = [
            ops.where(has_moved, x, w) for x, w in zip(along(end.best.step), weights, strict=True)
        ]
        steps = [new - old for new, old in zip(moved, weights, strict=True)]
        changes = [new - old for new, old in zip(end.gradients, slopes, strict=True)]
        least = resolution * end.best.step * -start.slope
        count = self._kept("evaluations", dtype="int64").assign_add(end.evaluations)
        return moved, [*history.writes(steps, changes, has_moved, least), count]

    def _kept(self, role: str, shape: Sequence[Any] = (), dtype: Any = FLOAT64) -> Variable:
        """A variable of the state, which is made on first use and starts as zeros."""
        if role not in self._state:
            self._state[role] = self._new_variable(role, ops.zeros(shape, dtype))
        return self._state[role]


class _History:
    """The past steps S and changes of the gradient Y, as rows of a ring, and their products.

    The inverse Hessian has the compact form of Byrd, Nocedal and Schnabel (1994), which needs a few
    matrix-vector products and no loop. R is the part of S Y' in which the step is not later than
    the change. Its inverse is kept, and has zeros for the rows of the ring that are not in use.
    """

    def __init__(self, optimizer: LBFGS, weights: list[Variable]) -> None:
        kept, size = optimizer._kept, optimizer.history
        self._size = size
        self._steps, self._changes = (
            [kept(f"{w.name}/{role}", (size, *w.shape), w.dtype) for w in weights]
            for role in ("steps", "changes")
        )
        self._inverse, self._gram = kept("inverse", (size, size)), kept("gram", (size, size))
        self._curvatures, self._scale = kept("curvatures", (size,)), kept("scale")
        self._count, self._owners = kept("count", dtype="int64"), kept("owners", dtype="int64")
        # The history is void once a variable has been frozen or unfrozen.
        self._key = hashing.path_key("\n".join(w.name for w in weights))
        self._is_valid = (self._owners == self._key) & (self._scale > 0)
        self._valid_inverse = ops.where(self._is_valid, self._inverse, 0)

    def direction(self, slopes: list[Tensor]) -> list[Tensor]:
        """Minus the inverse Hessian times the gradient. With no history it has the length 1."""
        scale = ops.where(self._is_valid, self._scale, 1 / ops.sqrt(_dot(slopes, slopes)))
        p = _times(self._valid_inverse, _row_dots(self._steps, slopes))
        r = scale * (_times(self._gram, p) - _row_dots(self._changes, slopes))
        q = _times(self._valid_inverse.T, self._curvatures * p + r)
        return [
            _combined(scale * p, y) - _combined(q, s) - scale.astype(g.dtype) * g
            for g, s, y in zip(slopes, self._steps, self._changes, strict=True)
        ]

    def writes(
        self, steps: list[Tensor], changes: list[Tensor], has_moved: Tensor, least: Tensor
    ) -> list[Node]:
        """The ops that add a pair in place of the oldest, if its curvature is above `least`."""
        curvature, squares = _dot(steps, changes), _dot(changes, changes)
        slot = self._count % self._size
        is_new = sources.iota([self._size]) == slot
        is_replaced = is_new | is_new[:, None]
        others = ops.where(is_replaced, 0, self._valid_inverse)
        column = (
            is_new.astype(FLOAT64) - _times(others, _row_dots(self._steps, changes))
        ) / curvature
        products = ops.where(is_new, squares, _row_dots(self._changes, changes))
        is_used = has_moved & (curvature > least) & ops.all(ops.isfinite(column + products))
        inverse = ops.where(
            is_used, ops.where(is_new, column[:, None], others), self._valid_inverse
        )
        gram = ops.where(is_new, products[:, None], products)
        scale = ops.where(has_moved & self._is_valid, self._scale, 0)
        rows = zip(self._steps + self._changes, steps + changes, strict=True)
        return [
            self._inverse.assign(inverse),
            self._gram.assign(ops.where(is_used & is_replaced, gram, self._gram)),
            self._curvatures.assign(ops.where(is_used & is_new, curvature, self._curvatures)),
            self._scale.assign(ops.where(is_used, curvature / squares, scale)),
            self._count.assign_add(is_used.astype("int64")),
            self._owners.assign(self._key),
            *(state.write_rows(ring, slot[None], row[None], is_used) for ring, row in rows),
        ]


def _total(terms: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.add, terms)


def _dot(xs: Sequence[Tensor], ys: Sequence[Tensor]) -> Tensor:
    """The float64 inner product of two vectors that each have a part for each variable."""
    pairs = zip(xs, ys, strict=True)
    return _total(ops.sum(x.astype(FLOAT64) * y.astype(FLOAT64)) for x, y in pairs)


def _row_dots(rings: Sequence[Tensor], xs: Sequence[Tensor]) -> Tensor:
    """The inner product of each row of the history with a vector."""
    pairs = zip(rings, xs, strict=True)
    return _total(_times(_matrix(ring), x.reshape(-1)).astype(FLOAT64) for ring, x in pairs)


def _combined(factors: Tensor, ring: Tensor) -> Tensor:
    """The sum of the rows of `ring`, each times its factor."""
    return ops.sum(factors.astype(ring.dtype)[:, None] * _matrix(ring), 0).reshape(ring.shape[1:])


def _matrix(ring: Tensor) -> Tensor:
    return ring.reshape(ring.shape[0], -1)


def _times(matrix: Tensor, vector: Tensor) -> Tensor:
    return ops.sum(matrix * vector, 1)
