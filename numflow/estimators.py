"""Multi-layer perceptrons as scikit-learn estimators. It needs the `sklearn` extra.

numflow trains them. A fitted one is NumPy arrays, so it pickles and predicts without compiling.
"""

from __future__ import annotations

import abc
import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from scipy import special
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import r2_score
from sklearn.model_selection import train_test_split
from sklearn.utils import check_array, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

import numflow as nf
from numflow._arguments import integer, real
from numflow._memory import Array, require
from numflow.errors import InvalidArgumentError, NonFiniteError
from numflow.graph.shapes import as_tuple

__all__ = ["MLPClassifier", "MLPRegressor"]

# Each on tensors, and on arrays.
_ACTIVATIONS: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    "identity": (nf.identity, np.asarray),
    "logistic": (nf.nn.sigmoid, special.expit),
    "tanh": (nf.tanh, np.tanh),
    "relu": (nf.nn.relu, lambda x: np.maximum(x, 0)),
}
_AUTO_BATCH = 200
_STRETCH = 64  # The most epochs between two returns to Python.


def _forward(x: Any, weights: Sequence[Any], activation: Callable[[Any], Any]) -> Any:
    """`weights` has each layer's matrix, then its bias."""
    for i in range(0, len(weights), 2):
        x = (activation(x) if i else x) @ weights[i] + weights[i + 1]
    return x


