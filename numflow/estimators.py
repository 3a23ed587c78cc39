"""Multi-layer perceptrons as scikit-learn estimators. This module needs the `sklearn` extra.

`numflow.tabular.perceptron` trains them. A fitted estimator holds only NumPy arrays, so it pickles
and predicts without compiling anything.
"""

from __future__ import annotations

import abc
import functools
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

from numflow import nn, optimizers
from numflow._arguments import integer, real
from numflow._memory import Array
from numflow.errors import InvalidArgumentError
from numflow.graph.core import Tensor
from numflow.graph.shapes import as_tuple
from numflow.ops import api as ops
from numflow.tabular import perceptron
from numflow.tabular.perceptron import FittedPerceptron, PerceptronSettings
from numflow.tabular.settings import Hardware

__all__ = ["MLPClassifier", "MLPRegressor"]

# `perceptron.ACTIVATIONS` on arrays, for predicting.
_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "identity": np.asarray,
    "logistic": special.expit,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
}
_AUTO_BATCH = 200


class _Perceptron(BaseEstimator, abc.ABC):  # type: ignore[misc]
    """The parameters, validation and fitted attributes that the two estimators share."""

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
    def _losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Builds the loss of each row."""

    @abc.abstractmethod
    def _score(self, outputs: Array, targets: Array) -> float:
        """Scores the outputs for held-out rows; higher is better."""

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
        return np.asarray(perceptron.forward(X, weights, _ACTIVATIONS[self._fitted_activation]))

    def _settings(self, X: Array, outputs: int) -> PerceptronSettings:
        """Checks the estimator's parameters, and translates them for the library."""
        if self.activation not in list(_ACTIVATIONS):
            known = ", ".join(map(repr, _ACTIVATIONS))
            raise InvalidArgumentError(f"activation must be {known}, not {self.activation!r}.")
        hidden = [integer("hidden_layer_sizes", n, 1) for n in as_tuple(self.hidden_layer_sizes)]
        is_auto = isinstance(self.batch_size, str) and self.batch_size == "auto"
        batch_size = _AUTO_BATCH if is_auto else integer("batch_size", self.batch_size, 1)
        patience = self.n_iter_no_change
        return PerceptronSettings(
            widths=[X.shape[1], *hidden, outputs],
            activation=self.activation,
            loss=self._losses,
            alpha=real("alpha", self.alpha),
            optimizer=self._optimizer(),
            batch_size=min(batch_size, len(X)),
            shuffle=self.shuffle,
            max_epochs=integer("max_iter", self.max_iter, 1),
            tol=real("tol", self.tol),
            patience=patience if patience == math.inf else integer("n_iter_no_change", patience, 1),
            hardware=Hardware(device=self.device, threads=self.threads),
        )

    def _optimizer(self) -> Any:
        rate = real("learning_rate_init", self.learning_rate_init)
        if self.solver == "sgd":
            return optimizers.SGD(rate, self.momentum)
        if self.solver != "adam":
            raise InvalidArgumentError(f"solver must be 'adam' or 'sgd', not {self.solver!r}.")
        b1, b2 = real("beta_1", self.beta_1, below=1), real("beta_2", self.beta_2, below=1)
        return optimizers.Adam(rate, b1, b2, real("epsilon", self.epsilon))

    def _train(self, X: Array, y: Array, outputs: int) -> Self:
        """Trains a network with so many `outputs`, and sets the fitted attributes."""
        random, settings = check_random_state(self.random_state), self._settings(X, outputs)
        perceptron.require_memory(settings, keeps_best=bool(self.early_stopping))
        initial, score = perceptron.initial_weights(settings, random), None
        if self.early_stopping:
            fraction = real("validation_fraction", self.validation_fraction, below=1)
            if fraction * len(y) <= 1:
                raise InvalidArgumentError("validation_fraction holds out fewer than two rows.")
            strata = y if is_classifier(self) else None
            X, X_held, y, y_held = train_test_split(
                X, y, test_size=fraction, random_state=random, stratify=strata
            )
            score = functools.partial(self._held_out_score, X_held, y_held)
        seed, report = int(random.randint(2**31)), _print_epoch if self.verbose else None
        fitted = perceptron.train(X, y, initial, settings, seed=seed, score=score, on_epoch=report)
        if not fitted.converged:
            message = f"Training reached max_iter={self.max_iter} epochs before it converged."
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        losses, scores = fitted.losses, fitted.scores
        self.loss_curve_, self.loss_, self.n_iter_ = losses, losses[-1], len(losses)
        self.best_loss_ = None if scores else min(losses)
        self.best_validation_score_ = max(scores, default=None)
        self.validation_scores_ = scores or None
        self._fitted_activation, self.n_outputs_ = self.activation, outputs
        self.coefs_, self.intercepts_ = fitted.weights[::2], fitted.weights[1::2]
        return self

    def _held_out_score(self, X: Array, y: Array, weights: list[Array]) -> float:
        # Weights that are still finite may already overflow the outputs, or the score.
        with np.errstate(all="ignore"):
            outputs = perceptron.forward(X, weights, _ACTIVATIONS[self.activation])
            perceptron.require_finite(outputs)
            perceptron.require_finite(score := self._score(outputs, y))
        return score


def _print_epoch(fitted: FittedPerceptron) -> None:
    note = f", validation score = {fitted.scores[-1]:.6f}" if fitted.scores else ""
    print(f"Iteration {len(fitted.losses)}, loss = {fitted.losses[-1]:.8f}{note}")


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
        """Returns the most probable label of each row."""
        logits = self._logits(self._outputs(X))
        return np.asarray(self.classes_[logits.argmax(1)])

    def predict_proba(self, X: Any) -> Array:
        """Returns, for each row, the probability of each of `classes_`."""
        return np.asarray(special.softmax(self._logits(self._outputs(X)), 1))

    def predict_log_proba(self, X: Any) -> Array:
        """Returns the logarithm of `predict_proba`, computed so that it does not underflow."""
        return np.asarray(special.log_softmax(self._logits(self._outputs(X)), 1))

    @staticmethod
    def _logits(outputs: Array) -> Array:
        """Gives a logit for each class. With two, the one output is the second's log-odds."""
        return np.pad(outputs, ((0, 0), (1, 0))) if outputs.shape[1] == 1 else outputs

    def _losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if outputs.shape[1] == 1:
            return nn.sigmoid_cross_entropy(outputs, targets)
        return nn.softmax_cross_entropy(outputs, targets)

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
        """Returns the predicted values, with as many axes as the `y` given to `fit`."""
        outputs = self._outputs(X)
        return outputs[:, 0] if self._is_flat else outputs

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return ops.sum(ops.square(outputs - targets), 1) / 2

    def _score(self, outputs: Array, targets: Array) -> float:
        return float(r2_score(targets.astype(float), outputs.astype(float)))
