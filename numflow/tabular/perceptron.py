"""A multi-layer perceptron that is initialised, penalised and stopped as scikit-learn's is.

Its weights are a list of arrays: each layer's matrix, followed by that layer's bias.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from numflow import nn, optimizers
from numflow._memory import Array, require
from numflow.data import Dataset
from numflow.errors import NonFiniteError
from numflow.graph.core import Graph, Operation, Tensor, Variable
from numflow.hooks import Hook, SessionRunContext
from numflow.ops import api as ops
from numflow.tabular import fitting
from numflow.tabular.settings import Hardware
from numflow.transforms import reverse

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": ops.identity,
    "logistic": nn.sigmoid,
    "tanh": ops.tanh,
    "relu": nn.relu,
}
_MAX_STRETCH = 64  # A stretch is the epochs that run between two returns to Python.

Scorer = Callable[[list[Array]], float]  # From weights to their held-out score; higher is better.


@dataclass(frozen=True, kw_only=True)
class PerceptronSettings:
    """A perceptron's shape, and how it is trained.

    Attributes:
        widths: The number of inputs, then the number of units in each layer.
        loss: A function of outputs and targets that gives one loss for each row.
        alpha: The strength of the L2 penalty, which is divided by the batch size.
        patience: Training stops once more epochs than this in a row have not improved by `tol`.
    """

    widths: Sequence[int]
    activation: str
    loss: Callable[[Tensor, Tensor], Tensor]
    alpha: float
    optimizer: Any
    batch_size: int
    shuffle: bool
    max_epochs: int
    tol: float
    patience: float
    hardware: Hardware


@dataclass
class FittedPerceptron:
    """The outcome of training.

    Attributes:
        weights: Those of the best epoch if there are held-out scores, or else of the last.
        losses, scores: Each epoch's training loss and, if it is measured, held-out score.
        converged: Whether training stopped for lack of improvement, not at `max_epochs`.
    """

    weights: list[Array] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    converged: bool = False


def forward(x: Any, weights: Sequence[Any], activation: Callable[[Any], Any]) -> Any:
    """Computes the network's outputs, from tensors or from arrays."""
    for i in range(0, len(weights), 2):
        x = (activation(x) if i else x) @ weights[i] + weights[i + 1]
    return x


def require_memory(settings: PerceptronSettings, keeps_best: bool) -> None:
    """Raises `ResourceExhaustedError` if training would not fit in the free memory."""
    inputs, *hidden, outputs = settings.widths
    count = sum(map(math.prod, itertools.pairwise(settings.widths)))
    copies = 5 + (2 if isinstance(settings.optimizer, optimizers.Adam) else 1) + keeps_best
    require(
        4 * (copies * count + settings.batch_size * (inputs + 2 * sum(hidden) + outputs)),
        f"Fitting {count:,} weights {{}}; lower hidden_layer_sizes or batch_size.".format,
    )


def initial_weights(settings: PerceptronSettings, random: np.random.RandomState) -> list[Array]:
    """Draws Glorot-uniform weights and biases, in the order in which scikit-learn does."""
    weights = []
    for shape in itertools.pairwise(settings.widths):
        bound = math.sqrt((2 if settings.activation == "logistic" else 6) / sum(shape))
        sizes = shape, shape[1]
        weights += [random.uniform(-bound, bound, size).astype(np.float32) for size in sizes]
    return weights


def train(
    x: Array,
    y: Array,
    initial: list[Array],
    settings: PerceptronSettings,
    *,
    seed: int,
    score: Scorer | None = None,
    on_epoch: Callable[[FittedPerceptron], None] | None = None,
) -> FittedPerceptron:
    """Trains from the `initial` weights until the loss, or else `score`, stops improving.

    `seed` decides the order of the rows. `on_epoch` is given the history after each epoch.
    """
    data = Dataset((x, y)).repeat().batch(settings.batch_size)
    with Graph(seed=seed):
        variables = [Variable(array) for array in initial]
        step, totals = _step(data.shuffle() if settings.shuffle else data, variables, settings)
    hook = _Convergence(settings, variables, totals, len(x), score, on_epoch)
    fitting.fit(step, [hook], settings.hardware, plugins=False)
    return hook.fitted