class _Perceptron(BaseEstimator, abc.ABC):  # type: ignore[misc]
    def __init__(
        self,
        hidden_layer_sizes: int | Sequence[int] = (100,),
        activation: str = "relu",
        *,
        solver: str = "adam",
        alpha: float = 1e-4,
        batch_size: int | str = "auto",
        learning_rate_init: float = 1e-3,
        max_iter: int = 200,
        shuffle: bool = True,
        random_state: Any = None,
        tol: float = 1e-4,
        verbose: bool = False,
        momentum: float = 0.9,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        n_iter_no_change: float = 10,
        device: str = "cpu",
        threads: int | None = None,
    ) -> None:
        self.hidden_layer_sizes, self.activation = hidden_layer_sizes, activation
        self.solver, self.alpha, self.batch_size = solver, alpha, batch_size
        self.learning_rate_init, self.momentum = learning_rate_init, momentum
        self.beta_1, self.beta_2, self.epsilon = beta_1, beta_2, epsilon
        self.max_iter, self.tol, self.n_iter_no_change = max_iter, tol, n_iter_no_change
        self.early_stopping, self.validation_fraction = early_stopping, validation_fraction
        self.shuffle, self.random_state, self.verbose = shuffle, random_state, verbose
        self.device, self.threads = device, threads

    @abc.abstractmethod
    def _losses(self, outputs: nf.Tensor, targets: nf.Tensor) -> nf.Tensor:
        """One for each row."""

    @abc.abstractmethod
    def _score(self, outputs: Array, targets: Array) -> float: ...

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coefs_")

    def _validate(self, X: Any, y: Any, **options: Any) -> Any:
        if hasattr(self, "coefs_"):  # A fit that fails must not leave new classes on old weights.
            del self.coefs_
        return validate_data(self, X, y, dtype=np.float32, order="C", **options)

    def _outputs(self, X: Any) -> Array:
        check_is_fitted(self)
        X = validate_data(self, X, dtype=np.float64, reset=False)
        weights = [*itertools.chain(*zip(self.coefs_, self.intercepts_, strict=True))]
        return np.asarray(_forward(X, weights, _ACTIVATIONS[self._fitted_activation][1]))

    def _initial_weights(self, inputs: int, outputs: int, rows: int, random: Any) -> list[Array]:
        """Glorot's uniform weights and biases, if a fit with batches of `rows` has the memory."""
        if self.activation not in list(_ACTIVATIONS):
            known = ", ".join(map(repr, _ACTIVATIONS))
            raise InvalidArgumentError(f"activation must be {known}, not {self.activation!r}.")
        hidden = [integer("hidden_layer_sizes", n, 1) for n in as_tuple(self.hidden_layer_sizes)]
        layers = list(itertools.pairwise([inputs, *hidden, outputs]))
        count = sum(map(math.prod, layers))
        copies = 5 + (2 if self.solver == "adam" else 1) + bool(self.early_stopping)
        require(
            4 * (copies * count + rows * (inputs + 2 * sum(hidden) + outputs)),
            f"Fitting {count:,} weights {{}}; lower hidden_layer_sizes or batch_size.".format,
        )
        weights = []
        for shape in layers:
            bound = math.sqrt((2 if self.activation == "logistic" else 6) / sum(shape))
            sizes = shape, shape[1]
            weights += [random.uniform(-bound, bound, size).astype(np.float32) for size in sizes]
        return weights

    def _optimizer(self) -> Any:
        rate = real("learning_rate_init", self.learning_rate_init)
        if self.solver == "sgd":
            return nf.optimizers.SGD(rate, self.momentum)
        if self.solver != "adam":
            raise InvalidArgumentError(f"solver must be 'adam' or 'sgd', not {self.solver!r}.")
        b1, b2 = real("beta_1", self.beta_1, below=1), real("beta_2", self.beta_2, below=1)
        return nf.optimizers.Adam(rate, b1, b2, real("epsilon", self.epsilon))

    def _step(self, data: Any, weights: list[nf.Variable]) -> tuple[nf.Operation, nf.Variable]:
        """A training step, and the sum of the losses in each epoch of a stretch."""
        x, y = data.next()
        alpha, rows = real("alpha", self.alpha), nf.cast(nf.shape(x)[0], "float32")
        loss = nf.sum(self._losses(_forward(x, weights, _ACTIVATIONS[self.activation][0]), y))
        slopes: list[Any] = nf.gradients(loss / rows, weights)
        loss /= math.prod(y.shape[1:])  # As scikit-learn reports it: a mean over the outputs.
        if alpha:  # Added by hand, the penalty's gradient fuses into the update.
            slopes[::2] = (
                g + alpha / rows * w for g, w in zip(slopes[::2], weights[::2], strict=True)
            )
            loss += alpha / 2 * sum(nf.sum(nf.square(w)) for w in weights[::2])
        totals = nf.Variable(np.zeros(_STRETCH), trainable=False)
        epoch = x.graph.global_step // data.steps_per_epoch % _STRETCH
        count = totals.assign_add(nf.where(epoch == np.arange(_STRETCH), loss, 0))
        update = self._optimizer().apply_gradients(zip(slopes, weights, strict=True))
        return nf.group(update, count), totals

    def _train(self, X: Array, y: Array, width: int) -> Self:
        random = check_random_state(self.random_state)
        is_auto = isinstance(self.batch_size, str) and self.batch_size == "auto"
        batch = _AUTO_BATCH if is_auto else integer("batch_size", self.batch_size, 1)
        batch = min(batch, len(X))
        initial, held = self._initial_weights(X.shape[1], width, batch, random), None
        if self.early_stopping:
            share = real("validation_fraction", self.validation_fraction, below=1)
            if share * len(y) <= 1:
                raise InvalidArgumentError("validation_fraction holds out fewer than two rows.")
            strata = y if is_classifier(self) else None
            X, X_held, y, y_held = train_test_split(
                X, y, test_size=share, random_state=random, stratify=strata
            )
            held = X_held, y_held
        data = nf.data.Dataset((X, y)).repeat().batch(batch)
        with nf.Graph(seed=int(random.randint(2**31))) as graph:
            variables = [nf.Variable(array) for array in initial]
            step, totals = self._step(data.shuffle() if self.shuffle else data, variables)
        with nf.Session(graph, device=self.device, threads=self.threads) as session:

            def run(done: int, epochs: int) -> list[float]:
                session.set({totals: np.zeros(_STRETCH)})
                session.loop(step, epochs * data.steps_per_epoch)
                return list(map(float, np.roll(session.get(totals), -done)[:epochs] / len(X)))

            weights = self._converge(run, lambda: session.get(variables), held)
        self._fitted_activation, self.n_outputs_ = self.activation, width
        self.coefs_, self.intercepts_ = weights[::2], weights[1::2]
        return self

    def _converge(
        self, run: Callable[[int, int], list[float]], read: Callable[[], list[Array]], held: Any
    ) -> list[Array]:
        """Runs epochs until the loss, or the score on `held`, has stopped improving."""
        tol, patience = real("tol", self.tol), self.n_iter_no_change
        patience = patience if patience == math.inf else integer("n_iter_no_change", patience, 1)
        limit, losses = integer("max_iter", self.max_iter, 1), list[float]()
        scores, best, best_weights, stalled = [], -math.inf, None, 0
        for done in range(limit):
            if done == len(losses):  # So many epochs are sure to come, whatever their losses.
                sure = min(patience + 1 - stalled, limit - done, _STRETCH)
                losses += run(done, 1 if held or self.verbose else int(sure))
            loss = losses[done]
            weights = read() if held else []
            self._require_finite(loss, *weights)
            if held:
                scores.append(self._held_out_score(weights, *held))
            if self.verbose:
                note = f", validation score = {scores[-1]:.6f}" if held else ""
                print(f"Iteration {done + 1}, loss = {loss:.8f}{note}")
            merit = scores[-1] if held else -loss
            stalled = stalled + 1 if merit < best + tol else 0
            if merit > best:
                best, best_weights = merit, weights
            if stalled > patience:
                break
        else:
            message = f"Training reached max_iter={self.max_iter} epochs before it converged."
            warnings.warn(message, ConvergenceWarning, stacklevel=4)
        self._require_finite(*(weights := best_weights or read()))
        self.loss_curve_, self.loss_, self.n_iter_ = losses, losses[-1], len(losses)
        self.best_loss_ = None if held else -best
        self.best_validation_score_ = best if held else None
        self.validation_scores_ = scores or None
        return weights

    def _held_out_score(self, weights: list[Array], X: Array, y: Array) -> float:
        """Weights that are still finite may already overflow the outputs, or the score."""
        with np.errstate(all="ignore"):
            self._require_finite(outputs := _forward(X, weights, _ACTIVATIONS[self.activation][1]))
            self._require_finite(score := self._score(outputs, y))
        return score

    @staticmethod
    def _require_finite(*values: Any) -> None:
        if not all(np.isfinite(value).all() for value in values):
            raise NonFiniteError("Training diverged. Scale the data, or lower learning_rate_init.")