def require_finite(*values: Any) -> None:
    """Raises `NonFiniteError`, with advice, if any of `values` holds an infinity or NaN."""
    if not all(np.isfinite(value).all() for value in values):
        raise NonFiniteError("Training diverged. Scale the data, or lower learning_rate_init.")


def _step(
    data: Any, weights: list[Variable], settings: PerceptronSettings
) -> tuple[Operation, Variable]:
    """Builds the training op, and a ring buffer in which that op sums each epoch's losses."""
    x, y = data.next()
    alpha, rows = settings.alpha, ops.cast(ops.shape(x)[0], "float32")
    loss = ops.sum(settings.loss(forward(x, weights, ACTIVATIONS[settings.activation]), y))
    gradients: list[Any] = reverse.gradients(loss / rows, weights)
    loss /= math.prod(y.shape[1:])  # scikit-learn reports the mean over the outputs.
    if alpha:  # The penalty's gradient is added by hand, so that it fuses into the update.
        pairs = zip(gradients[::2], weights[::2], strict=True)
        gradients[::2] = (g + alpha / rows * w for g, w in pairs)
        loss += alpha / 2 * sum(ops.sum(ops.square(w)) for w in weights[::2])
    totals = Variable(np.zeros(_MAX_STRETCH), trainable=False)
    epoch = x.graph.global_step // data.steps_per_epoch % _MAX_STRETCH
    add_loss = totals.assign_add(ops.where(epoch == np.arange(_MAX_STRETCH), loss, 0))
    update = settings.optimizer.apply_gradients(zip(gradients, weights, strict=True))
    return ops.group(update, add_loss), totals


class _Convergence(Hook):
    """Records each epoch in `fitted`, and stops training by scikit-learn's rule.

    The hook is due only at the first epoch that could be the last, unless `score` or `on_epoch`
    needs every epoch. It reads the losses of the epochs in between from `totals`.
    """

    def __init__(
        self,
        settings: PerceptronSettings,
        variables: list[Variable],
        totals: Variable,
        rows: int,
        score: Scorer | None,
        on_epoch: Callable[[FittedPerceptron], None] | None,
    ) -> None:
        self._settings, self._weights, self._totals, self._rows = settings, variables, totals, rows
        self._score, self._on_epoch = score, on_epoch
        self._steps_per_epoch = -(-rows // settings.batch_size)
        self._best, self._stalled_epochs = -math.inf, 0
        self.fitted = FittedPerceptron()
        self._stretch = self._next_stretch()

    def next_due(self, step: int) -> int:
        return (len(self.fitted.losses) + self._stretch) * self._steps_per_epoch

    def after_session_run(self, run_context: SessionRunContext, run_result: Any) -> None:
        session, fitted = run_context.session, self.fitted
        totals = np.roll(session.get(self._totals), -len(fitted.losses))[: self._stretch]
        for loss in (totals / self._rows).tolist():
            self._record_epoch(loss, session.get(self._weights) if self._score else [])
        fitted.converged = self._stalled_epochs > self._settings.patience
        if fitted.converged or len(fitted.losses) == self._settings.max_epochs:
            fitted.weights = fitted.weights or session.get(self._weights)
            require_finite(*fitted.weights)
            run_context.request_stop()
        else:
            session.set({self._totals: np.zeros(_MAX_STRETCH)})
            self._stretch = self._next_stretch()

    def _next_stretch(self) -> int:
        """The number of epochs to run before the hook is due again."""
        if self._score or self._on_epoch:
            return 1
        until_stalled = self._settings.patience + 1 - self._stalled_epochs
        remaining = self._settings.max_epochs - len(self.fitted.losses)
        return int(min(until_stalled, remaining, _MAX_STRETCH))

    def _record_epoch(self, loss: float, weights: list[Array]) -> None:
        require_finite(loss, *weights)
        self.fitted.losses.append(loss)
        merit = -loss
        if self._score:
            self.fitted.scores.append(merit := self._score(weights))
        if self._on_epoch:
            self._on_epoch(self.fitted)
        is_stalled = merit < self._best + self._settings.tol
        self._stalled_epochs = self._stalled_epochs + 1 if is_stalled else 0
        if merit > self._best:
            self._best, self.fitted.weights = merit, weights