class MLPClassifier(ClassifierMixin, _Perceptron):  # type: ignore[misc]
    """A perceptron that minimises the cross-entropy, with the parameters of scikit-learn's.

    `device` and `threads` are as for a `Session`.
    """

    def fit(self, X: Any, y: Any) -> Self:
        """Trains from new weights. `y` has a label of any kind for each row."""
        X, y = self._validate(X, y)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if (count := len(self.classes_)) < 2:
            raise InvalidArgumentError(f"y has one class, {y[:1].tolist()[0]!r}; it needs two.")
        return self._train(X, labels, count if count > 2 else 1)

    def predict(self, X: Any) -> Array:
        """The most probable label of each row."""
        logits = self._logits(self._outputs(X))
        return np.asarray(self.classes_[logits.argmax(1)])

    def predict_proba(self, X: Any) -> Array:
        """For each row, the probability of each of `classes_`."""
        return np.asarray(special.softmax(self._logits(self._outputs(X)), 1))

    def predict_log_proba(self, X: Any) -> Array:
        """The logarithm of `predict_proba`, without its underflow."""
        return np.asarray(special.log_softmax(self._logits(self._outputs(X)), 1))

    @staticmethod
    def _logits(outputs: Array) -> Array:
        """Two classes have one output, which is the second's lead."""
        return np.pad(outputs, ((0, 0), (1, 0))) if outputs.shape[1] == 1 else outputs

    def _losses(self, outputs: nf.Tensor, targets: nf.Tensor) -> nf.Tensor:
        if outputs.shape[1] == 1:
            return nf.nn.sigmoid_cross_entropy(outputs, targets)
        return nf.nn.softmax_cross_entropy(outputs, targets)

    def _score(self, outputs: Array, targets: Array) -> float:
        return float(np.mean(self._logits(outputs).argmax(1) == targets))


class MLPRegressor(RegressorMixin, _Perceptron):  # type: ignore[misc]
    """A perceptron that minimises half the squared error, with the parameters of scikit-learn's.

    `device` and `threads` are as for a `Session`.
    """

    def fit(self, X: Any, y: Any) -> Self:
        """Trains from new weights. `y` has one number, or a row of them, for each row."""
        X, y = self._validate(X, y, multi_output=True, y_numeric=True)
        self._is_flat = y.ndim == 1
        targets = check_array(y.reshape(len(y), -1), dtype=np.float32, input_name="y")
        return self._train(X, targets, targets.shape[1])

    def predict(self, X: Any) -> Array:
        """With as many axes as the `y` that it was fitted on."""
        outputs = self._outputs(X)
        return outputs[:, 0] if self._is_flat else outputs

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _losses(self, outputs: nf.Tensor, targets: nf.Tensor) -> nf.Tensor:
        return nf.sum(nf.square(outputs - targets), 1) / 2

    def _score(self, outputs: Array, targets: Array) -> float:
        return float(r2_score(targets.astype(float), outputs.astype(float)))
